#include "placement/traffic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "job/slot_tree.h"
#include "job/table_shards.h"
#include "placement/placement.h"

enum { SECTION_BYTES = 8, KEY_BYTES = 8, COUNT_BYTES = 4 }; /* These match the wire format. */

static kl_uplink *find_link(const kl_topology *cluster, uint64_t id) {
    for (size_t i = 0; i < cluster->links.count; i++)
        if (cluster->links.at[i].id == id) return &cluster->links.at[i];
    return NULL;
}

bool kl_topology_add(kl_topology *cluster, bool is_worker, const char *host, double rate) {
    kl_uplink added = {.id = kl_host_id(host), .name = host, .rate = rate};
    const kl_uplink *known = find_link(cluster, added.id);
    size_t link = known ? (size_t)(known - cluster->links.at) : cluster->links.count;
    if (!known && !kl_list_push(&cluster->links, added)) return false;
    return is_worker ? kl_list_push(&cluster->workers, link) : kl_list_push(&cluster->servers, link);
}

void kl_topology_free(kl_topology *cluster) {
    free(cluster->links.at);
    free(cluster->workers.at);
    free(cluster->servers.at);
}

uint32_t kl_embedded_servers_wanted(const kl_spec *spec, uint32_t workers, uint32_t servers,
                                    uint32_t replicas) {
    replicas = KL_MAX(replicas, KL_WORKERS_REPLICAS);
    uint32_t busy = KL_MIN(workers, KL_MAX(spec->job.slots, replicas));
    return KL_MIN(busy, KL_MIN(kl_placement_most_servers(spec, replicas), KL_MAX_SERVERS - servers));
}

static void add_servers(const kl_topology *cluster, const size_t *links, uint32_t count, bool hosted,
                        kl_map *map) {
    for (uint32_t s = 0; s < count; s++, map->server_count++)
        map->servers[map->server_count] =
            (kl_holder){map->server_count + 1, cluster->links.at[links[s]].id, hosted, s + 1, ""};
}

bool kl_topology_place(const kl_topology *cluster, const kl_strategy *strategy, kl_map *map) {
    const kl_spec *spec = cluster->spec;
    uint32_t servers =
        (uint32_t)KL_MIN(cluster->servers.count, kl_placement_most_servers(spec, cluster->replicas));
    if (!cluster->pins_servers && !kl_strategy_uses(strategy, spec, false)) servers = 0;
    map->server_count = 0;
    add_servers(cluster, cluster->servers.at, servers, false, map);
    if (kl_strategy_uses(strategy, spec, true))
        add_servers(
            cluster, cluster->workers.at,
            kl_embedded_servers_wanted(spec, (uint32_t)cluster->workers.count, servers, cluster->replicas),
            true, map);
    return kl_placement_assign(map, spec, strategy, cluster->replicas);
}

/* These are the bytes between one worker and each server. `push_a_lease` is sent once a lease, `pull` once a
 * step, and the others once a slot. */
typedef struct {
    double push_a_lease[KL_MAX_SERVERS], pull[KL_MAX_SERVERS];
    double push[KL_MAX_SERVERS], ask[KL_MAX_SERVERS], answer[KL_MAX_SERVERS];
} exchange;

static void count_exchange(const kl_topology *cluster, const kl_map *map, kl_servers near, exchange *out) {
    const kl_spec *spec = cluster->spec;
    memset(out, 0, sizeof *out);
    for (uint32_t p = 0; p < spec->partitions.count; p++) {
        const kl_partition *partition = &spec->partitions.at[p];
        uint32_t reader = kl_map_reader(map, p, near);
        double a_lease = 0, a_slot = 0, packing = kl_spec_packs(spec, partition) ? 0.5 : 1;
        if (partition->is_table) {
            const kl_table_keys *keys = &cluster->keys[partition->owner];
            double row_bytes = spec->tables.at[partition->owner].declared.width * (double)sizeof(float);
            double share = 1.0 / KL_SHARDS / spec->job.slots, asked = keys->looked_up * share;
            out->ask[reader] += asked * KEY_BYTES + fmin(asked, 1) * SECTION_BYTES;
            out->answer[reader] += asked * row_bytes;
            a_slot = keys->pushed * share * (KEY_BYTES + COUNT_BYTES + packing * row_bytes);
            a_lease = fmin(keys->pushed * share, 1) * SECTION_BYTES;
        } else if (kl_tensor_is_stepped(&spec->tensors.at[partition->owner].declared)) {
            out->pull[reader] += partition->size_bytes + SECTION_BYTES;
            a_lease = packing * partition->size_bytes + SECTION_BYTES;
        }
        for (kl_servers rest = map->holders.at[p]; rest; rest &= rest - 1) {
            out->push_a_lease[kl_servers_first(rest)] += a_lease;
            out->push[kl_servers_first(rest)] += a_slot;
        }
    }
}

static void carry(kl_uplink *from, kl_uplink *to, kl_flow flow, double bytes) {
    if (from == to) return;
    if (from) from->sent[flow] += bytes;
    if (to) to->received[flow] += bytes;
}

static uint32_t count_leases(const kl_job *job, uint32_t first, uint32_t count) {
    uint32_t leases = 0;
    for (uint32_t end = first + count; first < end; leases++)
        first += job->async ? 1 : kl_tree_node(job->slots, first, end);
    return leases;
}

void kl_traffic_count(kl_topology *cluster, const kl_map *map) {
    const kl_job *job = &cluster->spec->job;
    kl_uplink *server_links[KL_MAX_SERVERS];
    for (uint32_t s = 0; s < map->server_count; s++)
        server_links[s] = find_link(cluster, map->servers[s].host);
    for (size_t i = 0; i < cluster->links.count; i++) {
        kl_uplink *link = &cluster->links.at[i];
        *link = (kl_uplink){.id = link->id, .name = link->name, .rate = link->rate};
    }
    cluster->pulled = cluster->pushed = 0;
    exchange far, own;
    count_exchange(cluster, map, 0, &far);
    uint32_t workers = (uint32_t)KL_MIN(cluster->workers.count, job->slots);
    for (uint32_t w = 0, first = 0; w < workers; w++) {
        kl_uplink *link = &cluster->links.at[cluster->workers.at[w]];
        kl_servers near = kl_map_on_host(map, link->id);
        if (near && (!w || cluster->workers.at[w] != cluster->workers.at[w - 1]))
            count_exchange(cluster, map, near, &own);
        const exchange *with = near ? &own : &far;
        uint32_t slots = job->slots / workers + (w < job->slots % workers),
                 leases = count_leases(job, first, slots);
        first += slots;
        for (uint32_t s = 0; s < map->server_count; s++) {
            double pull = with->pull[s] * (job->async ? slots : 1),
                   push = leases * with->push_a_lease[s] + slots * with->push[s];
            carry(server_links[s], link, KL_PULLING, pull);
            carry(link, server_links[s], KL_ASKING, slots * with->ask[s]);
            carry(server_links[s], link, KL_ANSWERING, slots * with->answer[s]);
            carry(link, server_links[s], KL_PUSHING, push);
            cluster->pulled += pull + slots * (with->ask[s] + with->answer[s]);
            cluster->pushed += push;
        }
    }
}

double kl_traffic_time(const kl_topology *cluster, kl_flow flow) {
    double longest = 0;
    for (size_t i = 0; i < cluster->links.count; i++) {
        const kl_uplink *link = &cluster->links.at[i];
        longest = fmax(longest, fmax(link->sent[flow], link->received[flow]) / link->rate);
    }
    return longest;
}

double kl_traffic_total_time(const kl_topology *cluster) {
    double total = 0;
    for (kl_flow flow = KL_PULLING; flow < KL_FLOWS; flow++) total += kl_traffic_time(cluster, flow);
    return total;
}
