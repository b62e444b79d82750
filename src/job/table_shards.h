/* table_shards.h: every embedding table is cut into the same fixed hash ranges, each of them one partition.
 */
#ifndef KL_JOB_TABLE_SHARDS_H
#define KL_JOB_TABLE_SHARDS_H

#include "base/hash.h"

enum { KL_SHARD_BITS = 6, KL_SHARDS = 1 << KL_SHARD_BITS };

static inline uint32_t kl_shard_of(uint64_t key) { return (uint32_t)(kl_mix(key) >> (64 - KL_SHARD_BITS)); }

#endif
