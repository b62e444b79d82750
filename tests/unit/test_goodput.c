#include "support/check.h"

#include <math.h>
#include <string.h>

#include "autoscale/goodput.h"
#include "base/hash.h"
#include "job/batch_schedule.h"
#include "job/sampler.h"

static void test_an_update_has_the_records_of_its_steps(void **state) {
    (void)state;
    kl_rng rng = {1};
    kl_error err;
    for (int round = 0; round < 300; round++) {
        kl_job job = {.records = 1 + kl_rng_below(&rng, 200), .epochs = 2, .seed = kl_rng_next(&rng)};
        job.batch_size = 2 + (uint32_t)kl_rng_below(&rng, 20);
        job.slots = 2 + (uint32_t)kl_rng_below(&rng, job.batch_size - 1);
        job.max_batch_size = 2 * job.batch_size + (uint32_t)kl_rng_below(&rng, 250);
        assert_ok(kl_sampler_settle(&job, &err));
        uint32_t seen[200] = {0};
        for (uint64_t step = 1, stride; step <= kl_sampler_steps(&job); step += stride) {
            uint32_t asked = 1 + (uint32_t)kl_rng_below(&rng, 12), records = 0;
            stride = kl_sampler_stride(&job, step, asked);
            for (uint32_t slot = 0; slot < job.slots; slot++) {
                uint64_t together[200], apart[200], count = 0;
                kl_task task = kl_sampler_task(&job, step, asked, slot);
                kl_sampler_records(&job, step, asked, slot, together);
                for (uint64_t s = step; s < step + stride; s++) {
                    kl_sampler_records(&job, s, 1, slot, apart + count);
                    count += kl_sampler_place(&job, s, 1, slot).count;
                }
                assert_int_equal(task.count, count);
                assert_memory_equal(together, apart, count * sizeof *apart);
                for (uint32_t i = 0; i < count; i++) assert_int_equal(seen[together[i]]++, task.epoch);
                records += task.count;
            }
            assert_int_equal(records, kl_sampler_place(&job, step, asked, 0).step_records);
            assert_true(records <= job.max_batch_size);
        }
        for (uint64_t r = 0; r < job.records; r++) assert_int_equal(seen[r], 2);
    }
}

static const kl_job growing = {.records = 32000, .batch_size = 32, .epochs = 2, .max_batch_size = 256};

static void test_a_schedule_reads_back_and_cuts_updates(void **state) {
    (void)state;
    kl_batch_schedule strides;
    kl_error err;
    kl_buf text = {0};
    assert_ok(kl_batch_schedule_parse("5:128,7:128,11:64,990:256", &growing, &strides, &err));
    kl_batch_schedule_print(&strides, &growing, &text);
    assert_string_equal((char *)text.data, "1:32,5:128,11:64,990:256");
    kl_buf_free(&text);
    static const uint32_t updates[][2] = {{4, 1}, {5, 4}, {9, 2}, {11, 2}, {990, 8}, {998, 3}, {1001, 8}};
    for (size_t i = 0; i < KL_COUNT(updates); i++)
        assert_int_equal(kl_batch_schedule_update(&strides, &growing, updates[i][0]), updates[i][1]);
}

static void test_bad_schedules_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "pairs"},
        {"5", "pairs"},
        {"5:", "pairs"},
        {"5:64,", "pairs"},
        {"-5:64", "'-5:64'"},
        {"5:64;9:32", "pairs"},
        {"0:64", "step 0"},
        {"9:64,9:96", "rise"},
        {"2001:64", "at most 2000"},
        {"5:48", "size 48"},
        {"5:0", "size 0"},
        {"5:288", "maximum (256)"},
        {"5:4294967360", "size 4294967360"},
    };
    kl_batch_schedule strides;
    kl_error err;
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        if (kl_batch_schedule_parse(cases[i][0], &growing, &strides, &err) != KL_EINVAL)
            fail_msg("'%s' passed", cases[i][0]);
        assert_contains(err.text, cases[i][1]);
    }
    kl_buf text = {0};
    for (int i = 0; i <= KL_MOST_STRIDES; i++) kl_buf_printf(&text, ",%d:%d", i + 1, i % 2 ? 32 : 64);
    assert_int_equal(kl_batch_schedule_parse((char *)text.data + 1, &growing, &strides, &err), KL_EINVAL);
    assert_contains(err.text, "over 256 changes");
    kl_buf_free(&text);
}

/* An update takes 9 ms and 1 ms for each step's records, so goodput peaks at a stride of 3 times the root of
 * the noise. */
static void test_the_stride_settles_near_the_best_goodput(void **state) {
    (void)state;
    static const struct {
        double noise;
        uint32_t most, low, high;
    } cases[] = {{0, 64, 1, 1}, {4, 64, 3, 8}, {100, 64, 16, 50}, {100, 6, 6, 6}};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_goodput model = {.throughput.slots = 2, .noise = cases[i].noise, .most_stride = cases[i].most};
        uint32_t stride = 1;
        for (int round = 0; round < 20; round++) {
            double slot_s = 0.001 * (1 + stride);
            kl_throughput_add(&model.throughput, (kl_timing){2, stride, slot_s, slot_s + 0.008});
            uint32_t next = kl_goodput_stride(&model, 2, stride);
            assert_true(round < 10 ? next <= 2 * stride : next == stride);
            stride = next;
        }
        assert_in_range(stride, cases[i].low, cases[i].high);
    }
}

static void test_the_workers_settle_on_the_count_that_helps(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t slots, cores, least, most;
        double push_s; /* of each worker, one after the other */
        uint32_t want;
    } cases[] = {
        {"up to the slots", 8, 64, 1, 32, 0, 8},       {"up to the maximum", 16, 64, 1, 4, 0, 4},
        {"up to the cores", 16, 4, 1, 32, 0, 4},       {"not on one core", 16, 1, 1, 32, 0, 1},
        {"not on a slow link", 16, 64, 1, 32, 0.2, 1}, {"never below the minimum", 16, 1, 2, 32, 0, 2},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_goodput model = {.throughput.slots = cases[i].slots};
        kl_sizer sizer = {.least = cases[i].least, .most = cases[i].most};
        kl_rng rng = {i};
        uint32_t workers = sizer.least, windows = 14400, right = 0, changes = 0; /* an hour */
        for (uint32_t window = 0; window < windows; window++) {
            double slot_s = 0.01 * fmax((double)workers / cases[i].cores, 1) * (1 + 0.1 * kl_rng_unit(&rng));
            double update_s = ceil((double)cases[i].slots / workers) * slot_s + cases[i].push_s * workers;
            kl_throughput_add(&model.throughput, (kl_timing){workers, 1, slot_s, update_s});
            uint32_t next = kl_sizer_advise(&sizer, &model, workers, 0.25);
            assert_in_range(next, sizer.least, sizer.most);
            right += workers == cases[i].want;
            changes += next != workers;
            workers = next;
        }
        if (right < windows / 100 * 99 || changes > 24)
            fail_msg("%s: right in %u windows, with %u changes and %u workers at the end", cases[i].name,
                     right, changes, workers);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_update_has_the_records_of_its_steps),
        cmocka_unit_test(test_a_schedule_reads_back_and_cuts_updates),
        cmocka_unit_test(test_bad_schedules_are_refused),
        cmocka_unit_test(test_the_stride_settles_near_the_best_goodput),
        cmocka_unit_test(test_the_workers_settle_on_the_count_that_helps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
