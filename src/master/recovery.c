#include "master/recovery.h"

#include "checkpoint/catalog.h"
#include "master/compare_copies.h"

/* How long a recovery waits, and for whom. */
enum {
    RECONNECT_US = 100000,   /* A holder that has only lost its connection. */
    NEW_MASTER_US = 500000,  /* A holder that has yet to learn that there is a new master. */
    LAST_CALL_US = 1000000,  /* Any holder, before the job stops without a checkpoint. */
    REPLACEMENT_US = 500000, /* The replacement of a lost server. */
};

void kl_recovery_free(kl_recovery *r) {
    kl_map_free(&r->map);
    kl_buf_free(&r->map_bytes);
    kl_buf_free(&r->target);
    kl_manifest_free(&r->found);
    kl_strings_free(&r->damaged);
}

void kl_recovery_fence(kl_recovery *r, kl_member *server) {
    server->owes = true;
    server->position = -1;
    kl_send(r->ctx->io, server->conn, &(kl_message){.type = KL_FENCE, .generation = r->generation}, NULL);
}

/* A job that is starting waits for all its servers, however long they take. A master that takes over gives
 * them one timeout to find it. */
void kl_recovery_begin(kl_recovery *r) {
    kl_context *ctx = r->ctx;
    bool is_first = !r->generation, took_over = ctx->control.took_over;
    r->generation = (is_first ? kl_generation_first(ctx->config.self.term) : r->generation) + 1;
    r->since_us = ctx->io->now_us;
    r->patience_us = is_first ? kl_context_timeout_us(ctx) : REPLACEMENT_US;
    if (!r->settled && !took_over) r->patience_us = UINT64_MAX;
    r->expects_copies = is_first ? ctx->spec != NULL : r->settled && !r->must_roll_back;
    ctx->log.changed = true;
    for (size_t i = 0; i < ctx->members.servers.count; i++) kl_recovery_fence(r, ctx->members.servers.at[i]);
}

bool kl_recovery_on_state(kl_member *server, const kl_message *state) {
    if (!server->owes) return false;
    server->owes = false;
    server->installed = state->state.installed;
    return kl_buf_assign(&server->map, state->state.map) &&
           kl_buf_assign(&server->chain, state->state.chain) &&
           kl_buf_assign(&server->held, state->state.held);
}

void kl_recovery_restart_waiting(kl_recovery *r) { r->since_us = r->ctx->io->now_us; }

static void count_partitions(kl_recovery *r) {
    uint32_t held[KL_MAX_SERVERS] = {0};
    r->copies = KL_MAX_SERVERS;
    for (size_t p = 0; p < r->map.holders.count; p++) {
        r->copies = KL_MIN(r->copies, kl_servers_count(r->map.holders.at[p]));
        for (kl_servers rest = r->map.holders.at[p]; rest; rest &= rest - 1) held[kl_servers_first(rest)]++;
    }
    for (size_t i = 0; i < r->ctx->members.servers.count; i++) {
        kl_member *server = r->ctx->members.servers.at[i];
        server->position = kl_map_find(&r->map, server->id);
        server->partitions = server->position < 0 ? 0 : held[server->position];
    }
}

static void install(kl_recovery *r, kl_install_mode mode) {
    kl_context *ctx = r->ctx;
    kl_map_drop_idle(&r->map);
    count_partitions(r);
    r->map_bytes.size = 0;
    kl_map_write(&r->map_bytes, &r->map);
    if (!kl_context_need(ctx, !r->map_bytes.failed && !r->target.failed)) return;
    r->mode = mode;
    kl_message order = {KL_INSTALL, r->generation, .install.mode = mode};
    /* An order with no map tells a former holder to drop its copies and become a spare. */
    for (size_t i = 0; i < ctx->members.servers.count; i++) {
        const kl_member *server = ctx->members.servers.at[i];
        if (server->position < 0 && server->installed) kl_send(ctx->io, server->conn, &order, NULL);
    }
    order.install.spec = mode == KL_KEEP ? "" : ctx->spec->text;
    order.install.checkpoint = mode == KL_KEEP ? "" : r->found.name.text;
    order.install.map = kl_span_of(&r->map_bytes);
    order.install.chain = kl_span_of(&r->target);
    kl_members_tell_holders(&ctx->members, &order);
}

/* A partition's old copies are dropped only if all the copies that the move wanted have arrived. */
static void drop_old_copies(kl_map *map, const kl_map *moved_to) {
    kl_servers wanted = 0;
    for (size_t p = 0; p < map->holders.count; p++) {
        if (!p || moved_to->holders.at[p] != moved_to->holders.at[p - 1])
            wanted = kl_map_translate(moved_to, moved_to->holders.at[p], map);
        if (kl_servers_count(wanted & map->holders.at[p]) == kl_servers_count(moved_to->holders.at[p]))
            map->holders.at[p] = wanted;
    }
}

static uint64_t patience_for_copies_us(const kl_recovery *r, bool stopping) {
    const kl_controller *control = &r->ctx->control;
    bool has_progress = r->settled ? r->ctx->commit->step > 0 : control->record.generation != 0;
    if (!r->expects_copies) return 0;
    if (stopping && has_progress) return LAST_CALL_US;
    return control->took_over && !r->settled ? NEW_MASTER_US : RECONNECT_US;
}

kl_copies kl_recovery_keep_copies(kl_recovery *r, bool heard_all, bool stopping, const kl_map *moved_to) {
    kl_context *ctx = r->ctx;
    uint64_t waited_us = ctx->io->now_us - r->since_us;
    kl_reconciled copies = {0};
    if (heard_all && !r->must_roll_back) copies = kl_reconcile_copies(ctx, r->settled, &r->map);
    if (!copies.head)
        return waited_us < patience_for_copies_us(r, stopping) ? KL_COPIES_AWAITED : KL_COPIES_LOST;
    /* To a new master, a replica that was cut off long ago looks whole too. If the control record names a
     * later generation, the servers that have it get a full timeout to connect. */
    bool is_outdated = copies.head->installed < ctx->control.record.generation;
    if (!r->settled && !copies.all_here &&
        waited_us < (is_outdated ? kl_context_timeout_us(ctx) : RECONNECT_US))
        return KL_COPIES_AWAITED;
    if (moved_to) drop_old_copies(&r->map, moved_to);
    kl_buf_assign(&r->target, kl_span_of(&copies.head->chain));
    install(r, KL_KEEP);
    return KL_COPIES_KEPT;
}

static void run_search(kl_io_task *task, kl_storage *storage) {
    kl_recovery *r = task->context;
    kl_manifest_free(&r->found);
    kl_strings_free(&r->damaged);
    task->code = kl_catalog_newest(storage, &r->ctx->catalog, r->search_below.text, &r->found, &r->damaged,
                                   &task->err);
}

bool kl_recovery_search(kl_recovery *r) {
    if (r->search.io.busy || !kl_placer_can_place(r->placer) || kl_placer_awaits_hosts(r->placer))
        return false;
    if (kl_placer_lacks_servers(r->placer, false) && r->ctx->io->now_us - r->since_us < r->patience_us)
        return false;
    r->search_below = r->damaged_from;
    kl_context_start(r->ctx, &r->search, run_search, r);
    return true;
}

static void note_damage(kl_recovery *r, const char *text) {
    kl_logf(&r->ctx->io->log, "a checkpoint is damaged: %s", text);
    r->saw_damage = true;
}

bool kl_recovery_roll_back(kl_recovery *r) {
    kl_context *ctx = r->ctx;
    for (size_t i = 0; i < r->damaged.count; i++) note_damage(r, r->damaged.at[i]);
    if (r->search.io.code) kl_context_fail(ctx, r->search.io.code, "%s", r->search.io.err.text);
    if (ctx->failure.code || !kl_placer_can_place(r->placer) ||
        !kl_context_need(ctx, kl_placer_place(r->placer, &r->map)))
        return false;
    r->target.size = 0;
    kl_chain_extend(&r->target, kl_span_of(&r->found.commit), 1);
    if (*r->found.name.text)
        install(r, KL_RESTORE);
    else if (!r->saw_damage && !*ctx->checkpoint->name.text)
        install(r, KL_EMPTY);
    else
        kl_context_fail(
            ctx, KL_ECORRUPT,
            "no checkpoint in %s/checkpoints can be restored: put one back, or remove that folder to "
            "train from the start",
            ctx->config.folder);
    return !ctx->failure.code;
}

void kl_recovery_distrust(kl_recovery *r, kl_checkpoint_name name, const char *damage) {
    note_damage(r, damage);
    r->damaged_from = name;
    r->must_roll_back = true;
}

/* A server that fails to keep its copies drops them, so the next recovery does without them. */
bool kl_recovery_on_installed(kl_recovery *r, kl_member *server, kl_outcome outcome) {
    kl_code code = (kl_code)outcome.code;
    if (!server->owes) return true;
    server->owes = false;
    if (r->mode == KL_RESTORE && (code == KL_ECORRUPT || code == KL_ENOTFOUND || code == KL_EIO)) {
        kl_recovery_distrust(r, r->found.name, outcome.text);
    } else if (code && r->mode != KL_KEEP) {
        kl_context_fail(r->ctx, code, "%s", outcome.text);
    }
    return !code;
}

void kl_recovery_send_map(const kl_recovery *r, const kl_member *worker) {
    kl_send(r->ctx->io, worker->conn,
            &(kl_message){KL_MAP, r->generation, .bytes = kl_span_of(&r->map_bytes)}, NULL);
}

void kl_recovery_settle(kl_recovery *r) {
    kl_context *ctx = r->ctx;
    uint32_t used = kl_servers_count(kl_map_hosted(&r->map, false)), wanted = ctx->control.record.servers;
    if (!r->settled && r->mode != KL_KEEP && ctx->config.policy.pins_servers &&
        used < KL_MIN(wanted, kl_members_count_servers(&ctx->members, false)))
        kl_logf(&ctx->io->log,
                "warning: this model and --strategy keep only %u servers busy, so the others of --servers %u "
                "stand by",
                used, wanted);
    kl_run_log_note_install(&ctx->log, ctx->commit, r->mode, !r->settled, ctx->control.took_over);
    r->settled = ctx->control.record.generation = r->generation;
    r->must_roll_back = false;
    for (size_t i = 0; i < ctx->members.workers.count; i++)
        kl_recovery_send_map(r, ctx->members.workers.at[i]);
}

void kl_recovery_note_checkpoint(kl_recovery *r) { *r->damaged_from.text = '\0'; }
