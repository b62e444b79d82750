/* Sparse gradients against naive sums. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "params/sparse_rows.h"
#include "support/check.h"
#include "worker/gradient.h"

enum { MOST = 600, WIDEST = 19 };

typedef struct {
    size_t count;
    uint64_t keys[MOST];
    float gradients[MOST * WIDEST];
} sample;

static void draw(kl_rng *rng, sample *s, uint32_t width, uint64_t key_count) {
    s->count = kl_rng_below(rng, kl_rng_below(rng, 4) ? MOST : 3);
    for (size_t i = 0; i < s->count; i++) s->keys[i] = kl_rng_below(rng, key_count) - 1; /* all ones too */
    for (size_t i = 0; i < s->count * width; i++)
        s->gradients[i] = kl_rng_below(rng, 8) ? (float)(kl_rng_unit(rng) - 0.5) : -0.0F;
}

/* Sums the key's gradients in the order given, and returns how many there were. */
static uint32_t naive_sum(const sample *s, uint64_t key, uint32_t width, float *sum) {
    uint32_t seen = 0;
    for (size_t i = 0; i < s->count; i++) {
        if (s->keys[i] != key) continue;
        const float *row = s->gradients + i * width;
        for (size_t k = 0; k < width; k++) sum[k] = seen ? sum[k] + row[k] : row[k];
        seen++;
    }
    return seen;
}

static void check_distinct(kl_distinct *distinct, const uint64_t *keys, size_t count) {
    kl_error err;
    assert_ok(kl_distinct_find(distinct, keys, count, &err));
    for (size_t i = 1; i < distinct->count; i++)
        assert_true(kl_mix(distinct->keys[i - 1]) < kl_mix(distinct->keys[i]));
    for (size_t i = 0; i < count; i++) assert_int_equal(distinct->keys[distinct->position[i]], keys[i]);
    assert_true(kl_distinct_is_of(distinct, keys, count));
    assert_false(count && kl_distinct_is_of(distinct, keys, count - 1));
}

static void check_sum(const kl_rows *sum, const sample *a, const sample *b, uint32_t width) {
    size_t total = 0;
    for (uint32_t shard = 0; shard < KL_SHARDS; shard++) {
        kl_rows view = kl_rows_shard(sum, width, shard);
        assert_true(kl_rows_valid(view.keys, view.count, shard));
        for (size_t i = 0; i < view.count; i++) {
            float want[WIDEST] = {0}, other[WIDEST] = {0};
            uint32_t in_a = naive_sum(a, view.keys[i], width, want),
                     in_b = naive_sum(b, view.keys[i], width, other);
            for (size_t k = 0; in_b && k < width; k++) want[k] = in_a ? want[k] + other[k] : other[k];
            assert_true(view.seen[i] > 0);
            assert_int_equal(view.seen[i], in_a + in_b);
            assert_memory_equal(view.gradients + i * width, want, width * sizeof(float));
            total += view.seen[i];
        }
        kl_rows_free(&view);
    }
    assert_int_equal(total, a->count + b->count);
}

/* The same three sets serve every width in turn. */
static void test_gathering_and_adding_equal_naive_sums(void **state) {
    (void)state;
    static sample samples[2];
    kl_rows rows[2] = {0}, sum = {0};
    kl_distinct distinct = {0};
    kl_error err;
    for (uint64_t seed = 0; seed < 200; seed++) {
        kl_rng rng = {seed};
        uint32_t width = 1 + seed % WIDEST;
        uint64_t key_count = (uint64_t)1 << kl_rng_below(&rng, 14);
        for (size_t i = 0; i < 2; i++) {
            draw(&rng, &samples[i], width, key_count);
            check_distinct(&distinct, samples[i].keys, samples[i].count);
            assert_ok(kl_rows_gather(&rows[i], &distinct, samples[i].gradients, width, &err));
        }
        assert_ok(kl_rows_add(&sum, &rows[0], &rows[1], width, &err));
        check_sum(&sum, &samples[0], &samples[1], width);
    }
    kl_rows_free(&rows[0]);
    kl_rows_free(&rows[1]);
    kl_rows_free(&sum);
    kl_distinct_free(&distinct);
}

/* A slot's rows are summed at once if their keys were just looked up, and listed otherwise. */
static void test_rows_add_alike_whatever_was_looked_up(void **state) {
    (void)state;
    static sample all;
    kl_spec_table table = {0};
    kl_spec spec = {.tables = {&table, 1}};
    kl_gradient gradient;
    kl_distinct known = {0};
    kl_error err;
    assert_ok(kl_gradient_init(&gradient, &spec, NULL, &err));
    for (uint64_t seed = 0; seed < 100; seed++) {
        kl_rng rng = {seed};
        uint32_t width = table.declared.width = 1 + seed % WIDEST;
        draw(&rng, &all, width, 50);
        size_t cuts[] = {0, seed % 3 ? all.count / 3 : all.count, seed % 3 ? all.count / 2 : all.count,
                         all.count};
        kl_gradient_reset(&gradient);
        for (size_t i = 0; i + 1 < KL_COUNT(cuts); i++) {
            size_t count = cuts[i + 1] - cuts[i], shift = cuts[i] && kl_rng_below(&rng, 2);
            assert_ok(kl_distinct_find(&known, all.keys + cuts[i] - shift, seed % 5 ? count : 0, &err));
            assert_ok(kl_gradient_add_rows(&gradient, 0, all.keys + cuts[i], count,
                                           all.gradients + cuts[i] * width, &known, &err));
        }
        const kl_sum *total;
        assert_ok(kl_gradient_add_slot(&gradient, NULL, NULL, 1, 1, true, &err));
        assert_ok(kl_gradient_total(&gradient, &total, &err));
        check_sum(total->tables, &all, &(sample){0}, width);
    }
    assert_ok(kl_distinct_find(&known, (uint64_t[]){1, 2, 1}, 3, &err));
    assert_false(kl_distinct_is_of(&known, (uint64_t[]){1, 2, 2}, 3));
    kl_distinct_free(&known);
    kl_gradient_free(&gradient);
}

static void test_keys_whose_hashes_crowd_together_are_sorted(void **state) {
    (void)state;
    uint64_t keys[100];
    size_t count = 0;
    for (uint64_t key = 0; count < KL_COUNT(keys); key++)
        if (kl_mix(key) >> 52 == (count ? 0 : 4095)) keys[count++] = key;
    kl_distinct distinct = {0};
    check_distinct(&distinct, keys, count);
    assert_int_equal(distinct.count, count);
    check_distinct(&distinct, keys + 1, count - 1);

    uint64_t *sorted = distinct.keys;
    assert_true(kl_rows_valid(sorted, 3, 0));
    assert_false(kl_rows_valid(sorted, 3, 1));
    assert_false(kl_rows_valid((uint64_t[]){sorted[0], sorted[0]}, 2, 0));
    assert_false(kl_rows_valid((uint64_t[]){sorted[1], sorted[0]}, 2, 0));
    assert_false(kl_rows_valid((uint64_t[]){sorted[0], keys[0]}, 2, 0));

    kl_error err;
    assert_int_equal(kl_distinct_find(&distinct, keys, ((size_t)1 << 31) + 1, &err), KL_EINVAL);
    kl_distinct_free(&distinct);
}

static void test_counts_saturate(void **state) {
    (void)state;
    kl_rows a = {
        .count = 1, .keys = &(uint64_t){7}, .seen = &(uint32_t){UINT32_MAX - 1}, .gradients = &(float){1}};
    kl_rows sum = a; /* a view, whose arrays must be left alone */
    kl_error err;
    assert_ok(kl_rows_add(&sum, &a, &a, 1, &err));
    assert_int_equal(sum.seen[0], UINT32_MAX);
    assert_true(sum.gradients[0] == 2 && a.gradients[0] == 1);
    kl_rows_free(&sum);
}

static void test_initial_rows_are_uniform_and_independent(void **state) {
    (void)state;
    enum { KEYS = 40000 };
    uint64_t seed = kl_rows_seed(1, "users");
    assert_true(seed != kl_rows_seed(2, "users") && seed != kl_rows_seed(1, "items"));
    double mean = 0, square = 0, across_columns = 0, across_keys = 0, previous = 0;
    for (uint64_t key = 0; key < KEYS; key++) {
        float row[2];
        kl_rows_initial(seed, 0.5F, key, 2, row);
        assert_true(fabsf(row[0]) < 0.5F && fabsf(row[1]) < 0.5F);
        mean += ((double)row[0] + row[1]) / (2 * KEYS);
        square += (double)row[1] * row[1] / KEYS;
        across_columns += (double)row[0] * row[1] / KEYS;
        across_keys += row[0] * previous / KEYS;
        previous = row[0];
    }
    assert_true(fabs(mean) < 0.005 && fabs(square - 1.0 / 12) < 0.002);
    assert_true(fabs(across_columns) < 0.002 && fabs(across_keys) < 0.002);
}

/* Saved models depend on these values for the keys that they never saw. */
static void test_initial_rows_never_change(void **state) {
    (void)state;
    float row[3];
    kl_rows_initial(1, 1, 2, 3, row);
    assert_memory_equal(row, ((float[]){14788529 * 0x1p-24F, -602041 * 0x1p-24F, 43439 * 0x1p-24F}),
                        sizeof row);
    kl_rows_initial(1, 0, 2, 3, row);
    assert_memory_equal(row, ((float[]){0, 0, 0}), sizeof row);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gathering_and_adding_equal_naive_sums),
        cmocka_unit_test(test_rows_add_alike_whatever_was_looked_up),
        cmocka_unit_test(test_keys_whose_hashes_crowd_together_are_sorted),
        cmocka_unit_test(test_counts_saturate),
        cmocka_unit_test(test_initial_rows_are_uniform_and_independent),
        cmocka_unit_test(test_initial_rows_never_change),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
