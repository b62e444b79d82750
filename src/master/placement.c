#include "master/placement.h"

#include <stdio.h>
#include <string.h>

#include "placement/placement.h"
#include "placement/traffic.h"

enum { NEXT_HOST_US = 2000000 }; /* How long after one member has joined another is still expected. */

void kl_placer_adopt(kl_placer *placer, kl_strategy_kind kind) {
    kl_context *ctx = placer->ctx;
    kl_control *record = &ctx->control.record;
    kl_error err;
    placer->strategy.kind = kind == KL_AUTO ? KL_UNEVEN_PS : kind;
    placer->uses_dedicated = kl_strategy_uses(&placer->strategy, ctx->spec, false);
    placer->uses_hosted = kl_strategy_uses(&placer->strategy, ctx->spec, true);
    snprintf(record->strategy, sizeof record->strategy, "%s", kl_strategy_name(placer->strategy.kind));
    if (kl_strategy_check(&placer->strategy, ctx->spec, &err)) kl_context_fail(ctx, err.code, "%s", err.text);
}

void kl_placer_recall(kl_placer *placer) {
    if (placer->strategy.kind == KL_AUTO)
        kl_strategy_named(placer->ctx->control.record.strategy, &placer->strategy.kind);
    if (placer->ctx->spec) kl_placer_adopt(placer, placer->strategy.kind);
}

/* Only a job that was started without dedicated servers may be scaled to none. */
bool kl_placer_resize(kl_placer *placer, kl_size size) {
    kl_context *ctx = placer->ctx;
    kl_control *record = &ctx->control.record;
    record->scale_requests++;
    record->workers_pinned |= size.workers != KL_UNCHANGED;
    if (size.workers != KL_UNCHANGED && size.workers != record->workers) {
        kl_run_log_event(&ctx->log, KL_ALOUD, "resized", "going from %u to %u workers", record->workers,
                         size.workers);
        record->workers = size.workers;
    }
    bool possible = size.servers <= KL_MAX_SERVERS && (size.servers || !ctx->config.policy.servers);
    if (!possible || size.servers == record->servers) return false;
    kl_run_log_event(&ctx->log, KL_ALOUD, "resized", "going from %u to %u servers", record->servers,
                     size.servers);
    record->servers = size.servers;
    return true;
}

bool kl_placer_servers_are_pinned(const kl_placer *placer) {
    const kl_policy *policy = &placer->ctx->config.policy;
    return policy->pins_servers || placer->ctx->control.record.servers != policy->servers;
}

/* Dedicated servers that the strategy has no use for still get partitions if the user asked for them, or if
 * no worker runs a server yet. */
uint32_t kl_placer_servers_wanted(const kl_placer *placer, bool hosted) {
    const kl_context *ctx = placer->ctx;
    const kl_control *wanted = &ctx->control.record;
    uint32_t replicas = ctx->config.policy.replicas;
    bool needed = placer->uses_dedicated || kl_placer_servers_are_pinned(placer) ||
                  !kl_members_count_servers(&ctx->members, true);
    uint32_t dedicated = needed ? KL_MIN(wanted->servers, kl_placement_most_servers(ctx->spec, replicas)) : 0;
    if (!hosted) return dedicated;
    uint32_t workers = KL_MAX(kl_members_count_workers(&ctx->members), wanted->workers);
    return placer->uses_hosted ? kl_embedded_servers_wanted(ctx->spec, workers, dedicated, replicas) : 0;
}

bool kl_placer_lacks_servers(const kl_placer *placer, bool hosted) {
    return kl_members_count_servers(&placer->ctx->members, hosted) < kl_placer_servers_wanted(placer, hosted);
}

bool kl_placer_awaits_hosts(const kl_placer *placer) {
    const kl_members *members = &placer->ctx->members;
    if (!placer->uses_hosted) return false;
    if (kl_members_count_workers(members) < kl_members_workers_needed(members)) return true;
    return kl_placer_lacks_servers(placer, true) && members->io->now_us - members->joined_us < NEXT_HOST_US;
}

void kl_placer_recruit_hosts(kl_placer *placer) {
    const kl_members *members = &placer->ctx->members;
    if (!placer->uses_hosted) return;
    for (size_t i = 0, wanted = kl_placer_servers_wanted(placer, true); i < members->workers.count && wanted;
         i++) {
        kl_member *worker = members->workers.at[i];
        if (worker->leaving) continue;
        if (!worker->hosting) kl_send(members->io, worker->conn, &(kl_message){.type = KL_HOST}, NULL);
        worker->hosting = true;
        wanted--;
    }
}

static uint32_t count_usable(const kl_placer *placer, bool hosted) {
    return KL_MIN(kl_placer_servers_wanted(placer, hosted),
                  kl_members_count_servers(&placer->ctx->members, hosted));
}

bool kl_placer_can_place(const kl_placer *placer) {
    return count_usable(placer, false) || (!placer->uses_dedicated && count_usable(placer, true));
}

kl_holder kl_holder_of(const kl_member *server) {
    kl_holder holder = {server->id, kl_host_id(server->host), server->host_worker != 0, server->ordinal, ""};
    memcpy(holder.address, server->address, sizeof holder.address);
    return holder;
}

/* A server's ordinal decides which partitions it gets. So that as few partitions move as possible, servers
 * keep the ordinals that they have, and free ordinals go to servers that hold something before spares. */
static void number_servers(kl_placer *placer, bool hosted, kl_map *goal) {
    enum { NUMBERED, HOLDERS, SPARES };
    const kl_members *members = &placer->ctx->members;
    uint32_t count = count_usable(placer, hosted);
    kl_servers unused = count ? ~(kl_servers)0 >> (64 - count) : 0;
    for (int round = NUMBERED; round <= SPARES; round++) {
        for (size_t i = 0; i < members->servers.count; i++) {
            kl_member *server = members->servers.at[i];
            if (!!server->host_worker != hosted) continue;
            if (round == NUMBERED && server->ordinal &&
                (server->leaving || !(unused & kl_server_bit(server->ordinal - 1))))
                server->ordinal = 0;
            bool has_turn = round == SPARES || (round == HOLDERS && server->position >= 0);
            if (has_turn && !server->ordinal && !server->leaving && unused)
                server->ordinal = kl_servers_first(unused) + 1;
            if (!server->ordinal) continue;
            unused &= ~kl_server_bit(server->ordinal - 1);
            goal->servers[goal->server_count + server->ordinal - 1] = kl_holder_of(server);
        }
    }
    goal->server_count += count;
}

bool kl_placer_place(kl_placer *placer, kl_map *goal) {
    goal->server_count = 0;
    number_servers(placer, false, goal);
    number_servers(placer, true, goal);
    return kl_placement_assign(goal, placer->ctx->spec, &placer->strategy,
                               placer->ctx->config.policy.replicas);
}
