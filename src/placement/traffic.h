/* traffic.h: the bytes that a step puts on each machine's link to the network, under a map. Pure functions.
 */
#ifndef KL_PLACEMENT_TRAFFIC_H
#define KL_PLACEMENT_TRAFFIC_H

#include "placement/strategy.h"

/* Of one table in one step, by all the workers. */
typedef struct {
    double looked_up, pushed;
} kl_table_keys;

/* Each waits for the one before, so their times add up. */
typedef enum { KL_PULLING, KL_ASKING, KL_ANSWERING, KL_PUSHING, KL_FLOWS } kl_flow;

typedef struct {
    uint64_t id; /* kl_host_id */
    const char *name;
    double rate; /* in bytes a second; or 1 for all, where it is yet to be measured */
    double sent[KL_FLOWS], received[KL_FLOWS];
} kl_uplink;

/* Zeroed is empty. */
typedef struct {
    const kl_spec *spec;
    const kl_table_keys *keys; /* one for each table */
    uint32_t replicas;
    bool pins_servers;
    KL_LIST(kl_uplink) links;
    KL_LIST(size_t) workers, servers; /* the link of each; the servers are those that are not hosted */
    double pulled, pushed;            /* by all the workers in a step, on one machine or not */
} kl_topology;

/* `host` is borrowed. False if out of memory. */
bool kl_cluster_add(kl_topology *cluster, bool is_worker, const char *host, double rate);
void kl_cluster_free(kl_topology *cluster);

/* How many workers are to run a server, beside that many others. */
uint32_t kl_hosts_wanted(const kl_spec *spec, uint32_t workers, uint32_t servers, uint32_t replicas);
/* The map that a master would come to. False if out of memory, or if the cluster has too few servers. */
bool kl_cluster_place(const kl_topology *cluster, const kl_strategy *strategy, kl_map *map);

/* Fills in the links' bytes for that map. */
void kl_traffic_count(kl_topology *cluster, const kl_map *map);
/* Then: how long the busiest link takes for that flow, or for all. */
double kl_traffic_time(const kl_topology *cluster, kl_flow flow);
double kl_traffic_total_time(const kl_topology *cluster);

#endif
