#include "support/check.h"

#include <inttypes.h>

#include "job/job_dir.h"
#include "master/view.h"
#include "proto/rule_switches.h"
#include "sim/schedule.h"

enum { SCRIPT_LIMIT_US = 60000000, MOST_SEEDS = 3000 };

static void test_fault_schedules_end_with_the_right_model(void **state) {
    (void)state;
    uint64_t struck[SIM_FAULT_KINDS] = {0}, convictions = 0, lost_replies = 0, grew = 0, stopped = 0,
             poisoned = 0;
    uint64_t continued = 0, updated = 0;
    /* Few jobs with a parent are plain enough to be compared with one job as long as both. */
    for (uint64_t seed = 1; seed <= 400 || (continued < 5 && seed <= MOST_SEEDS); seed++) {
        sim_verdict verdict = sim_run(seed, 0, NULL);
        if (verdict.failure)
            fail_msg("%s; see it with: build/tests/simulate --trace --seed %" PRIu64, verdict.problem, seed);
        for (int kind = 0; kind < SIM_FAULT_KINDS; kind++) struck[kind] += verdict.struck[kind];
        lost_replies += verdict.lost_replies;
        convictions += verdict.convictions;
        grew += verdict.grew;
        continued += verdict.continued;
        updated += verdict.workers_updated;
        stopped += verdict.stopped_early;
        poisoned += verdict.poison_named;
    }
    assert_true(convictions);
    assert_in_range(poisoned, 1, 40);
    assert_true(grew >= 20);
    assert_true(continued >= 5);
    assert_true(stopped >= 20);
    assert_true(updated >= 50);
    for (int kind = 0; kind < SIM_FAULT_KINDS; kind++)
        if (!struck[kind]) fail_msg("no schedule had a fault of the kind '%s'", sim_fault_name(kind));
    assert_true(lost_replies > 0);
}

static void test_replicas_drains_and_resizes_replay_nothing(void **state) {
    (void)state;
    uint64_t kills = 0;
    for (uint64_t seed = 1; seed <= 100; seed++) {
        sim_verdict verdict = sim_run_without_replay(seed, 0, NULL);
        if (verdict.failure)
            fail_msg("%s; see it with: build/tests/simulate --harmless --trace --seed %" PRIu64,
                     verdict.problem, seed);
        kills += verdict.struck[0];
    }
    assert_true(kills > 100);
}

static void advance(sim_cluster *cluster) {
    sim_advance(&cluster->world);
    assert_string_equal(cluster->problem, "");
    assert_true(cluster->world.now_us < SCRIPT_LIMIT_US);
}

/* The process's own events wait meanwhile. */
static void advance_without(sim_process *held) {
    held->node->held_until_us = held->cluster->world.events.at[0].at_us + KL_TICK_US;
    advance(held->cluster);
}

static sim_process *first_of(const sim_cluster *cluster, kl_role role) {
    size_t i = 0;
    while (cluster->processes.at[i]->role != role) i++;
    return cluster->processes.at[i];
}

/* After step 1 a second master is elected, but the first one and its members never hear of it. A new server
 * follows the second, which then waits for a worker. Meanwhile the first finishes the job, so no worker will
 * ever come. The seed only varies the delays. */
static void leave_a_master_without_workers(sim_cluster *cluster) {
    while (!cluster->leading || kl_master_inspect(cluster->leading->master).ctx->commit->step < 1)
        advance(cluster);
    sim_process *first = cluster->leading, *worker = first_of(cluster, KL_WORKER);
    worker->cut_off_from_store = first_of(cluster, KL_PSERVER)->cut_off_from_store = true;
    sim_start_master(cluster, 0);
    sim_process *second = cluster->leading;
    cluster->servers++;
    while (kl_master_inspect(second->master).phase != KL_LEASING) advance_without(worker);
    assert_false(kl_job_dir_is_done(&cluster->world.store.storage));

    while (first->node->machine) advance_without(second);
    assert_int_equal(first->fate, KL_MASTER_DONE);
    assert_non_null(second->node->machine);
    assert_int_equal(kl_master_inspect(second->master).ctx->members.servers.count, 1);
    assert_int_equal(kl_master_inspect(second->master).ctx->members.workers.count, 0);
}

static void test_a_master_ends_when_the_one_before_it_has_finished_the_job(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= 10; seed++) {
        sim_cluster cluster;
        sim_cluster_init(&cluster, seed);
        cluster.recipe.job = (kl_job){.records = 20, .batch_size = 10, .epochs = 2, .slots = 2};
        cluster.checkpoint_ms = SCRIPT_LIMIT_US / 1000;
        leave_a_master_without_workers(&cluster);
        assert_string_equal(sim_run_rest(&cluster).problem, "");
        assert_int_equal(cluster.leading->fate, KL_MASTER_SUPERSEDED);
        sim_cluster_free(&cluster);
    }
}

static sim_verdict run_with_a_hang(kl_work work, uint32_t broken_rules) {
    sim_cluster cluster;
    sim_cluster_init(&cluster, 1);
    cluster.world.broken_rules = broken_rules;
    cluster.recipe.job = (kl_job){.records = 20, .batch_size = 10, .epochs = 2, .slots = 1, .evaluate = true};
    cluster.hangs_on = 1U << work;
    sim_verdict verdict = sim_run_rest(&cluster);
    assert_int_equal(cluster.hangs_on, 0); /* a worker took that work, and hung */
    sim_cluster_free(&cluster);
    return verdict;
}

static void test_a_worker_that_hangs_in_work_with_no_usual_time_is_passed_by(void **state) {
    (void)state;
    for (kl_work work = KL_INITIALISE; work <= KL_EVALUATE; work++) {
        assert_string_equal(run_with_a_hang(work, 0).problem, "");
        assert_int_equal(run_with_a_hang(work, KL_RULE_PASS_BY).failure, SIM_WAITS_FOR_THE_HUNG);
    }
}

/* Returns NULL if none has been started. */
static sim_process *last_of(const sim_cluster *cluster, kl_role role) {
    size_t i = cluster->processes.count;
    while (i && cluster->processes.at[i - 1]->role != role) i--;
    return i ? cluster->processes.at[i - 1] : NULL;
}

static void advance_to_step(sim_cluster *cluster, int64_t step) {
    for (;; advance(cluster)) {
        const sim_process *master = cluster->leading;
        if (!master || !master->node->machine) continue;
        kl_master_view view = kl_master_inspect(master->master);
        if (!kl_phase_is_recovering(view.phase) && view.ctx->commit->step == step) return;
    }
}

/* The job has eight steps, and its two workers run the update. Its only checkpoint is that of step 0. */
static void start_updaters(sim_cluster *cluster, uint64_t seed, uint32_t broken_rules, bool has_nonces) {
    sim_cluster_init(cluster, seed);
    cluster->world.broken_rules = broken_rules;
    cluster->recipe.job =
        (kl_job){.records = 40, .batch_size = 10, .epochs = 2, .slots = 2, .worker_updates = true};
    cluster->recipe.has_nonces = has_nonces;
    cluster->workers = 2;
    cluster->checkpoint_ms = SCRIPT_LIMIT_US / 1000;
    /* The server is held up, so that the job does not begin before both workers have joined. */
    while (!cluster->leading || kl_master_inspect(cluster->leading->master).ctx->members.workers.count < 2) {
        sim_process *server = last_of(cluster, KL_PSERVER);
        if (server)
            advance_without(server);
        else
            advance(cluster);
    }
}

/* One worker's update goes wrong, once. A schedule in which a worker falls behind is not judged, since a
 * single copy can be compared with nothing. */
static sim_verdict run_with_a_wrong_update(uint64_t seed, uint32_t broken_rules, FILE *trace) {
    sim_cluster cluster;
    start_updaters(&cluster, seed, broken_rules, false);
    cluster.world.trace = trace;
    advance_to_step(&cluster, 6);
    cluster.has_faulty_worker = first_of(&cluster, KL_WORKER)->model.is_faulty = true;
    bool both_keep_up = true;
    for (; cluster.leading->node->machine; advance(&cluster)) {
        kl_master_view view = kl_master_inspect(cluster.leading->master);
        if (view.updaters->disagreements) break;
        for (size_t i = 0; i < view.ctx->members.workers.count; i++)
            both_keep_up &= !view.ctx->members.workers.at[i]->updater.falls;
    }
    sim_verdict verdict = both_keep_up ? sim_run_rest(&cluster) : (sim_verdict){0};
    sim_cluster_free(&cluster);
    return verdict;
}

/* A worker misses a rollback, and comes back when the replay has just passed the step that it is at. */
static sim_verdict run_with_a_missed_rollback(uint64_t seed, uint32_t broken_rules, FILE *trace) {
    sim_cluster cluster;
    start_updaters(&cluster, seed, broken_rules, true);
    cluster.world.trace = trace;
    advance_to_step(&cluster, 4);
    sim_process *absent = first_of(&cluster, KL_WORKER);
    const kl_updater *updater = kl_worker_updater(absent->worker);
    while (kl_master_inspect(cluster.leading->master).ctx->commit->step == 4 &&
           (!updater->has_state || updater->log.at[0].commit.step < 4))
        advance(&cluster);
    absent->cut_off_from_store = true;
    sim_kill(cluster.leading);
    sim_kill(first_of(&cluster, KL_PSERVER));
    advance_to_step(&cluster, 5);

    absent->cut_off_from_store = false;
    sim_mislead(absent);
    while (!absent->link->welcomed) advance_without(last_of(&cluster, KL_WORKER));
    sim_verdict verdict = sim_run_rest(&cluster);
    sim_cluster_free(&cluster);
    return verdict;
}

/* A third worker joins, and stands still for a tenth of the timeout when it is to load its snapshot. The
 * others usually need less than that for two steps. */
static sim_verdict run_with_a_slow_joiner(uint64_t seed, uint32_t broken_rules, FILE *trace) {
    sim_cluster cluster;
    start_updaters(&cluster, seed, broken_rules, false);
    cluster.world.trace = trace;
    advance_to_step(&cluster, 2);
    const kl_context *ctx = kl_master_inspect(cluster.leading->master).ctx;
    cluster.workers++;
    while (ctx->members.workers.count < 3) advance_without(first_of(&cluster, KL_PSERVER));
    const kl_member *joiner = ctx->members.workers.at[2];
    while (joiner->updater.state != KL_UPDATER_LOADING) advance(&cluster);

    uint64_t until_us = cluster.world.now_us + kl_context_timeout_us(ctx) / 10;
    uint64_t late_us = cluster.world.now_us + kl_context_timeout_us(ctx) / 6;
    last_of(&cluster, KL_WORKER)->node->held_until_us = until_us;
    while (cluster.world.events.at[0].at_us < until_us) advance(&cluster);
    bool are_idle = kl_master_inspect(cluster.leading->master).phase == KL_UPDATING;
    for (size_t i = 0; i < 2; i++)
        are_idle &= ctx->members.workers.at[i]->updater.state == KL_UPDATER_BETWEEN_STEPS;
    while (joiner->updater.state == KL_UPDATER_LOADING) advance(&cluster);
    /* A random delay may make it late, and then it is rightly left behind. */
    bool is_behind = joiner->updater.falls && cluster.world.now_us < late_us;

    sim_verdict verdict = sim_run_rest(&cluster);
    if (!verdict.failure && (are_idle || is_behind)) {
        verdict.failure = are_idle ? SIM_WAITS_FOR_A_JOINER : SIM_JOINER_LEFT_BEHIND;
        snprintf(verdict.problem, sizeof verdict.problem, "%s", sim_failure_text(verdict.failure));
    }
    sim_cluster_free(&cluster);
    return verdict;
}

static void test_a_seed_decides_everything(void **state) {
    (void)state;
    for (uint64_t seed = 1; seed <= 10; seed++) {
        uint64_t events = sim_run(seed, 0, NULL).events;
        assert_int_equal(sim_run(seed, 0, NULL).events, events);
        assert_int_not_equal(sim_run(seed + 1, 0, NULL).events, events);
    }
}

/* One missing rule can show in several ways, so this looks for a schedule that fails in the way that the rule
 * is there to prevent, and that passes with the rule. */
static void test_each_rule_prevents_its_failure(void **state) {
    (void)state;
#ifdef __SANITIZE_ADDRESS__
    skip(); /* A protocol that is broken on purpose may leak. */
#endif
    static const struct {
        const char *name;
        kl_rule rule;
        sim_failure failure;
        sim_verdict (*run)(uint64_t seed, uint32_t broken_rules, FILE *trace);
    } cases[] = {
        {"schema", KL_RULE_SCHEMA, SIM_MISCOUNTED, sim_run},
        {"wait", KL_RULE_WAIT, SIM_WRONG_VERSION, sim_run},
        {"term", KL_RULE_TERM, SIM_FORKED, sim_run},
        {"staleness", KL_RULE_STALENESS, SIM_TOO_STALE, sim_run},
        {"roll-forward", KL_RULE_ROLL_FORWARD, SIM_FORKED, sim_run},
        {"silence", KL_RULE_SILENCE, SIM_WAITS_FOR_THE_DEAD, sim_run},
        {"live-list", KL_RULE_LIVE_LIST, SIM_STAGING_FULL, sim_run},
        {"durable-end", KL_RULE_DURABLE_END, SIM_RELEASED_EARLY, sim_run},
        {"preemption", KL_RULE_PREEMPTION, SIM_SLOT_BLAMED, sim_run},
        {"pass-by", KL_RULE_PASS_BY, SIM_WAITS_FOR_THE_HUNG, sim_run},
        {"killer-slot", KL_RULE_KILLER_SLOT, SIM_ENDLESS_KILLS, sim_run},
        {"idle-control", KL_RULE_IDLE_CONTROL, SIM_SLOT_BLAMED, sim_run},
        {"save-best", KL_RULE_SAVE_BEST, SIM_WRONG_BEST, sim_run},
        {"pin-best", KL_RULE_PIN_BEST, SIM_JOB_FAILED, sim_run},
        {"verdict", KL_RULE_VERDICT, SIM_WRONG_BEST, sim_run},
        {"parent", KL_RULE_PARENT, SIM_DIFFERENT_MODEL, sim_run},
        {"snapshot", KL_RULE_SNAPSHOT, SIM_MISCOUNTED, sim_run},
        {"revision", KL_RULE_REVISION, SIM_FORKED, sim_run},
        {"lineage", KL_RULE_LINEAGE, SIM_FORKED, run_with_a_missed_rollback},
        {"lost-state", KL_RULE_LOST_STATE, SIM_WEDGED, sim_run},
        {"last-copy", KL_RULE_LAST_COPY, SIM_REPLAYED, sim_run_without_replay},
        {"digests", KL_RULE_DIGESTS, SIM_DIFFERENT_MODEL, run_with_a_wrong_update},
        {"go-on", KL_RULE_GO_ON, SIM_WAITS_FOR_A_JOINER, run_with_a_slow_joiner},
        {"hold-commit", KL_RULE_HOLD_COMMIT, SIM_JOINER_LEFT_BEHIND, run_with_a_slow_joiner},
    };
    assert_int_equal(KL_COUNT(cases), SIM_RULES);
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        assert_int_equal(cases[i].rule, 1U << i);
        uint64_t seed = 1;
        while (seed <= MOST_SEEDS && cases[i].run(seed, cases[i].rule, NULL).failure != cases[i].failure)
            seed++;
        if (seed > MOST_SEEDS)
            fail_msg("without the rule '%s', no schedule shows that %s", cases[i].name,
                     sim_failure_text(cases[i].failure));
        assert_string_equal(cases[i].run(seed, 0, NULL).problem, "");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_fault_schedules_end_with_the_right_model),
        cmocka_unit_test(test_replicas_drains_and_resizes_replay_nothing),
        cmocka_unit_test(test_a_master_ends_when_the_one_before_it_has_finished_the_job),
        cmocka_unit_test(test_a_worker_that_hangs_in_work_with_no_usual_time_is_passed_by),
        cmocka_unit_test(test_a_seed_decides_everything),
        cmocka_unit_test(test_each_rule_prevents_its_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
