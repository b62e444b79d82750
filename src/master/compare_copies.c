#include "master/compare_copies.h"

#include "master/placement.h"

static kl_span last_commit(const kl_member *server) { return kl_chain_last(kl_span_of(&server->chain)); }

/* Gives a number that rises from each commit to the next. It is negative if the chain cannot be read. */
static int64_t progress_of(const kl_member *server) {
    kl_commit commit = {0};
    int64_t progress = kl_commit_read(last_commit(server), &commit)
                           ? (commit.step - KL_NO_VERSION) << 30 | commit.revision
                           : -1;
    kl_commit_free(&commit);
    return progress;
}

static const kl_member *find_head(const kl_members *members, kl_generation oldest) {
    const kl_member *head = NULL;
    for (size_t i = 0; i < members->servers.count; i++) {
        const kl_member *server = members->servers.at[i];
        if (!server->installed || server->installed < oldest) continue;
        if (!head || server->installed > head->installed ||
            (server->installed == head->installed && progress_of(server) > progress_of(head)))
            head = server;
    }
    return head && progress_of(head) >= 0 ? head : NULL;
}

/* After a rollback, two servers can be at the same step of different histories, so this compares hashes. The
 * head's chain is always long enough for a true holder: a holder takes a push only once it has applied the
 * version that the push was computed on, so it cannot fall further behind than that. */
static bool is_on_chain(const kl_spec *spec, const kl_member *server, const kl_member *head) {
    kl_reader missed;
    return server->installed && server->held.size == (spec->partitions.count + 7) / 8 &&
           kl_chain_after(kl_span_of(&head->chain), kl_commit_hash(last_commit(server)), &missed);
}

/* Returns whether every server of the head's map is a member. */
static bool recall_ordinals(kl_context *ctx, const kl_member *head) {
    kl_map map = {0};
    bool all_here = kl_map_read(kl_span_of(&head->map), ctx->spec, &map);
    for (uint32_t s = 0; s < map.server_count; s++) {
        kl_member *server = kl_members_find(&ctx->members, map.servers[s].id);
        if (server && !server->ordinal) server->ordinal = map.servers[s].ordinal;
        all_here &= server != NULL;
    }
    kl_map_free(&map);
    return all_here;
}

/* Returns whether every partition has a copy. */
static bool map_copies(kl_context *ctx, const kl_member *head, kl_map *map) {
    map->server_count = 0;
    if (!kl_context_need(ctx, kl_map_clear(map, ctx->spec->partitions.count))) return false;
    for (size_t i = 0; i < ctx->members.servers.count && map->server_count < KL_MAX_SERVERS; i++) {
        const kl_member *server = ctx->members.servers.at[i];
        if (!is_on_chain(ctx->spec, server, head)) continue;
        for (size_t p = 0; p < map->holders.count; p++)
            if (server->held.data[p / 8] >> p % 8 & 1) map->holders.at[p] |= kl_server_bit(map->server_count);
        map->servers[map->server_count++] = kl_holder_of(server);
    }
    for (size_t p = 0; p < map->holders.count; p++)
        if (!map->holders.at[p]) return false;
    return true;
}

kl_reconciled kl_reconcile_copies(kl_context *ctx, kl_generation oldest, kl_map *map) {
    const kl_member *head = find_head(&ctx->members, oldest);
    bool all_here = head && recall_ordinals(ctx, head);
    return (kl_reconciled){head && map_copies(ctx, head, map) ? head : NULL, all_here};
}
