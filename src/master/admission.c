#include "master/admission.h"

#include <string.h>

#include "base/hash.h"
#include "job/job_dir.h"
#include "proto/rule_switches.h"

static void run_write_spec(kl_io_task *task, kl_storage *storage) {
    const kl_context *ctx = task->context;
    task->code = kl_job_dir_write_spec(storage, ctx->spec, &task->err);
}

static kl_code take_declaration(kl_admission *admission, const char *text, kl_error *err) {
    kl_context *ctx = admission->ctx;
    if (ctx->spec) {
        if (!kl_obeys(ctx->io, KL_RULE_SCHEMA) || !kl_spec_match(ctx->spec, text, err)) return KL_OK;
        return kl_job_dir_explain_conflict(ctx->config.folder, err);
    }
    if (kl_spec_parse(text, &ctx->spec, err)) return err->code;
    ctx->catalog.spec = ctx->spec;
    kl_placer_adopt(admission->placer, admission->placer->strategy.kind);
    kl_context_start(ctx, &admission->spec_task, run_write_spec, ctx);
    return KL_OK;
}

static uint64_t build_of(const kl_hello *hello) { return kl_hash(hello->build, strlen(hello->build), 0); }

static kl_code check(kl_admission *admission, const kl_hello *hello, kl_error *err) {
    const kl_context *ctx = admission->ctx;
    const kl_members *members = &ctx->members;
    if (kl_members_count(members) == KL_MAX_MEMBERS)
        return kl_fail(err, KL_EINVAL, 0, "the job has %d members already", KL_MAX_MEMBERS);
    if (hello->role != KL_WORKER) return KL_OK;
    if (kl_controller_is_faulty(&ctx->control, hello->id))
        return kl_fail(err, KL_EFAILED, 0,
                       "this worker has computed a wrong gradient, and may not come back");
    if (ctx->config.policy.verify > 0 && members->workers.count &&
        members->workers.at[0]->build != build_of(hello))
        return kl_fail(err, KL_ECONFLICT, 0,
                       "--verify needs workers that compute alike, and this one ('%s') is unlike the others: "
                       "`kilter status --json` has their builds",
                       hello->build);
    return take_declaration(admission, hello->spec, err);
}

static void register_worker(kl_context *ctx, kl_member *worker, const kl_hello *hello) {
    worker->build = build_of(hello);
    worker->tally = kl_run_log_add_worker(&ctx->log, hello);
    size_t ever = ctx->log.tallies.count;
    if (!ctx->control.took_over && ever == ctx->spec->job.slots + 1 && ctx->members.workers.count == ever)
        kl_logf(&ctx->io->log,
                "warning: there are more workers than slots (%u), so the rest only stand by: raise --slots "
                "to use them",
                ctx->spec->job.slots);
}

bool kl_admission_is_superseded(const kl_admission *admission, const kl_hello *hello) {
    const kl_leader *self = &admission->ctx->config.self;
    return kl_obeys(admission->ctx->io, KL_RULE_TERM) &&
           (hello->term > self->term || (hello->term == self->term && hello->master_id != self->id));
}

kl_member *kl_admit(kl_admission *admission, kl_conn *conn, const kl_hello *hello) {
    kl_context *ctx = admission->ctx;
    kl_error err;
    if (check(admission, hello, &err)) {
        kl_send(ctx->io, conn, &(kl_message){KL_END, .outcome = {err.code, err.text}}, NULL);
        return NULL;
    }
    kl_member *member = ctx->failure.code ? NULL : kl_members_add(&ctx->members, conn, hello);
    if (!kl_context_need(ctx, member) || !member) return NULL;
    kl_run_log_event(&ctx->log, KL_QUIETLY, "joined", "%s joins",
                     kl_members_name(&ctx->members, member).text);
    kl_message welcome = {KL_WELCOME, *ctx->generation,
                          .welcome = {ctx->config.self.id, (uint32_t)ctx->config.policy.timeout_ms}};
    kl_send(ctx->io, conn, &welcome, NULL);
    if (member->role == KL_WORKER) register_worker(ctx, member, hello);
    return member;
}
