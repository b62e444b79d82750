/* async.h: which slot to lease next in async mode. A lane is one slot's sequence of steps. Up to a barrier
 * (job/sampler.h), each lane goes at its own pace, and the last commit has the step that each has reached.
 *
 * Invariant 11: a lane has at most one live attempt, and no live attempt is staler than the job allows. */
#ifndef KL_MASTER_ASYNC_H
#define KL_MASTER_ASYNC_H

#include "master/context.h"

/* The lane to lease to the worker with that index among the members. Returns -1 if no lane is free, or if
 * another lease could make a gradient too stale. */
int kl_async_choose_lane(const kl_context *ctx, size_t worker);
/* Whether every lane has reached the same barrier. */
bool kl_async_is_at_barrier(const kl_context *ctx);

#endif
