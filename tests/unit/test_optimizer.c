/* Optimizer settings and learning-rate schedules. */
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "job/optimizer_settings.h"
#include "support/check.h"

static void test_bad_settings_are_named(void **state) {
    (void)state;
    static const struct {
        kl_optimizer optimizer;
        const char *says;
    } cases[] = {
        {{(kl_optimizer_kind)7, .lr = 1}, "kind"},
        {{KL_SGD, .lr = -1}, "lr"},
        {{KL_SGD, .lr = NAN}, "lr"},
        {{KL_SGD, .lr = 1e39}, "lr"},
        {{KL_SGD, .beta1 = 0.9}, "sgd has no beta1"},
        {{KL_SGD, .nesterov = true}, "nesterov"},
        {{KL_SGD, .momentum = 0.9, .dampening = 0.1, .nesterov = true}, "nesterov"},
        {{KL_SGD, .dampening = 0.1}, "dampening"},
        {{KL_ADAM, .eps = 1e-8, .beta2 = 1}, "beta2"},
        {{KL_ADAM, .eps = 1e-8, .momentum = 0.9}, "adam has no momentum"},
        {{KL_ADAM, .eps = 0}, "eps"},
        {{KL_ADAGRAD, .eps = 0}, "eps"},
        {{KL_ADAGRAD, .eps = 1e-8, .amsgrad = true}, "amsgrad"},
        {{KL_RMSPROP, .eps = 1e-8, .rho = 1.5}, "rho"},
        {{KL_FTRL, .weight_decay = 0.1}, "weight_decay"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        assert_int_equal(kl_optimizer_check(&cases[i].optimizer, &err), KL_EINVAL);
        assert_contains(err.text, cases[i].says);
    }
}

static bool same(const kl_optimizer *a, const kl_optimizer *b) {
    return a->kind == b->kind && a->lr == b->lr && a->weight_decay == b->weight_decay &&
           a->momentum == b->momentum && a->dampening == b->dampening && a->beta1 == b->beta1 &&
           a->beta2 == b->beta2 && a->rho == b->rho && a->eps == b->eps && a->lr_decay == b->lr_decay &&
           a->initial_accumulator == b->initial_accumulator && a->l1 == b->l1 && a->l2 == b->l2 &&
           a->nesterov == b->nesterov && a->amsgrad == b->amsgrad && a->centered == b->centered &&
           a->maximize == b->maximize;
}

static kl_code parse(const char *text, kl_optimizer *out, kl_error *err) {
    json_t *json = json_loads(text, 0, NULL);
    assert_non_null(json);
    kl_code rc = kl_optimizer_from_json(json, out, err);
    json_decref(json);
    return rc;
}

static void check_round_trips(const kl_optimizer *optimizer) {
    kl_error err;
    kl_optimizer back = {0};
    json_t *json = kl_optimizer_to_json(optimizer);
    char *text = json_dumps(json, 0);
    assert_ok(parse(text, &back, &err));
    assert_true(same(optimizer, &back));
    free(text);
    json_decref(json);

    kl_buf buf = {0};
    kl_optimizer_write(&buf, optimizer);
    for (size_t size = 0; size <= buf.size; size++) {
        kl_reader in = {.at = buf.data, .left = size};
        back = kl_optimizer_read(&in);
        assert_int_equal(in.failed, size < buf.size);
    }
    assert_true(same(optimizer, &back));
    for (size_t at = 0; at <= 8; at += 8) { /* the kind, and the sign of lr */
        buf.data[at] ^= 0x80;
        kl_reader in = {.at = buf.data, .left = buf.size};
        kl_optimizer_read(&in);
        assert_true(in.failed);
        buf.data[at] ^= 0x80;
    }
    kl_buf_free(&buf);
}

static void test_settings_survive_json_and_bytes(void **state) {
    (void)state;
    static const kl_optimizer cases[] = {
        {KL_SGD, .lr = 1.0 / 3, .momentum = 0.9, .dampening = 0.1, .weight_decay = 1e-300, .maximize = true},
        {KL_SGD, .lr = 1, .momentum = 0.9, .nesterov = true},
        {KL_ADAGRAD, .lr = 0.1, .lr_decay = 0.2, .initial_accumulator = 0.3},
        {KL_ADAMW, .lr = 0.1, .beta1 = 0.2, .beta2 = 0.3, .eps = 0.4, .amsgrad = true},
        {KL_RMSPROP, .lr = 0.1, .rho = 0.2, .eps = 0.3, .momentum = 0.4, .centered = true},
        {KL_FTRL, .lr = 0.1, .eps = 1, .l1 = 2, .l2 = 3, .initial_accumulator = 4},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) check_round_trips(&cases[i]);
    for (int kind = KL_SGD; kind <= KL_FTRL; kind++) {
        kl_optimizer optimizer = kl_optimizer_defaults((kl_optimizer_kind)kind);
        check_round_trips(&optimizer);
    }
}

static void test_bad_json_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"[]", "kind"},
        {"{\"kind\": \"lion\"}", "kind"},
        {"{\"kind\": \"sgd\", \"rate\": 1}", "rate"},
        {"{\"kind\": \"sgd\", \"lr\": \"1\"}", "lr must be a number"},
        {"{\"kind\": \"sgd\", \"maximize\": 1}", "maximize must be true or false"},
        {"{\"kind\": \"sgd\", \"l1\": 1}", "sgd has no l1"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        kl_optimizer optimizer;
        assert_int_equal(parse(cases[i][0], &optimizer, &err), KL_EINVAL);
        assert_contains(err.text, cases[i][1]);
    }
}

static void test_schedules(void **state) {
    (void)state;
    const kl_schedule linear = {KL_LINEAR, 10, 0.25}, cosine = {KL_COSINE, 10, 0.25};
    for (uint64_t step = 1; step <= 1011; step++) {
        double done = ((double)step - 11) / 1000, warm = (double)step / 10;
        assert_true(kl_schedule_factor(&(kl_schedule){0}, step, 1010) == 1);
        assert_true(kl_schedule_factor(&(kl_schedule){.warmup_steps = 10}, step, 1010) == fmin(warm, 1));
        double want = step <= 10 ? warm : 1 - 0.75 * done;
        assert_true(fabs(kl_schedule_factor(&linear, step, 1010) - want) < 1e-15);
        want = step <= 10 ? warm : 0.25 + 0.75 * (1 + cos(M_PI * done)) / 2;
        assert_true(fabs(kl_schedule_factor(&cosine, step, 1010) - want) < 1e-15);
    }
    assert_true(kl_schedule_factor(&cosine, 5, 5) == 0.5);
    assert_true(kl_schedule_factor(&(kl_schedule){.kind = KL_LINEAR}, 1, 1) == 1);

    kl_error err;
    assert_ok(kl_schedule_check(&cosine, &err));
    assert_ok(kl_schedule_check(&(kl_schedule){0}, &err));
    const kl_schedule bad[] = {
        {(kl_schedule_kind)3, 0, 0}, {KL_LINEAR, 0, -1}, {KL_COSINE, 0, NAN}, {KL_CONSTANT, 0, 0.5}};
    for (size_t i = 0; i < KL_COUNT(bad); i++) assert_int_equal(kl_schedule_check(&bad[i], &err), KL_EINVAL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_bad_settings_are_named),
        cmocka_unit_test(test_settings_survive_json_and_bytes),
        cmocka_unit_test(test_bad_json_is_named),
        cmocka_unit_test(test_schedules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
