/* Leasing a step: shares, losses, stragglers, poison slots, async lanes and verification. */
#include "support/check.h"

#include "master/committer.h"
#include "master/load_balance.h"
#include "master/verify.h"
#include "support/master_fixture.h"

static void assert_lease(const fixture_message *sent, const kl_member *to, uint32_t first, uint32_t count) {
    assert_int_equal(sent->message.type, KL_LEASE);
    assert_ptr_equal(sent->to, to);
    assert_int_equal(sent->message.lease.attempt.first, first);
    assert_int_equal(sent->message.lease.attempt.count, count);
}

static void test_shares_are_leased_as_nodes_of_the_slot_tree(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 8});
    kl_member *a = fixture_join(f, KL_WORKER), *b = fixture_join(f, KL_WORKER),
              *c = fixture_join(f, KL_WORKER);
    fixture_begin_step(f);
    assert_int_equal(f->sent_count, 5);
    assert_lease(&f->sent[0], a, 0, 2);
    assert_lease(&f->sent[1], a, 2, 1);
    assert_lease(&f->sent[2], b, 3, 1);
    assert_lease(&f->sent[3], b, 4, 2);
    assert_lease(&f->sent[4], c, 6, 2);
    for (size_t i = 0; i < 5; i++) {
        assert_false(kl_scheduler_is_covered(&f->scheduler));
        assert_true(fixture_finish(f, &f->sent[i]));
    }
    assert_true(kl_scheduler_is_covered(&f->scheduler));
    fixture_close(f);
}

static void test_a_lost_workers_slots_are_leased_one_at_a_time(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 4});
    kl_member *a = fixture_join(f, KL_WORKER), *b = fixture_join(f, KL_WORKER);
    fixture_begin_step(f);
    fixture_finish(f, &f->sent[0]);
    fixture_kill(f, b);
    for (uint32_t slot = 2; slot < 4; slot++) {
        kl_scheduler_lease(&f->scheduler);
        assert_int_equal(f->sent_count, slot + 1);
        assert_lease(&f->sent[slot], a, slot, 1);
        fixture_finish(f, &f->sent[slot]);
    }
    assert_true(kl_scheduler_is_covered(&f->scheduler));
    fixture_close(f);
}

static void test_a_step_that_begins_again_with_suspects_is_committed_in_slot_order(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 4});
    kl_member *a = fixture_join(f, KL_WORKER), *b = fixture_join(f, KL_WORKER);
    fixture_begin_step(f);
    fixture_finish(f, &f->sent[0]);
    fixture_kill(f, b);
    kl_scheduler_cancel(&f->scheduler);
    kl_member *c = fixture_join(f, KL_WORKER), *d = fixture_join(f, KL_WORKER);
    f->sent_count = 0;
    fixture_begin_step(f);
    assert_int_equal(f->sent_count, 3);
    assert_lease(&f->sent[0], d, 2, 1);
    assert_lease(&f->sent[1], c, 3, 1);
    assert_lease(&f->sent[2], a, 0, 2);
    for (size_t i = 0; i < 3; i++) assert_true(fixture_finish(f, &f->sent[i]));

    kl_committer committer = {.ctx = &f->ctx, .batch = &(kl_adaptive_batch){.ctx = &f->ctx}};
    assert_true(kl_committer_commit(&committer, 0, false));
    assert_int_equal(committer.commit.attempts.count, 3);
    for (uint32_t i = 0; i < 3; i++) assert_int_equal(committer.commit.attempts.at[i].first, i ? i + 1 : 0);
    kl_committer_free(&committer);
    fixture_close(f);
}

static void test_only_the_first_of_two_attempts_at_a_late_slot_counts(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 2});
    kl_member *a = fixture_join(f, KL_WORKER);
    fixture_join(f, KL_WORKER);
    fixture_begin_step(f);
    f->io.now_us += 1000;
    fixture_finish(f, &f->sent[0]);
    f->io.now_us = 1 + kl_slots_patience_us(f->ctx.step, 1) - 1;
    for (size_t leases = 2; leases <= 3; leases++, f->io.now_us++) {
        kl_scheduler_find_stragglers(&f->scheduler);
        kl_scheduler_lease(&f->scheduler);
        assert_int_equal(f->sent_count, leases);
    }
    assert_lease(&f->sent[2], a, 1, 1);
    assert_true(fixture_finish(f, &f->sent[1]));
    assert_false(fixture_finish(f, &f->sent[2]));
    assert_true(kl_scheduler_is_covered(&f->scheduler));
    fixture_close(f);
}

static void test_a_server_is_blamed_only_once_every_worker_has_failed(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 2});
    kl_member *workers[] = {fixture_join(f, KL_WORKER), fixture_join(f, KL_WORKER)};
    kl_member *server = fixture_join(f, KL_PSERVER);
    server->position = 0;
    fixture_begin_step(f);
    for (size_t w = 0; w < 2; w++) {
        kl_message failed = {KL_FAILED, f->generation,
                             .failed = {f->sent[w].message.lease.attempt.number, server->id}};
        assert_true(kl_scheduler_on_answer(workers[w]));
        assert_ptr_equal(kl_scheduler_on_failed(&f->scheduler, workers[w], &failed), w ? server : NULL);
    }
    fixture_close(f);
}

static void test_a_slot_is_poison_after_three_crashes_but_not_three_kills(void **state) {
    (void)state;
    for (int crashes = 0; crashes < 2; crashes++) {
        master_fixture *f = fixture_open((kl_job){.slots = 1});
        fixture_begin_step(f);
        for (int death = 0; death < 3; death++) {
            assert_int_equal(f->ctx.failure.code, KL_OK);
            kl_member *worker = fixture_join(f, KL_WORKER);
            uint64_t launch = worker->launch;
            kl_scheduler_lease(&f->scheduler);
            f->io.now_us += 1000;
            fixture_kill(f, worker);
            if (crashes) kl_poison_on_crash(&f->poison, launch);
        }
        assert_int_equal(f->ctx.control.record.poison.step, crashes);
        if (crashes) assert_contains(f->ctx.failure.text, "slot 0 of step 1 (epoch 1) crashed 3 workers");
        assert_int_equal(f->ctx.failure.code, crashes ? KL_EFAILED : KL_OK);
        fixture_close(f);
    }
}

static void test_the_loss_of_an_idle_worker_ends_a_slots_trial(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 1});
    fixture_begin_step(f);
    for (int death = 0; death < 3; death++) {
        kl_member *worker = fixture_join(f, KL_WORKER);
        kl_scheduler_lease(&f->scheduler);
        f->io.now_us += 1000;
        fixture_kill(f, worker);
    }
    kl_member *idle = fixture_join(f, KL_WORKER);
    kl_scheduler_lease(&f->scheduler);
    assert_int_equal(f->sent_count, 3);
    fixture_kill(f, idle);
    fixture_join(f, KL_WORKER);
    kl_scheduler_lease(&f->scheduler);
    assert_int_equal(f->sent_count, 4);
    fixture_close(f);
}

static void test_async_leases_no_more_lanes_than_the_staleness_allows(void **state) {
    (void)state;
    for (int32_t staleness = 0; staleness < 5; staleness++) {
        master_fixture *f = fixture_open((kl_job){.slots = 4, .async = true, .staleness = staleness});
        for (int w = 0; w < 4; w++) fixture_join(f, KL_WORKER);
        fixture_begin_step(f);
        assert_int_equal(f->sent_count, KL_MIN(staleness + 1, 4));
        fixture_finish(f, &f->sent[0]);
        assert_true(kl_scheduler_is_covered(&f->scheduler));
        fixture_close(f);
    }
}

static void test_shares_follow_speed(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t second_slot_us;
        uint32_t leases, want[2];
    } cases[] = {
        {"equal speeds", 10000, KL_RECENT, {4, 4}},
        {"a little slower is ignored", 14000, KL_RECENT, {4, 4}},
        {"three times slower", 30000, KL_RECENT, {6, 2}},
        {"three times slower, on too little evidence", 30000, 3, {4, 4}},
        {"far slower gets nothing", 500000, 3, {8, 0}},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_member first = {0}, second = {0}, *workers[] = {&first, &second};
        for (uint32_t lease = 0; lease < cases[i].leases; lease++) {
            kl_load_note_times(&first, 1, (kl_times){.compute = 10000});
            kl_load_note_times(&second, 1, (kl_times){.compute = cases[i].second_slot_us});
        }
        uint32_t shares[8] = {0};
        if (kl_load_balance(workers, 2, 8, true, 1, shares) < 2) shares[1] = 0;
        if (shares[0] != cases[i].want[0] || shares[1] != cases[i].want[1])
            fail_msg("%s: got %u and %u", cases[i].name, shares[0], shares[1]);
    }
}

static void test_a_third_worker_decides_between_two_digests(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t digests[3], faulty;
        bool confirmed, fails;
    } cases[] = {
        {"two agree", {5, 5}, .confirmed = true},
        {"the first is wrong", {6, 5, 5}, .faulty = 1},
        {"the second is wrong", {5, 6, 5}, .faulty = 2},
        {"all differ", {5, 6, 7}, .fails = true},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        master_fixture *f = fixture_open((kl_job){.slots = 1});
        kl_verifier verifier = {.ctx = &f->ctx, .scheduler = &f->scheduler};
        kl_member *workers[] = {fixture_join(f, KL_WORKER), fixture_join(f, KL_WORKER),
                                fixture_join(f, KL_WORKER)};
        fixture_begin_step(f);
        fixture_finish(f, &f->sent[0]);
        kl_verifier_add(&verifier, workers[0], f->sent[0].message.lease.attempt, cases[i].digests[0]);
        uint64_t faulty = 0;
        for (size_t w = 1; w < 3 && cases[i].digests[w]; w++) {
            assert_false(kl_verifier_lease(&verifier));
            assert_lease(&f->sent[w], workers[w], 0, 1);
            assert_int_equal(f->sent[w].message.lease.proof, KL_ONLY_DIGEST);
            faulty =
                kl_verifier_vote(&verifier, kl_verifier_find(&verifier, workers[w]), cases[i].digests[w]);
        }
        if (faulty != cases[i].faulty || verifier.checks.at[0].confirmed != cases[i].confirmed ||
            !!f->ctx.failure.code != cases[i].fails ||
            kl_controller_is_faulty(&f->ctx.control, faulty) != !!faulty)
            fail_msg("%s: worker %u was found faulty", cases[i].name, (unsigned)faulty);
        kl_verifier_free(&verifier);
        fixture_close(f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shares_are_leased_as_nodes_of_the_slot_tree),
        cmocka_unit_test(test_a_lost_workers_slots_are_leased_one_at_a_time),
        cmocka_unit_test(test_a_step_that_begins_again_with_suspects_is_committed_in_slot_order),
        cmocka_unit_test(test_only_the_first_of_two_attempts_at_a_late_slot_counts),
        cmocka_unit_test(test_a_server_is_blamed_only_once_every_worker_has_failed),
        cmocka_unit_test(test_a_slot_is_poison_after_three_crashes_but_not_three_kills),
        cmocka_unit_test(test_the_loss_of_an_idle_worker_ends_a_slots_trial),
        cmocka_unit_test(test_async_leases_no_more_lanes_than_the_staleness_allows),
        cmocka_unit_test(test_shares_follow_speed),
        cmocka_unit_test(test_a_third_worker_decides_between_two_digests),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
