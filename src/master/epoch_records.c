#include "master/epoch_records.h"

#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

enum { RETRY_US = 1000000 };

void kl_epoch_records_free(kl_epoch_records *epochs) { json_decref(epochs->record); }

bool kl_epoch_records_are_due(const kl_epoch_records *epochs) {
    const kl_job *job = &epochs->ctx->spec->job;
    const kl_commit *commit = epochs->ctx->commit;
    return kl_context_ends_period(epochs->ctx) && kl_sampler_period_of(job, commit->step) > epochs->last &&
           (job->evaluate || commit->train_stats.epoch_metrics.count);
}

json_t *kl_evaluation_to_json(const kl_metrics *figures, bool test) {
    static const char prefix[] = "test/";
    kl_metrics chosen = {0};
    for (uint32_t i = 0; i < figures->count; i++) {
        const char *name = figures->at[i].name;
        if (!strncmp(name, prefix, strlen(prefix)) == test)
            kl_metrics_add(&chosen, name + (test ? strlen(prefix) : 0), figures->at[i].sum,
                           figures->at[i].weight);
    }
    return kl_metrics_to_json(&chosen);
}

static void run_write(kl_io_task *task, kl_storage *storage) {
    const kl_epoch_records *epochs = task->context;
    task->code = kl_job_dir_write_epoch(storage, epochs->writing, epochs->record, &task->err);
}

void kl_epoch_records_write(kl_epoch_records *epochs, const kl_metrics *evaluation) {
    kl_context *ctx = epochs->ctx;
    const kl_train_stats *stats = &ctx->commit->train_stats;
    const kl_job *job = &ctx->spec->job;
    int64_t step = ctx->commit->step;
    epochs->writing = kl_sampler_period_of(job, step);
    json_decref(epochs->record);
    epochs->record =
        json_pack("{sI so* sI so so so* so}", "epoch", (json_int_t)kl_sampler_epoch_of(job, step), "period",
                  job->evaluate_every ? json_integer(epochs->writing) : NULL, "step", (json_int_t)step,
                  "loss", kl_json_real(stats->epoch_loss_sum / (double)stats->epoch_records), "train",
                  kl_metrics_to_json(&stats->epoch_metrics), "valid",
                  job->monitor ? kl_evaluation_to_json(evaluation, false) : NULL, "test",
                  job->monitor ? kl_evaluation_to_json(evaluation, true) : kl_metrics_to_json(evaluation));
    if (kl_context_need(ctx, epochs->record)) kl_context_start(ctx, &epochs->task, run_write, epochs);
}

const char *kl_epoch_records_unit(const kl_epoch_records *epochs) {
    return epochs->ctx->spec->job.evaluate_every ? "evaluation" : "epoch";
}

void kl_epoch_records_on_written(kl_epoch_records *epochs) {
    kl_context *ctx = epochs->ctx;
    if (!epochs->task.io.code) {
        epochs->retry_us = 0;
        epochs->last = KL_MAX(epochs->last, epochs->writing);
        return;
    }
    epochs->fault = epochs->task.io.err;
    if (!epochs->retry_us)
        kl_logf(&ctx->io->log, "the job waits until the figures of %s %u can be written: %s",
                kl_epoch_records_unit(epochs), epochs->writing, epochs->fault.text);
    epochs->retry_us = ctx->io->now_us + RETRY_US;
    ctx->log.changed = true;
}

void kl_epoch_records_retry(kl_epoch_records *epochs) {
    if (epochs->ctx->io->now_us >= epochs->retry_us)
        kl_context_start(epochs->ctx, &epochs->task, run_write, epochs);
}
