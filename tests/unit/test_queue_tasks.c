#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "compat/queue/task_state.h"
#include "support/check.h"

enum { TASKS = 3000, TRAINERS = 8, FAILURE_LIMIT = 3 };

static void restart(kl_tasks *tasks) {
    json_t *json = kl_tasks_to_json(tasks);
    free(tasks->open.at);
    assert_true(kl_tasks_from_json(json, tasks));
    json_decref(json);
}

/* One pass in which attempts fail that often, and the state is now and then stored and read back. */
static void run_pass(kl_tasks *tasks, kl_rng *rng, uint64_t failure_percent) {
    static uint8_t ends[TASKS], failures[TASKS];
    memset(ends, 0, sizeof ends);
    memset(failures, 0, sizeof failures);
    uint64_t discarded = 0;
    for (uint32_t pass = tasks->pass; tasks->pass == pass;) {
        uint64_t trainer = 1 + kl_rng_below(rng, TRAINERS);
        kl_open_task *task = kl_tasks_held_by(tasks, trainer);
        uint64_t number = task ? task->task : 0;
        if (!task) {
            kl_tasks_take(tasks, trainer, 1);
        } else if (!kl_rng_below(rng, 10)) {
            kl_tasks_return(tasks, task);
        } else if (kl_rng_below(rng, 100) >= failure_percent) {
            ends[number]++;
            kl_tasks_finish(tasks, task);
        } else {
            bool last = ++failures[number] > FAILURE_LIMIT;
            assert_int_equal(kl_tasks_fail(tasks, task, FAILURE_LIMIT), !last);
            ends[number] += last;
            discarded += last;
        }
        assert_true(tasks->open.count <= KL_MAX_RETURNED_TASKS + TRAINERS);
        if (!kl_rng_below(rng, 500)) restart(tasks);
    }
    for (size_t i = 0; i < TASKS; i++) assert_int_equal(ends[i], 1);
    assert_int_equal(tasks->discarded_before, discarded);
}

static void test_each_task_ends_once_a_pass_and_the_state_stays_small(void **state) {
    (void)state;
    static const uint64_t failure_percents[] = {100, 0, 50, 100, 5};
    kl_tasks tasks = {.count = TASKS};
    kl_rng rng = {1};
    for (size_t i = 0; i < KL_COUNT(failure_percents); i++) run_pass(&tasks, &rng, failure_percents[i]);
    assert_int_equal(tasks.pass, KL_COUNT(failure_percents));
    free(tasks.open.at);
}

static void test_impossible_states_are_refused(void **state) {
    (void)state;
    static const char *const texts[] = {
        "{}",
        "{\"tasks\":2,\"next\":3,\"open\":[]}",
        "{\"tasks\":2,\"next\":2,\"open\":[]}",
        "{\"tasks\":2,\"next\":1,\"open\":[[1,0,\"0\",0]]}",
        "{\"tasks\":2,\"next\":1,\"open\":[7]}",
    };
    for (size_t i = 0; i < KL_COUNT(texts); i++) {
        json_t *json = json_loads(texts[i], 0, NULL);
        kl_tasks tasks;
        assert_non_null(json);
        if (kl_tasks_from_json(json, &tasks)) fail_msg("%s was accepted", texts[i]);
        free(tasks.open.at);
        json_decref(json);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_task_ends_once_a_pass_and_the_state_stays_small),
        cmocka_unit_test(test_impossible_states_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
