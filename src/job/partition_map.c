#include "job/partition_map.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { STRIPE = 4 }; /* This many consecutive partitions are read from the same holder. */

uint64_t kl_host_id(const char *name) { return name && *name ? kl_hash(name, strlen(name), 0) : 0; }

kl_servers kl_map_hosted(const kl_map *map, bool hosted) {
    kl_servers set = 0;
    for (uint32_t s = 0; s < map->server_count; s++)
        if (map->servers[s].hosted == hosted) set |= kl_server_bit(s);
    return set;
}

kl_servers kl_map_on_host(const kl_map *map, uint64_t host) {
    kl_servers set = 0;
    for (uint32_t s = 0; s < map->server_count; s++)
        if (map->servers[s].host == host) set |= kl_server_bit(s);
    return set;
}

uint32_t kl_map_reader(const kl_map *map, uint32_t partition, kl_servers near) {
    kl_servers set = map->holders.at[partition];
    if (set & near) set &= near;
    if (set & (set - 1))
        for (uint32_t skip = partition / STRIPE % kl_servers_count(set); skip; skip--) set &= set - 1;
    return kl_servers_first(set);
}

bool kl_map_clear(kl_map *map, size_t partitions) {
    if (!kl_list_reserve(&map->holders, partitions)) return false;
    map->holders.count = partitions;
    memset(map->holders.at, 0, partitions * sizeof *map->holders.at);
    return true;
}

int kl_map_find(const kl_map *map, uint64_t server_id) {
    for (uint32_t s = 0; s < map->server_count; s++)
        if (map->servers[s].id == server_id) return (int)s;
    return -1;
}

kl_servers kl_map_translate(const kl_map *from, kl_servers set, const kl_map *to) {
    kl_servers found = 0;
    for (; set; set &= set - 1) {
        int position = kl_map_find(to, from->servers[kl_servers_first(set)].id);
        if (position >= 0) found |= kl_server_bit((uint32_t)position);
    }
    return found;
}

void kl_map_drop_idle(kl_map *map) {
    kl_servers busy = 0;
    for (size_t p = 0; p < map->holders.count; p++) busy |= map->holders.at[p];
    for (uint32_t s = map->server_count; s--;) {
        if (busy & kl_server_bit(s)) continue;
        kl_close_gap(map->servers, map->server_count--, s, sizeof *map->servers);
        kl_servers below = kl_server_bit(s) - 1;
        for (size_t p = 0; p < map->holders.count; p++)
            map->holders.at[p] = (map->holders.at[p] & below) | (map->holders.at[p] >> 1 & ~below);
    }
}

static void servers_codec(kl_codec *codec, kl_map *map) {
    kl_codec_up_to(codec, &map->server_count, KL_MAX_SERVERS);
    for (uint32_t s = 0; s < map->server_count; s++) {
        kl_codec_u64(codec, &map->servers[s].id);
        kl_codec_u64(codec, &map->servers[s].host);
        kl_codec_bool(codec, &map->servers[s].hosted);
        kl_codec_up_to(codec, &map->servers[s].ordinal, KL_MAX_SERVERS);
        kl_codec_chars(codec, map->servers[s].address, sizeof map->servers[s].address);
    }
}

/* The holders are run-length encoded: a count of partitions, and then the set that they share. */
void kl_map_write(kl_buf *out, const kl_map *map) {
    servers_codec(&(kl_codec){.out = out}, (kl_map *)map);
    for (size_t p = 0, end = 0; p < map->holders.count; p = end) {
        while (end < map->holders.count && map->holders.at[end] == map->holders.at[p]) end++;
        kl_write_u32(out, (uint32_t)(end - p));
        kl_write_u64(out, map->holders.at[p]);
    }
}

bool kl_map_read(kl_span bytes, const kl_spec *spec, kl_map *map) {
    kl_reader in = kl_reader_of(bytes);
    servers_codec(&(kl_codec){.in = &in}, map);
    size_t partitions = spec->partitions.count, p = 0;
    bool valid = kl_map_clear(map, partitions);
    while (valid && in.left) {
        uint32_t run = kl_read_u32(&in);
        kl_servers set = kl_read_u64(&in);
        valid = set && run <= partitions - p && 63 - (uint32_t)__builtin_clzll(set) < map->server_count;
        for (; valid && run; run--) map->holders.at[p++] = set;
    }
    valid = valid && !in.failed && p == partitions;
    if (!valid) map->server_count = 0;
    return valid;
}

void kl_map_free(kl_map *map) {
    free(map->holders.at);
    memset(map, 0, sizeof *map);
}
