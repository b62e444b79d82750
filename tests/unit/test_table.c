/* Tables against a naive one: an array over a small set of keys, which forgets by looking at all of them. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "job/optimizer_settings.h"
#include "params/optimizer_step.h"
#include "params/table.h"
#include "support/check.h"

enum { KEYS = 700, WIDEST = 13, MOST_VALUES = 4 * WIDEST };

typedef struct {
    uint64_t step;
    struct {
        bool admitted, counted; /* The second says that the first epoch has counted it. */
        uint64_t seen, last;
        float values[MOST_VALUES];
    } keys[KEYS];
} naive;

typedef KL_LIST(kl_buf) block_list;

typedef struct {
    uint64_t seed;
    kl_rng rng;
    kl_table_shape shape;
    kl_budget budget;
    kl_table *table;
    naive now, at_snapshot, at_chain;
    bool reading, whole, has_chain;
    block_list blocks, chain;                      /* of the snapshot being read, and of those finished */
    size_t deltas, set_aside, restores, forgotten; /* over all seeds */
} world;

static void drop_blocks(block_list *blocks) {
    for (size_t i = 0; i < blocks->count; i++) kl_buf_free(&blocks->at[i]);
    free(blocks->at);
    *blocks = (block_list){0};
}

static kl_table *open_table(const kl_table_shape *shape, kl_budget *budget) {
    kl_table *table = NULL;
    kl_error err;
    assert_ok(kl_table_open(shape, budget, &table, &err));
    return table;
}

static void naive_apply(world *w, const kl_rows *rows, float scale) {
    const kl_table_shape *shape = &w->shape;
    naive *n = &w->now;
    n->step++;
    for (size_t i = 0; i < rows->count; i++) {
        uint64_t key = rows->keys[i];
        float *values = n->keys[key].values;
        n->keys[key].last = n->step;
        bool repeated = shape->repeats_after && n->step > shape->repeats_after;
        if (!repeated || !n->keys[key].counted) n->keys[key].seen += rows->seen[i];
        n->keys[key].counted |= !repeated;
        if (n->keys[key].seen < shape->admit_count) continue;
        if (!n->keys[key].admitted) {
            kl_rows_initial(shape->seed, shape->init_scale, key, shape->width, values);
            kl_update_reset(&shape->optimizer, values, shape->width);
        }
        n->keys[key].admitted = true;
        kl_update_apply(&shape->optimizer, n->step, scale, values, rows->gradients + i * shape->width,
                        shape->width);
    }
    for (size_t key = 0; shape->evict_steps && key < KEYS; key++) {
        if (n->keys[key].last + shape->evict_steps > n->step) continue;
        w->forgotten += n->keys[key].admitted;
        n->keys[key].admitted = n->keys[key].counted = false;
        n->keys[key].seen = 0;
    }
}

static void check_equal(const world *w, const kl_table *table, const naive *n) {
    static uint64_t keys[KEYS];
    static float rows[KEYS * WIDEST];
    size_t width = w->shape.width, admitted = 0;
    for (size_t key = 0; key < KEYS; key++) keys[key] = key;
    kl_table_lookup(table, keys, KEYS, rows);
    for (size_t key = 0; key < KEYS; key++) {
        float initial[WIDEST];
        kl_rows_initial(w->shape.seed, w->shape.init_scale, key, w->shape.width, initial);
        const void *want = n->keys[key].admitted ? n->keys[key].values : initial, *got = rows + key * width;
        if (memcmp(got, want, width * sizeof(float)) != 0)
            fail_msg("seed %zu, step %zu: key %zu differs", (size_t)w->seed, (size_t)n->step, key);
        admitted += n->keys[key].admitted;
    }
    assert_int_equal(kl_table_rows(table), admitted);
    kl_table_list(table, keys, rows);
    bool listed[KEYS] = {0};
    for (size_t i = 0; i < admitted; i++) {
        assert_true(keys[i] < KEYS && n->keys[keys[i]].admitted && !listed[keys[i]]);
        listed[keys[i]] = true;
        assert_memory_equal(rows + i * width, n->keys[keys[i]].values, width * sizeof(float));
    }
}

/* A few hot keys, a window of keys that moves on, and stragglers from anywhere. */
static void take_step(world *w) {
    static uint64_t keys[200];
    static float gradients[200 * WIDEST];
    size_t count = kl_rng_below(&w->rng, 5) ? kl_rng_below(&w->rng, KL_COUNT(keys)) : 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t kind = kl_rng_below(&w->rng, 8), any = kl_rng_below(&w->rng, KEYS);
        keys[i] = kind == 0 ? any % 5 : kind == 1 ? any : (w->now.step * 11 + any % 90) % KEYS;
    }
    for (size_t i = 0; i < count * w->shape.width; i++) gradients[i] = (float)(kl_rng_unit(&w->rng) - 0.5);
    kl_distinct distinct = {0};
    kl_rows rows = {0};
    kl_error err;
    assert_ok(kl_distinct_find(&distinct, keys, count, &err));
    assert_ok(kl_rows_gather(&rows, &distinct, gradients, w->shape.width, &err));
    naive_apply(w, &rows, 0.5F);
    assert_ok(kl_table_apply(w->table, w->now.step, &rows, &w->shape.optimizer, w->now.step, 0.5F, &err));
    check_equal(w, w->table, &w->now);
    w->set_aside += kl_table_snapshot_backlog(w->table) > 0;
    kl_rows_free(&rows);
    kl_distinct_free(&distinct);
}

/* Each block starts after one byte, so that it is not aligned. */
static kl_table *restore(world *w) {
    kl_table *table = open_table(&w->shape, &w->budget);
    kl_error err;
    for (size_t i = 0; i < w->chain.count; i++)
        assert_ok(kl_table_load(table, w->chain.at[i].data + 1, w->chain.at[i].size - 1, &err));
    kl_table_loaded(table, w->at_chain.step);
    check_equal(w, table, &w->at_chain);
    return table;
}

static void begin_snapshot(world *w) {
    bool asked = kl_rng_below(&w->rng, 8) == 0;
    w->whole = kl_table_snapshot_begin(w->table, asked || !w->has_chain ? -1 : (int64_t)w->at_chain.step);
    assert_int_equal(w->whole, asked || !w->has_chain);
    drop_blocks(&w->blocks);
    w->at_snapshot = w->now;
    w->reading = true;
}

static void finish_snapshot(world *w) {
    if (w->whole) drop_blocks(&w->chain);
    for (size_t i = 0; i < w->blocks.count; i++) assert_true(kl_list_push(&w->chain, w->blocks.at[i]));
    w->blocks.count = 0;
    w->at_chain = w->at_snapshot;
    w->reading = false;
    w->has_chain = true;
    w->deltas += !w->whole;
    kl_table_close(restore(w));
}

static void read_block(world *w) {
    size_t limit_bytes = kl_rng_below(&w->rng, (uint64_t)1 << kl_rng_below(&w->rng, 18));
    kl_buf block = {0};
    kl_write_u8(&block, 0);
    kl_table_snapshot_read(w->table, limit_bytes, &block);
    assert_true(block.size <= limit_bytes + 300);
    if (block.size > 1) {
        assert_true(kl_list_push(&w->blocks, block));
        return;
    }
    kl_buf_free(&block);
    finish_snapshot(w);
}

/* Going on from there shows whether the optimizer's state, the counts and the last steps came back too. */
static void roll_back(world *w) {
    kl_table_close(w->table);
    w->table = restore(w);
    w->now = w->at_chain;
    w->reading = false;
    w->restores++;
}

static void interrupt_snapshot(world *w) {
    if (kl_rng_below(&w->rng, 2)) kl_table_snapshot_abandon(w->table);
    begin_snapshot(w);
    assert_int_equal(kl_table_snapshot_backlog(w->table), 0);
}

static kl_table_shape draw_shape(kl_rng *rng) {
    kl_table_shape shape = {.optimizer =
                                kl_optimizer_defaults((kl_optimizer_kind)kl_rng_below(rng, KL_FTRL + 1))};
    shape.width = 1 + (uint32_t)kl_rng_below(rng, WIDEST);
    shape.seed = kl_rng_next(rng);
    shape.init_scale = kl_rng_below(rng, 4) ? 0.1F : 0;
    shape.admit_count = (uint32_t)kl_rng_below(rng, 6);
    shape.evict_steps = kl_rng_below(rng, 4) ? (uint32_t)(1 << kl_rng_below(rng, 6)) : 0;
    shape.repeats_after = kl_rng_below(rng, 2) * kl_rng_below(rng, 20);
    if (shape.optimizer.kind == KL_SGD) shape.optimizer.momentum = 0.5 * (double)kl_rng_below(rng, 2);
    if (shape.optimizer.kind == KL_ADAGRAD) shape.optimizer.initial_accumulator = 0.1;
    shape.optimizer.amsgrad = shape.optimizer.kind == KL_ADAMW;
    return shape;
}

static void live(world *w, uint64_t seed) {
    w->seed = seed;
    w->rng = (kl_rng){seed};
    w->shape = draw_shape(&w->rng);
    w->table = open_table(&w->shape, &w->budget);
    w->reading = w->has_chain = false;
    memset(&w->now, 0, sizeof w->now);
    for (int event = 0; event < 400; event++) {
        uint64_t dice = kl_rng_below(&w->rng, 100);
        if (dice < 2 && w->has_chain)
            roll_back(w);
        else if (dice < 3 && w->reading)
            interrupt_snapshot(w);
        else if (dice < 15 && !w->reading)
            begin_snapshot(w);
        else if (dice < 65 && w->reading)
            read_block(w);
        else
            take_step(w);
    }
    kl_table_close(w->table);
    drop_blocks(&w->blocks);
    drop_blocks(&w->chain);
    assert_int_equal(w->budget.used_bytes, 0);
}

static void test_random_histories_equal_the_naive_table(void **state) {
    (void)state;
    static world w;
    for (uint64_t seed = 0; seed < 120; seed++) live(&w, seed);
    assert_true(w.deltas > 500 && w.set_aside > 500 && w.restores > 200 && w.forgotten > 10000);
}

static kl_table_shape wide_shape(uint32_t admit_count, uint32_t evict_steps) {
    return (kl_table_shape){16, kl_optimizer_defaults(KL_ADAGRAD), 1, 0.1F, admit_count, evict_steps, 0};
}

enum { STEP_KEYS = 1000 };

/* Names the keys first, first + stride, ... */
static kl_code name(kl_table *table, uint64_t step, uint64_t first, uint64_t stride, kl_error *err) {
    static uint64_t keys[STEP_KEYS];
    static uint32_t seen[STEP_KEYS];
    static float gradients[STEP_KEYS * 16];
    for (size_t i = 0; i < STEP_KEYS; i++) {
        keys[i] = first + i * stride;
        seen[i] = 1;
        gradients[i * 16] = 1;
    }
    kl_optimizer optimizer = kl_optimizer_defaults(KL_ADAGRAD);
    kl_rows rows = {.count = STEP_KEYS, .keys = keys, .seen = seen, .gradients = gradients};
    return kl_table_apply(table, step, &rows, &optimizer, step, 1, err);
}

static void name_new_keys(kl_table *table, uint64_t first_step, uint64_t last_step) {
    kl_error err;
    for (uint64_t step = first_step; step <= last_step; step++)
        assert_ok(name(table, step, (step - 1) * STEP_KEYS, 1, &err));
}

static kl_buf snapshot(kl_table *table, int64_t since) {
    kl_buf all = {0};
    assert_int_equal(kl_table_snapshot_begin(table, since), since < 0);
    for (size_t before = SIZE_MAX; before != all.size;) {
        before = all.size;
        kl_table_snapshot_read(table, 1 << 16, &all);
    }
    return all;
}

/* The limit binds at every moment, so it bounds the peak while the index grows. */
static void test_a_row_takes_at_most_176_bytes_and_a_delta_only_what_changed(void **state) {
    (void)state;
    kl_table_shape shape = wide_shape(0, 0);
    kl_budget budget = {0};
    kl_table *table = open_table(&shape, &budget);
    assert_true(budget.used_bytes < 1024);
    for (uint64_t step = 1; step <= 200; step++) {
        budget.limit_bytes = step * STEP_KEYS * 176 + 8192;
        name_new_keys(table, step, step);
    }
    assert_int_equal(kl_table_rows(table), 200 * STEP_KEYS); /* enough that some share 32 bits of hash */
    kl_error err;
    kl_buf whole = snapshot(table, -1), nothing = snapshot(table, 200);
    assert_ok(name(table, 201, 0, 200, &err));
    assert_ok(name(table, 202, 1, 200, &err));
    kl_buf delta = snapshot(table, 200);
    assert_int_equal(nothing.size, 0);
    assert_in_range(delta.size, whole.size / 101, whole.size / 99);

    kl_table *copy = open_table(&shape, &(kl_budget){0});
    assert_ok(kl_table_load(copy, whole.data, whole.size, &err));
    assert_ok(kl_table_load(copy, delta.data, delta.size, &err));
    for (uint64_t key = 0; key < (uint64_t)200 * STEP_KEYS; key++) {
        float row[16], copied[16], initial[16];
        kl_table_lookup(table, &key, 1, row);
        kl_table_lookup(copy, &key, 1, copied);
        kl_rows_initial(shape.seed, shape.init_scale, key, 16, initial);
        assert_memory_equal(row, copied, sizeof row);
        assert_true(row[0] < initial[0] && row[15] == initial[15]);
    }
    kl_table_close(copy);
    kl_table_close(table);
    kl_buf_free(&whole);
    kl_buf_free(&nothing);
    kl_buf_free(&delta);
}

static void test_an_endless_stream_fits_if_it_is_evicted(void **state) {
    (void)state;
    static const struct { uint32_t admit_count, key_bytes; } cases[] = {{0, 176}, {2, 48}};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_table_shape shape = wide_shape(cases[i].admit_count, 20);
        kl_budget budget = {.limit_bytes = (uint64_t)21 * STEP_KEYS * cases[i].key_bytes};
        kl_table *table = open_table(&shape, &budget);
        kl_budget copy_budget = {.limit_bytes = budget.limit_bytes};
        kl_table *copy = open_table(&shape, &copy_budget);
        for (uint64_t step = 10; step <= 300; step += 10) {
            kl_error err;
            name_new_keys(table, step - 9, step);
            kl_buf blocks = snapshot(table, step == 10 ? -1 : (int64_t)step - 10);
            assert_ok(kl_table_load(copy, blocks.data, blocks.size, &err));
            kl_buf_free(&blocks);
        }
        assert_int_equal(kl_table_rows(table), shape.admit_count ? 0 : 20 * STEP_KEYS);
        assert_int_equal(kl_table_rows(copy), kl_table_rows(table));
        kl_table_close(copy);
        kl_table_close(table);
    }
}

static void test_the_budget_binds_on_new_rows_and_on_rows_set_aside(void **state) {
    (void)state;
    kl_table_shape shape = wide_shape(0, 0);
    for (int set_aside = 0; set_aside < 2; set_aside++) {
        kl_budget budget = {.limit_bytes = 2 << 20};
        kl_table *table = open_table(&shape, &budget);
        name_new_keys(table, 1, 10);
        if (set_aside) kl_table_snapshot_begin(table, -1);
        kl_error err = {0};
        kl_code rc = KL_OK;
        for (uint64_t i = 0; i < 10 && !rc; i++)
            rc = name(table, 11 + i, (set_aside ? i : 10 + i) * STEP_KEYS, 1, &err);
        assert_int_equal(rc, KL_ENOMEM);
        assert_contains(err.text, "memory budget of 2.0 MiB");
        assert_in_range(budget.used_bytes, budget.limit_bytes * 9 / 10, budget.limit_bytes);
        kl_table_close(table);
        assert_int_equal(budget.used_bytes, 0);
    }
}

static void test_a_snapshot_from_before_the_table_was_loaded_is_whole(void **state) {
    (void)state;
    kl_table_shape shape = wide_shape(0, 0);
    kl_table *table = open_table(&shape, &(kl_budget){0});
    assert_true(kl_table_loaded(table, 5));
    assert_false(kl_table_loaded(table, 4));
    assert_true(kl_table_snapshot_begin(table, 4));
    assert_false(kl_table_snapshot_begin(table, 5));
    kl_table_close(table);
}

static void test_loading_a_row_drops_its_count(void **state) {
    (void)state;
    kl_table_shape shape = wide_shape(2, 0);
    kl_budget budget = {0};
    kl_table *table = open_table(&shape, &budget), *copy = open_table(&shape, &budget);
    for (uint64_t step = 1; step <= 2; step++) {
        kl_error err;
        assert_ok(name(table, step, 0, 1, &err));
        kl_buf blocks = snapshot(table, (int64_t)step * 2 - 3);
        assert_ok(kl_table_load(copy, blocks.data, blocks.size, &err));
        kl_buf_free(&blocks);
    }
    kl_table_loaded(copy, 2);
    kl_buf original = snapshot(table, -1), copied = snapshot(copy, -1);
    assert_int_equal(copied.size, original.size);
    kl_buf_free(&original);
    kl_buf_free(&copied);
    kl_table_close(copy);
    kl_table_close(table);
}

static void test_assigned_rows_are_saved_and_trained(void **state) {
    (void)state;
    kl_table_shape shape = {.width = 1, .optimizer = {KL_ADAGRAD, .lr = 1, .initial_accumulator = 9}};
    kl_budget budget = {0};
    kl_table *table = open_table(&shape, &budget), *copy = open_table(&shape, &budget);
    uint64_t keys[] = {0, 1, 2};
    kl_rows rows = {.count = 2, .keys = keys, .seen = (uint32_t[]){1, 1}, .gradients = (float[]){4, 7}};
    kl_error err;
    assert_ok(kl_table_assign(table, &rows, &err));
    kl_buf blocks = snapshot(table, -1);
    assert_ok(kl_table_load(copy, blocks.data, blocks.size, &err));
    kl_table_loaded(copy, 0);
    rows.count = 1;
    assert_ok(kl_table_apply(copy, 1, &rows, &shape.optimizer, 1, 1, &err));
    float got[3];
    kl_table_lookup(copy, keys, 3, got);
    assert_true(got[0] == 4 - 0.8F && got[1] == 7 && got[2] == 0);
    kl_optimizer adam = kl_optimizer_defaults(KL_ADAM);
    assert_int_equal(kl_table_apply(copy, 2, &rows, &adam, 2, 1, &err), KL_EINVAL);
    kl_buf_free(&blocks);
    kl_table_close(copy);
    kl_table_close(table);
}

/* Whatever loads must leave a table that works. */
static kl_code try_load(kl_table_shape shape, const uint8_t *bytes, size_t size) {
    kl_table *table = open_table(&shape, &(kl_budget){.limit_bytes = 1 << 20});
    kl_error err;
    kl_code rc = kl_table_load(table, bytes, size, &err);
    if (rc == KL_OK) {
        assert_ok(name(table, (uint64_t)INT64_MAX + 1, 0, 1, &err));
        kl_buf again = snapshot(table, -1);
        kl_buf_free(&again);
    }
    kl_table_close(table);
    return rc;
}

static void test_damaged_blocks_are_refused(void **state) {
    (void)state;
    enum { HEADER = 26, ROW = 16 + 128, CANDIDATE = 16 + 4, SECOND = HEADER + ROW };
    kl_table_shape shape = wide_shape(3, 5);
    kl_table *table = open_table(&shape, &(kl_budget){0});
    kl_rows rows = {.count = 3,
                    .keys = (uint64_t[]){1, 3, 2},
                    .seen = (uint32_t[]){3, 1, 2},
                    .gradients = (float[48]){0}};
    kl_error err;
    assert_ok(kl_table_apply(table, 9, &rows, &shape.optimizer, 1, 1, &err));
    kl_buf good = snapshot(table, -1);
    assert_int_equal(good.size, SECOND + HEADER + 2 * CANDIDATE);
    for (size_t size = 1; size <= good.size; size++)
        assert_int_equal(try_load(shape, good.data, size),
                         size == SECOND || size == good.size ? KL_OK : KL_ECORRUPT);
    for (size_t at = 0; at < good.size; at++) {
        bool in_header = at < HEADER || (at >= SECOND && at < SECOND + HEADER);
        bool in_last = at >= HEADER + 8 && at < HEADER + 16, in_count = at >= good.size - 4;
        good.data[at] ^= 0x88;
        kl_code rc = try_load(shape, good.data, good.size);
        if (in_header || in_last || in_count) assert_int_equal(rc, KL_ECORRUPT);
        good.data[at] ^= 0x88;
    }
    good.data[good.size - CANDIDATE] = 3; /* the same key twice */
    assert_int_equal(try_load(shape, good.data, good.size), KL_OK);
    assert_int_equal(try_load(wide_shape(3, 0), good.data, good.size), KL_ECORRUPT);
    assert_int_equal(try_load(wide_shape(0, 5), good.data, good.size), KL_ECORRUPT);
    assert_ok(kl_table_apply(table, 10, &(kl_rows){0}, &shape.optimizer, 1, 1, &err));
    assert_int_equal(kl_table_load(table, good.data, good.size, &err), KL_ECORRUPT);
    assert_contains(err.text, "out of order");
    kl_buf_free(&good);
    kl_table_close(table);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_histories_equal_the_naive_table),
        cmocka_unit_test(test_a_row_takes_at_most_176_bytes_and_a_delta_only_what_changed),
        cmocka_unit_test(test_an_endless_stream_fits_if_it_is_evicted),
        cmocka_unit_test(test_the_budget_binds_on_new_rows_and_on_rows_set_aside),
        cmocka_unit_test(test_a_snapshot_from_before_the_table_was_loaded_is_whole),
        cmocka_unit_test(test_loading_a_row_drops_its_count),
        cmocka_unit_test(test_assigned_rows_are_saved_and_trained),
        cmocka_unit_test(test_damaged_blocks_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
