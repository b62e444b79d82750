/* A job's history: bounded, exact in its means, and whole through masters that die at any point. */
#include "monitor/history.h"

#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/json.h"
#include "job/job_dir.h"
#include "monitor/stall_diagnosis.h"
#include "support/check.h"

static kl_path file_in(const char *folder) { return kl_path_of("%s/" KL_HISTORY_FILE, folder); }
static double field(const json_t *row, size_t index) { return json_number_value(json_array_get(row, index)); }

/* Each step's loss is its number. */
static void add_steps(kl_history *history, int64_t first, int64_t last) {
    kl_buf losses = {0};
    for (int64_t step = first; step <= last; step++)
        kl_write_bytes(&losses, &(float){(float)step}, sizeof(float));
    kl_history_add_losses(history, last, kl_span_of(&losses));
    kl_buf_free(&losses);
}

static void assert_steps(const char *folder, int64_t steps) {
    kl_error err;
    json_t *history, *row;
    size_t i;
    double before = 0;
    assert_ok(kl_history_read(folder, &history, &err));
    json_array_foreach(json_object_get(history, "loss"), i, row) {
        double last = field(row, 0);
        assert_true(field(row, 1) == last - before && field(row, 3) == before + 1 && field(row, 4) == last);
        assert_true(fabs(field(row, 2) - (before + 1 + last) / 2) < 1e-4);
        before = last;
    }
    assert_int_equal((int64_t)before, steps);
    assert_true(i <= 800 && (i >= 400 || (int64_t)i == steps));
    json_decref(history);
}

static void test_replays_and_new_masters_count_each_step_once(void **state) {
    kl_error err;
    kl_history history;
    kl_rng rng = {7};
    int64_t step = 0, best = 0;
    assert_ok(kl_history_open(&history, *state, 1, &err));
    for (uint32_t round = 1; round <= 400; round++) {
        int64_t first = KL_MAX(step - (int64_t)kl_rng_below(&rng, 3 * round), 0) + 1;
        step = first + (int64_t)kl_rng_below(&rng, 4 * round);
        best = KL_MAX(best, step);
        add_steps(&history, first, step);
        assert_ok(kl_history_save(&history, &err));
        if (round % 40) continue;
        assert_steps(*state, best);
        kl_history_close(&history);
        assert_ok(kl_history_open(&history, *state, round, &err));
    }
    assert_true(best > 8 * 800);
    kl_history_close(&history);
}

static void test_a_long_job_keeps_a_small_file_and_its_rare_events(void **state) {
    enum { ROUNDS = 4000 };
    kl_error err;
    kl_history history;
    struct stat info;
    assert_ok(kl_history_open(&history, *state, 1, &err));
    for (int round = 1; round <= ROUNDS; round++) {
        json_t *status =
            json_pack("{si si s[{ss}] s[{si ss} {si ss}]}", "train_seconds", round, "samples", 50 * round,
                      "processes", "role", "worker", "events", "id", round - 1, "kind", "checkpoint", "id",
                      round, "kind", round % 100 == 1 ? "lost" : "checkpoint");
        json_t *epoch = json_pack("{si}", "epoch", round);
        add_steps(&history, 100 * round - 99, 100 * round);
        kl_history_add_status(&history, status);
        kl_history_add_epoch(&history, epoch);
        assert_ok(kl_history_save(&history, &err));
        assert_true(!stat(file_in(*state).text, &info) && info.st_size < 256 << 10);
        json_decref(status);
        json_decref(epoch);
    }
    kl_history_close(&history);
    assert_steps(*state, 100 * ROUNDS);

    json_t *read, *row;
    size_t i, lost = 0;
    assert_ok(kl_history_read(*state, &read, &err));
    json_array_foreach(json_object_get(read, "events"), i, row) lost +=
        !strcmp(kl_json_get_text(row, "kind"), "lost");
    assert_true(lost == ROUNDS / 100 && i <= lost + 150);
    assert_int_equal(kl_json_get_integer(json_object_get(read, "totals"), "checkpoint"), ROUNDS - lost);
    json_array_foreach(json_object_get(read, "speed"), i, row)
        assert_true(field(row, 2) == 50 * field(row, 1));
    assert_in_range(i, 130, 400);
    const json_t *epochs = json_object_get(read, "epochs");
    assert_in_range(json_array_size(epochs), 100, 201);
    assert_int_equal(kl_json_get_integer(json_array_get(epochs, 0), "epoch"), 1);
    assert_int_equal(kl_json_get_integer(json_array_get(epochs, json_array_size(epochs) - 1), "epoch"),
                     ROUNDS);
    json_decref(read);
}

static void test_a_line_cut_short_is_left_out(void **state) {
    kl_error err;
    kl_history history;
    assert_ok(kl_history_open(&history, *state, 1, &err));
    add_steps(&history, 1, 5);
    assert_ok(kl_history_save(&history, &err));
    off_t whole = (off_t)history.file_bytes;
    add_steps(&history, 6, 9);
    assert_ok(kl_history_save(&history, &err));
    assert_steps(*state, 9);
    for (off_t size = (off_t)history.file_bytes - 1; size >= whole; size--) {
        assert_false(truncate(file_in(*state).text, size));
        assert_steps(*state, 5);
    }
    assert_false(kl_history_is_superseded(&history));
    assert_ok(kl_history_save(&history, &err));
    assert_steps(*state, 9);
    kl_history_close(&history);
}

static void test_a_master_that_wakes_finds_itself_superseded(void **state) {
    kl_error err;
    kl_history old, next;
    assert_ok(kl_history_open(&old, *state, 1, &err));
    add_steps(&old, 1, 5);
    assert_ok(kl_history_save(&old, &err));
    assert_false(kl_history_is_superseded(&old));
    assert_ok(kl_history_open(&next, *state, 2, &err));
    assert_ok(kl_history_save(&next, &err)); /* of the very same size */
    assert_true(kl_history_is_superseded(&old));
    assert_false(kl_history_is_superseded(&next));
    kl_history_close(&old);
    kl_history_close(&next);
}

static void test_skipped_steps_are_no_part_of_the_curve(void **state) {
    kl_error err;
    kl_history history;
    const float losses[] = {2, NAN, INFINITY, 4};
    assert_ok(kl_history_open(&history, *state, 1, &err));
    kl_history_add_losses(&history, 4, (kl_span){(const uint8_t *)losses, sizeof losses});
    json_t *wanted = json_loads("[[1, 1, 2.0, 2.0, 2.0], [4, 1, 4.0, 4.0, 4.0]]", 0, NULL);
    assert_true(json_equal(json_object_get(history.json, "loss"), wanted));
    json_decref(wanted);
    kl_history_close(&history);
}

static void test_files_that_cannot_be_used(void **state) {
    static const struct {
        const char *name, *text;
        kl_code want;
    } cases[] = {
        {"empty", "", KL_ECORRUPT},
        {"no object", "[]\n", KL_ECORRUPT},
        {"a newer format", "{\"format\":2}\n", KL_ECONFLICT},
        {"buckets of no width",
         "{\"format\":1,\"bucket_steps\":0,\"totals\":{},\"loss\":[],\"speed\":[],\"epochs\":[],\"events\":[]"
         "}\n",
         KL_ECORRUPT},
        {"the least that is sound, from Windows",
         "{\"format\":1,\"bucket_steps\":1,\"totals\":{},\"loss\":[],\"speed\":[],\"epochs\":[],\"events\":[]"
         "}\r\n",
         KL_OK},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        kl_history history;
        assert_ok(kl_fs_write(file_in(*state).text, cases[i].text, strlen(cases[i].text), false, &err));
        kl_code got = kl_history_open(&history, *state, 1, &err);
        if (got != cases[i].want || !history.json != (got == KL_ECONFLICT))
            fail_msg("%s: got %d", cases[i].name, got);
        kl_history_close(&history);
    }
}

static void test_advice_fits_what_is_waited_for(void **state) {
    (void)state;
    static const struct {
        kl_wait_reason reason;
        const char *words;
    } cases[] = {
        {KL_WAIT_IDLE_WORKER, "it uses no CPU"},
        {KL_WAIT_BUSY_WORKER, "it is computing"},
        {KL_WAIT_DECLARATION, "has not reached the master"},
        {KL_WAIT_MORE_WORKERS, "start a worker"},
        {KL_WAIT_FREE_WORKER, "held up"},
        {KL_WAIT_MORE_SERVERS, "start a pserver"},
        {KL_WAIT_SERVER_DISK, "mount"},
        {KL_WAIT_SERVER_ANSWER, "network"},
        {KL_WAIT_DISK, "free space"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++)
        assert_contains(kl_wait_advice(cases[i].reason), cases[i].words);
    for (kl_wait_reason reason = 0; reason <= KL_WAIT_NOTHING; reason++)
        assert_non_null(kl_wait_advice(reason));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_replays_and_new_masters_count_each_step_once),
        scratch_test(test_a_long_job_keeps_a_small_file_and_its_rare_events),
        scratch_test(test_a_line_cut_short_is_left_out),
        scratch_test(test_a_master_that_wakes_finds_itself_superseded),
        scratch_test(test_skipped_steps_are_no_part_of_the_curve),
        scratch_test(test_files_that_cannot_be_used),
        cmocka_unit_test(test_advice_fits_what_is_waited_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
