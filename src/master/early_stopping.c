#include "master/early_stopping.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "master/epoch_records.h"
#include "proto/rule_switches.h"

bool kl_early_stopping_is_due(const kl_early_stopping *s) {
    const kl_context *ctx = s->ctx;
    return ctx->spec->job.monitor && kl_context_ends_period(ctx) &&
           ctx->commit->validation.step < ctx->commit->step;
}

static void fail_for_missing_figure(kl_context *ctx, const kl_metrics *figures) {
    kl_buf names = {0};
    for (uint32_t i = 0; i < figures->count; i++)
        kl_buf_printf(&names, "%s'%s'", i ? ", " : "", figures->at[i].name);
    kl_context_fail(ctx, KL_EINVAL,
                    "the job monitors '%s', but its evaluation gave %s%s: monitor a figure that it gives",
                    ctx->spec->job.monitor, figures->count ? "only " : "no figure",
                    names.data && !names.failed ? (char *)names.data : "");
    kl_buf_free(&names);
}

void kl_early_stopping_judge(kl_early_stopping *s, const kl_metrics *figures) {
    kl_context *ctx = s->ctx;
    const kl_job *job = &ctx->spec->job;
    if (!job->monitor) return;
    uint32_t i = 0;
    while (i < figures->count && strcmp(figures->at[i].name, job->monitor) != 0) i++;
    if (i == figures->count) {
        fail_for_missing_figure(ctx, figures);
        return;
    }
    double value = figures->at[i].sum / figures->at[i].weight;
    kl_validation *verdict = &s->verdict;
    *verdict = ctx->commit->validation;
    verdict->step = ctx->commit->step;
    verdict->since_best++;
    if (isfinite(value) && (!verdict->best_step ||
                            (job->monitor_max ? value > verdict->best_value : value < verdict->best_value)))
        *verdict = (kl_validation){
            .step = verdict->step, .best_step = verdict->step, .best_value = value, .best_figures = *figures};
    s->stops = job->patience && verdict->since_best >= job->patience && !kl_context_is_trained(ctx);
    s->judged_hash = kl_commit_hash(kl_span_of(ctx->commit_bytes));
}

bool kl_early_stopping_has_verdict(const kl_early_stopping *s) {
    return kl_early_stopping_is_due(s) && s->judged_hash == kl_commit_hash(kl_span_of(s->ctx->commit_bytes));
}

bool kl_early_stopping_needs_checkpoint(const kl_early_stopping *s) {
    return s->verdict.best_step == s->verdict.step && kl_obeys(s->ctx->io, KL_RULE_SAVE_BEST) &&
           kl_commit_hash(kl_span_of(&s->ctx->checkpoint->commit)) != s->judged_hash;
}

const kl_validation *kl_early_stopping_conclude(kl_early_stopping *s) {
    kl_context *ctx = s->ctx;
    kl_validation *verdict = &s->verdict;
    const char *monitor = ctx->spec->job.monitor;
    if (verdict->best_step == verdict->step)
        snprintf(verdict->best_checkpoint, sizeof verdict->best_checkpoint, "%s", ctx->checkpoint->name.text);
    if (s->stops && verdict->best_step)
        kl_run_log_event(&ctx->log, KL_QUIETLY, "stopped",
                         "stopping at step %lld: no %s has been better than the %.6g of step %lld",
                         (long long)verdict->step, monitor, verdict->best_value,
                         (long long)verdict->best_step);
    if (!verdict->best_step && (s->stops || kl_context_is_trained(ctx)))
        kl_logf(&ctx->io->log, "warning: no evaluation gave a finite %s, so the job's model is its last",
                monitor);
    ctx->log.changed = true;
    return verdict;
}

void kl_early_stopping_describe(const kl_context *ctx, json_t *json) {
    if (!ctx->spec) return;
    const kl_commit *commit = ctx->commit;
    const kl_job *job = &ctx->spec->job;
    bool is_early = commit->stopped && commit->step < (int64_t)kl_sampler_commits(job);
    json_object_set_new(json, "stopped_early", json_boolean(is_early));
    if (job->patience) json_object_set_new(json, "patience", json_integer(job->patience));
    int64_t best = commit->validation.best_step;
    if (!best) return;
    json_object_update_new(
        json,
        json_pack("{sI sI so* ss so}", "best_step", (json_int_t)best, "best_epoch",
                  (json_int_t)kl_sampler_epoch_of(job, best), "best_period",
                  job->evaluate_every ? json_integer(kl_sampler_period_of(job, best)) : NULL, "monitor",
                  job->monitor, "valid", kl_evaluation_to_json(&commit->validation.best_figures, false)));
}
