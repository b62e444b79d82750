/* recovery.c: the one procedure for starting, taking over, losing a server and ending a move: fence the
 * servers, keep their copies if they make one whole version, else go back to a checkpoint, install the new
 * generation, lease. It may be interrupted anywhere, and starts again. */
#include <stdlib.h>
#include <string.h>

#include "checkpoint/catalog.h"
#include "master/state.h"

enum {
    REPLACEMENT_US = 500000, /* for a lost server's replacement, before going on with fewer */
    FIRST_SAVE_US = 250000,
};

void kl_master_fence(kl_master *m, kl_member *server) {
    server->owes = true;
    server->position = -1;
    server->receiving = server->copying = false;
    kl_send(m->io, server->conn, &(kl_message){.type = KL_FENCE, .generation = m->generation}, NULL);
}

void kl_master_recover(kl_master *m) {
    m->phase = KL_GATHERING;
    m->generation++;
    m->recovery.since_us = m->io->now_us;
    m->recovery.patience_us = m->settled || m->control.took_over ? REPLACEMENT_US : UINT64_MAX;
    m->recovery.expects_copies = m->settled && !m->recovery.from_checkpoint;
    m->move.evacuating = false;
    if (m->move.stage != KL_ARRIVED) m->move.stage = KL_NO_MOVE;
    m->step.granted.count = 0;
    m->report.due_us = 0;
    kl_master_abandon_save(m);
    for (size_t i = 0; i < m->servers.count; i++) kl_master_fence(m, m->servers.at[i]);
}

bool kl_master_on_state(kl_master *m, kl_member *server, const kl_message *state) {
    if (m->phase != KL_GATHERING || !server->owes) return false;
    server->owes = false;
    server->installed = state->state.installed;
    if (!kl_buf_assign(&server->map, state->state.map) ||
        !kl_buf_assign(&server->chain, state->state.chain) ||
        !kl_buf_assign(&server->held, state->state.held))
        return false;
    kl_master_gather(m);
    return true;
}

void kl_master_send_map(kl_master *m, kl_member *worker) {
    kl_send(m->io, worker->conn, &(kl_message){KL_MAP, m->generation, .bytes = kl_span_of(&m->map_bytes)},
            NULL);
}

static void count_partitions(kl_master *m) {
    uint32_t held[KL_MAX_SERVERS] = {0};
    m->copies = KL_MAX_SERVERS;
    for (size_t p = 0; p < m->map.holders.count; p++) {
        m->copies = KL_MIN(m->copies, kl_servers_count(m->map.holders.at[p]));
        for (kl_servers rest = m->map.holders.at[p]; rest; rest &= rest - 1) held[kl_servers_first(rest)]++;
    }
    for (size_t i = 0; i < m->servers.count; i++) {
        kl_member *server = m->servers.at[i];
        server->position = kl_map_find(&m->map, server->id);
        server->partitions = server->position < 0 ? 0 : held[server->position];
    }
}

static void install(kl_master *m, kl_install_mode mode) {
    kl_map_drop_idle(&m->map);
    count_partitions(m);
    m->map_bytes.size = 0;
    kl_map_write(&m->map_bytes, &m->map);
    if (!kl_master_need(m, !m->map_bytes.failed && !m->recovery.target.failed)) return;
    m->phase = KL_INSTALLING;
    m->recovery.mode = mode;
    m->save.whole |= mode != KL_KEEP; /* the newest checkpoint may be of a future that is undone */
    kl_message order = {KL_INSTALL, m->generation, .install.mode = mode};
    for (size_t i = 0; i < m->servers.count; i++) {
        const kl_member *server = m->servers.at[i];
        if (server->position < 0 && server->installed)
            kl_send(m->io, server->conn, &order, NULL); /* now a spare */
    }
    order.install.spec = mode == KL_KEEP ? "" : m->spec->text;
    order.install.checkpoint = m->recovery.restoring.name.text;
    order.install.map = kl_span_of(&m->map_bytes);
    order.install.chain = kl_span_of(&m->recovery.target);
    kl_master_tell_holders(m, &order);
}

static void roll_back(kl_master *m) {
    if (!kl_master_can_place(m)) { /* those that were here have begun to leave */
        kl_master_recover(m);
        return;
    }
    if (!kl_master_need(m, kl_master_place(m, &m->map))) return;
    const kl_manifest *checkpoint = &m->recovery.restoring;
    kl_chain_extend(&m->recovery.target, kl_span_of(&checkpoint->commit), 1);
    if (*checkpoint->name.text)
        install(m, KL_RESTORE);
    else if (!m->recovery.saw_damage && !*m->save.newest.name.text)
        install(m, KL_EMPTY);
    else
        kl_master_fail(
            m, KL_ECORRUPT,
            "no checkpoint in %s/checkpoints can be restored: put one back, or remove that folder to "
            "train from the start",
            m->config.folder);
}

static void run_search(kl_io_task *io_task, kl_storage *storage) {
    kl_master *m = io_task->context;
    io_task->code = kl_catalog_newest(storage, &m->catalog, m->recovery.searching_below.text,
                                      &m->recovery.found, &m->recovery.damaged, &io_task->err);
}

static void end_search(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    bool current = m->phase == KL_SEARCHING && m->recovery.searching == m->generation;
    for (size_t i = 0; current && i < m->recovery.damaged.count; i++) {
        kl_logf(&m->io->log, "a checkpoint is damaged: %s", m->recovery.damaged.at[i]);
        m->recovery.saw_damage = true;
    }
    kl_strings_free(&m->recovery.damaged);
    if (!current) {
        kl_manifest_free(&m->recovery.found);
        kl_master_gather(m);
        return;
    }
    kl_manifest_free(&m->recovery.restoring);
    m->recovery.restoring = m->recovery.found;
    m->recovery.found = (kl_manifest){0};
    if (io_task->code)
        kl_master_fail(m, io_task->code, "%s", io_task->err.text);
    else
        roll_back(m);
}

void kl_master_gather(kl_master *m) {
    if (m->phase != KL_GATHERING) return;
    bool heard_all = m->spec && !m->spec_io_task.busy && !kl_master_is_owed(m);
    kl_copies copies = kl_master_find_copies(m);
    if (copies == KL_COPIES_WHOLE) install(m, KL_KEEP);
    if (copies != KL_COPIES_LOST) return;
    uint64_t waited_us = m->io->now_us - m->recovery.since_us;
    if (m->stopping && !kl_master_is_owed(m))
        kl_master_finish(m, KL_MASTER_STOPPED); /* there is nothing to save */
    /* A manifest that is being written may be the newest, and the tidying after it must not race the
     * restoring. */
    if (m->stopping || !heard_all || m->recovery.search.busy || m->save.io_task.busy) return;
    bool lacks_some = kl_master_count_servers(m, false) < kl_master_servers_wanted(m, false);
    if (!kl_master_can_place(m) || (lacks_some && waited_us < m->recovery.patience_us)) return;
    if (kl_master_awaits_hosts(m)) return;
    m->phase = KL_SEARCHING;
    m->recovery.searching = m->generation;
    m->recovery.searching_below = m->recovery.below;
    m->recovery.search = (kl_io_task){.run = run_search, .done = end_search, .context = m};
    m->io->start(m->io, &m->recovery.search);
}

/* Time that passed under earlier masters counts, or a job whose masters keep dying would never be saved. */
static void time_first_save(kl_master *m) {
    uint64_t wall_us = m->io->wall_us,
             wait_us = m->config.policy.checkpoint_ms ? m->config.policy.checkpoint_ms * 1000 : FIRST_SAVE_US;
    if (!m->control.record.saved_wall_us || m->control.record.saved_wall_us > wall_us)
        m->control.record.saved_wall_us = wall_us;
    m->save.due_us = m->io->now_us + wait_us - KL_MIN(wait_us, wall_us - m->control.record.saved_wall_us);
}

static void settle(kl_master *m) {
    int64_t step_before = m->settled ? m->commit.step : m->report.step;
    kl_span target = kl_chain_last(kl_span_of(&m->recovery.target));
    if (!m->step.slots) m->step.slots = calloc(m->spec->job.slots, sizeof *m->step.slots);
    if (!m->step.norms) m->step.norms = calloc(m->spec->partitions.count, sizeof *m->step.norms);
    if (!kl_master_need(m, m->step.slots && m->step.norms && kl_buf_assign(&m->commit_bytes, target) &&
                               kl_commit_read(target, &m->commit)))
        return;
    size_t lanes = m->spec->job.async ? m->spec->job.slots : 0;
    while (m->commit.cursors.count < lanes)
        if (!kl_master_need(m, kl_list_push(&m->commit.cursors, 0))) return;
    if (m->recovery.mode == KL_RESTORE) {
        kl_manifest_free(&m->save.newest);
        m->save.newest = m->recovery.restoring;
        m->recovery.restoring = (kl_manifest){0};
        m->save.whole = false;
    }
    uint32_t busy = kl_servers_count(kl_map_hosted(&m->map, false));
    if (!m->settled && m->recovery.mode != KL_KEEP &&
        busy < KL_MIN(m->control.record.servers, kl_master_count_servers(m, false)) &&
        m->config.policy.pins_servers)
        kl_logf(&m->io->log,
                "warning: this model and --strategy keep only %u servers busy, so the others of --servers %u "
                "stand by",
                busy, m->control.record.servers);
    kl_master_note_install(m, step_before);
    if (!m->settled) {
        time_first_save(m);
        kl_master_servers_changed(m);
        if (m->spec->job.async && m->config.policy.verify > 0) {
            kl_master_fail(
                m, KL_EINVAL,
                "--verify needs --mode exact: in async mode no two workers compute on the same weights");
            return;
        }
    }
    m->settled = m->control.record.generation = m->generation;
    m->recovery.from_checkpoint = false;
    if (m->move.stage == KL_ARRIVED) m->move.failures = 0;
    m->move.stage = KL_NO_MOVE;
    m->move.due = true;
    kl_master_restart_measuring(m);
    for (size_t i = 0; i < m->workers.count; i++) kl_master_send_map(m, m->workers.at[i]);
    kl_master_next(m);
}

void kl_master_on_installed(kl_master *m, kl_member *server, const kl_message *installed) {
    if (m->phase != KL_INSTALLING || !server->owes) return;
    server->owes = false;
    kl_code code = (kl_code)installed->outcome.code;
    if (!code) {
        if (!kl_master_is_owed(m)) settle(m);
    } else if (m->recovery.mode == KL_KEEP) { /* it has wiped itself, so the next round rolls back */
        kl_master_recover(m);
    } else if (m->recovery.mode == KL_RESTORE &&
               (code == KL_ECORRUPT || code == KL_ENOTFOUND || code == KL_EIO)) {
        kl_logf(&m->io->log, "a checkpoint is damaged: %s", installed->outcome.text);
        m->recovery.below = m->recovery.restoring.name;
        m->recovery.saw_damage = m->recovery.from_checkpoint = true;
        kl_master_recover(m);
    } else {
        kl_master_fail(m, code, "%s", installed->outcome.text);
    }
}
