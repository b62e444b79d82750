/* placement.c: which servers are to hold the model. They come in two kinds, each with seats of its own: those
 * that are processes, and those that workers run when they are asked to. */
#include <string.h>

#include "master/state.h"
#include "placement/placement.h"

enum { NEXT_HOST_US = 2000000 };

uint32_t kl_master_count_servers(const kl_master *m, bool hosted) {
    uint32_t count = 0;
    for (size_t i = 0; i < m->servers.count; i++)
        count += !m->servers.at[i]->leaving && !!m->servers.at[i]->host_worker == hosted;
    return count;
}

/* Servers that the strategy has no use for get a share only if the user asked for them, or no worker has one.
 */
uint32_t kl_master_servers_wanted(const kl_master *m, bool hosted) {
    const kl_policy *policy = &m->config.policy;
    uint32_t most = kl_placement_most_servers(m->spec, policy->replicas);
    bool pinned = policy->pins_servers || m->control.record.servers != policy->servers;
    uint32_t servers = m->plan.uses[0] || pinned || !kl_master_count_servers(m, true)
                           ? KL_MIN(m->control.record.servers, most)
                           : 0;
    if (!hosted) return servers;
    uint32_t workers = KL_MAX(kl_master_count_workers(m), m->control.record.workers);
    return m->plan.uses[1] ? kl_hosts_wanted(m->spec, workers, servers, policy->replicas) : 0;
}

bool kl_master_lacks_servers(const kl_master *m) {
    return kl_master_count_servers(m, false) < kl_master_servers_wanted(m, false) ||
           kl_master_count_servers(m, true) < kl_master_servers_wanted(m, true);
}

/* The first few may not have the memory for all of it. */
bool kl_master_awaits_hosts(const kl_master *m) {
    if (!m->plan.uses[1]) return false;
    if (kl_master_count_workers(m) < kl_master_workers_needed(m)) return true;
    return kl_master_count_servers(m, true) < kl_master_servers_wanted(m, true) &&
           m->io->now_us - m->joined_us < NEXT_HOST_US;
}

static uint32_t count_ordinals(const kl_master *m, bool hosted) {
    return KL_MIN(kl_master_servers_wanted(m, hosted), kl_master_count_servers(m, hosted));
}

bool kl_master_can_place(const kl_master *m) {
    return count_ordinals(m, false) || (!m->plan.uses[0] && count_ordinals(m, true));
}

void kl_master_recruit_hosts(kl_master *m) {
    if (!m->spec || !m->plan.uses[1]) return;
    for (size_t i = 0, wanted = kl_master_servers_wanted(m, true); i < m->workers.count && wanted; i++) {
        kl_member *worker = m->workers.at[i];
        if (worker->leaving) continue;
        if (!worker->hosting) kl_send(m->io, worker->conn, &(kl_message){.type = KL_HOST}, NULL);
        worker->hosting = true;
        wanted--;
    }
}

kl_holder kl_holder_of(const kl_member *server) {
    kl_holder holder = {server->id, kl_host_id(server->host), server->host_worker != 0, server->ordinal, ""};
    memcpy(holder.address, server->address, sizeof holder.address);
    return holder;
}

/* Servers keep their seats, so that a newcomer takes just the place of the one that it replaces. */
static void number_servers(kl_master *m, bool hosted, kl_map *goal) {
    uint32_t count = count_ordinals(m, hosted);
    kl_servers empty = count ? ~(kl_servers)0 >> (64 - count) : 0;
    for (size_t turn = 0; turn < 3 * m->servers.count; turn++) { /* the seated, then holders, then the rest */
        kl_member *server = m->servers.at[turn % m->servers.count];
        size_t round = turn / m->servers.count;
        if (!!server->host_worker != hosted) continue;
        if (!round && server->ordinal && (server->leaving || !(empty & kl_server_bit(server->ordinal - 1))))
            server->ordinal = 0;
        if (round && !server->ordinal && !server->leaving && empty && (server->position >= 0 || round == 2))
            server->ordinal = kl_servers_first(empty) + 1;
        if (!server->ordinal) continue;
        empty &= ~kl_server_bit(server->ordinal - 1);
        goal->servers[goal->server_count + server->ordinal - 1] = kl_holder_of(server);
    }
    goal->server_count += count;
}

bool kl_master_place(kl_master *m, kl_map *goal) {
    goal->server_count = 0;
    number_servers(m, false, goal);
    number_servers(m, true, goal);
    return kl_placement_assign(goal, m->spec, &m->plan.strategy, m->config.policy.replicas);
}
