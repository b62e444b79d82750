/* spec.h: everything that decides a job's result: its run (job/run.h), and its schema, which is the
 * model's tensors and tables, their optimizers, and their cut into partitions.
 *
 * A worker builds one by declaration and seals it; the other roles parse the sealed text. Two specs are the
 * same job if their texts are equal but for their fingerprints, which need only match where both have them.
 */
#ifndef KL_JOB_SPEC_H
#define KL_JOB_SPEC_H

#include <jansson.h>

#include "base/error.h"
#include "base/util.h"
#include "job/batch_schedule.h"
#include "job/run.h"

enum { KL_MAX_GROUPS = 4096, KL_MAX_TENSORS = 65536, KL_MAX_TABLES = 1024, KL_MAX_WIDTH = 65536 };

typedef struct {
    /* The spec owns the name. The values are the worker's, and are NULL in a parsed spec. */
    kl_tensor declared;
    uint64_t size_bytes;
    uint32_t first_partition, partition_count;
} kl_spec_tensor;

typedef struct {
    kl_table_config declared; /* The spec owns the name, and the worker the initial rows. */
    uint32_t first_partition; /* The table has KL_SHARDS partitions from this one on. */
} kl_spec_table;

/* A block of a dense tensor, or a shard of a table. Dense ones come first. */
typedef struct {
    bool is_table;
    uint32_t owner; /* The index of its tensor or table. */
    uint64_t offset_bytes;
    uint32_t size_bytes;
    uint32_t shard;
} kl_partition;

typedef KL_LIST(kl_optimizer) kl_optimizers;

typedef struct {
    /* The run. */
    kl_job job;                /* The spec owns its texts. */
    kl_batch_schedule strides; /* This is job.batch_schedule, parsed. */
    /* The schema. */
    kl_optimizers groups;
    KL_LIST(kl_spec_tensor) tensors;
    KL_LIST(kl_spec_table) tables;
    /* This also holds "aliases", "settings" and "metadata", each an object of texts, and "fingerprints" if
     * there are any. */
    json_t *json;
    /* Sealing sets the rest. */
    char *text;
    KL_LIST(kl_partition) partitions;
    uint32_t dense_partitions;
} kl_spec;

/* The caller owns *out, which is NULL on failure. A declaration that fails changes nothing. */
kl_code kl_spec_new(const kl_job *job, kl_spec **out, kl_error *err);
kl_code kl_spec_add_group(kl_spec *spec, const kl_optimizer *optimizer, kl_error *err);
kl_code kl_spec_add_tensor(kl_spec *spec, const kl_tensor *tensor, kl_error *err);
kl_code kl_spec_add_table(kl_spec *spec, const kl_table_config *table, kl_error *err);
kl_code kl_spec_add_alias(kl_spec *spec, const char *alias, const char *name, kl_error *err);
/* `section` is "settings" or "metadata". */
kl_code kl_spec_add_text(kl_spec *spec, const char *section, const char *name, const char *value,
                         kl_error *err);
/* Takes `fingerprint`, also on failure. NULL stands for one that did not fit in memory. */
kl_code kl_spec_add_fingerprint(kl_spec *spec, const char *name, json_t *fingerprint, kl_error *err);
kl_code kl_spec_seal(kl_spec *spec, kl_error *err); /* It may be called again. */
void kl_spec_free(kl_spec *spec);                   /* accepts NULL */

/* Whether a step may use these settings for the group: they need no state that it was declared without.
 * A step with a momentum of 0 leaves the velocity as it is, as in PyTorch. */
bool kl_spec_suits_group(const kl_spec *spec, uint32_t group, const kl_optimizer *optimizer);

/* Such a parameter has no optimizer: a commit stores its gradient, for the workers to pull. */
static inline bool kl_tensor_is_reduced(const kl_tensor *tensor) {
    return tensor->role == KL_PARAMETER && tensor->group == KL_NO_GROUP;
}
/* The others only serve training, and the size of their partitions on a server varies. */
static inline bool kl_tensor_is_in_model(const kl_tensor *tensor) {
    return !kl_tensor_is_reduced(tensor) && tensor->role != KL_SAVED_STATE;
}
/* Whether an ordinary step may change it on the servers. */
static inline bool kl_tensor_is_stepped(const kl_tensor *tensor) {
    return tensor->role == KL_PARAMETER || tensor->role == KL_BUFFER;
}
/* The tensor of job/saved_state.h, in a sealed spec of a job whose workers run the update. */
static inline const kl_spec_tensor *kl_spec_state(const kl_spec *spec) {
    return &spec->tensors.at[spec->tensors.count - 1];
}

/* These follow kl_tensor_role. */
#define KL_ROLE_NAMES "parameter", "buffer", "frozen", "assigned", "state"

/* Whether the partition's gradients travel in 16 bits, after step 0. Buffers never do. */
static inline bool kl_spec_packs(const kl_spec *spec, const kl_partition *partition) {
    return spec->job.compression &&
           (partition->is_table || spec->tensors.at[partition->owner].declared.role == KL_PARAMETER);
}

/* Whether every node of the slot tree is rounded to 16 bits. Then it makes no difference which ones travel.
 */
static inline bool kl_spec_rounds_sums(const kl_spec *spec) { return spec->job.compression == KL_BFLOAT16; }

/* Whether a slot's buffers may be stale by the time of its commit, so that their changes travel in place of
 * their values. */
static inline bool kl_spec_has_stale_buffers(const kl_spec *spec) {
    return spec->job.async && spec->job.slots > 1;
}

/* Replaces `out` with the groups' settings for a step, by the job's schedule. Returns false if out of memory.
 */
bool kl_spec_scheduled(const kl_spec *spec, uint64_t step, kl_optimizers *out);

/* Parses a sealed spec, which the caller then owns. Returns KL_ECORRUPT if the text is not one. */
kl_code kl_spec_parse(const char *text, kl_spec **out, kl_error *err);
/* Returns KL_ECONFLICT, naming the differences, unless the text `newcomer` declares the same job as the
 * sealed `job`. */
kl_code kl_spec_match(const kl_spec *job, const char *newcomer, kl_error *err);

#endif
