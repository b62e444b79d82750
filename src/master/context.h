/* context.h: what master.c lends to each of its modules: the outside world, the job, and a few services.
 *
 * A module owns its struct, keeps a pointer to this context, and tells master.c what happened by returning
 * it. It never calls master.c, and does not know the phase. Every module's struct is valid when it is zeroed
 * but for its pointers to the context and to other modules. All of them run on the driver's thread, except
 * for the `run` of an I/O task.
 *
 * Failure is sticky. A module that cannot go on calls kl_context_fail and returns, and master.c ends the job
 * before the event is over. */
#ifndef KL_MASTER_CONTEXT_H
#define KL_MASTER_CONTEXT_H

#include "checkpoint/manifest.h"
#include "job/sampler.h"
#include "master/control.h"
#include "master/run_log.h"

typedef struct {
    kl_io *io;
    kl_master_config config;
    kl_spec *spec; /* NULL until a worker has declared the job. It never changes after that. */
    kl_catalog catalog;
    kl_error failure;

    kl_members members;
    kl_controller control;
    kl_run_log log;

    /* Many modules read these, but only the owner can change each. */
    const kl_generation *generation; /* recovery.c */
    const kl_map *map;               /* recovery.c */
    const kl_step *step;             /* scheduler.c */
    const kl_commit *commit;         /* committer.c: the last commit. */
    const kl_buf *commit_bytes;      /* committer.c: its encoding. */
    const kl_buf *call_values;       /* updaters.c: those since the last commit. */
    const kl_manifest *checkpoint;   /* checkpointer.c: the newest that this master wrote or restored. */

    void (*task_done)(kl_io_task *task); /* The event of master.c that ends every kl_master_task. */
    void *master;                        /* Only that event uses it. */
} kl_context;

/* An I/O task of a module. The module finds its result in `io` once that is no longer busy. */
typedef struct {
    kl_io_task io; /* It comes first, so that task_done can find the context. */
    kl_context *context;
} kl_master_task;

/* `run` finds `module` as the `context` of its kl_io_task. */
void kl_context_start(kl_context *ctx, kl_master_task *task, void (*run)(kl_io_task *, kl_storage *),
                      void *module);

/* Only the first failure is kept. */
void kl_context_fail(kl_context *ctx, kl_code code, const char *fmt, ...) KL_PRINTF(3, 4);
/* Fails the job for lack of memory unless `allocated`, which it returns. */
bool kl_context_need(kl_context *ctx, bool allocated);

static inline uint64_t kl_context_timeout_us(const kl_context *ctx) {
    return ctx->config.policy.timeout_ms * 1000;
}

/* Whether the job's last step has been committed. This and the next need the spec. */
static inline bool kl_context_is_trained(const kl_context *ctx) {
    return ctx->commit->stopped || ctx->commit->step == (int64_t)kl_sampler_commits(&ctx->spec->job);
}

/* Whether the last commit ends a period (job/sampler.h). That of step 0 ends none. */
static inline bool kl_context_ends_period(const kl_context *ctx) {
    const kl_job *job = &ctx->spec->job;
    int64_t step = ctx->commit->step;
    return step > 0 && (kl_context_is_trained(ctx) ||
                        kl_sampler_period_of(job, step) != kl_sampler_period_of(job, step + 1));
}

#endif
