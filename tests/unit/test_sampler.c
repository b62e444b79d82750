#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "job/sampler.h"
#include "support/check.h"

enum { MAX_RECORDS = 3000 };

#define expect(job, condition)                                                                               \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            fail_msg("%s, with %lu records, batch %u, %u slots", #condition, (unsigned long)(job)->records,  \
                     (job)->batch_size, (job)->slots);                                                       \
    } while (0)

static kl_job settled(uint64_t records, uint32_t batch_size, uint32_t slots) {
    kl_error err;
    kl_job job = {.records = records, .batch_size = batch_size, .slots = slots, .epochs = 2, .seed = records};
    assert_ok(kl_sampler_settle(&job, &err));
    return job;
}

/* All small jobs, then larger ones at random. */
static void for_many_jobs(void (*check)(const kl_job *)) {
    kl_rng rng = {1};
    for (uint32_t records = 1; records <= 40; records++) {
        for (uint32_t batch_size = 1; batch_size <= 12; batch_size++) {
            for (uint32_t slots = 1; slots <= batch_size; slots++) {
                kl_job job = settled(records, batch_size, slots);
                check(&job);
            }
        }
    }
    for (int i = 0; i < 300; i++) {
        uint32_t batch_size = 1 + (uint32_t)kl_rng_below(&rng, 600);
        uint32_t slots = 1 + (uint32_t)kl_rng_below(&rng, KL_MIN(batch_size, 40));
        kl_job job = settled(1 + kl_rng_below(&rng, MAX_RECORDS), batch_size, slots);
        check(&job);
    }
}

static void check_records(const kl_job *job) {
    uint8_t seen[MAX_RECORDS] = {0};
    uint64_t indices[MAX_RECORDS];
    for (uint64_t step = 1; step <= kl_sampler_steps(job); step++) {
        for (uint32_t slot = 0; slot < job->slots; slot++) {
            kl_task task = kl_sampler_task(job, step, 1, slot);
            kl_sampler_records(job, step, 1, slot, indices);
            for (uint32_t i = 0; i < task.count; i++)
                expect(job, indices[i] < job->records && seen[indices[i]]++ == task.epoch);
        }
    }
    for (uint64_t i = 0; i < job->records; i++) expect(job, seen[i] == job->epochs);
}

static void check_lanes(const kl_job *job) {
    uint64_t steps = kl_sampler_epoch_steps(job), line = 0;
    for (uint32_t slot = 0; slot < job->slots; slot++) {
        uint64_t offset = 0, lane_records = kl_sampler_place(job, 1, 1, slot).lane_records;
        for (uint64_t step = steps + 1; step <= 2 * steps; step++) {
            kl_place place = kl_sampler_place(job, step, 1, slot);
            expect(job, place.lane_start == line && place.lane_records == lane_records);
            expect(job, place.offset == offset && place.epoch == 1);
            offset += place.count;
        }
        expect(job, offset == lane_records);
        line += lane_records;
    }
    expect(job, line == job->records);
}

static void check_sizes(const kl_job *job) {
    uint64_t steps = kl_sampler_epoch_steps(job);
    for (uint64_t step = 1; step <= steps; step++) {
        uint32_t records = kl_sampler_place(job, step, 1, 0).step_records, sum = 0;
        for (uint32_t slot = 0; slot < job->slots; slot++) {
            kl_place place = kl_sampler_place(job, step, 1, slot);
            expect(job, place.step_records == records && place.count - records / job->slots <= 1);
            sum += place.count;
        }
        expect(job, sum == records && records >= 1 && records <= job->batch_size);
        expect(job, step + 2 > steps || records == job->batch_size);
        expect(job, steps == 1 || records * 2 >= job->batch_size);
    }
}

static void test_each_record_comes_once_an_epoch(void **state) {
    (void)state;
    for_many_jobs(check_records);
}

static void test_lanes_tile_the_line(void **state) {
    (void)state;
    for_many_jobs(check_lanes);
    kl_job huge = settled((uint64_t)1 << 48, 1 << 30, 3);
    check_lanes(&huge);
}

static void test_steps_are_full_and_slots_even(void **state) {
    (void)state;
    for_many_jobs(check_sizes);
}

static void test_epoch_and_seed_change_the_order(void **state) {
    (void)state;
    kl_job job = settled(100, 100, 1), reseeded = job;
    reseeded.seed++;
    uint64_t first[100], next[100];
    kl_sampler_records(&job, 1, 1, 0, first);
    kl_sampler_records(&job, 2, 1, 0, next);
    assert_memory_not_equal(first, next, sizeof first);
    kl_sampler_records(&reseeded, 1, 1, 0, next);
    assert_memory_not_equal(first, next, sizeof first);
    uint32_t seed = (uint32_t)kl_sampler_task(&job, 1, 1, 0).seed; /* PyTorch uses the low half alone */
    assert_int_not_equal(seed, (uint32_t)kl_sampler_task(&job, 2, 1, 0).seed);
    assert_int_not_equal(seed, (uint32_t)kl_sampler_task(&reseeded, 1, 1, 0).seed);
    job.slots = 2;
    assert_int_not_equal(seed, (uint32_t)kl_sampler_task(&job, 1, 1, 1).seed);
}

static void test_default_slots_follow_the_batch_size(void **state) {
    (void)state;
    static const uint32_t cases[][2] = {{1, 1},   {127, 1},  {128, 2},   {255, 2},
                                        {256, 4}, {1023, 8}, {1024, 16}, {1 << 20, 16}};
    for (size_t i = 0; i < KL_COUNT(cases); i++)
        assert_int_equal(settled(10, cases[i][0], 0).slots, cases[i][1]);
}

static void test_the_shorter_of_two_lengths_counts(void **state) {
    (void)state;
    static const struct {
        uint32_t epochs, want_epochs;
        uint64_t max_steps, want_steps;
    } cases[] = {{3, 3, 0, 30},  {0, 1, 1, 1},   {0, 2, 20, 20},         {0, 3, 21, 21},
                 {9, 3, 25, 25}, {2, 2, 25, 20}, {2, 2, UINT64_MAX, 20}, {UINT32_MAX, 1, 5, 5}};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_job job = {
            .records = 95, .batch_size = 10, .epochs = cases[i].epochs, .max_steps = cases[i].max_steps};
        for (int times = 0; times < 2; times++) { /* A stored spec is settled again. */
            assert_int_equal(kl_sampler_settle(&job, &(kl_error){0}), KL_OK);
            assert_int_equal(job.epochs, cases[i].want_epochs);
            assert_int_equal(kl_sampler_steps(&job), cases[i].want_steps);
        }
    }
}

static void test_impossible_jobs_are_refused(void **state) {
    (void)state;
    static const struct {
        kl_job job;
        const char *cause;
    } cases[] = {
        {{.batch_size = 1, .epochs = 1}, "records"},
        {{.records = UINT64_MAX, .batch_size = 1, .epochs = 1}, "records"},
        {{.records = 1, .epochs = 1}, "batch size"},
        {{.records = 1, .batch_size = 1}, "epochs"},
        {{.records = 1, .batch_size = 2, .epochs = 1, .slots = 3}, "slots"},
        {{.records = 1, .batch_size = 4096, .epochs = 1, .slots = KL_MAX_SLOTS + 1}, "slots"},
        {{.records = 1, .batch_size = 1, .epochs = UINT32_MAX}, "steps"},
        {{.records = 1, .batch_size = 1, .max_steps = UINT64_MAX}, "steps"},
        {{.records = 9, .batch_size = 2, .max_steps = (1ULL << 31) + 1, .slots = 2, .async = true}, "steps"},
        {{.records = 1, .batch_size = 1, .epochs = 1, .patience = 1}, "needs a monitor"},
        {{.records = 1, .batch_size = 1, .epochs = 1, .monitor = ""}, "monitor"},
        {{.records = 1, .batch_size = 1, .epochs = 1, .evaluation_slots = KL_MAX_SLOTS + 1}, "evaluation"},
        {{.records = 1, .batch_size = 1, .epochs = 1, .clip_norm = NAN}, "clipping"},
        {{.records = 1, .batch_size = 1, .epochs = 1, .clip_norm = -1}, "clipping"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        kl_job job = cases[i].job;
        assert_int_equal(kl_sampler_settle(&job, &err), KL_EINVAL);
        assert_contains(err.text, cases[i].cause);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_record_comes_once_an_epoch),
        cmocka_unit_test(test_lanes_tile_the_line),
        cmocka_unit_test(test_steps_are_full_and_slots_even),
        cmocka_unit_test(test_epoch_and_seed_change_the_order),
        cmocka_unit_test(test_default_slots_follow_the_batch_size),
        cmocka_unit_test(test_the_shorter_of_two_lengths_counts),
        cmocka_unit_test(test_impossible_jobs_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
