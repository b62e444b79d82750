/* partition_map.h: which servers hold each partition. */
#ifndef KL_JOB_PARTITION_MAP_H
#define KL_JOB_PARTITION_MAP_H

#include "base/codec.h"
#include "job/spec.h"

enum { KL_MAX_SERVERS = 64, KL_ADDRESS_BYTES = 272 };

typedef struct {
    uint64_t id;
    uint64_t host;    /* kl_host_id */
    bool hosted;      /* it runs inside a worker */
    uint32_t ordinal; /* its number among those of its kind, from 1; 0 if it is on its way out */
    char address[KL_ADDRESS_BYTES];
} kl_holder;

/* A set of a map's servers: a bit for each position. */
typedef uint64_t kl_servers;
static inline kl_servers kl_server_bit(uint32_t position) { return (kl_servers)1 << position; }
static inline uint32_t kl_servers_count(kl_servers set) { return (uint32_t)__builtin_popcountll(set); }
static inline uint32_t kl_servers_first(kl_servers set) { return (uint32_t)__builtin_ctzll(set); }

/* Zeroed is empty. */
typedef struct {
    uint32_t server_count;
    kl_holder servers[KL_MAX_SERVERS];
    KL_LIST(kl_servers) holders; /* for each partition. All of them get its pushes and commits */
} kl_map;

uint64_t kl_host_id(const char *name); /* accepts NULL */
kl_servers kl_map_hosted(const kl_map *map, bool hosted);
kl_servers kl_map_on_host(const kl_map *map, uint64_t host);
/* The holder to read a partition from: one of `near`, if there is one. */
uint32_t kl_map_reader(const kl_map *map, uint32_t partition, kl_servers near);
/* The holder that speaks for a partition: it saves it, measures it and lends it out. */
static inline uint32_t kl_map_primary(const kl_map *map, uint32_t partition) {
    return kl_map_reader(map, partition, 0);
}
static inline bool kl_map_holds(const kl_map *map, uint32_t position, uint32_t partition) {
    return map->holders.at[partition] & kl_server_bit(position);
}

/* Gives every partition no holder. False if out of memory. */
bool kl_map_clear(kl_map *map, size_t partitions);
int kl_map_find(const kl_map *map, uint64_t server_id); /* its position, or -1 */
/* Those of a set of `from` that `to` has too, as a set of `to`. */
kl_servers kl_map_translate(const kl_map *from, kl_servers set, const kl_map *to);
void kl_map_drop_idle(kl_map *map); /* the servers that hold nothing */

void kl_map_write(kl_buf *out, const kl_map *map);
/* Replaces *map. False unless the bytes are a map of that spec. */
bool kl_map_read(kl_span bytes, const kl_spec *spec, kl_map *map);
void kl_map_free(kl_map *map);

#endif
