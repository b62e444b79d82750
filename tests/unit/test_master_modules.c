/* The phase table, and the modules that deal with the servers, each alone. */
#include "support/check.h"

#include <string.h>

#include "master/checkpointer.h"
#include "master/committer.h"
#include "master/phase.h"
#include "master/rebalance.h"
#include "master/recovery.h"
#include "support/master_fixture.h"

static void test_the_phase_table(void **state) {
    (void)state;
    for (kl_phase from = KL_GATHERING; from <= KL_OVER; from++) {
        assert_int_equal(kl_phase_may_follow(from, KL_GATHERING), from != KL_OVER);
        assert_int_equal(kl_phase_may_follow(from, KL_OVER), from != KL_OVER);
        assert_int_equal(kl_phase_may_follow(from, KL_EXPORTING), from == KL_AWAITING_CHECKPOINT);
        assert_int_equal(kl_phase_may_follow(from, KL_LEASING),
                         from == KL_BETWEEN_STEPS || from == KL_UPDATING || from == KL_COMMITTING);
        if (kl_phase_is_recovering(from))
            assert_int_equal(kl_phase_may_follow(from, KL_BETWEEN_STEPS), from == KL_INSTALLING);
    }
}

/* Makes the fixture's map that of so many new servers. */
static void place_on_servers(master_fixture *f, kl_placer *placer, uint32_t count) {
    *placer = (kl_placer){.ctx = &f->ctx};
    f->ctx.control.record.servers = count;
    kl_placer_adopt(placer, KL_AUTO);
    for (uint32_t s = 0; s < count; s++) fixture_join(f, KL_PSERVER)->position = (int)s;
    assert_true(kl_placer_place(placer, &f->map));
}

static void test_a_replacement_takes_the_ordinal_of_the_server_that_leaves(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){0});
    kl_placer placer;
    place_on_servers(f, &placer, 3);
    kl_members_find(&f->ctx.members, 2)->leaving = true;
    assert_true(kl_placer_lacks_servers(&placer, false));
    fixture_join(f, KL_PSERVER);
    assert_true(kl_placer_place(&placer, &f->map));
    static const uint64_t want[] = {1, 4, 3};
    assert_int_equal(f->map.server_count, 3);
    for (size_t s = 0; s < 3; s++) assert_int_equal(f->map.servers[s].id, want[s]);
    fixture_close(f);
}

static void test_a_leaving_holder_is_copied_from_or_else_evacuated(void **state) {
    (void)state;
    for (int has_spare = 0; has_spare < 2; has_spare++) {
        master_fixture *f = fixture_open((kl_job){0});
        kl_placer placer;
        kl_rebalancer rebalancer = {.ctx = &f->ctx, .placer = &placer};
        place_on_servers(f, &placer, 1);
        f->ctx.members.servers.at[0]->leaving = true;
        kl_member *spare = has_spare ? fixture_join(f, KL_PSERVER) : NULL;
        kl_rebalancer_expect_servers(&rebalancer);
        if (!spare) {
            assert_false(kl_rebalancer_begin(&rebalancer, (kl_span){0}));
            f->io.now_us += FIXTURE_TIMEOUT_MS * 1000 + 1;
        }
        assert_int_equal(kl_rebalancer_begin(&rebalancer, (kl_span){0}), !spare);
        if (spare) {
            assert_ptr_equal(f->sent[0].to, spare);
            assert_true(kl_rebalancer_on_copied(&rebalancer, spare, (kl_outcome){0}));
            assert_int_equal(rebalancer.stage, KL_CAUGHT_UP);
            kl_rebalancer_begin_last_round(&rebalancer);
            assert_true(kl_rebalancer_on_copied(&rebalancer, spare, (kl_outcome){0}));
            assert_int_equal(rebalancer.stage, KL_ARRIVED);
        }
        assert_int_equal(f->sent_count, spare ? 2 : 0);
        kl_rebalancer_free(&rebalancer);
        fixture_close(f);
    }
}

static void test_a_new_master_waits_longer_for_copies_that_the_record_says_are_newer(void **state) {
    (void)state;
    for (kl_generation recorded = 5; recorded <= 6; recorded++) {
        master_fixture *f = fixture_open((kl_job){0});
        kl_placer placer;
        kl_recovery recovery = {.ctx = &f->ctx, .placer = &placer};
        f->ctx.config.policy.replicas = 2;
        f->ctx.control.took_over = true;
        f->ctx.control.record.generation = recorded;
        place_on_servers(f, &placer, 2);
        kl_member *absent = f->ctx.members.servers.at[1];
        kl_members_remove(&f->ctx.members, absent);
        kl_member_free(absent);

        kl_buf map = {0}, chain = {0};
        kl_map_write(&map, &f->map);
        kl_commit_write(&f->commit_bytes, &f->commit);
        kl_chain_extend(&chain, kl_span_of(&f->commit_bytes), 1);
        kl_recovery_begin(&recovery);
        kl_message reported = {KL_STATE,
                               .state = {5, kl_span_of(&map), kl_span_of(&chain), {&(uint8_t){0xff}, 1}}};
        assert_true(kl_recovery_on_state(f->ctx.members.servers.at[0], &reported));
        f->io.now_us += FIXTURE_TIMEOUT_MS * 1000 - 1;
        if (recorded == 6) {
            assert_int_equal(kl_recovery_keep_copies(&recovery, true, false, NULL), KL_COPIES_AWAITED);
            f->io.now_us++;
        }
        assert_int_equal(kl_recovery_keep_copies(&recovery, true, false, NULL), KL_COPIES_KEPT);
        assert_int_equal(f->sent[f->sent_count - 1].message.type, KL_INSTALL);
        kl_buf_free(&map);
        kl_buf_free(&chain);
        kl_recovery_free(&recovery);
        fixture_close(f);
    }
}

static void test_a_commit_is_clipped_by_the_holders_norm_and_names_its_parent(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){.slots = 1, .clip_norm = 1});
    kl_placer placer;
    kl_adaptive_batch batch = {.ctx = &f->ctx};
    kl_committer committer = {.ctx = &f->ctx, .batch = &batch};
    kl_buf chain = {0}, norms = {0};
    f->ctx.commit = &committer.commit;
    place_on_servers(f, &placer, 1);
    fixture_join(f, KL_WORKER);
    kl_commit_write(&f->commit_bytes, &f->commit);
    kl_chain_extend(&chain, kl_span_of(&f->commit_bytes), 1);
    assert_true(kl_committer_restore(&committer, kl_span_of(&chain)));
    fixture_begin_step(f);
    fixture_finish(f, &f->sent[0]);

    assert_true(kl_committer_measure(&committer));
    kl_member *server = f->ctx.members.servers.at[0];
    assert_false(kl_committer_on_norms(&committer, server, kl_span_of(&norms)));
    for (size_t p = 0; p < f->ctx.spec->partitions.count; p++) kl_write_f64(&norms, p ? 0 : 16);
    assert_true(kl_committer_on_norms(&committer, server, kl_span_of(&norms)));
    assert_true(kl_committer_commit(&committer, 0, false));
    assert_int_equal(committer.commit.step, 1);
    assert_int_equal(committer.commit.train_stats.samples, 8);
    assert_true(committer.commit.scale == 1 / (4 + 1e-6));
    assert_int_equal(committer.commit.parent_hash, kl_commit_hash(kl_span_of(&f->commit_bytes)));
    assert_int_equal(f->sent[f->sent_count - 1].message.type, KL_COMMIT);
    kl_buf_free(&chain);
    kl_buf_free(&norms);
    kl_committer_free(&committer);
    fixture_close(f);
}

static void test_a_failed_checkpoint_is_tried_again_under_another_name(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){0});
    kl_placer placer;
    kl_checkpointer checkpointer = {.ctx = &f->ctx};
    place_on_servers(f, &placer, 1);
    kl_commit_write(&f->commit_bytes, &f->commit);
    assert_int_equal(kl_checkpointer_poll(&checkpointer), KL_SAVE_PENDING);
    assert_int_equal(f->sent[0].message.type, KL_SAVE);

    kl_checkpoint_name name = checkpointer.building.name;
    kl_message saved = {KL_SAVED, .outcome = {KL_EIO, "the disk is full"}, .saved.name = name.text};
    assert_int_equal(kl_checkpointer_on_saved(&checkpointer, f->ctx.members.servers.at[0], &saved, false),
                     KL_SAVE_FAILED);
    assert_string_equal(checkpointer.fault, "the disk is full");
    assert_int_equal(kl_checkpointer_poll(&checkpointer), KL_SAVE_PENDING);
    kl_checkpointer_hurry(&checkpointer);
    assert_int_equal(kl_checkpointer_poll(&checkpointer), KL_SAVE_NAME_TAKEN);
    assert_int_equal(f->sent_count, 1);
    f->generation++;
    assert_int_equal(kl_checkpointer_poll(&checkpointer), KL_SAVE_PENDING);
    assert_int_equal(f->sent_count, 2);
    assert_true(strcmp(checkpointer.building.name.text, name.text) > 0);
    kl_checkpointer_free(&checkpointer);
    fixture_close(f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_phase_table),
        cmocka_unit_test(test_a_replacement_takes_the_ordinal_of_the_server_that_leaves),
        cmocka_unit_test(test_a_leaving_holder_is_copied_from_or_else_evacuated),
        cmocka_unit_test(test_a_new_master_waits_longer_for_copies_that_the_record_says_are_newer),
        cmocka_unit_test(test_a_commit_is_clipped_by_the_holders_norm_and_names_its_parent),
        cmocka_unit_test(test_a_failed_checkpoint_is_tried_again_under_another_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
