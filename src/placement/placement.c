#include "placement/placement.h"

#include <stdlib.h>
#include <string.h>

enum { SHARD_BYTES_A_COLUMN = 256 };

uint32_t kl_placement_most_servers(const kl_spec *spec, uint32_t replicas) {
    return (uint32_t)KL_MIN(spec->partitions.count + replicas - 1, KL_MAX_SERVERS);
}

/* Estimates a partition's traffic. A frozen tensor is sent only once, so it hardly counts. A table's traffic
 * is not known yet, so it is guessed from the width. */
static uint64_t load_of(const kl_spec *spec, uint32_t p) {
    const kl_partition *partition = &spec->partitions.at[p];
    if (partition->is_table)
        return (uint64_t)spec->tables.at[partition->owner].declared.width * SHARD_BYTES_A_COLUMN;
    bool frozen = !kl_tensor_is_stepped(&spec->tensors.at[partition->owner].declared);
    return partition->size_bytes / (frozen ? 16 : 1) + 1;
}

/* A pool is either the dedicated servers or those embedded in workers, with the load given to each so far. */
typedef struct {
    uint32_t count, positions[KL_MAX_SERVERS];
    uint64_t loads[KL_MAX_SERVERS];
    KL_LIST(uint32_t) packed; /* These partitions wait to be spread over the pool together. */
} pool;

typedef struct {
    const kl_spec *spec;
    kl_map *map;
    /* This has the holder of each partition's first copy. While packed partitions are being spread it is an
     * index in the pool, and afterwards a position in the map. */
    uint8_t *owners;
} assignment_pass;

static void add_to_pool(pool *into, kl_servers servers) {
    for (; servers; servers &= servers - 1) into->positions[into->count++] = kl_servers_first(servers);
}

/* Packed partitions are spread by adding one server at a time. The newcomer takes from the end of the fullest
 * server's share for as long as that evens them out. So a job that gains a server moves nothing between the
 * others. */
static void add_server(const assignment_pass *assign, const pool *to, uint32_t newcomer, uint64_t *loads,
                       size_t *counts) {
    size_t cursors[KL_MAX_SERVERS];
    for (uint32_t s = 0; s < newcomer; s++) cursors[s] = to->packed.count;
    for (;;) {
        int fullest = -1;
        for (uint32_t s = 0; s < newcomer; s++)
            if (counts[s] > 1 && (fullest < 0 || loads[s] > loads[fullest])) fullest = (int)s;
        if (fullest < 0) return;
        size_t at = cursors[fullest] - 1;
        while (assign->owners[to->packed.at[at]] != fullest) at--;
        uint64_t load = load_of(assign->spec, to->packed.at[at]);
        if (counts[newcomer] && loads[newcomer] + load >= loads[fullest]) return;
        cursors[fullest] = at;
        assign->owners[to->packed.at[at]] = (uint8_t)newcomer;
        loads[fullest] -= load;
        loads[newcomer] += load;
        counts[fullest]--;
        counts[newcomer]++;
    }
}

static void assign_packed(const assignment_pass *assign, pool *to) {
    uint64_t loads[KL_MAX_SERVERS] = {0};
    size_t counts[KL_MAX_SERVERS] = {to->packed.count};
    for (size_t i = 0; i < to->packed.count; i++) loads[0] += load_of(assign->spec, to->packed.at[i]);
    for (uint32_t s = 1; s < to->count; s++) add_server(assign, to, s, loads, counts);
    for (size_t i = 0; i < to->packed.count; i++)
        assign->owners[to->packed.at[i]] = (uint8_t)to->positions[assign->owners[to->packed.at[i]]];
    for (uint32_t s = 0; s < to->count; s++) to->loads[s] += loads[s];
    to->packed.count = 0;
}

/* Cuts one tensor or table into pieces, and gives them to the least loaded servers that it may be on. A
 * server number beyond the pool's size wraps around. */
static void assign_pieces(const assignment_pass *assign, pool *to, kl_placed placed, kl_location location) {
    kl_servers open = 0;
    for (kl_servers rest = location.numbers ? location.numbers : ~(kl_servers)0; rest; rest &= rest - 1)
        open |= kl_server_bit(kl_servers_first(rest) % to->count);
    uint32_t pieces = location.cut == KL_CUT_NEVER ? 1 : KL_MIN(kl_servers_count(open), placed.count);
    for (uint32_t p = placed.first, end = p + placed.count; pieces; pieces--) {
        uint32_t least = kl_servers_first(open);
        for (uint32_t s = least; s < to->count; s++)
            if (open & kl_server_bit(s) && to->loads[s] < to->loads[least]) least = s;
        open &= ~kl_server_bit(least);
        for (uint32_t size = (end - p + pieces - 1) / pieces; size; size--, p++) {
            assign->owners[p] = (uint8_t)to->positions[least];
            to->loads[least] += load_of(assign->spec, p);
        }
    }
}

/* Chooses the server for one more copy of what `set` holds. It prefers another host, then the server with the
 * fewest shares, then the next after the owner. */
static uint32_t choose_replica(const kl_map *map, const pool *in, uint32_t owner, kl_servers set,
                               const uint32_t *shares) {
    kl_servers crowded = 0;
    for (kl_servers rest = set; rest; rest &= rest - 1)
        crowded |= kl_map_on_host(map, map->servers[kl_servers_first(rest)].host);
    uint32_t best = owner, least = UINT32_MAX;
    for (uint32_t offset = 1; offset < in->count; offset++) {
        uint32_t s = (owner + offset) % in->count;
        kl_servers bit = kl_server_bit(in->positions[s]);
        uint32_t cost = shares[s] + (crowded & bit ? UINT16_MAX : 0);
        if (set & bit || cost >= least) continue;
        best = s;
        least = cost;
    }
    return best;
}

/* Sets sets[p], for each position p in the pool, to the servers that hold a copy of what p owns. */
static void replicate(const kl_map *map, const pool *in, uint32_t replicas, kl_servers *sets) {
    uint32_t shares[KL_MAX_SERVERS];
    for (uint32_t s = 0; s < in->count; s++) {
        sets[in->positions[s]] = kl_server_bit(in->positions[s]);
        shares[s] = in->loads[s] != 0;
    }
    for (uint32_t copy = 1; copy < KL_MIN(replicas, in->count); copy++) {
        for (uint32_t owner = 0; owner < in->count; owner++) {
            if (!in->loads[owner]) continue;
            uint32_t replica = choose_replica(map, in, owner, sets[in->positions[owner]], shares);
            sets[in->positions[owner]] |= kl_server_bit(in->positions[replica]);
            shares[replica]++;
        }
    }
}

/* Tensors are packed together, but each table on its own, so that a table's traffic is spread evenly however
 * large it turns out to be. */
static bool assign_all(const assignment_pass *assign, const kl_strategy *strategy, pool pools[2]) {
    for (size_t i = 0; i < kl_placed_count(assign->spec); i++) {
        kl_placed placed = kl_placed_at(assign->spec, i);
        kl_location location = kl_strategy_location(strategy, placed);
        pool *to = &pools[location.with_workers && pools[1].count];
        if (placed.count && !to->count) return false;
        if (placed.is_table) assign_packed(assign, to);
        if (placed.count && location.cut != KL_CUT_PACKED) assign_pieces(assign, to, placed, location);
        for (uint32_t p = 0; location.cut == KL_CUT_PACKED && p < placed.count; p++)
            if (!kl_list_push(&to->packed, placed.first + p)) return false;
    }
    assign_packed(assign, &pools[0]);
    assign_packed(assign, &pools[1]);
    return true;
}

bool kl_placement_assign(kl_map *map, const kl_spec *spec, const kl_strategy *strategy, uint32_t replicas) {
    assignment_pass assign = {spec, map, calloc(spec->partitions.count, 1)};
    pool pools[2] = {{0}, {0}}; /* Pool 0 has the dedicated servers, and pool 1 those embedded in workers. */
    add_to_pool(&pools[1], kl_map_hosted(map, true));
    add_to_pool(&pools[pools[1].count && !kl_strategy_uses(strategy, spec, false)],
                kl_map_hosted(map, false));
    bool assigned =
        assign.owners && kl_map_clear(map, spec->partitions.count) && assign_all(&assign, strategy, pools);
    kl_servers sets[KL_MAX_SERVERS] = {0};
    replicate(map, &pools[0], replicas, sets);
    replicate(map, &pools[1], KL_MAX(replicas, KL_WORKERS_REPLICAS), sets);
    for (size_t p = 0; assigned && p < spec->partitions.count; p++)
        map->holders.at[p] = sets[assign.owners[p]];
    free(pools[0].packed.at);
    free(pools[1].packed.at);
    free(assign.owners);
    return assigned;
}

static kl_servers step_towards(kl_servers held, kl_servers wanted, uint32_t copies) {
    kl_servers missing = wanted & ~held;
    held |= missing & -missing;
    while (kl_servers_count(held) > copies) {
        kl_servers unwanted = held & ~wanted;
        held &= ~(unwanted & -unwanted);
    }
    return held;
}

bool kl_placement_step(const kl_map *now, const kl_map *goal, kl_map *next) {
    if (!kl_map_clear(next, now->holders.count)) return false;
    next->server_count = now->server_count;
    memcpy(next->servers, now->servers, sizeof next->servers);
    for (uint32_t s = 0; s < next->server_count; s++) next->servers[s].ordinal = 0;
    for (uint32_t s = 0; s < goal->server_count; s++) {
        int position = kl_map_find(next, goal->servers[s].id);
        if (position < 0 && next->server_count < KL_MAX_SERVERS) position = (int)next->server_count++;
        if (position >= 0) next->servers[position] = goal->servers[s];
    }
    kl_servers wanted = 0;
    for (size_t p = 0; p < next->holders.count; p++) {
        if (!p || goal->holders.at[p] != goal->holders.at[p - 1])
            wanted = kl_map_translate(goal, goal->holders.at[p], next);
        next->holders.at[p] = step_towards(now->holders.at[p], wanted, kl_servers_count(goal->holders.at[p]));
    }
    return true;
}
