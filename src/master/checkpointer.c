#include "master/checkpointer.h"

#include <stdio.h>
#include <string.h>

#include "checkpoint/catalog.h"
#include "checkpoint/model_export.h"
#include "job/job_dir.h"
#include "proto/rule_switches.h"

enum {
    GAP_IN_COSTS = 50, /* By default, checkpoints take about 2% of the time, within the next two bounds. */
    SHORTEST_GAP_US = 100000,
    SHORTEST_BUCKET_GAP_US = 10000000, /* Its requests are charged for, however quick they are. */
    LONGEST_GAP_US = 30000000,
    FIRST_GAP_US = 250000,
    RETRY_US = 1000000,
};

void kl_checkpointer_free(kl_checkpointer *c) {
    kl_manifest_free(&c->newest);
    kl_manifest_free(&c->building);
    kl_manifest_free(&c->sealing);
    json_decref(c->result);
}

void kl_checkpointer_hurry(kl_checkpointer *c) { c->due_us = 0; }

void kl_checkpointer_abandon(kl_checkpointer *c) {
    kl_manifest_free(&c->building);
    for (size_t i = 0; i < c->ctx->members.servers.count; i++) c->ctx->members.servers.at[i]->saving = false;
}

void kl_checkpointer_on_rollback(kl_checkpointer *c) { c->must_be_whole = true; }

void kl_checkpointer_take_newest(kl_checkpointer *c, kl_manifest *manifest) {
    kl_manifest_free(&c->newest);
    c->newest = *manifest;
    *manifest = (kl_manifest){0};
    c->must_be_whole = false;
}

static uint64_t gap_us(const kl_checkpointer *c, uint64_t default_us) {
    return c->ctx->config.policy.checkpoint_ms ? c->ctx->config.policy.checkpoint_ms * 1000 : default_us;
}

/* Time that passed under earlier masters counts, or a job whose masters keep dying would never be saved. */
void kl_checkpointer_start_timer(kl_checkpointer *c) {
    const kl_io *io = c->ctx->io;
    uint64_t *saved_wall_us = &c->ctx->control.record.saved_wall_us, wait_us = gap_us(c, FIRST_GAP_US);
    if (!*saved_wall_us || *saved_wall_us > io->wall_us) *saved_wall_us = io->wall_us;
    c->due_us = io->now_us + wait_us - KL_MIN(wait_us, io->wall_us - *saved_wall_us);
}

static kl_save_result note_fault(kl_checkpointer *c, const char *cause, bool stopping) {
    if (stopping)
        kl_logf(&c->ctx->io->log, "stopping with no new checkpoint: %s", cause);
    else if (!*c->fault)
        kl_logf(&c->ctx->io->log, "a checkpoint failed, and will be tried again: %s", cause);
    snprintf(c->fault, sizeof c->fault, "%s", cause);
    c->must_be_whole = c->ctx->log.changed = true;
    c->due_us = c->ctx->io->now_us + RETRY_US;
    kl_checkpointer_abandon(c);
    return KL_SAVE_FAILED;
}

static void begin(kl_checkpointer *c, kl_checkpoint_name name) {
    kl_context *ctx = c->ctx;
    c->tried = name;
    c->start_us = ctx->io->now_us;
    c->building = (kl_manifest){.name = name, .step = ctx->commit->step};
    if (!kl_context_need(ctx, kl_buf_assign(&c->building.commit, kl_span_of(ctx->commit_bytes)))) return;
    bool whole = c->must_be_whole || !*c->newest.name.text || kl_manifest_needs_compacting(&c->newest);
    kl_message order = {KL_SAVE, *ctx->generation,
                        .save = {name.text, whole ? KL_NO_VERSION : c->newest.step}};
    kl_members_tell_holders(&ctx->members, &order);
}

bool kl_checkpointer_is_due(const kl_checkpointer *c) {
    return !*c->building.name.text && !c->seal.io.busy && c->ctx->io->now_us >= c->due_us;
}

void kl_checkpointer_on_snapshot(kl_checkpointer *c, uint64_t since_us) {
    c->snapshot_us = c->ctx->io->now_us - since_us;
    if (!*c->fault) kl_checkpointer_hurry(c);
}

kl_save_result kl_checkpointer_poll(kl_checkpointer *c) {
    const kl_context *ctx = c->ctx;
    if (*c->building.name.text || c->seal.io.busy) return KL_SAVE_PENDING;
    if (ctx->commit->step == KL_NO_VERSION ||
        kl_commit_hash(kl_span_of(&c->newest.commit)) == kl_commit_hash(kl_span_of(ctx->commit_bytes)))
        return KL_SAVE_CURRENT;
    bool lacks_weights = ctx->spec->job.worker_updates && !kl_commit_is_snapshot(ctx->commit);
    if (ctx->io->now_us < c->due_us || (lacks_weights && kl_obeys(ctx->io, KL_RULE_SNAPSHOT)))
        return KL_SAVE_PENDING;
    kl_checkpoint_name name = kl_checkpoint_name_of(*ctx->generation, ctx->commit->step);
    if (!strcmp(name.text, c->tried.text)) return KL_SAVE_NAME_TAKEN;
    begin(c, name);
    return KL_SAVE_PENDING;
}

static void run_seal(kl_io_task *task, kl_storage *storage) {
    kl_checkpointer *c = task->context;
    task->code = kl_manifest_write(storage, &c->ctx->catalog, &c->sealing, &task->err);
    if (task->code || !*c->newest.name.text ||
        !kl_catalog_tidy(storage, &c->ctx->catalog, &c->sealing, &c->newest,
                         kl_obeys(c->ctx->io, KL_RULE_PIN_BEST), &c->tidy_err))
        c->tidy_err.code = KL_OK;
}

static bool add_file(kl_checkpointer *c, const kl_member *server, const kl_message *saved) {
    kl_manifest *manifest = &c->building;
    kl_reader in = kl_reader_of(saved->saved.extents);
    kl_manifest_file file = {kl_checkpoint_file_of(manifest->name.text, (uint32_t)server->position),
                             saved->saved.file_bytes};
    bool fits = true;
    while (in.left && !in.failed) {
        kl_extent extent = {.file = (uint32_t)manifest->files.count};
        kl_extent_codec(&(kl_codec){.in = &in}, &extent);
        fits &= kl_list_push(&manifest->extents, extent);
    }
    return !in.failed && kl_context_need(c->ctx, fits && kl_list_push(&manifest->files, file));
}

kl_save_result kl_checkpointer_on_saved(kl_checkpointer *c, kl_member *server, const kl_message *saved,
                                        bool stopping) {
    bool was_abandoned = !server->saving || strcmp(saved->saved.name, c->building.name.text) != 0;
    if (was_abandoned) return KL_SAVE_PENDING;
    if (saved->outcome.code) return note_fault(c, saved->outcome.text, stopping);
    if (!add_file(c, server, saved)) return KL_SAVE_BAD_REPLY;
    server->saving = false;
    if (c->building.files.count < c->ctx->map->server_count) return KL_SAVE_PENDING;
    kl_error err;
    if (kl_manifest_inherit(&c->building, &c->newest, c->ctx->spec, &err))
        return note_fault(c, err.text, stopping);
    c->sealing = c->building;
    c->building = (kl_manifest){0};
    kl_context_start(c->ctx, &c->seal, run_seal, c);
    return KL_SAVE_SEALING;
}

bool kl_checkpointer_on_sealed(kl_checkpointer *c, bool stopping) {
    kl_context *ctx = c->ctx;
    if (c->seal.io.code) {
        kl_manifest_free(&c->sealing);
        note_fault(c, c->seal.io.err.text, stopping);
        return false;
    }
    if (c->tidy_err.code) kl_logf(&ctx->io->log, "an old checkpoint stays: %s", c->tidy_err.text);
    if (*c->fault) kl_logf(&ctx->io->log, "checkpoints work again");
    *c->fault = '\0';
    kl_checkpointer_take_newest(c, &c->sealing);
    kl_run_log_event(&ctx->log, KL_QUIETLY, "checkpoint", "step %lld is saved", (long long)c->newest.step);
    ctx->control.record.saved_wall_us = ctx->io->wall_us;
    uint64_t cost_us = ctx->io->now_us - c->start_us + c->snapshot_us;
    uint64_t shortest_us = kl_is_bucket_url(ctx->config.folder) ? SHORTEST_BUCKET_GAP_US : SHORTEST_GAP_US;
    c->due_us = c->start_us + gap_us(c, KL_MIN(KL_MAX(GAP_IN_COSTS * cost_us, shortest_us), LONGEST_GAP_US));
    return true;
}

static void run_export(kl_io_task *task, kl_storage *storage) {
    const kl_checkpointer *c = task->context;
    const kl_context *ctx = c->ctx;
    char sha256[KL_SHA256_HEX_BYTES];
    kl_checkpoint_name best = kl_commit_best_checkpoint(ctx->commit);
    kl_manifest earlier = {0};
    task->code =
        *best.text ? kl_manifest_read(storage, &ctx->catalog, best.text, &earlier, &task->err) : KL_OK;
    if (!task->code)
        task->code = kl_export_model(storage, &ctx->catalog, *best.text ? &earlier : &c->newest,
                                     ctx->io->thread_pool != NULL, sha256, &task->err);
    kl_manifest_free(&earlier);
    if (!task->code && json_object_set_new(c->result, "model_sha256", json_string(sha256)))
        task->code = kl_fail_memory(&task->err);
    if (!task->code)
        task->code = kl_storage_put_json(storage, KL_RESULT_FILE, c->result, KL_PUT_DURABLE, &task->err);
}

void kl_checkpointer_export(kl_checkpointer *c, json_t *result) {
    json_decref(c->result);
    c->result = result;
    if (kl_context_need(c->ctx, result)) kl_context_start(c->ctx, &c->export, run_export, c);
}

kl_export_result kl_checkpointer_on_exported(kl_checkpointer *c, bool stopping) {
    const kl_io_task *task = &c->export.io;
    if (task->code == KL_ECORRUPT || task->code == KL_ENOTFOUND) {
        if (*kl_commit_best_checkpoint(c->ctx->commit).text) return KL_EXPORT_BEST_DAMAGED;
        c->newest.commit.size = 0; /* It now matches no commit, so the servers save theirs again. */
        note_fault(c, task->err.text, stopping);
    } else if (task->code) {
        kl_context_fail(c->ctx, task->code,
                        "the model could not be written (%s): mend that, and run the same command again",
                        task->err.text);
    }
    return task->code ? KL_EXPORT_FAILED : KL_EXPORT_DONE;
}
