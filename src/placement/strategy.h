/* strategy.h: the rule that says where each tensor and table lives. docs/strategies.md describes them. */
#ifndef KL_PLACEMENT_STRATEGY_H
#define KL_PLACEMENT_STRATEGY_H

#include "job/partition_map.h"

typedef enum {
    KL_AUTO,
    KL_PS,
    KL_PS_BALANCED,
    KL_PARTITIONED_PS,
    KL_UNEVEN_PS,
    KL_ALLREDUCE,
    KL_PARTITIONED_ALLREDUCE,
    KL_PARALLAX,
    KL_STRATEGY_KINDS,
} kl_strategy_kind;

/* Zeroed is auto, which places as KL_UNEVEN_PS until something else has been chosen. */
typedef struct {
    kl_strategy_kind kind;
    json_t *rules; /* a file's exceptions to `kind`, by name; else NULL */
    json_t *file;  /* and its path, as the user gave it */
} kl_strategy;

typedef enum {
    KL_CUT_NEVER,  /* on the server with the least */
    KL_CUT_EVENLY, /* a piece on every server */
    KL_CUT_PACKED, /* with all the others of this cut, as if they were one tensor */
} kl_cut;

typedef struct {
    bool with_workers;
    kl_cut cut;
    uint64_t numbers; /* of the servers or workers that it may be on, a bit for each; 0: all */
} kl_home;

const char *kl_strategy_name(kl_strategy_kind kind);
bool kl_strategy_named(const char *name, kl_strategy_kind *kind);
/* A name, a file in the form of `kilter plan --json`, or NULL for auto. Mistakes are KL_EINVAL. */
kl_code kl_strategy_read(const char *text, kl_strategy *out, kl_error *err);
/* For one that came from a file: writes a file that reads the same, under the first one's name. */
kl_code kl_strategy_copy(const kl_strategy *strategy, const char *path, kl_error *err);
void kl_strategy_free(kl_strategy *strategy);
/* KL_EINVAL if it has a rule for something that the job does not have. */
kl_code kl_strategy_check(const kl_strategy *strategy, const kl_spec *spec, kl_error *err);

/* A job's tensors and then its tables, as one list of things to place. */
typedef struct {
    const char *name;
    bool is_table;
    uint32_t first, count; /* its partitions */
} kl_placed;
static inline size_t kl_placed_count(const kl_spec *spec) { return spec->tensors.count + spec->tables.count; }
kl_placed kl_placed_at(const kl_spec *spec, size_t index);

kl_home kl_strategy_home(const kl_strategy *strategy, kl_placed placed);
/* Whether it puts anything with the workers, or else on servers. `spec` may be NULL: for any job. */
bool kl_strategy_uses(const kl_strategy *strategy, const kl_spec *spec, bool with_workers);

#endif
