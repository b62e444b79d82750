/* master.c: hands each event to the module that it concerns, and then decides what comes next.
 *
 * The modules return what happened, and only this file acts on it. Every event ends with advance(), which
 * moves through the phases until it reaches one that must wait. master/context.h has the modules' rules. */
#include "master/master.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/catalog.h"
#include "job/job_dir.h"
#include "master/admission.h"
#include "master/async.h"
#include "master/auto_strategy.h"
#include "master/committer.h"
#include "master/load_balance.h"
#include "master/status.h"
#include "proto/rule_switches.h"

struct kl_master {
    kl_machine machine; /* It comes first, so that a pointer to it is one to the master. */
    kl_phase phase;
    kl_master_end end;
    kl_process_facts process;
    bool stopping, handing_over;
    int64_t hand_over_step; /* The successor is to find a checkpoint of this step or a later one. */

    kl_context ctx;
    kl_admission admission;
    kl_placer placer;
    kl_recovery recovery;
    kl_rebalancer rebalancer;
    kl_planner planner;
    kl_poison poison;
    kl_stragglers stragglers;
    kl_scheduler scheduler;
    kl_verifier verifier;
    kl_updaters updaters;
    kl_committer committer;
    kl_epoch_records epochs;
    kl_early_stopping early_stopping;
    kl_checkpointer checkpointer;
    kl_autoscaler autoscaler;
    kl_adaptive_batch batch;
    kl_status_writer status_writer;
};

static void set_phase(kl_master *m, kl_phase next) {
    assert(next == m->phase || kl_phase_may_follow(m->phase, next));
    m->phase = next;
}

/* A function below that returns a phase has done what it takes to enter it. Its caller must set that phase.
 */

static kl_phase finish(kl_master *m, kl_master_fate fate) {
    kl_context *ctx = &m->ctx;
    kl_control *record = &ctx->control.record;
    m->end.fate = fate;
    if (fate == KL_MASTER_STOPPED) record->state = KL_RUN_STOPPED;
    if (fate != KL_MASTER_DONE && fate != KL_MASTER_FAILED)
        return KL_OVER; /* Members wait for a successor. */
    m->end.err = ctx->failure;
    record->state = fate == KL_MASTER_DONE ? KL_RUN_DONE : KL_RUN_FAILED;
    memcpy(record->error, ctx->failure.text, sizeof record->error);
    for (size_t i = 0; fate == KL_MASTER_DONE && i < ctx->members.workers.count; i++)
        kl_report_if_stuck(ctx, ctx->members.workers.at[i], true);
    kl_message end = {KL_END, .outcome = {fate == KL_MASTER_DONE ? KL_OK : KL_EFAILED, ctx->failure.text}};
    for (size_t i = 0; i < kl_members_count(&ctx->members); i++)
        kl_send(ctx->io, kl_members_at(&ctx->members, i)->conn, &end, NULL);
    return KL_OVER;
}

/* Whatever has been leased and not committed is forgotten. */
static kl_phase end_step(kl_master *m) {
    kl_scheduler_cancel(&m->scheduler);
    kl_verifier_cancel(&m->verifier);
    return KL_BETWEEN_STEPS;
}

static kl_phase recover(kl_master *m) {
    if (m->ctx.failure.code) return m->phase; /* advance() is about to end the job. */
    end_step(m);
    kl_rebalancer_on_fence(&m->rebalancer);
    kl_checkpointer_abandon(&m->checkpointer);
    kl_recovery_begin(&m->recovery);
    return KL_GATHERING;
}

/* ---- Losing members ---- */

static void go_on_without(kl_master *m, const kl_member *member, const char *why) {
    kl_run_log *log = &m->ctx.log;
    bool is_worker = member->role == KL_WORKER, holds = member->position >= 0;
    bool drained = member->leaving && !member->busy && !holds;
    kl_run_log_event(log, KL_ALOUD, drained ? "drained" : "lost", "%s %s",
                     kl_members_name(&m->ctx.members, member).text, why);
    if (!drained && !member->host_worker && (is_worker || holds)) kl_run_log_begin_stall(log, member->role);
    if (is_worker ? m->placer.uses_hosted : !drained) kl_rebalancer_expect_servers(&m->rebalancer);
    if (is_worker) kl_scheduler_on_lost_worker(&m->scheduler, member);
    if (is_worker && kl_verifier_find(&m->verifier, member)) set_phase(m, end_step(m));
    if (!is_worker && (holds || member->receiving || m->phase == KL_SEARCHING)) set_phase(m, recover(m));
}

/* Frees the member, and leaves its connection as it is. From the export on, the job needs no members. */
static void lose(kl_master *m, kl_member *member, const char *why) {
    kl_members_remove(&m->ctx.members, member);
    m->ctx.log.changed = true;
    if (m->phase < KL_EXPORTING) go_on_without(m, member, why);
    kl_member_free(member);
}

/* The process may connect again. */
static void evict(kl_master *m, kl_member *member, const char *why) {
    kl_conn *conn = member->conn;
    lose(m, member, why);
    m->ctx.io->close(m->ctx.io, conn);
}

/* The process is told to end, with that outcome. */
static void dismiss(kl_master *m, kl_member *member, kl_outcome outcome, const char *why) {
    kl_send(m->ctx.io, member->conn, &(kl_message){KL_END, .outcome = outcome}, NULL);
    lose(m, member, why);
}

static const kl_outcome told_to_leave = {KL_EDRAINED, "told to leave"};

/* A worker is needed until it has answered its leases, and a server while it may have the only copy of a
 * partition. In a recovery nobody knows that yet. */
static bool is_needed(const kl_master *m, const kl_member *member) {
    if (member->role == KL_WORKER) return member->busy || kl_updaters_need_worker(&m->updaters, member);
    if (m->phase == KL_GATHERING)
        return (member->owes || member->installed) &&
               m->ctx.io->now_us - m->recovery.since_us < kl_context_timeout_us(&m->ctx);
    return kl_phase_is_recovering(m->phase) || member->receiving ||
           (member->position >= 0 && m->ctx.commit->step != KL_NO_VERSION);
}

static void watch_members(kl_master *m) {
    kl_members *members = &m->ctx.members;
    bool checks_silence = kl_members_tick(members);
    for (size_t i = kl_members_count(members); i--;) {
        kl_member *member = kl_members_at(members, i);
        if (checks_silence && kl_members_is_silent(members, member))
            evict(m, member, "has fallen silent");
        else if (member->leaving && m->phase < KL_EXPORTING && !is_needed(m, member))
            dismiss(m, member, told_to_leave, "leaves");
        else if (checks_silence && kl_members_send_heartbeat(members, member))
            kl_report_if_stuck(&m->ctx, member, false);
    }
}

/* ---- The phases ---- */

static kl_phase gather(kl_master *m) {
    const kl_rebalancer *move = &m->rebalancer;
    bool answered = !kl_members_owe_answers(&m->ctx.members);
    bool heard_all = answered && m->ctx.spec && !m->admission.spec_task.io.busy;
    kl_copies copies = kl_recovery_keep_copies(&m->recovery, heard_all, m->stopping,
                                               move->stage == KL_ARRIVED ? &move->next : NULL);
    if (copies != KL_COPIES_LOST) return copies == KL_COPIES_KEPT ? KL_INSTALLING : KL_GATHERING;
    if (m->stopping)
        return answered ? finish(m, KL_MASTER_STOPPED) : KL_GATHERING; /* Nothing is left to save. */
    /* A checkpoint that is being sealed may be the newest, and sealing deletes old ones, so the search waits.
     */
    return heard_all && !m->checkpointer.seal.io.busy && kl_recovery_search(&m->recovery) ? KL_SEARCHING
                                                                                          : KL_GATHERING;
}

static kl_phase await_search(kl_master *m) {
    if (m->stopping) return finish(m, KL_MASTER_STOPPED);
    if (m->recovery.search.io.busy) return KL_SEARCHING;
    if (!kl_recovery_roll_back(&m->recovery)) return recover(m);
    kl_checkpointer_on_rollback(&m->checkpointer);
    return KL_INSTALLING;
}

/* A job that is stopping goes on with an install only if that keeps progress that it can save. */
static kl_phase await_install(kl_master *m) {
    kl_context *ctx = &m->ctx;
    kl_recovery *recovery = &m->recovery;
    if (m->stopping && recovery->mode != KL_KEEP) return finish(m, KL_MASTER_STOPPED);
    if (kl_members_owe_answers(&ctx->members) ||
        !kl_committer_restore(&m->committer, kl_span_of(&recovery->target)))
        return KL_INSTALLING;
    if (recovery->mode == KL_RESTORE) kl_checkpointer_take_newest(&m->checkpointer, &recovery->found);
    if (!recovery->settled) {
        kl_checkpointer_start_timer(&m->checkpointer);
        kl_rebalancer_expect_servers(&m->rebalancer);
    }
    kl_recovery_settle(recovery);
    kl_updaters_announce(&m->updaters);
    kl_rebalancer_on_settled(&m->rebalancer);
    kl_planner_restart(&m->planner);
    if (ctx->spec->job.async && ctx->config.policy.verify > 0)
        kl_context_fail(
            ctx, KL_EINVAL,
            "--verify needs --mode exact: in async mode no two workers compute on the same weights");
    if (ctx->spec->job.worker_updates && ctx->config.policy.verify > 0)
        kl_context_fail(ctx, KL_EINVAL,
                        "--verify needs the servers to run the optimizer, as in job.batches()");
    return KL_BETWEEN_STEPS;
}

static kl_phase begin_step(kl_master *m, kl_work work, int64_t number) {
    kl_step_plan plan = {work, number, .stride = 1,
                         .verified = work == KL_TRAIN && kl_verifier_is_due(&m->verifier)};
    plan.amends = m->ctx.spec->job.worker_updates && work != KL_EVALUATE && number == m->ctx.commit->step;
    if (work == KL_TRAIN) kl_adaptive_batch_plan_step(&m->batch, &plan);
    if (kl_scheduler_begin(&m->scheduler, plan)) kl_planner_restart(&m->planner);
    return KL_LEASING;
}

static kl_phase record_epoch(kl_master *m, const kl_metrics *evaluation) {
    kl_epoch_records_write(&m->epochs, evaluation);
    return KL_RECORDING;
}

/* Whether training must give way to a checkpoint before the job's end. */
static bool is_interrupted(const kl_master *m) { return m->stopping || m->rebalancer.evacuating; }

static bool must_evaluate(const kl_master *m) {
    return kl_epoch_records_are_due(&m->epochs) ||
           (kl_early_stopping_is_due(&m->early_stopping) && kl_obeys(m->ctx.io, KL_RULE_VERDICT));
}

static kl_phase end_interruption(kl_master *m);

/* If the workers run the update, the servers have the weights only at a snapshot. An evaluation may find a
 * new best, which must then be saved. */
static bool needs_weights(const kl_master *m) {
    const kl_job *job = &m->ctx.spec->job;
    return job->worker_updates &&
           (is_interrupted(m) || kl_context_is_trained(&m->ctx) || (job->monitor && must_evaluate(m)) ||
            (kl_checkpointer_is_due(&m->checkpointer) && !m->rebalancer.stage));
}

static kl_phase roll_back(kl_master *m) {
    kl_recovery_discard_copies(&m->recovery);
    return recover(m);
}

/* Returns KL_BETWEEN_STEPS if the workers that run the update have ended their step, and need nothing. */
static kl_phase gather_updaters(kl_master *m) {
    int64_t step = m->ctx.commit->step;
    bool only_saves = is_interrupted(m) || (kl_context_is_trained(&m->ctx) && !must_evaluate(m));
    if (!m->ctx.spec->job.worker_updates || step == KL_NO_VERSION ||
        (only_saves && kl_commit_is_snapshot(m->ctx.commit)))
        return KL_BETWEEN_STEPS;
    kl_updaters_need need = kl_updaters_gather(&m->updaters, needs_weights(m));
    bool is_saving = *m->checkpointer.building.name.text || m->checkpointer.seal.io.busy;
    if ((need == KL_UPDATERS_GONE || need == KL_UPDATERS_LOST) && is_interrupted(m))
        return is_saving ? KL_UPDATING : end_interruption(m);
    switch (need) {
    case KL_UPDATERS_AWAITED:
    case KL_UPDATERS_GONE: return KL_UPDATING;
    case KL_UPDATERS_LOST: return roll_back(m);
    case KL_UPDATERS_WANT_PASS: return begin_step(m, KL_TRAIN, step);
    /* Another master has let them begin it. If this one still needs their last weights, those are gone. */
    case KL_UPDATERS_IN_NEXT_STEP: return must_evaluate(m) ? roll_back(m) : begin_step(m, KL_TRAIN, step + 1);
    case KL_UPDATERS_WANT_SNAPSHOT: return begin_step(m, KL_SNAPSHOT, step);
    case KL_UPDATERS_BETWEEN_STEPS: break;
    }
    return KL_BETWEEN_STEPS;
}

static kl_phase choose_next_work(kl_master *m) {
    const kl_job *job = &m->ctx.spec->job;
    int64_t step = m->ctx.commit->step;
    if (m->epochs.task.io.busy) return KL_RECORDING;
    /* A verdict waits for its record, and a new best for its checkpoint as well. */
    bool has_verdict = kl_early_stopping_has_verdict(&m->early_stopping) && !m->epochs.retry_us;
    if (has_verdict && !kl_early_stopping_needs_checkpoint(&m->early_stopping)) {
        kl_committer_amend(&m->committer, kl_early_stopping_conclude(&m->early_stopping),
                           m->early_stopping.stops);
        has_verdict = false;
        kl_updaters_announce(&m->updaters);
    }
    bool needs_checkpoint = is_interrupted(m) || kl_context_is_trained(&m->ctx);
    if (m->rebalancer.stage && needs_checkpoint) return recover(m); /* That ends the move: see invariant 8. */
    if (m->rebalancer.stage == KL_CAUGHT_UP) {
        kl_rebalancer_begin_last_round(&m->rebalancer);
        return KL_MOVING;
    }
    if (!is_interrupted(m) && has_verdict) {
        kl_checkpointer_hurry(&m->checkpointer);
        return KL_SAVING_BEST;
    }
    kl_phase for_updaters = gather_updaters(m);
    if (for_updaters != KL_BETWEEN_STEPS) return for_updaters;
    if (!is_interrupted(m) && must_evaluate(m)) {
        if (!job->evaluate) return record_epoch(m, &(kl_metrics){0});
        return begin_step(m, KL_EVALUATE, step / (int64_t)kl_sampler_step_commits(job));
    }
    if (!needs_checkpoint) return begin_step(m, step == KL_NO_VERSION ? KL_INITIALISE : KL_TRAIN, step + 1);
    kl_planner_poll(&m->planner, true);
    kl_checkpointer_hurry(&m->checkpointer);
    return KL_AWAITING_CHECKPOINT;
}

static kl_phase prepare_commit(kl_master *m) {
    return kl_committer_measure(&m->committer) ? KL_MEASURING : KL_COMMITTING;
}

static kl_phase on_trained(kl_master *m) {
    return m->ctx.step->plan.verified ? KL_VERIFYING : prepare_commit(m);
}

/* The slots are added in their order, so that the figures do not depend on who computed what. */
static kl_phase on_evaluated(kl_master *m) {
    const kl_step *step = m->ctx.step;
    kl_metrics figures = {0};
    for (uint32_t s = 0; s < step->slot_count; s++)
        if (!kl_metrics_merge(&figures, &step->slots[s].metrics))
            kl_context_fail(&m->ctx, KL_EINVAL, "an evaluation has more than %d named figures",
                            KL_MAX_METRICS);
    kl_early_stopping_judge(&m->early_stopping, &figures);
    return m->ctx.failure.code ? KL_LEASING : record_epoch(m, &figures);
}

static kl_phase lease(kl_master *m) {
    static kl_phase (*const on_covered[KL_WORK_KINDS])(kl_master *) = {[KL_INITIALISE] = prepare_commit,
                                                                       [KL_TRAIN] = on_trained,
                                                                       [KL_EVALUATE] = on_evaluated,
                                                                       [KL_SNAPSHOT] = prepare_commit};
    if (kl_scheduler_is_covered(&m->scheduler))
        return kl_updaters_hold_commit(&m->updaters) ? KL_LEASING : on_covered[m->ctx.step->plan.work](m);
    if (!kl_updaters_choose_workers(&m->updaters, needs_weights(m))) return end_step(m);
    kl_scheduler_lease(&m->scheduler);
    return KL_LEASING;
}

/* In async mode the other lanes carry on, until all are at a barrier or a move needs its last round. */
static kl_phase commit(kl_master *m) {
    const kl_step *step = m->ctx.step;
    bool stops = step->plan.work == KL_SNAPSHOT && m->updaters.stops;
    if (!kl_committer_commit(&m->committer, m->process.kept_step, stops)) return KL_COMMITTING;
    bool is_snapshot = kl_commit_is_snapshot(m->ctx.commit);
    if (is_snapshot) kl_checkpointer_on_snapshot(&m->checkpointer, step->since_us);
    if (is_snapshot && !m->rebalancer.stage) kl_checkpointer_poll(&m->checkpointer);
    kl_updaters_announce(&m->updaters);
    if (step->plan.work == KL_TRAIN && !step->plan.amends &&
        kl_autoscaler_time_commit(&m->autoscaler, kl_adaptive_batch_may_change(&m->batch)))
        kl_adaptive_batch_consider_change(&m->batch, m->autoscaler.window.workers);
    if (!step->per_lane || kl_async_is_at_barrier(&m->ctx) || m->rebalancer.stage == KL_CAUGHT_UP)
        return end_step(m);
    kl_scheduler_continue_lanes(&m->scheduler);
    return KL_LEASING;
}

/* The metrics exist nowhere else, so the job waits until they are stored. One that is interrupted need not:
 * it goes no further than this step, and computes them again when it resumes. */
static kl_phase await_record(kl_master *m) {
    if (m->epochs.task.io.busy) return KL_RECORDING;
    if (!m->epochs.retry_us || is_interrupted(m)) return end_step(m);
    kl_epoch_records_retry(&m->epochs);
    return KL_RECORDING;
}

/* A move that is under way comes first, since it keeps checkpoints out: see invariant 8. */
static kl_phase await_best(kl_master *m) {
    if (!kl_early_stopping_needs_checkpoint(&m->early_stopping) || m->rebalancer.stage == KL_CAUGHT_UP)
        return end_step(m);
    if (!m->rebalancer.stage && kl_checkpointer_poll(&m->checkpointer) == KL_SAVE_NAME_TAKEN)
        return recover(m);
    return KL_SAVING_BEST;
}

/* Ends a stop or an evacuation, once its checkpoint has been made or has failed. */
static kl_phase end_interruption(kl_master *m) {
    if (m->stopping) return finish(m, KL_MASTER_STOPPED);
    for (size_t i = m->ctx.members.servers.count; i--;) {
        kl_member *server = m->ctx.members.servers.at[i];
        if (server->leaving)
            dismiss(m, server, told_to_leave, "leaves, with no server to take its partitions");
    }
    return m->rebalancer.evacuating ? recover(m)
                                    : m->phase; /* Losing a holder has begun a recovery already. */
}

static kl_phase await_checkpoint(kl_master *m) {
    kl_save_result result = kl_checkpointer_poll(&m->checkpointer);
    if (result == KL_SAVE_NAME_TAKEN) return recover(m);
    if (result != KL_SAVE_CURRENT) return KL_AWAITING_CHECKPOINT;
    if (is_interrupted(m)) return end_interruption(m);
    kl_run_log_end_stalls(&m->ctx.log, INT64_MAX);
    kl_master_view view = kl_master_inspect(m);
    kl_checkpointer_export(&m->checkpointer, kl_describe_result(&view));
    return KL_EXPORTING;
}

/* Members are released only once the model is durable. Until then the servers can still save it again. */
static kl_phase await_export(kl_master *m) {
    if (!kl_obeys(m->ctx.io, KL_RULE_DURABLE_END)) return finish(m, KL_MASTER_DONE);
    if (m->checkpointer.export.io.busy) return KL_EXPORTING;
    kl_export_result result = kl_checkpointer_on_exported(&m->checkpointer, m->stopping);
    if (result == KL_EXPORT_DONE) return finish(m, KL_MASTER_DONE);
    if (result == KL_EXPORT_BEST_DAMAGED)
        kl_recovery_distrust(&m->recovery, kl_commit_best_checkpoint(m->ctx.commit),
                             m->checkpointer.export.io.err.text);
    return m->stopping && !m->ctx.failure.code ? finish(m, KL_MASTER_STOPPED) : recover(m);
}

/* Does what the phase allows now, and returns the phase that follows. That is the same one if it must wait.
 */
static kl_phase run_phase(kl_master *m) {
    switch (m->phase) {
    case KL_GATHERING: return gather(m);
    case KL_SEARCHING: return await_search(m);
    case KL_INSTALLING: return await_install(m);
    case KL_BETWEEN_STEPS:
    case KL_UPDATING: return choose_next_work(m);
    case KL_LEASING: return lease(m);
    case KL_VERIFYING: return kl_verifier_lease(&m->verifier) ? prepare_commit(m) : KL_VERIFYING;
    case KL_MEASURING: return kl_members_owe_answers(&m->ctx.members) ? KL_MEASURING : KL_COMMITTING;
    case KL_COMMITTING: return commit(m);
    case KL_RECORDING: return await_record(m);
    case KL_SAVING_BEST: return await_best(m);
    case KL_MOVING: return m->rebalancer.stage == KL_ARRIVED ? recover(m) : KL_MOVING;
    case KL_AWAITING_CHECKPOINT: return await_checkpoint(m);
    case KL_EXPORTING: return await_export(m);
    case KL_OVER: break;
    }
    return KL_OVER;
}

static void advance(kl_master *m) {
    for (kl_phase before = KL_OVER; m->phase != KL_OVER && (m->phase != before || m->ctx.failure.code);) {
        before = m->phase;
        set_phase(m, m->ctx.failure.code ? finish(m, KL_MASTER_FAILED) : run_phase(m));
    }
}

/* ---- What goes on beside the steps ---- */

static bool is_training(const kl_master *m) {
    return !kl_phase_is_recovering(m->phase) && m->phase < KL_AWAITING_CHECKPOINT;
}

static void consider_saving(kl_master *m) {
    if (is_training(m) && !m->rebalancer.stage) kl_checkpointer_poll(&m->checkpointer);
}

static void consider_planning(kl_master *m) {
    if (!kl_phase_is_recovering(m->phase) && m->phase != KL_OVER)
        kl_planner_poll(&m->planner, !is_training(m));
}

static void consider_moving(kl_master *m) {
    bool computes = m->phase == KL_LEASING || m->phase == KL_VERIFYING;
    bool may_begin =
        is_training(m) && !m->stopping && !m->handing_over && !*m->checkpointer.building.name.text;
    if ((computes && kl_rebalancer_should_interrupt(&m->rebalancer)) ||
        (may_begin && kl_rebalancer_begin(&m->rebalancer, kl_span_of(&m->recovery.map_bytes))))
        set_phase(m, end_step(m));
}

/* The checkpoint is a precaution, since the servers keep their copies, so it is skipped if it cannot be had.
 */
static void consider_handing_over(kl_master *m) {
    const kl_manifest *newest = m->ctx.checkpoint;
    if (!m->handing_over || m->stopping || m->phase >= KL_AWAITING_CHECKPOINT) return;
    bool saved = m->hand_over_step < 0 || (*newest->name.text && newest->step >= m->hand_over_step);
    bool has_no_weights =
        m->phase == KL_UPDATING && !m->ctx.members.workers.count && !kl_commit_is_snapshot(m->ctx.commit);
    if (saved || has_no_weights || *m->checkpointer.fault || m->rebalancer.stage ||
        kl_phase_is_recovering(m->phase))
        set_phase(m, finish(m, KL_MASTER_HANDED_OVER));
    kl_checkpointer_hurry(&m->checkpointer);
}

static void on_checkpoint_failed(kl_master *m) {
    if (is_interrupted(m)) set_phase(m, end_interruption(m));
}

/* ---- Events ---- */

static void on_hello(kl_master *m, kl_conn *conn, const kl_hello *hello) {
    if (kl_admission_is_superseded(&m->admission, hello)) {
        m->end.term_seen = hello->term;
        set_phase(m, finish(m, KL_MASTER_SUPERSEDED));
        return;
    }
    kl_member *member = kl_members_find(&m->ctx.members, hello->id);
    if (member) evict(m, member, "lost its connection");
    member = kl_admit(&m->admission, conn, hello);
    if (member && member->role == KL_WORKER) {
        kl_scheduler_on_worker_joined(&m->scheduler, member);
        if (kl_phase_is_recovering(m->phase)) return;
        kl_recovery_send_map(&m->recovery, member);
        kl_updaters_greet(&m->updaters, member);
    } else if (member) {
        kl_rebalancer_review(&m->rebalancer);
        if (m->phase == KL_GATHERING) kl_recovery_fence(&m->recovery, member);
        if (m->phase == KL_SEARCHING)
            set_phase(m, recover(m)); /* A server must be fenced before an install. */
    }
}

/* A supervisor knows a worker by its launch, and says whether it has crashed or is about to be killed. */
static void on_worker_ending(kl_master *m, uint64_t launch, bool crashed) {
    for (size_t i = m->ctx.members.workers.count; launch && i--;) {
        kl_member *worker = m->ctx.members.workers.at[i];
        if (worker->launch != launch) continue;
        worker->preempted |= !crashed;
        if (crashed) evict(m, worker, "crashed");
    }
    if (launch && crashed) kl_poison_on_crash(&m->poison, launch);
}

static void send_status(kl_master *m, kl_conn *conn) {
    advance(m);
    if (m->phase != KL_OVER) kl_controller_store(&m->ctx.control);
    json_t *status = kl_master_status(m);
    char *text = json_dumps(status, JSON_COMPACT);
    if (text) kl_send(m->ctx.io, conn, &(kl_message){KL_REPORT, .report = text}, NULL);
    free(text);
    json_decref(status);
}

/* The from_ functions return false if the peer broke the protocol. */

static bool from_stranger(kl_master *m, kl_conn *conn, const kl_message *message) {
    kl_member *member;
    switch (message->type) {
    case KL_HELLO:
        if (message->hello.job_id != m->ctx.config.self.job_id)
            return false; /* It followed an old address. */
        on_hello(m, conn, &message->hello);
        return true;
    case KL_HEARTBEAT: /* A member sends these from another thread, on a connection of their own. */
        /* The answer spares the member from polling the bucket for a new master. */
        if (kl_is_bucket_url(m->ctx.config.folder))
            kl_send(m->ctx.io, conn, &(kl_message){.type = KL_HEARTBEAT}, NULL);
        if (!(member = kl_members_find(&m->ctx.members, message->id))) return true;
        member->heard_us = m->ctx.io->now_us;
        member->usage = message->usage;
        return true;
    case KL_LEAVE: return true; /* It has been dismissed already. */
    case KL_CRASHED:
    case KL_PREEMPTED: on_worker_ending(m, message->id, message->type == KL_CRASHED); break;
    case KL_STANDBY: m->ctx.log.changed |= kl_members_note_standby(&m->ctx.members, &message->hello); break;
    case KL_SCALE: kl_master_scale(m, message->size); break;
    case KL_QUERY: break;
    default: return false;
    }
    send_status(m, conn);
    return true;
}

/* A worker that could not compute its check has met a fault that only leasing deals with, so the step is
 * leased again. */
static void on_checked(kl_master *m, kl_check *check, const kl_message *answer) {
    uint64_t faulty =
        answer->type == KL_DONE ? kl_verifier_vote(&m->verifier, check, answer->done.digest) : 0;
    if (faulty || answer->type == KL_FAILED) set_phase(m, end_step(m));
    kl_member *worker = faulty ? kl_members_find(&m->ctx.members, faulty) : NULL;
    if (worker)
        dismiss(m, worker,
                (kl_outcome){KL_EFAILED, "this worker computed a wrong gradient: check its hardware"},
                "is evicted");
}

/* The times count even if the attempt has been withdrawn, for otherwise a slow worker would never be timed.
 */
static bool on_done(kl_master *m, kl_member *worker, const kl_message *done) {
    uint32_t trained = done->done.trained;
    if (trained) {
        kl_load_note_times(worker, trained, done->done.times);
        kl_autoscaler_time_slots(&m->autoscaler, trained, done->done.times);
        kl_run_log_note_times(&m->ctx.log, done->done.times);
    }
    kl_granted *granted = kl_scheduler_find(&m->scheduler, worker, done->generation, done->done.attempt);
    if (!granted) return true;
    kl_attempt attempt = granted->attempt;
    if (!kl_scheduler_accept(&m->scheduler, granted, done)) return false;
    if (trained) kl_planner_note_traffic(&m->planner, done);
    if (m->ctx.step->plan.verified) kl_verifier_add(&m->verifier, worker, attempt, done->done.digest);
    return true;
}

/* It accepts NULL. */
static void dismiss_unreachable(kl_master *m, kl_member *server) {
    if (!server) return;
    char text[512];
    snprintf(text, sizeof text, "no worker can reach this server at %s: check --listen and --advertise",
             server->address);
    if (server->host_worker) kl_planner_distrust_hosts(&m->planner);
    dismiss(m, server, (kl_outcome){KL_EUNAVAILABLE, text}, "cannot be reached by any worker");
}

static bool from_worker(kl_master *m, kl_member *worker, const kl_message *message) {
    if (message->type == KL_POSITION) {
        if (message->generation == m->recovery.generation && is_training(m))
            dismiss_unreachable(m, kl_updaters_on_position(&m->updaters, worker, &message->position));
        return true;
    }
    if ((message->type != KL_DONE && message->type != KL_FAILED) || !kl_scheduler_on_answer(worker))
        return false;
    uint64_t attempt = message->type == KL_DONE ? message->done.attempt : message->failed.attempt;
    kl_check *check = kl_verifier_find(&m->verifier, worker);
    if (check && message->generation == m->recovery.generation && check->attempt.number == attempt)
        on_checked(m, check, message);
    else if (message->type == KL_FAILED)
        dismiss_unreachable(m, kl_scheduler_on_failed(&m->scheduler, worker, message));
    else
        return on_done(m, worker, message);
    return true;
}

static bool on_saved(kl_master *m, kl_member *server, const kl_message *saved) {
    kl_save_result result = kl_checkpointer_on_saved(&m->checkpointer, server, saved, m->stopping);
    if (result == KL_SAVE_FAILED) on_checkpoint_failed(m);
    if (result == KL_SAVE_SEALING) consider_moving(m); /* Checkpoints in a row must not keep a move out. */
    return result != KL_SAVE_BAD_REPLY;
}

static bool from_server(kl_master *m, kl_member *server, const kl_message *message) {
    if (message->generation != m->recovery.generation) return true;
    switch (message->type) {
    case KL_STATE: return m->phase == KL_GATHERING && kl_recovery_on_state(server, message);
    case KL_INSTALLED:
        if (m->phase == KL_INSTALLING && !kl_recovery_on_installed(&m->recovery, server, message->outcome))
            set_phase(m, recover(m));
        return true;
    case KL_NORMS:
        return m->phase != KL_MEASURING || kl_committer_on_norms(&m->committer, server, message->bytes);
    case KL_COPIED:
        if (!kl_rebalancer_on_copied(&m->rebalancer, server, message->outcome)) set_phase(m, recover(m));
        return true;
    case KL_SAVED: return on_saved(m, server, message);
    default: return false;
    }
}

static bool from_member(kl_master *m, kl_member *member, const kl_message *message) {
    member->heard_us = m->ctx.io->now_us;
    switch (message->type) {
    case KL_HEARTBEAT: return true;
    case KL_ABORT: kl_context_fail(&m->ctx, KL_EFAILED, "%s", message->outcome.text); return true;
    case KL_LEAVE:
        member->leaving = m->ctx.log.changed = true;
        if (member->role == KL_PSERVER) kl_rebalancer_expect_servers(&m->rebalancer);
        return true;
    default: return (member->role == KL_WORKER ? from_worker : from_server)(m, member, message);
    }
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_master *m = (kl_master *)machine;
    kl_member *member = conn->tag;
    kl_message message;
    if (m->phase == KL_OVER) return;
    bool valid = kl_message_read(frame->head, &message) &&
                 (member ? from_member(m, member, &message) : from_stranger(m, conn, &message));
    if (!valid && member) evict(m, member, "broke the protocol");
    if (!valid && !member) m->ctx.io->close(m->ctx.io, conn);
    if (!valid || message.type != KL_HEARTBEAT) advance(m); /* Heartbeats are many, and change nothing. */
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    kl_master *m = (kl_master *)machine;
    kl_member *member = conn->tag;
    if (member) {
        member->hung_up = true;
        lose(m, member, "is gone");
    }
    kl_context_need(&m->ctx, cause != ENOMEM);
    advance(m);
}

static void on_sealed(kl_master *m) {
    if (!kl_checkpointer_on_sealed(&m->checkpointer, m->stopping)) {
        on_checkpoint_failed(m);
        return;
    }
    kl_recovery_note_checkpoint(&m->recovery);
    if (m->phase == KL_AWAITING_CHECKPOINT ||
        (m->phase == KL_SAVING_BEST && kl_early_stopping_needs_checkpoint(&m->early_stopping)))
        kl_checkpointer_hurry(&m->checkpointer); /* It may be of an older step. */
    consider_saving(m);
}

/* Other failures to write are left for the next checkpoint to report. A master with no workers may have lost
 * them for good, because an earlier master that never heard of this one has finished the job. */
static void on_status_written(kl_master *m) {
    const kl_status_writer *writer = &m->status_writer;
    if (writer->task.io.code == KL_EFAILED)
        kl_context_fail(&m->ctx, KL_EFAILED, "%s", writer->task.io.err.text);
    else if (writer->found_done && m->phase < KL_AWAITING_CHECKPOINT)
        set_phase(m, finish(m, KL_MASTER_SUPERSEDED));
}

/* The search and the export need no case, because their phases look at them. */
static void on_task_done(kl_io_task *io_task) {
    const kl_master_task *task = (kl_master_task *)io_task;
    kl_master *m = task->context->master;
    if (m->phase == KL_OVER) return;
    if (task == &m->admission.spec_task && io_task->code)
        kl_context_fail(&m->ctx, io_task->code, "%s", io_task->err.text);
    if (task == &m->epochs.task) kl_epoch_records_on_written(&m->epochs);
    if (task == &m->checkpointer.seal) on_sealed(m);
    if (task == &m->planner.task) consider_planning(m);
    if (task == &m->status_writer.task) on_status_written(m);
    advance(m);
}

static void report(kl_master *m) {
    const kl_spec *spec = m->ctx.spec;
    if (m->recovery.settled)
        kl_run_log_update_pace(
            &m->ctx.log,
            spec->job.async ? 1 : KL_MAX(KL_MIN(m->ctx.members.workers.count, spec->job.slots), 1));
    kl_master_view view = kl_master_inspect(m);
    kl_controller_store(&m->ctx.control);
    kl_status_writer_poll(&m->status_writer, &view);
}

static void on_tick(kl_machine *machine) {
    kl_master *m = (kl_master *)machine;
    if (m->phase == KL_OVER) return;
    watch_members(m);
    kl_placer_recruit_hosts(&m->placer);
    kl_scheduler_find_stragglers(&m->scheduler);
    if (is_training(m)) kl_updaters_watch(&m->updaters);
    advance(m);
    consider_handing_over(m);
    consider_saving(m);
    consider_planning(m);
    consider_moving(m);
    advance(m);
    if (m->phase != KL_OVER) report(m);
}

void kl_master_stop(kl_master *m) {
    if (m->stopping) return;
    m->stopping = true;
    kl_recovery_restart_waiting(&m->recovery);
    if (!kl_phase_is_recovering(m->phase) && m->phase < KL_EXPORTING) set_phase(m, end_step(m));
    advance(m);
}

void kl_master_hand_over(kl_master *m) {
    if (m->handing_over || m->stopping) return;
    m->handing_over = m->ctx.config.supervised || m->ctx.members.standbys.count;
    m->hand_over_step = m->ctx.commit->step;
    if (!m->handing_over) kl_master_stop(m);
}

void kl_master_scale(kl_master *m, kl_size size) {
    if (kl_placer_resize(&m->placer, size)) kl_rebalancer_expect_servers(&m->rebalancer);
}

/* ---- Opening and closing ---- */

kl_code kl_master_last_term(kl_storage *storage, uint32_t *term, kl_error *err) {
    kl_control control;
    if (kl_catalog_term(storage, term, err)) return err->code;
    kl_control_read(storage, &control, &(kl_error){0});
    *term = KL_MAX(*term, control.master.term);
    return KL_OK;
}

static void connect_modules(kl_master *m, kl_io *io, const kl_master_config *config) {
    kl_context *ctx = &m->ctx;
    *m = (kl_master){
        .machine = {.receive = on_receive, .closed = on_closed, .tick = on_tick},
        .ctx = {.io = io,
                .config = *config,
                .members = {.io = io, .config = &ctx->config},
                .generation = &m->recovery.generation,
                .map = &m->recovery.map,
                .step = &m->scheduler.step,
                .commit = &m->committer.commit,
                .commit_bytes = &m->committer.bytes,
                .call_values = &m->updaters.values,
                .checkpoint = &m->checkpointer.newest,
                .task_done = on_task_done,
                .master = m},
        .admission = {.ctx = ctx, .placer = &m->placer},
        .placer = {.ctx = ctx, .strategy = config->policy.strategy},
        .recovery = {.ctx = ctx, .placer = &m->placer},
        .rebalancer = {.ctx = ctx, .placer = &m->placer},
        .planner = {.ctx = ctx, .placer = &m->placer, .rebalancer = &m->rebalancer},
        .poison = {.ctx = ctx},
        .stragglers = {.ctx = ctx},
        .scheduler = {.ctx = ctx, .poison = &m->poison, .stragglers = &m->stragglers},
        .verifier = {.ctx = ctx, .scheduler = &m->scheduler},
        .committer = {.ctx = ctx, .batch = &m->batch, .commit.step = KL_NO_VERSION},
        .updaters = {.ctx = ctx},
        .epochs = {.ctx = ctx},
        .early_stopping = {.ctx = ctx},
        .checkpointer = {.ctx = ctx},
        .autoscaler = {.ctx = ctx},
        .batch = {.ctx = ctx, .model = &m->autoscaler.model},
        .status_writer = {.ctx = ctx},
    };
    ctx->config.policy.replicas = KL_MAX(config->policy.replicas, 1);
}

/* Decisions come from the control record. The last status only carries the history that people are shown. */
static kl_code recall(kl_master *m, kl_storage *storage, kl_error *err) {
    kl_context *ctx = &m->ctx;
    json_t *status;
    kl_controller_open(&ctx->control, ctx->io, storage, &ctx->config);
    kl_storage_get_json(storage, KL_STATUS_FILE, &status, &(kl_error){0});
    bool fits = kl_run_log_open(&ctx->log, ctx->io, &ctx->config, status, ctx->control.took_over);
    kl_autoscaler_recall(&m->autoscaler, ctx->control.took_over ? status : NULL);
    json_decref(status);
    if (!fits) return kl_fail_memory(err);
    if (kl_job_dir_read_spec(storage, &ctx->spec, err) ||
        kl_job_dir_last_epoch(storage, &m->epochs.last, err))
        return kl_error_code(err);
    ctx->catalog = (kl_catalog){ctx->config.self.job_id, ctx->spec};
    kl_adaptive_batch_recall(&m->batch);
    kl_placer_recall(&m->placer);
    return KL_OK;
}

kl_code kl_master_open(kl_io *io, kl_storage *storage, const kl_master_config *config, kl_master **out,
                       kl_error *err) {
    *out = NULL;
    kl_master *m = malloc(sizeof *m);
    if (!m) return kl_fail_memory(err);
    connect_modules(m, io, config);
    if (recall(m, storage, err)) {
        kl_master_close(m);
        return kl_error_code(err);
    }
    set_phase(m, recover(m));
    advance(m);
    if (m->phase != KL_OVER) kl_controller_store(&m->ctx.control);
    *out = m;
    return KL_OK;
}

void kl_master_close(kl_master *m) {
    if (!m) return;
    kl_status_writer_free(&m->status_writer);
    kl_autoscaler_free(&m->autoscaler);
    kl_checkpointer_free(&m->checkpointer);
    kl_epoch_records_free(&m->epochs);
    kl_committer_free(&m->committer);
    kl_updaters_free(&m->updaters);
    kl_verifier_free(&m->verifier);
    kl_scheduler_free(&m->scheduler);
    kl_poison_free(&m->poison);
    kl_planner_free(&m->planner);
    kl_rebalancer_free(&m->rebalancer);
    kl_recovery_free(&m->recovery);
    kl_run_log_free(&m->ctx.log);
    kl_members_free(&m->ctx.members);
    kl_spec_free(m->ctx.spec);
    free(m);
}

kl_machine *kl_master_machine(kl_master *m) { return &m->machine; }
const kl_master_end *kl_master_outcome(const kl_master *m) { return &m->end; }
const kl_control *kl_master_control(const kl_master *m) { return &m->ctx.control.record; }

kl_master_view kl_master_inspect(const kl_master *m) {
    return (kl_master_view){m->phase,       &m->end,
                            &m->process,    &m->ctx,
                            &m->placer,     &m->recovery,
                            &m->rebalancer, &m->scheduler,
                            &m->verifier,   &m->checkpointer,
                            &m->epochs,     &m->batch,
                            &m->autoscaler, &m->early_stopping,
                            &m->updaters};
}

json_t *kl_master_status(const kl_master *m) {
    kl_master_view view = kl_master_inspect(m);
    return kl_describe_status(&view);
}

kl_history_update kl_master_history_update(kl_master *m, kl_process_facts facts) {
    const kl_commit *commit = m->ctx.commit;
    m->process = facts;
    return (kl_history_update){m->status_writer.status, commit->step, kl_span_of(&commit->losses),
                               m->ctx.spec && kl_context_is_trained(&m->ctx)};
}
