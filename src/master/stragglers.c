#include "master/stragglers.h"

#include "master/task_kinds.h"
#include "monitor/stall_diagnosis.h"
#include "proto/rule_switches.h"

enum {
    LATE_US = 50000, /* A lease is late after this, plus LATE_TIMES its usual time. */
    LATE_TIMES = 4,
    IDLE_TIMEOUTS = 20, /* An evaluation is late after so many timeouts with no use of the CPU. */
    COMPUTING_TIMEOUTS = 1200,
    MOST_DOUBLINGS = 20,
    STUCK_AT_END_US = 1000000,
};

uint64_t kl_slots_patience_us(const kl_step *step, uint32_t slots) {
    return LATE_US + LATE_TIMES * step->slot_us * slots;
}

static uint64_t hang_us(const kl_context *ctx) { return KL_HANG_TIMEOUTS * kl_context_timeout_us(ctx); }

static bool has_idle_worker(const kl_members *members) {
    for (size_t i = 0; i < members->workers.count; i++)
        if (kl_member_is_idle(members->workers.at[i])) return true;
    return false;
}

/* Asks the worker's supervisor to end it. Returns false if it has none, or that has not done so in good time.
 */
static bool is_being_ended(kl_stragglers *s, kl_member *worker) {
    kl_context *ctx = s->ctx;
    if (!ctx->config.supervised || !worker->launch) return false;
    if (!worker->hung_us) {
        worker->hung_us = ctx->io->now_us;
        worker->preempted = true; /* The evaluation is not to be blamed for killing it. */
        s->hung_evaluations++;
        kl_run_log_event(&ctx->log, KL_ALOUD, "stuck",
                         "%s has not finished an evaluation after %.0f s, and uses no CPU, so it is ended",
                         kl_members_name(&ctx->members, worker).text,
                         (double)(worker->hung_us - worker->assignment.since_us) / 1e6);
    }
    return ctx->io->now_us - worker->hung_us < IDLE_TIMEOUTS * kl_context_timeout_us(ctx);
}

/* An evaluation may write files or upload them, so it is run again only on good evidence, and if possible
 * only once its worker is gone. A worker that computes is never ended here, but may be spinning in a
 * deadlock, so it too is passed by in the end. Each further try gets twice as long. */
static bool is_evaluation_late(kl_stragglers *s, kl_member *worker, uint64_t age_us, uint32_t late_before) {
    const kl_context *ctx = s->ctx;
    uint64_t now_us = ctx->io->now_us;
    if (worker->usage.cores >= KL_IDLE_CORES) worker->computed_us = now_us;
    if (age_us < LATE_TIMES * ctx->step->evaluation_us || !has_idle_worker(&ctx->members)) return false;
    uint64_t unit_us = kl_context_timeout_us(ctx)
                       << KL_MIN(late_before + s->hung_evaluations, MOST_DOUBLINGS);
    if (worker->hung_us || KL_MIN(age_us, now_us - worker->computed_us) >= IDLE_TIMEOUTS * unit_us)
        return !is_being_ended(s, worker);
    uint64_t epoch_us = kl_sampler_epoch_steps(&ctx->spec->job) * ctx->spec->job.slots * ctx->step->slot_us;
    return age_us >= KL_MAX(COMPUTING_TIMEOUTS * unit_us, epoch_us);
}

/* Where there is no usual time, each further worker gets twice as long, in case the work is slow for all. */
bool kl_stragglers_is_late(kl_stragglers *s, const kl_granted *granted, uint32_t late_before) {
    const kl_context *ctx = s->ctx;
    const kl_step *step = ctx->step;
    uint64_t age_us = ctx->io->now_us - granted->start_us;
    kl_lateness lateness = kl_task_kinds[step->plan.work].lateness;
    if (lateness == KL_LATE_BY_PACE && step->slot_us)
        return age_us >= kl_slots_patience_us(step, granted->queued);
    if (!kl_obeys(ctx->io, KL_RULE_PASS_BY)) return false;
    if (lateness == KL_LATE_BY_IDLENESS) return is_evaluation_late(s, granted->worker, age_us, late_before);
    return age_us >= hang_us(ctx) << KL_MIN(late_before, MOST_DOUBLINGS);
}

static bool is_awaited(const kl_step *step, const kl_member *worker) {
    for (size_t g = 0; g < step->granted.count; g++)
        if (step->granted.at[g].worker == worker) return true;
    return false;
}

void kl_report_if_stuck(kl_context *ctx, kl_member *worker, bool job_is_done) {
    kl_assignment *held = &worker->assignment;
    uint64_t age_us = ctx->io->now_us - held->since_us,
             stuck_us = job_is_done ? STUCK_AT_END_US : hang_us(ctx);
    if (!held->end || held->reported_stuck || age_us < stuck_us || is_awaited(ctx->step, worker)) return;
    held->reported_stuck = true;
    kl_path work = kl_task_name(held->work, held->step);
    kl_run_log_event(&ctx->log, KL_ALOUD, "stuck", "%s has not finished %s after %.0f s, and is passed by",
                     kl_members_name(&ctx->members, worker).text, work.text, (double)age_us / 1e6);
}
