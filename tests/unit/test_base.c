#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/blob.h"
#include "base/flags.h"
#include "base/hash.h"
#include "support/check.h"

typedef struct {
    bool json;
    const char *out;
    kl_strings tests;
    int mode;
    uint32_t workers;
    uint64_t seed, wait_ms, memory_bytes;
    double lr;
} options;

static const kl_flag flags[] = {
    {"json", KL_FLAG_SWITCH, offsetof(options, json), NULL, "prints JSON", 0, 0},
    {"out", KL_FLAG_TEXT, offsetof(options, out), "DIR", "a folder", 0, 0},
    {"test", KL_FLAG_TEXTS, offsetof(options, tests), "DATA", "a file", 0, 0},
    {"mode", KL_FLAG_CHOICE, offsetof(options, mode), "exact|async", "a mode", 0, 0},
    {"workers", KL_FLAG_U32, offsetof(options, workers), "N", "a count", 1, 0},
    {"seed", KL_FLAG_U64, offsetof(options, seed), "N", "a seed", 0, 0},
    {"wait", KL_FLAG_DURATION, offsetof(options, wait_ms), "TIME", "a time", 0, 0},
    {"memory", KL_FLAG_SIZE, offsetof(options, memory_bytes), "SIZE", "a size", 0, 0},
    {"lr", KL_FLAG_REAL, offsetof(options, lr), "X",
     "a rate, with a help that is so long that it cannot fit on one line of any terminal that people use", -1,
     10},
    {0},
};

typedef struct {
    char line[256];
    options values;
    kl_arguments arguments;
    kl_strings echo;
    kl_error err;
} parsed;

static kl_code parse(parsed *p, const char *line) {
    char *argv[32];
    int argc = 0;
    *p = (parsed){0};
    snprintf(p->line, sizeof p->line, "%s", line);
    for (char *rest = p->line; rest;) argv[argc++] = strsep(&rest, " ");
    kl_flag_group group = {"Flags", flags, &p->values, &p->echo};
    return kl_flags_parse(&group, 1, argc, argv, &p->arguments, &p->err);
}

static void release(parsed *p) {
    kl_strings_free(&p->values.tests);
    kl_strings_free(&p->arguments.operands);
    kl_strings_free(&p->echo);
}

static void test_flags_mix_with_operands(void **state) {
    (void)state;
    parsed p;
    assert_int_equal(parse(&p, "a --json --out=x=y - --test t1 --test=t2 --mode ASYNC --workers 4294967295 "
                               "--seed 18446744073709551615 --lr -0.5 -- --json"),
                     KL_OK);
    assert_true(p.values.json && p.values.mode == 1 && p.values.lr == -0.5 && !p.arguments.help);
    assert_true(p.values.workers == UINT32_MAX && p.values.seed == UINT64_MAX);
    assert_string_equal(p.values.out, "x=y");
    assert_int_equal(p.values.tests.count, 2);
    assert_int_equal(p.arguments.before_dashes, 2);
    assert_string_equal(p.arguments.operands.at[2], "--json");
    assert_null(p.arguments.operands.at[3]);
    assert_string_equal(p.echo.at[0], "--json");
    assert_string_equal(p.echo.at[2], "--test=t1");
    release(&p);
    assert_int_equal(parse(&p, "-h --nonsense"), KL_OK);
    assert_true(p.arguments.help);
}

static void test_flags_read_durations_and_sizes(void **state) {
    (void)state;
    static const struct {
        const char *line;
        uint64_t value;
    } cases[] = {
        {"--wait 0", 0},
        {"--wait 250ms", 250},
        {"--wait 1.5s", 1500},
        {"--wait 2h45m", 9900000},
        {"--wait 0.1ms", 1},
        {"--wait 2.007s", 2007},
        {"--wait 1.1h", 3960000},
        {"--memory 100", 100},
        {"--memory 512M", 512 << 20},
        {"--memory 1.5kb", 1536},
        {"--memory 2GiB", (uint64_t)2 << 30},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        parsed p;
        if (parse(&p, cases[i].line) || p.values.wait_ms + p.values.memory_bytes != cases[i].value)
            fail_msg("%s was misread %s", cases[i].line, p.err.text);
        release(&p);
    }
}

static void test_bad_flags_name_the_remedy(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"--wrokers 2", "did you mean --workers?"},
        {"--work 2", "did you mean --workers?"},
        {"-workers 2", "did you mean --workers?"},
        {"--zebra", "--help"},
        {"--json=yes", "takes no value"},
        {"--out", "needs a value"},
        {"--out=", "needs a value"},
        {"--out --json", "needs a value"},
        {"--mode exac", "exact|async"},
        {"--workers 0", "at least 1"},
        {"--workers 4294967296", "at most 4294967295"},
        {"--workers -1", "whole number"},
        {"--workers 2x", "whole number"},
        {"--seed 18446744073709551616", "whole number"},
        {"--lr nan", "not a number"},
        {"--lr 1e999", "not a number"},
        {"--lr 0,1", "not a number"},
        {"--lr 11", "at most 10"},
        {"--wait 30", "duration"},
        {"--wait 1..5s", "duration"},
        {"--wait -1s", "duration"},
        {"--memory 2X", "size"},
        {"--memory 99999999T", "size"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        parsed p;
        if (parse(&p, cases[i][0]) != KL_EINVAL || !strstr(p.err.text, cases[i][1]))
            fail_msg("%s gave \"%s\"", cases[i][0], p.err.text);
        release(&p);
    }
}

static void test_help_is_wrapped(void **state) {
    (void)state;
    kl_buf help = {0};
    kl_flags_describe(&(kl_flag_group){.title = "Flags", .flags = flags}, 1, &help);
    assert_contains((char *)help.data, "  --mode exact|async          a mode\n");
    assert_contains((char *)help.data, "people use\n");
    for (char *rest = (char *)help.data; rest;) assert_in_range(strlen(strsep(&rest, "\n")), 0, 100);
    kl_buf_free(&help);
}

static void test_bytes_round_trip_and_failure_sticks(void **state) {
    (void)state;
    kl_buf buf = {0};
    kl_write_u8(&buf, 9);
    kl_write_u32(&buf, 0x04030201);
    kl_write_u64(&buf, UINT64_MAX - 1);
    kl_write_f64(&buf, -0.25);
    kl_buf_printf(&buf, "%300s", "end");
    assert_memory_equal(buf.data, "\x09\x01\x02\x03\x04\xfe\xff", 7);
    assert_string_equal((char *)buf.data + buf.size - 3, "end");
    kl_reader reader = {.at = buf.data, .left = buf.size};
    assert_int_equal(kl_read_u8(&reader), 9);
    assert_int_equal(kl_read_u32(&reader), 0x04030201);
    assert_int_equal(kl_read_u64(&reader), UINT64_MAX - 1);
    assert_true(kl_read_f64(&reader) == -0.25 && reader.left == 300 && !reader.failed);
    assert_null(kl_read_bytes(&reader, SIZE_MAX));
    assert_true(kl_read_u8(&reader) == 0 && reader.failed);
    assert_null(kl_buf_extend(&buf, SIZE_MAX));
    kl_write_u8(&buf, 1);
    assert_true(buf.failed && buf.size == 321);
    kl_buf_free(&buf);
}

static void keep_line(void *context, const char *line) { kl_buf_printf(context, "%s", line); }

static void test_errors_gather_context_and_logs_stay_one_line(void **state) {
    (void)state;
    kl_error err;
    assert_int_equal(kl_fail(&err, KL_EIO, EACCES, "open %s", "a"), KL_EIO);
    assert_int_equal(kl_wrap(&err, "load %d", 3), KL_EIO);
    assert_string_equal(err.text, "load 3: open a: Permission denied");
    assert_int_equal(err.os_errno, EACCES);
    kl_error_set(&err, KL_EDATA, 0, "%s%2000s", err.text, "");
    assert_true(strlen(err.text) == sizeof err.text - 1 && !strncmp(err.text, "load 3", 6));
    kl_buf logged = {0};
    kl_logf(&(kl_log){keep_line, &logged}, "a\tb\n%s", "\x1b[2J");
    assert_string_equal((char *)logged.data, "a b??[2J");
    kl_buf_free(&logged);
}

static void test_lists_keep_their_order(void **state) {
    (void)state;
    KL_LIST(int) list = {0};
    for (int i = 0; i < 100; i++) assert_true(kl_list_push(&list, i));
    kl_list_remove(&list, 99);
    kl_list_remove(&list, 0);
    assert_int_equal(list.count, 98);
    for (size_t i = 0; i < list.count; i++) assert_int_equal(list.at[i], i + 1);
    free(list.at);
}

/* The published check values of CRC-32C, XXH3 and SplitMix64. */
static void test_hashes_have_their_standard_values(void **state) {
    (void)state;
    assert_int_equal(kl_crc32c(0, "123456789", 9), 0xe3069283);
    assert_int_equal(kl_crc32c(kl_crc32c(0, "1234", 4), "56789", 5), 0xe3069283);
    assert_int_equal(kl_crc32c(0, NULL, 0), 0);
    assert_int_equal(kl_hash("", 0, 0), 0x2d06800538d394c2);
    kl_rng rng = {0};
    assert_int_equal(kl_rng_next(&rng), 0xe220a8397b1dcdaf);
    assert_int_equal(kl_rng_next(&rng), 0x6e789e6aa1b965f4);
}

static void test_permutations_are_one_to_one(void **state) {
    (void)state;
    for (uint64_t count = 1; count <= 300; count++) {
        bool taken[300] = {0};
        for (uint64_t i = 0; i < count; i++) {
            uint64_t to = kl_permute(i, count, count);
            assert_true(to < count && !taken[to]);
            taken[to] = true;
        }
    }
    assert_int_not_equal(kl_permute(1, UINT64_MAX, 0), kl_permute(2, UINT64_MAX, 0));
}

/* Over many seeds, each index should land on each place equally often: here 400 times, give or take 20. */
static void test_permutations_favour_no_place(void **state) {
    (void)state;
    enum { COUNT = 21, EXPECTED = 400 };
    int landed[COUNT][COUNT] = {0};
    for (uint64_t seed = 0; seed < COUNT * EXPECTED; seed++)
        for (uint64_t i = 0; i < COUNT; i++) landed[i][kl_permute(i, COUNT, seed)]++;
    for (int i = 0; i < COUNT; i++)
        for (int to = 0; to < COUNT; to++) assert_in_range(landed[i][to], EXPECTED - 100, EXPECTED + 100);
}

static size_t count_entries(const char *folder) {
    kl_error err;
    kl_strings names = {0};
    assert_ok(kl_fs_list(folder, &names, &err));
    size_t count = names.count;
    kl_strings_free(&names);
    return count;
}

/* The limit on a file's size makes the second byte fail, as a full disk would. */
static kl_code write_without_room(const char *path, const char *text, kl_error *err) {
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1, usual.rlim_max}), 0);
    kl_code rc = kl_fs_write(path, text, strlen(text), true, err);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    return rc;
}

static void test_a_file_is_replaced_whole_or_not_at_all(void **state) {
    kl_error err;
    kl_path path = kl_path_of("%s/file", (char *)*state);
    kl_buf read = {0};
    assert_int_equal(kl_fs_read(path.text, 3, &read, &err), KL_ENOTFOUND);
    assert_contains(err.text, path.text);
    assert_ok(kl_fs_write(path.text, "first", 5, false, &err));
    assert_ok(kl_fs_write(path.text, "old", 3, true, &err));
    assert_int_equal(write_without_room(path.text, "new", &err), KL_EIO);
    assert_int_equal(count_entries(*state), 1);
    assert_int_equal(kl_fs_read(path.text, 2, &read, &err), KL_ECORRUPT);
    assert_ok(kl_fs_read(path.text, 3, &read, &err));
    assert_int_equal(read.size, 3);
    assert_memory_equal(read.data, "old", 3);
    kl_buf_free(&read);
}

static void test_json_files_hold_objects(void **state) {
    kl_error err;
    kl_path path = kl_path_of("%s/file.json", (char *)*state);
    json_t *written = json_pack("{si}", "step", 7), *read;
    assert_ok(kl_fs_write_json(path.text, written, false, &err));
    assert_ok(kl_fs_read_json(path.text, &read, &err));
    assert_true(json_equal(written, read));
    json_decref(written);
    json_decref(read);
    static const char *const damaged[] = {"", "[]", "{\"step\":"};
    for (size_t i = 0; i < KL_COUNT(damaged); i++) {
        assert_ok(kl_fs_write(path.text, damaged[i], strlen(damaged[i]), false, &err));
        assert_int_equal(kl_fs_read_json(path.text, &read, &err), KL_ECORRUPT);
        assert_null(read);
    }
}

static void test_removing_a_tree_follows_no_link(void **state) {
    kl_error err;
    const char *root = *state;
    assert_ok(kl_fs_make_folders(kl_path_of("%s/tree/a//b/", root).text, &err));
    assert_ok(kl_fs_make_folders(kl_path_of("%s/tree/a", root).text, &err));
    assert_ok(kl_fs_make_folders(kl_path_of("%s/kept/inner", root).text, &err));
    assert_int_equal(symlink(kl_path_of("%s/kept", root).text, kl_path_of("%s/tree/a/link", root).text), 0);
    for (int i = 0; i < 2; i++) assert_ok(kl_fs_remove_tree(kl_path_of("%s/tree", root).text, &err));
    assert_int_equal(count_entries(root), 1);
    assert_int_equal(count_entries(kl_path_of("%s/kept", root).text), 1);
}

static void test_impossible_paths_are_refused(void **state) {
    kl_error err;
    kl_path file = kl_path_of("%s/file", (char *)*state);
    assert_ok(kl_fs_write(file.text, "", 0, false, &err));
    assert_int_equal(kl_fs_make_folders(file.text, &err), KL_EIO);
    assert_int_equal(kl_fs_write(kl_path_of("%s/%5000s", (char *)*state, "").text, "", 0, false, &err),
                     KL_EIO);
    assert_int_equal(err.os_errno, ENAMETOOLONG);
}

static void test_only_an_allocation_that_fails_is_counted(void **state) {
    (void)state;
    size_t before = kl_failed_allocations();
    errno = ENOMEM;
    kl_blob_release(kl_blob_new(1));
    assert_int_equal(kl_failed_allocations(), before);
    assert_null(kl_blob_new(SIZE_MAX));
    assert_int_equal(kl_failed_allocations(), before + 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_an_allocation_that_fails_is_counted),
        cmocka_unit_test(test_flags_mix_with_operands),
        cmocka_unit_test(test_flags_read_durations_and_sizes),
        cmocka_unit_test(test_bad_flags_name_the_remedy),
        cmocka_unit_test(test_help_is_wrapped),
        cmocka_unit_test(test_bytes_round_trip_and_failure_sticks),
        cmocka_unit_test(test_errors_gather_context_and_logs_stay_one_line),
        cmocka_unit_test(test_lists_keep_their_order),
        cmocka_unit_test(test_hashes_have_their_standard_values),
        cmocka_unit_test(test_permutations_are_one_to_one),
        cmocka_unit_test(test_permutations_favour_no_place),
        scratch_test(test_a_file_is_replaced_whole_or_not_at_all),
        scratch_test(test_json_files_hold_objects),
        scratch_test(test_removing_a_tree_follows_no_link),
        scratch_test(test_impossible_paths_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
