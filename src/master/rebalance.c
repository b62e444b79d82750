#include "master/rebalance.h"

#include "placement/placement.h"

enum { FIRST_RETRY_US = 250000, MOST_DOUBLINGS = 8 };

void kl_rebalancer_free(kl_rebalancer *r) { kl_map_free(&r->next); }

void kl_rebalancer_review(kl_rebalancer *r) { r->due = true; }

void kl_rebalancer_expect_servers(kl_rebalancer *r) {
    r->due = true;
    r->changed_us = r->ctx->io->now_us;
    r->retry_us = 0;
}

static void enter(kl_rebalancer *r, kl_move_stage stage) {
    r->stage = stage;
    r->stage_us = r->ctx->io->now_us;
    r->ctx->log.changed = true;
}

static void end_round_if_copied(kl_rebalancer *r) {
    for (size_t i = 0; i < r->ctx->members.servers.count; i++)
        if (r->ctx->members.servers.at[i]->copying) return;
    enter(r, r->stage == KL_COPYING ? KL_CAUGHT_UP : KL_ARRIVED);
}

static void order_copies(kl_rebalancer *r, kl_move_stage stage, const kl_message *order) {
    enter(r, stage);
    for (size_t i = 0; i < r->ctx->members.servers.count; i++) {
        kl_member *server = r->ctx->members.servers.at[i];
        server->copying = server->receiving;
        if (server->copying) kl_send(r->ctx->io, server->conn, order, NULL);
    }
    end_round_if_copied(r);
}

static void begin_move(kl_rebalancer *r, kl_span map_bytes) {
    kl_context *ctx = r->ctx;
    kl_servers receivers = 0;
    uint32_t copies = 0, drops = 0;
    for (size_t p = 0; p < r->next.holders.count; p++) {
        kl_servers before = ctx->map->holders.at[p], after = r->next.holders.at[p];
        receivers |= after & ~before;
        copies += (after & ~before) != 0;
        drops += (before & ~after) != 0;
    }
    if (!copies && !drops) return;
    if (copies)
        kl_run_log_event(&ctx->log, KL_QUIETLY, "resized", "copying %u partitions to %u of the servers",
                         copies, kl_servers_count(receivers));
    for (; receivers; receivers &= receivers - 1)
        kl_members_find(&ctx->members, r->next.servers[kl_servers_first(receivers)].id)->receiving = true;
    kl_buf to = {0};
    kl_map_write(&to, &r->next);
    if (kl_context_need(ctx, !to.failed))
        order_copies(
            r, KL_COPYING,
            &(kl_message){KL_COPY, *ctx->generation, .copy = {ctx->spec->text, map_bytes, kl_span_of(&to)}});
    kl_buf_free(&to);
}

static bool has_leaving_holder(const kl_members *members) {
    for (size_t i = 0; i < members->servers.count; i++)
        if (members->servers.at[i]->leaving && members->servers.at[i]->position >= 0) return true;
    return false;
}

/* With too few servers, a replacement gets one timeout to join before the others share out its partitions. */
static bool may_begin(const kl_rebalancer *r) {
    const kl_context *ctx = r->ctx;
    if (!r->due || r->stage || r->evacuating || ctx->io->now_us < r->retry_us) return false;
    if (ctx->commit->step == KL_NO_VERSION || kl_context_is_trained(ctx)) return false;
    bool lacks_servers =
        kl_placer_lacks_servers(r->placer, false) || kl_placer_lacks_servers(r->placer, true);
    return !lacks_servers || ctx->io->now_us - r->changed_us > kl_context_timeout_us(ctx);
}

bool kl_rebalancer_begin(kl_rebalancer *r, kl_span map_bytes) {
    kl_context *ctx = r->ctx;
    if (!may_begin(r)) return false;
    r->due = false;
    ctx->log.changed = true;
    bool can_place = kl_placer_can_place(r->placer);
    r->evacuating = has_leaving_holder(&ctx->members) && (!can_place || r->failures > 1);
    kl_map goal = {0};
    if (can_place && !r->evacuating &&
        kl_context_need(ctx,
                        kl_placer_place(r->placer, &goal) && kl_placement_step(ctx->map, &goal, &r->next)))
        begin_move(r, map_bytes);
    kl_map_free(&goal);
    return r->evacuating;
}

bool kl_rebalancer_on_copied(kl_rebalancer *r, kl_member *server, kl_outcome outcome) {
    if (!server->receiving) return true;
    if (outcome.code) {
        kl_logf(&r->ctx->io->log, "pserver %u could not copy its partitions, and will try again: %s",
                server->pid, outcome.text);
        r->retry_us = r->ctx->io->now_us + ((uint64_t)FIRST_RETRY_US << KL_MIN(r->failures, MOST_DOUBLINGS));
        r->failures++;
    } else if (server->copying) {
        server->copying = false;
        end_round_if_copied(r);
    }
    return !outcome.code;
}

/* A step that no worker is computing may never end, and a server that is leaving will not wait for long. */
bool kl_rebalancer_should_interrupt(const kl_rebalancer *r) {
    const kl_members *members = &r->ctx->members;
    if (r->stage != KL_CAUGHT_UP) return false;
    if (has_leaving_holder(members) && r->ctx->io->now_us - r->stage_us > kl_context_timeout_us(r->ctx))
        return true;
    for (size_t i = 0; i < members->workers.count; i++)
        if (members->workers.at[i]->busy) return false;
    return true;
}

void kl_rebalancer_begin_last_round(kl_rebalancer *r) {
    kl_buf chain = {0};
    kl_chain_extend(&chain, kl_span_of(r->ctx->commit_bytes), 1);
    if (kl_context_need(r->ctx, !chain.failed))
        order_copies(r, KL_LAST_ROUND,
                     &(kl_message){KL_COPY, *r->ctx->generation, .copy.chain = kl_span_of(&chain)});
    kl_buf_free(&chain);
}

void kl_rebalancer_on_fence(kl_rebalancer *r) {
    r->evacuating = false;
    if (r->stage != KL_ARRIVED) r->stage = KL_NO_MOVE;
    for (size_t i = 0; i < r->ctx->members.servers.count; i++)
        r->ctx->members.servers.at[i]->receiving = r->ctx->members.servers.at[i]->copying = false;
}

/* A partition gains only one holder in a move, so another move may be needed. */
void kl_rebalancer_on_settled(kl_rebalancer *r) {
    if (r->stage == KL_ARRIVED) r->failures = 0;
    r->stage = KL_NO_MOVE;
    r->due = true;
}
