#include "master/async.h"

#include "proto/rule_switches.h"

enum { FURTHEST_AHEAD = 8 }; /* A worker whose lanes are this many steps ahead helps with the slowest lane. */

/* At worst the oldest attempt is committed last, after all the other live ones and the new one. */
static bool is_within_bound(const kl_context *ctx) {
    const kl_step *step = ctx->step;
    if (!step->granted.count || !kl_obeys(ctx->io, KL_RULE_STALENESS)) return true;
    return ctx->commit->step - step->granted.at[0].version + (int64_t)step->granted.count <=
           ctx->spec->job.staleness;
}

/* It is the free lane that is furthest behind, but a worker prefers its own, whose data it has in memory. */
int kl_async_choose_lane(const kl_context *ctx, size_t worker) {
    if (!is_within_bound(ctx)) return -1;
    const kl_job *job = &ctx->spec->job;
    const uint32_t *cursors = ctx->commit->cursors.at;
    uint64_t end = kl_sampler_next_barrier(job, (uint64_t)ctx->commit->step / job->slots);
    bool leased[KL_MAX_SLOTS] = {false};
    for (size_t g = 0; g < ctx->step->granted.count; g++)
        leased[ctx->step->granted.at[g].attempt.first] = true;
    int any = -1, own = -1;
    for (uint32_t lane = 0; lane < job->slots; lane++) {
        if (leased[lane] || cursors[lane] == end) continue;
        if (any < 0 || cursors[lane] < cursors[any]) any = (int)lane;
        if (lane % ctx->members.workers.count == worker && (own < 0 || cursors[lane] < cursors[own]))
            own = (int)lane;
    }
    return own >= 0 && cursors[own] < cursors[any] + FURTHEST_AHEAD ? own : any;
}

bool kl_async_is_at_barrier(const kl_context *ctx) {
    const kl_job *job = &ctx->spec->job;
    uint64_t commits = (uint64_t)ctx->commit->step;
    return commits == kl_sampler_next_barrier(job, (commits - 1) / job->slots) * job->slots;
}
