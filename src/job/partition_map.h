/* partition_map.h: which servers hold each partition. */
#ifndef KL_JOB_PARTITION_MAP_H
#define KL_JOB_PARTITION_MAP_H

#include "base/codec.h"
#include "job/spec.h"

enum { KL_MAX_SERVERS = 64, KL_ADDRESS_BYTES = 272 };

typedef struct {
    uint64_t id;
    uint64_t host; /* This comes from kl_host_id. */
    bool hosted;   /* It runs inside a worker. */
    /* Its number among the servers of its kind, from 1. It is 0 for a server that is leaving. */
    uint32_t ordinal;
    char address[KL_ADDRESS_BYTES];
} kl_holder;

/* A set of a map's servers, with a bit for each position. */
typedef uint64_t kl_servers;
static inline kl_servers kl_server_bit(uint32_t position) { return (kl_servers)1 << position; }
static inline uint32_t kl_servers_count(kl_servers set) { return (uint32_t)__builtin_popcountll(set); }
static inline uint32_t kl_servers_first(kl_servers set) { return (uint32_t)__builtin_ctzll(set); }

/* A zeroed map is empty. */
typedef struct {
    uint32_t server_count;
    kl_holder servers[KL_MAX_SERVERS];
    /* The servers that hold each partition. All of them get its pushes and commits. */
    KL_LIST(kl_servers) holders;
} kl_map;

uint64_t kl_host_id(const char *name); /* accepts NULL */
kl_servers kl_map_hosted(const kl_map *map, bool hosted);
kl_servers kl_map_on_host(const kl_map *map, uint64_t host);
/* Returns the position of the server to read a partition from, which is one of `near` if possible. */
uint32_t kl_map_reader(const kl_map *map, uint32_t partition, kl_servers near);
/* The primary is the holder that checkpoints a partition, measures its norm, and sends it to new holders. */
static inline uint32_t kl_map_primary(const kl_map *map, uint32_t partition) {
    return kl_map_reader(map, partition, 0);
}
static inline bool kl_map_holds(const kl_map *map, uint32_t position, uint32_t partition) {
    return map->holders.at[partition] & kl_server_bit(position);
}

/* Resets the map so that no partition has a holder. Returns false if out of memory. */
bool kl_map_clear(kl_map *map, size_t partitions);
int kl_map_find(const kl_map *map, uint64_t server_id); /* It returns the position, or -1. */
/* Turns a set of servers in `from` into their positions in `to`, leaving out those that `to` lacks. */
kl_servers kl_map_translate(const kl_map *from, kl_servers set, const kl_map *to);
void kl_map_drop_idle(kl_map *map); /* It removes the servers that hold nothing. */

void kl_map_write(kl_buf *out, const kl_map *map);
/* Replaces *map. Returns false unless the bytes are a map of that spec. */
bool kl_map_read(kl_span bytes, const kl_spec *spec, kl_map *map);
void kl_map_free(kl_map *map);

#endif
