/* The contract of storage/storage.h, on a folder and on the simulator's object store, which loses replies.
 * With the URL of an empty prefix in a bucket as its argument, this tests that instead. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "job/job_dir.h"
#include "sim/storage.h"
#include "support/check.h"

static void assert_holds(kl_storage *storage, const char *key, const char *text) {
    kl_buf bytes = {0};
    kl_error err;
    assert_ok(kl_storage_get(storage, key, 100, &bytes, &err));
    assert_int_equal(bytes.size, strlen(text));
    assert_memory_equal(bytes.data, text, bytes.size);
    kl_buf_free(&bytes);
}

static void check_puts(kl_storage *storage) {
    kl_error err;
    kl_upload *upload;
    uint64_t size;
    assert_int_equal(kl_storage_stat(storage, "a/b/c", &size, &err), KL_ENOTFOUND);
    assert_contains(err.text, "a/b/c");
    assert_ok(kl_storage_put(storage, "a/b/c", "old", 3, KL_PUT_DURABLE, &err));
    for (int commits = 0; commits < 2; commits++) {
        assert_ok(kl_storage_begin_put(storage, "a/b/c", &upload, &err));
        assert_ok(kl_upload_write(upload, "new", 3, &err));
        assert_ok(kl_upload_write(upload, "er", 2, &err));
        assert_holds(storage, "a/b/c", "old");
        if (commits) assert_ok(kl_upload_commit(upload, KL_PUT_REPORT, &err));
        kl_upload_end(upload);
        assert_holds(storage, "a/b/c", commits ? "newer" : "old");
    }
    assert_int_equal(kl_storage_put(storage, "a/b/c", "late", 4, KL_PUT_IF_ABSENT, &err), KL_ECONFLICT);
    assert_holds(storage, "a/b/c", "newer");
    kl_code rc = kl_storage_put(storage, "a/d", "first", 5, KL_PUT_IF_ABSENT, &err);
    assert_true(!rc || rc == KL_ECONFLICT);
    assert_holds(storage, "a/d", "first");
}

static void check_contract(kl_storage *storage) {
    check_puts(storage);
    kl_error err;
    kl_buf range = {0};
    uint64_t size;
    assert_ok(kl_storage_get_range(storage, "a/b/c", 3, 10, &range, &size, &err));
    assert_ok(kl_storage_get_range(storage, "a/b/c", 9, 10, &range, &size, &err));
    assert_int_equal(size, 5);
    assert_int_equal(range.size, 2);
    assert_memory_equal(range.data, "er", 2);
    assert_int_equal(kl_storage_get(storage, "a/b/c", 4, &range, &err), KL_ECORRUPT);
    kl_buf_free(&range);

    kl_strings names = {0};
    assert_ok(kl_storage_list(storage, "absent", &names, &err));
    assert_ok(kl_storage_list(storage, "a", &names, &err));
    assert_int_equal(names.count, 2);
    assert_string_equal(names.at[0], "b");
    assert_string_equal(names.at[1], "d");
    kl_strings_free(&names);
    static const char *const removed[] = {"a/b/c", "a/b/c", "a/b", "a/d", "a"};
    for (size_t i = 0; i < KL_COUNT(removed); i++) assert_ok(kl_storage_remove(storage, removed[i], &err));
    assert_ok(kl_storage_list(storage, "", &names, &err));
    assert_int_equal(names.count, 0);
}

static void test_a_folder_keeps_the_contract(void **state) {
    kl_storage storage;
    kl_error err;
    assert_ok(kl_storage_open(&storage, *state, &err));
    check_contract(&storage);
}

static void test_a_store_that_loses_replies_keeps_the_contract(void **state) {
    (void)state;
    sim_storage store;
    sim_storage_init(&store, "job");
    store.loss_odds = 8;
    for (int round = 0; round < 20; round++) check_contract(&store.storage);
    assert_true(store.lost_replies > 10);
    sim_storage_free(&store);
}

static void test_an_upload_is_not_published_in_another_jobs_folder(void **state) {
    kl_storage storage, successor;
    kl_upload *upload;
    uint64_t job_id, size;
    kl_error err;
    assert_ok(kl_storage_open(&storage, *state, &err));
    successor = storage;
    assert_ok(kl_job_dir_create(&storage, &job_id, &err));
    kl_job_dir_guard(&storage, job_id);
    assert_ok(kl_storage_begin_put(&storage, KL_MODEL_FILE, &upload, &err));
    assert_ok(kl_storage_remove(&successor, "job.json", &err));
    assert_ok(kl_job_dir_create(&successor, &job_id, &err));
    assert_int_equal(kl_upload_commit(upload, KL_PUT_DURABLE, &err), KL_EFAILED);
    assert_contains(err.text, "now holds another job");
    kl_upload_end(upload);
    assert_int_equal(kl_storage_remove(&storage, "job.json", &err), KL_EFAILED);
    assert_int_equal(kl_storage_stat(&successor, KL_MODEL_FILE, &size, &err), KL_ENOTFOUND);
}

static kl_storage bucket;

static void test_a_bucket_keeps_the_contract(void **state) {
    (void)state;
    check_contract(&bucket);
}

static void test_a_bucket_lists_any_name_with_its_version(void **state) {
    (void)state;
    static const char *const keys[] = {"d/a b+c&<d>%20.csv", "d/date=1/empty", "d/\xc3\xa9?#"};
    kl_objects objects = {0};
    kl_error err;
    uint64_t size, version;
    for (size_t i = 0; i < KL_COUNT(keys); i++)
        assert_ok(kl_storage_put(&bucket, keys[i], "ab", i == 1 ? 0 : 2, KL_PUT_DURABLE, &err));
    assert_ok(kl_storage_walk(&bucket, "d", &objects, &err));
    assert_int_equal(objects.count, KL_COUNT(keys));
    for (size_t i = 0; i < KL_COUNT(keys); i++) {
        assert_string_equal(objects.at[i].key, keys[i]);
        assert_ok(kl_storage_get_versioned(&bucket, keys[i], 5, 0, &(kl_buf){0}, &size, &version, &err));
        assert_int_equal(objects.at[i].size_bytes, size);
        if (size) assert_int_equal(objects.at[i].version, version);
    }
    assert_ok(kl_storage_put(&bucket, keys[0], "ba", 2, KL_PUT_DURABLE, &err));
    assert_ok(kl_storage_get_versioned(&bucket, keys[0], 0, 0, &(kl_buf){0}, &size, &version, &err));
    assert_int_not_equal(objects.at[0].version, version);
    kl_objects_free(&objects);
}

static void test_a_bucket_takes_a_large_object_in_parts(void **state) {
    (void)state;
    enum { WORDS = (9 << 20) / sizeof(uint64_t) };
    uint64_t *words = malloc(WORDS * sizeof *words);
    for (size_t i = 0; i < WORDS; i++) words[i] = kl_mix(i);
    kl_buf back = {0};
    kl_error err;
    assert_ok(kl_storage_put(&bucket, "large", words, WORDS * sizeof *words, KL_PUT_IF_ABSENT, &err));
    assert_ok(kl_storage_get(&bucket, "large", SIZE_MAX, &back, &err));
    assert_int_equal(back.size, WORDS * sizeof *words);
    assert_true(!memcmp(back.data, words, back.size));
    assert_int_equal(kl_storage_put(&bucket, "large", words, back.size, KL_PUT_IF_ABSENT, &err),
                     KL_ECONFLICT);
    assert_ok(kl_storage_abort_uploads(&bucket, &err));
    kl_buf_free(&back);
    free(words);
}

int main(int argc, char **argv) {
    const struct CMUnitTest in_bucket[] = {
        cmocka_unit_test(test_a_bucket_keeps_the_contract),
        cmocka_unit_test(test_a_bucket_lists_any_name_with_its_version),
        cmocka_unit_test(test_a_bucket_takes_a_large_object_in_parts),
    };
    if (argc > 1)
        return kl_storage_open(&bucket, argv[1], &(kl_error){0}) ||
               cmocka_run_group_tests(in_bucket, NULL, NULL);
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_folder_keeps_the_contract),
        cmocka_unit_test(test_a_store_that_loses_replies_keeps_the_contract),
        scratch_test(test_an_upload_is_not_published_in_another_jobs_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
