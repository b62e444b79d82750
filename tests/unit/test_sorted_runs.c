/* The merge sort by which a model's tables are written. */
#include <stdlib.h>
#include <string.h>

#include "checkpoint/sorted_runs.h"
#include "support/check.h"

/* A run has several pieces, and the runs do not all fit in memory. */
enum { WIDTH = 40, RUN_ROWS = 5000, RUNS = 24 };

static kl_error err;

static float weight_of(uint64_t key, size_t column) { return (float)(kl_derive(key, column) >> 40); }

static void fill(kl_sorted_table *table) {
    static uint64_t keys[RUN_ROWS];
    static float rows[RUN_ROWS * WIDTH];
    for (uint32_t run = 0; run < RUNS; run++) {
        for (size_t i = 0; i < RUN_ROWS; i++) {
            keys[i] = kl_mix((uint64_t)run * RUN_ROWS + i);
            for (size_t j = 0; j < WIDTH; j++) rows[i * WIDTH + j] = weight_of(keys[i], j);
        }
        assert_ok(kl_sorted_table_add(table, 2 * run, keys, rows, RUN_ROWS, &err));
    }
}

static kl_code collect(void *out, const void *bytes, size_t n, kl_error *error) {
    (void)error;
    kl_write_bytes(out, bytes, n);
    return KL_OK;
}

static size_t stored_runs(kl_storage *storage) {
    kl_strings names = {0};
    assert_ok(kl_storage_list(storage, ".kilter-sorting", &names, &err));
    size_t count = names.count;
    kl_strings_free(&names);
    return count;
}

static void test_runs_in_memory_and_in_storage_merge_in_order(void **state) {
    kl_storage storage;
    assert_ok(kl_storage_open(&storage, *state, &err));
    kl_run_store store = {.storage = &storage, .name = "test"};
    kl_sorted_table table = {.store = &store, .width = WIDTH};
    fill(&table);
    assert_in_range(stored_runs(&storage), 1, RUNS - 1);

    kl_buf key_bytes = {0}, row_bytes = {0};
    assert_ok(kl_sorted_table_merge(&table, false, collect, &key_bytes, &err));
    assert_ok(kl_sorted_table_merge(&table, true, collect, &row_bytes, &err));
    const uint64_t *keys = (const void *)key_bytes.data;
    const float *rows = (const void *)row_bytes.data;
    size_t count = kl_sorted_table_count(&table), wrong = 0;
    assert_int_equal(count, RUNS * RUN_ROWS);
    assert_int_equal(key_bytes.size, count * sizeof *keys);
    assert_int_equal(row_bytes.size, count * WIDTH * sizeof *rows);
    for (size_t i = 0; i < count; i++) {
        wrong += i && keys[i - 1] >= keys[i];
        for (size_t j = 0; j < WIDTH; j++) wrong += rows[i * WIDTH + j] != weight_of(keys[i], j);
    }
    assert_int_equal(wrong, 0);

    /* One bit of the last stored row is flipped. */
    kl_buf run = {0};
    assert_ok(kl_storage_get(&storage, ".kilter-sorting/test-0-46", SIZE_MAX, &run, &err));
    run.data[run.size - 9] ^= 1;
    assert_ok(kl_storage_put(&storage, ".kilter-sorting/test-0-46", run.data, run.size, KL_PUT_REPORT, &err));
    row_bytes.size = 0;
    assert_int_equal(kl_sorted_table_merge(&table, true, collect, &row_bytes, &err), KL_EIO);
    assert_contains(err.text, "test-0-46 fails its checksum");
    assert_true(store.lost);

    assert_ok(kl_storage_put(&storage, "sorting/notes", "mine", 4, KL_PUT_REPORT, &err));
    kl_run_store_clear(&store);
    assert_ok(kl_storage_stat(&storage, "sorting/notes", &(uint64_t){0}, &err));
    assert_int_equal(stored_runs(&storage), 0);
    kl_sorted_table_free(&table);
    kl_buf_free(&run);
    kl_buf_free(&key_bytes);
    kl_buf_free(&row_bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_runs_in_memory_and_in_storage_merge_in_order)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
