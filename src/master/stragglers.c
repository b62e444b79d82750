#include "master/stragglers.h"

#include "monitor/diagnosis.h"
#include "proto/rule_switches.h"

enum {
    LATE_US = 50000, /* A lease is late after this, plus LATE_TIMES its usual time. */
    LATE_TIMES = 4,
    COMPUTING_TIMEOUTS = 10,
    MOST_DOUBLINGS = 20,
    STUCK_AT_END_US = 1000000,
};

uint64_t kl_slots_patience_us(const kl_step *step, uint32_t slots) {
    return LATE_US + LATE_TIMES * step->slot_us * slots;
}

static uint64_t hang_us(const kl_context *ctx) { return KL_HANG_TIMEOUTS * kl_context_timeout_us(ctx); }

/* An evaluation may have side effects, so it is run twice only on good evidence. The first has no usual time:
 * while its worker computes, it may take as long as the epoch's training would take that worker. */
static uint64_t evaluation_patience_us(const kl_context *ctx, const kl_member *worker) {
    const kl_job *job = &ctx->spec->job;
    if (ctx->step->evaluation_us || worker->usage.cores < KL_IDLE_CORES)
        return hang_us(ctx) + LATE_TIMES * ctx->step->evaluation_us;
    uint64_t epoch_us = kl_sampler_epoch_steps(job) * job->slots * ctx->step->slot_us;
    return KL_MAX(COMPUTING_TIMEOUTS * kl_context_timeout_us(ctx), epoch_us);
}

/* Where there is no usual time, each further worker gets twice as long, in case the work is slow for all. */
uint64_t kl_attempt_patience_us(const kl_context *ctx, const kl_granted *granted, uint32_t late_before) {
    const kl_step *step = ctx->step;
    if (step->plan.work == KL_TRAIN && step->slot_us) return kl_slots_patience_us(step, granted->queued);
    if (!kl_obeys(ctx->io, KL_RULE_PASS_BY)) return UINT64_MAX;
    uint64_t first_us =
        step->plan.work == KL_EVALUATE ? evaluation_patience_us(ctx, granted->worker) : hang_us(ctx);
    return first_us << KL_MIN(late_before, MOST_DOUBLINGS);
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
    kl_path work = held->work == KL_INITIALISE ? kl_path_of("sending the initial weights")
                   : held->work == KL_EVALUATE ? kl_path_of("an evaluation")
                                               : kl_path_of("step %lld", (long long)held->step);
    kl_run_log_event(&ctx->log, KL_ALOUD, "stuck", "%s has not finished %s after %.0f s, and is passed by",
                     kl_members_name(&ctx->members, worker).text, work.text, (double)age_us / 1e6);
}
