/* checkpointer.c: when to take a checkpoint, its manifest, and what waits for one: stopping, finishing,
 * and the leaving of the last server. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/catalog.h"
#include "job/job_dir.h"
#include "master/state.h"
#include "proto/rule_switches.h"

enum {
    COST_TIMES = 50, /* so that checkpoints take about 2% of the time */
    SHORTEST_US = 100000,
    LONGEST_US = 30000000,
    RETRY_US = 1000000,
};

void kl_master_abandon_save(kl_master *m) {
    kl_manifest_free(&m->save.building);
    for (size_t i = 0; i < m->servers.count; i++) m->servers.at[i]->saving = false;
}

static void release_holders(kl_master *m) {
    for (size_t i = m->servers.count; i--;)
        if (m->servers.at[i]->leaving)
            kl_master_dismiss(m, m->servers.at[i], (kl_outcome){KL_EDRAINED, "told to leave"},
                              "leaves, with no server to take its partitions");
    if (m->move.evacuating) kl_master_recover(m);
}

static void note_fault(kl_master *m, const char *cause) {
    if (m->stopping)
        kl_logf(&m->io->log, "stopping with no new checkpoint: %s", cause);
    else if (!*m->save.fault)
        kl_logf(&m->io->log, "a checkpoint failed, and will be tried again: %s", cause);
    snprintf(m->save.fault, sizeof m->save.fault, "%s", cause);
    m->save.whole = true;
    m->save.due_us = m->io->now_us + RETRY_US;
    m->report.due_us = 0;
    kl_master_abandon_save(m);
    if (m->stopping)
        kl_master_finish(m, KL_MASTER_STOPPED);
    else if (m->move.evacuating)
        release_holders(m);
}

static void run_export(kl_io_task *io_task, kl_storage *storage) {
    const kl_master *m = io_task->context;
    char sha256[KL_SHA256_HEX_BYTES];
    io_task->code =
        kl_export_model(storage, &m->catalog, &m->save.newest, m->io->thread_pool, sha256, &io_task->err);
    if (!io_task->code && json_object_set_new(m->finish.result, "model_sha256", json_string(sha256)))
        io_task->code = kl_fail_memory(&io_task->err);
    if (!io_task->code)
        io_task->code =
            kl_storage_put_json(storage, KL_RESULT_FILE, m->finish.result, KL_PUT_DURABLE, &io_task->err);
}

static void end_export(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    if (m->phase == KL_OVER) return;
    if (!io_task->code) {
        kl_master_finish(m, KL_MASTER_DONE);
    } else if (io_task->code == KL_ECORRUPT ||
               io_task->code == KL_ENOTFOUND) { /* the servers still have it all */
        m->save.newest.commit.size = 0;
        note_fault(m, io_task->err.text);
        if (m->phase != KL_OVER) kl_master_recover(m);
    } else {
        kl_master_fail(m, io_task->code,
                       "the model could not be written (%s): mend that, and run the same command again",
                       io_task->err.text);
    }
}

static void export_model(kl_master *m) {
    json_decref(m->finish.result);
    m->finish.result = kl_master_result(m);
    if (!kl_master_need(m, m->finish.result)) return;
    m->phase = KL_EXPORTING;
    m->finish.io_task = (kl_io_task){.run = run_export, .done = end_export, .context = m};
    m->io->start(m->io, &m->finish.io_task);
    if (!kl_obeys(m->io, KL_RULE_DURABLE_END)) kl_master_finish(m, KL_MASTER_DONE);
}

static void after_checkpoint(kl_master *m) {
    if (m->stopping) {
        kl_master_finish(m, KL_MASTER_STOPPED);
    } else if (m->move.evacuating) {
        release_holders(m);
    } else {
        export_model(m);
    }
}

static void run_seal(kl_io_task *io_task, kl_storage *storage) {
    kl_master *m = io_task->context;
    io_task->code = kl_manifest_write(storage, &m->catalog, &m->save.sealing, &io_task->err);
    if (io_task->code || !*m->save.newest.name.text ||
        !kl_catalog_tidy(storage, &m->catalog, &m->save.sealing, &m->save.newest, &m->save.tidy_err))
        m->save.tidy_err.code = KL_OK;
}

static void end_seal(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    if (io_task->code) {
        kl_manifest_free(&m->save.sealing);
        note_fault(m, io_task->err.text);
    } else {
        if (m->save.tidy_err.code) kl_logf(&m->io->log, "an old checkpoint stays: %s", m->save.tidy_err.text);
        if (*m->save.fault) kl_logf(&m->io->log, "checkpoints work again");
        kl_manifest_free(&m->save.newest);
        m->save.newest = m->save.sealing;
        m->save.sealing = (kl_manifest){0};
        m->save.whole = false;
        kl_master_note(m, "checkpoint", "step %lld is saved", (long long)m->save.newest.step);
        m->control.record.saved_wall_us = m->io->wall_us;
        *m->save.fault = *m->recovery.below.text = '\0';
        uint64_t cost_us = m->io->now_us - m->save.start_us;
        uint64_t wait_us = KL_MIN(KL_MAX(COST_TIMES * cost_us, SHORTEST_US), LONGEST_US);
        m->save.due_us =
            m->phase == KL_AWAITING_CHECKPOINT
                ? 0
                : m->save.start_us +
                      (m->config.policy.checkpoint_ms ? m->config.policy.checkpoint_ms * 1000 : wait_us);
        m->report.due_us = 0;
    }
    kl_master_gather(m);
    kl_master_consider_saving(m);
}

static void seal(kl_master *m) {
    kl_error err;
    if (kl_manifest_inherit(&m->save.building, &m->save.newest, m->spec, &err)) {
        note_fault(m, err.text);
        return;
    }
    m->save.sealing = m->save.building;
    m->save.building = (kl_manifest){0};
    m->save.io_task = (kl_io_task){.run = run_seal, .done = end_seal, .context = m};
    m->io->start(m->io, &m->save.io_task);
    kl_master_consider_moving(m); /* or checkpoints back to back would leave it no turn */
}

bool kl_master_on_saved(kl_master *m, kl_member *server, const kl_message *saved) {
    kl_manifest *manifest = &m->save.building;
    if (!server->saving || strcmp(saved->saved.name, manifest->name.text) != 0)
        return true; /* it was abandoned */
    if (saved->outcome.code) {
        note_fault(m, saved->outcome.text);
        return true;
    }
    kl_reader in = kl_reader_of(saved->saved.extents);
    kl_manifest_file file = {kl_checkpoint_file_of(manifest->name.text, (uint32_t)server->position),
                             saved->saved.file_bytes};
    bool fits = true;
    while (in.left && !in.failed) {
        kl_extent extent = {.file = (uint32_t)manifest->files.count};
        kl_extent_codec(&(kl_codec){.in = &in}, &extent);
        fits &= kl_list_push(&manifest->extents, extent);
    }
    if (in.failed || !kl_master_need(m, fits && kl_list_push(&manifest->files, file))) return false;
    server->saving = false;
    if (manifest->files.count == m->map.server_count) seal(m);
    return true;
}

static void begin_save(kl_master *m, kl_checkpoint_name name) {
    m->save.tried = name;
    m->save.start_us = m->io->now_us;
    m->save.building = (kl_manifest){.name = name, .step = m->commit.step};
    if (!kl_master_need(m, kl_buf_assign(&m->save.building.commit, kl_span_of(&m->commit_bytes)))) return;
    bool whole = m->save.whole || !*m->save.newest.name.text || kl_manifest_needs_compacting(&m->save.newest);
    kl_master_tell_holders(m,
                           &(kl_message){KL_SAVE, m->generation,
                                         .save = {name.text, whole ? KL_NO_VERSION : m->save.newest.step}});
}

void kl_master_consider_saving(kl_master *m) {
    if (kl_master_is_recovering(m) || m->phase > KL_AWAITING_CHECKPOINT || *m->save.building.name.text ||
        m->save.io_task.busy || m->move.stage)
        return;
    bool awaits_checkpoint = m->phase == KL_AWAITING_CHECKPOINT;
    if (m->commit.step == KL_NO_VERSION ||
        kl_commit_hash(kl_span_of(&m->save.newest.commit)) == kl_commit_hash(kl_span_of(&m->commit_bytes))) {
        if (awaits_checkpoint) after_checkpoint(m);
        return;
    }
    if (m->io->now_us < m->save.due_us) return;
    kl_checkpoint_name name = kl_checkpoint_name_of(m->generation, m->commit.step);
    if (strcmp(name.text, m->save.tried.text) != 0)
        begin_save(m, name);
    else if (awaits_checkpoint)
        kl_master_recover(m); /* a path is never written twice: a new generation has new ones */
}
