#include "master/context.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/rlimits.h"

void kl_context_start(kl_context *ctx, kl_master_task *task, void (*run)(kl_io_task *, kl_storage *),
                      void *module) {
    *task = (kl_master_task){{.run = run, .done = ctx->task_done, .context = module}, ctx};
    ctx->io->start(ctx->io, &task->io);
}

void kl_context_fail(kl_context *ctx, kl_code code, const char *fmt, ...) {
    if (ctx->failure.code) return;
    va_list args;
    va_start(args, fmt);
    vsnprintf(ctx->failure.text, sizeof ctx->failure.text, fmt, args);
    va_end(args);
    ctx->failure.code = code;
}

bool kl_context_need(kl_context *ctx, bool allocated) {
    if (!allocated)
        kl_context_fail(ctx, KL_ENOMEM, "the master is out of memory%s", kl_rlimit_remedy(ENOMEM).text);
    return allocated;
}
