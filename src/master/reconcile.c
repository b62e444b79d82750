/* reconcile.c: whether the copies that the servers report make one whole version, and the map of those that
 * do.
 */
#include "master/state.h"

enum {
    SETTLE_US = 100000,     /* for a holder that only lost its connection to call again */
    NEWS_US = 500000,       /* for one to hear of a new master */
    LAST_CALL_US = 1000000, /* for the holders, before stopping with no checkpoint */
};

static kl_span last_commit(const kl_member *server) { return kl_chain_last(kl_span_of(&server->chain)); }

/* Below KL_NO_VERSION if its chain makes no sense. */
static int64_t version_of(const kl_member *server) {
    kl_commit commit = {0};
    int64_t version = kl_commit_read(last_commit(server), &commit) ? commit.step : INT32_MIN;
    kl_commit_free(&commit);
    return version;
}

/* The server with the latest commit of the highest generation; NULL if none holds anything that is not
 * outdated. */
static const kl_member *find_head(const kl_master *m) {
    const kl_member *head = NULL;
    for (size_t i = 0; i < m->servers.count; i++) {
        const kl_member *server = m->servers.at[i];
        if (!server->installed || server->installed < m->settled) continue;
        if (!head || server->installed > head->installed ||
            (server->installed == head->installed && version_of(server) > version_of(head)))
            head = server;
    }
    return head && version_of(head) >= KL_NO_VERSION ? head : NULL;
}

/* Equal versions need not be equal state, so this goes by hash. No holder is further behind than the head's
 * chain is long, since it took each attempt's push only once it had that lease's version. */
static bool is_on_chain(const kl_master *m, const kl_member *server, const kl_member *head) {
    kl_reader missed;
    return server->installed && server->held.size == (m->spec->partitions.count + 7) / 8 &&
           kl_chain_after(kl_span_of(&head->chain), kl_commit_hash(last_commit(server)), &missed);
}

/* Gives servers the seats that they had under an earlier master. False if one of the map's is not here. */
static bool recall_ordinals(kl_master *m, const kl_member *head) {
    kl_map map = {0};
    bool all_here = kl_map_read(kl_span_of(&head->map), m->spec, &map);
    for (uint32_t s = 0; s < map.server_count; s++) {
        kl_member *server = kl_master_member(m, map.servers[s].id);
        if (server && !server->ordinal) server->ordinal = map.servers[s].ordinal;
        all_here &= server != NULL;
    }
    kl_map_free(&map);
    return all_here;
}

static bool map_copies(kl_master *m, const kl_member *head) {
    kl_map *map = &m->map;
    map->server_count = 0;
    if (!kl_master_need(m, kl_map_clear(map, m->spec->partitions.count))) return false;
    for (size_t i = 0; i < m->servers.count && map->server_count < KL_MAX_SERVERS; i++) {
        const kl_member *server = m->servers.at[i];
        if (!is_on_chain(m, server, head)) continue;
        for (size_t p = 0; p < map->holders.count; p++)
            if (server->held.data[p / 8] >> p % 8 & 1) map->holders.at[p] |= kl_server_bit(map->server_count);
        map->servers[map->server_count++] = kl_holder_of(server);
    }
    for (size_t p = 0; p < map->holders.count; p++)
        if (!map->holders.at[p]) return false;
    return true;
}

/* An old copy goes only where all that the move wanted in its place have arrived. */
static void drop_old_copies(kl_master *m) {
    const kl_map *next = &m->move.next;
    kl_servers wanted = 0;
    for (size_t p = 0; p < m->map.holders.count; p++) {
        if (!p || next->holders.at[p] != next->holders.at[p - 1])
            wanted = kl_map_translate(next, next->holders.at[p], &m->map);
        if (kl_servers_count(wanted & m->map.holders.at[p]) == kl_servers_count(next->holders.at[p]))
            m->map.holders.at[p] = wanted;
    }
}

kl_copies kl_master_find_copies(kl_master *m) {
    uint64_t waited_us = m->io->now_us - m->recovery.since_us;
    bool heard_all = m->spec && !m->spec_io_task.busy && !kl_master_is_owed(m);
    const kl_member *head = heard_all && !m->recovery.from_checkpoint ? find_head(m) : NULL;
    bool all_here = head && recall_ordinals(m, head);
    if (!head || !map_copies(m, head)) {
        uint64_t patience_us = m->control.took_over && !m->settled ? NEWS_US : SETTLE_US;
        if (m->stopping && (m->settled ? m->commit.step > 0 : m->control.record.generation != 0))
            patience_us = LAST_CALL_US;
        return m->recovery.expects_copies && waited_us < patience_us ? KL_COPIES_AWAITED : KL_COPIES_LOST;
    }
    /* To a new master, a replica that was cut off long ago looks whole too. */
    uint64_t patience_us =
        head->installed < m->control.record.generation ? kl_master_timeout_us(m) : SETTLE_US;
    if (!m->settled && !all_here && waited_us < patience_us) return KL_COPIES_AWAITED;
    if (m->move.stage == KL_ARRIVED) drop_old_copies(m);
    kl_buf_assign(&m->recovery.target, kl_span_of(&head->chain));
    return KL_COPIES_WHOLE;
}
