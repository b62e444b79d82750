/* traffic.h: counts the bytes that a step puts on each machine's network link, under a partition map. These
 * are pure functions. */
#ifndef KL_PLACEMENT_TRAFFIC_H
#define KL_PLACEMENT_TRAFFIC_H

#include "placement/strategy.h"

/* These count one table's keys in one step, over all the workers. */
typedef struct {
    double looked_up, pushed;
} kl_table_keys;

/* These are the phases of a step's traffic. Each waits for the one before, so their times add up. */
typedef enum { KL_PULLING, KL_ASKING, KL_ANSWERING, KL_PUSHING, KL_FLOWS } kl_flow;

typedef struct {
    uint64_t id; /* This comes from kl_host_id. */
    const char *name;
    double rate; /* This is in bytes a second. It is 1 on every link until it has been measured. */
    double sent[KL_FLOWS], received[KL_FLOWS];
} kl_uplink;

/* Zeroed is empty. */
typedef struct {
    const kl_spec *spec;
    const kl_table_keys *keys; /* There is one for each table. */
    uint32_t replicas;
    bool pins_servers;
    KL_LIST(kl_uplink) links;
    KL_LIST(size_t) workers, servers; /* These give the link of each worker, and of each dedicated server. */
    double pulled, pushed;            /* These are all the workers' bytes in a step, even within a machine. */
} kl_topology;

/* Borrows `host`. Returns false if out of memory. */
bool kl_topology_add(kl_topology *cluster, bool is_worker, const char *host, double rate);
void kl_topology_free(kl_topology *cluster);

/* Returns how many workers should embed a server, given the number of dedicated `servers`. */
uint32_t kl_embedded_servers_wanted(const kl_spec *spec, uint32_t workers, uint32_t servers,
                                    uint32_t replicas);
/* Computes the map that a master would choose. Returns false if out of memory, or if the cluster has too few
 * servers. */
bool kl_topology_place(const kl_topology *cluster, const kl_strategy *strategy, kl_map *map);

/* Fills in the links' bytes for that map. */
void kl_traffic_count(kl_topology *cluster, const kl_map *map);
/* After kl_traffic_count, these return the seconds that the busiest link takes for one flow, and their sum
 * over all flows. */
double kl_traffic_time(const kl_topology *cluster, kl_flow flow);
double kl_traffic_total_time(const kl_topology *cluster);

#endif
