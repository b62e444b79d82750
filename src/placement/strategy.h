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

/* A zeroed strategy is auto, which places as KL_UNEVEN_PS does until another has been chosen. */
typedef struct {
    kl_strategy_kind kind;
    json_t *rules; /* These are a file's exceptions to `kind`, by name, or NULL. */
    json_t *file;  /* This is that file's path, as the user gave it. */
} kl_strategy;

typedef enum {
    KL_CUT_NEVER,  /* It goes whole to the least loaded server. */
    KL_CUT_EVENLY, /* Every server gets a piece. */
    KL_CUT_PACKED, /* All that have this cut are spread as if they were one tensor. */
} kl_cut;

typedef struct {
    bool with_workers;
    kl_cut cut;
    uint64_t numbers; /* This has a bit for each server or worker that it may be on; 0 allows all. */
} kl_location;

const char *kl_strategy_name(kl_strategy_kind kind);
bool kl_strategy_named(const char *name, kl_strategy_kind *kind);
/* `text` is a strategy's name, a file in the form of `kilter plan --json`, or NULL for auto. Mistakes are
 * KL_EINVAL. The caller frees *out. */
kl_code kl_strategy_read(const char *text, kl_strategy *out, kl_error *err);
/* Writes a strategy that came from a file to another file. Messages about the copy still name the
 * original. */
kl_code kl_strategy_copy(const kl_strategy *strategy, const char *path, kl_error *err);
void kl_strategy_free(kl_strategy *strategy);
/* Returns KL_EINVAL if the strategy has a rule for something that the job does not have. */
kl_code kl_strategy_check(const kl_strategy *strategy, const kl_spec *spec, kl_error *err);

/* This is one thing to place. They are numbered with the job's tensors first, and then its tables. */
typedef struct {
    const char *name;
    bool is_table;
    uint32_t first, count; /* This is the range of its partitions. */
} kl_placed;
static inline size_t kl_placed_count(const kl_spec *spec) { return spec->tensors.count + spec->tables.count; }
kl_placed kl_placed_at(const kl_spec *spec, size_t index);

kl_location kl_strategy_location(const kl_strategy *strategy, kl_placed placed);
/* Returns whether the strategy puts anything with the workers or, if `with_workers` is false, on dedicated
 * servers. With a NULL `spec`, it answers whether it might for some job. */
bool kl_strategy_uses(const kl_strategy *strategy, const kl_spec *spec, bool with_workers);

#endif
