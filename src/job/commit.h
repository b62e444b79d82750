/* commit.h: the record of one step. Each names its parent by hash, so equal hashes mean equal histories. */
#ifndef KL_JOB_COMMIT_H
#define KL_JOB_COMMIT_H

#include "base/codec.h"
#include "base/util.h"
#include "job/metrics.h"
#include "job/noise_scale.h"
#include "job/spec.h"

/* A master's term, then a counter that rises with each of its recoveries. Later ones compare greater. */
typedef uint64_t kl_generation;
static inline kl_generation kl_generation_first(uint32_t term) { return (uint64_t)term << 32; }
static inline uint32_t kl_generation_term(kl_generation generation) { return (uint32_t)(generation >> 32); }

/* The version of parameters to which not even step 0 has been applied. */
enum { KL_NO_VERSION = -1 };

/* One try at one node of the slot tree. With its generation, the number is unique in the job. */
typedef struct {
    uint64_t number;
    uint32_t first, count;
} kl_attempt;

typedef KL_LIST(kl_attempt) kl_attempts;

/* The totals of the job so far. */
typedef struct {
    uint64_t samples, skipped_steps;
    uint32_t skipped_in_row;
    uint32_t stalest; /* The most commits between a slot's pull and its own commit. */
    double recent_loss;
    double epoch_loss_sum;
    uint64_t epoch_records; /* The number of records in that sum. */
    kl_metrics epoch_metrics;
    uint64_t wall_us, train_us; /* When it was committed, and how long after training began. */
} kl_train_stats;

/* It is used after step 0 of a job with a maximum batch size. Otherwise it is zeroed, and not stored. */
typedef struct {
    uint32_t stride;       /* This update spans so many steps, and the commit has the number of the last. */
    uint64_t merged_steps; /* The number of steps so far, less the number of updates. */
    double gain, progress; /* AdaScale's gain for this update, and the sum of the gains so far. */
    kl_noise noise;
    kl_batch_schedule strides; /* The schedule up to this step. */
} kl_batching;

/* What the evaluations of a job with a monitor have shown so far. */
typedef struct {
    int64_t step;        /* The last one that was evaluated, or 0. */
    uint32_t since_best; /* The evaluations in a row that have brought no new best. */
    int64_t best_step;   /* This is 0 until the monitored figure has had a finite value. */
    double best_value;
    kl_metrics best_figures;
    char best_checkpoint[80]; /* The name of a checkpoint of `best_step`, which is pinned: it is not deleted.
                               */
} kl_validation;

/* A zeroed commit owns no memory. */
typedef struct {
    int64_t step;
    /* A commit with a revision amends the one before it. It has the same step, and changes no table. If it
     * has attempts, they are a snapshot or a further pass over the batch. */
    uint32_t revision;
    bool stopped; /* This step is the job's last, whatever its length. */
    kl_validation validation;
    kl_generation generation;
    uint64_t parent_hash;
    bool skipped;         /* A gradient was not finite, so nothing is updated. */
    double scale;         /* It scales the gradient, for the slots' weights and for clipping. */
    kl_attempts attempts; /* They are in slot order. */
    kl_optimizers optimizers;
    kl_train_stats train_stats;
    /* In async mode, each lane's last committed step. Otherwise `step` is the position in the data. */
    KL_LIST(uint32_t) cursors;
    /* The losses (f32) of the steps up to this one that are not yet in the job's history, so that none is
     * lost with a master. */
    kl_buf losses;
    kl_batching batching;

    /* The rest are used only if the workers run the update. */
    double loss; /* This and the figures are the last pass's. */
    kl_metrics figures;
    uint64_t values_hash; /* Of the values that calls have given since the parent: see worker/updater.h. */
    kl_buf digests; /* If the servers now hold a snapshot, this has a u64 for each tensor. Otherwise it is
                       empty. */
} kl_commit;

static inline bool kl_commit_is_snapshot(const kl_commit *commit) { return commit->digests.size; }
static inline bool kl_commit_has_gradient(const kl_commit *commit) {
    return commit->step > 0 && commit->attempts.count && !kl_commit_is_snapshot(commit);
}
/* A number that rises with every commit, amendments included. */
static inline int64_t kl_commit_order(int64_t step, uint32_t revision) { return step * (1 << 30) + revision; }

static inline uint32_t kl_commit_stride(const kl_commit *commit) {
    return KL_MAX(commit->batching.stride, 1);
}
/* The number of updates since step 0, including skipped ones. */
static inline uint64_t kl_commit_updates(const kl_commit *commit) {
    return (uint64_t)commit->step - commit->batching.merged_steps;
}
/* What a group's gradient is multiplied by: for clipping, and for the gain. */
float kl_commit_scale(const kl_commit *commit, uint32_t group);

void kl_attempt_codec(kl_codec *codec, kl_attempt *attempt);
/* Reading reuses the list's memory, and fails if it runs out. */
void kl_attempts_codec(kl_codec *codec, kl_attempts *attempts);
void kl_optimizers_codec(kl_codec *codec, kl_optimizers *optimizers);

void kl_commit_write(kl_buf *out, const kl_commit *commit);
/* Replaces *commit, reusing its memory. No bytes give the commit before step 0. False if they are no commit.
 */
bool kl_commit_read(kl_span bytes, kl_commit *commit);
/* A chain is the latest commits as spans (base/codec.h), oldest first. This appends one, and keeps those of
 * the last `length` versions. */
void kl_chain_extend(kl_buf *chain, kl_span commit, size_t length);
bool kl_chain_next(kl_reader *chain, kl_span *commit); /* Returns false at the end of the chain. */
kl_span kl_chain_last(kl_span chain);                  /* The span is empty if the chain is. */
/* Sets *rest to the commits after the one with that hash, which may be the parent of the first. Returns false
 * if the chain has no such commit. */
bool kl_chain_after(kl_span chain, uint64_t hash, kl_reader *rest);
uint64_t kl_commit_hash(kl_span bytes);
void kl_commit_free(kl_commit *commit);

#endif
