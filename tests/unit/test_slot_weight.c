#include <math.h>

#include "job/slot_weight.h"
#include "support/check.h"

enum { SLOTS = 3 };

/* Each slot's gradient is its loss, so the step's gradient must come out as the step's loss. */
static void test_slots_add_up_to_the_whole_batch(void **state) {
    (void)state;
    static const double losses[SLOTS] = {1, 2, 4};
    static const struct {
        const char *name;
        double weights[SLOTS], loss;
    } cases[] = {
        {"by records", {4, 3, 3}, 2.2},
        {"by labels", {100, 0, 300}, 3.25},
        {"by small class weights", {1e-9, 1e-9, 2e-9}, 2.75},
        {"sums", {KL_LOSS_IS_SUM, KL_LOSS_IS_SUM, KL_LOSS_IS_SUM}, 7},
        {"sums with a skipped slot", {KL_LOSS_IS_SUM, 0, KL_LOSS_IS_SUM}, 5},
    };
    const kl_job job = {.records = 10, .batch_size = 10, .slots = SLOTS, .epochs = 1};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_slot_totals totals = {0};
        double gradient = 0;
        for (uint32_t s = 0; s < SLOTS; s++) {
            kl_place place = kl_sampler_place(&job, 1, 1, s);
            double weight = cases[i].weights[s];
            gradient += kl_slot_factor(&job, place, weight) * losses[s];
            kl_slot_totals_add(&totals, place.count, weight, weight ? losses[s] : NAN);
        }
        gradient *= kl_slot_totals_scale(&totals, &job, job.batch_size);
        double loss = kl_slot_totals_loss(&totals);
        if (!(fabs(gradient - cases[i].loss) < 1e-6 && fabs(loss - cases[i].loss) < 1e-12))
            fail_msg("%s: the gradient is %g, and the loss %g", cases[i].name, gradient, loss);
    }
}

static void test_an_only_slot_is_not_scaled(void **state) {
    (void)state;
    const kl_job job = {.records = 10, .batch_size = 10, .slots = 1, .epochs = 1};
    kl_slot_totals totals = {0};
    kl_slot_totals_add(&totals, 10, 0.3, 1);
    assert_true(kl_slot_factor(&job, kl_sampler_place(&job, 1, 1, 0), 0.3) == 1);
    assert_true(kl_slot_totals_scale(&totals, &job, 10) == 1);
}

static void test_a_step_with_no_weight_has_no_loss(void **state) {
    (void)state;
    kl_slot_totals totals = {0};
    kl_slot_totals_add(&totals, 5, 0, 1);
    assert_true(isnan(kl_slot_totals_loss(&totals)));
    assert_true(kl_slot_totals_scale(&totals, &(kl_job){.slots = 2}, 10) == 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_slots_add_up_to_the_whole_batch),
        cmocka_unit_test(test_an_only_slot_is_not_scaled),
        cmocka_unit_test(test_a_step_with_no_weight_has_no_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
