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

/* What the job has done so far. */
typedef struct {
    uint64_t samples, skipped_steps;
    uint32_t skipped_in_row;
    uint32_t stalest; /* the most commits that have come between a pull and its own */
    double recent_loss;
    double epoch_loss_sum;
    uint64_t epoch_records; /* those in that sum */
    kl_metrics epoch_metrics;
    uint64_t wall_us, train_us; /* when it was committed, and how long after training began */
} kl_train_stats;

/* With a maximum batch size, after step 0. Otherwise it is zeroed, and not stored. */
typedef struct {
    uint32_t stride;       /* this update takes so many steps, of which the commit's is the last */
    uint64_t merged_steps; /* the steps so far, less the updates */
    double gain, progress; /* AdaScale's, and its sum so far */
    kl_noise noise;
    kl_batch_schedule strides; /* so far */
} kl_batching;

/* Zeroed, it owns nothing. */
typedef struct {
    int64_t step;
    kl_generation generation;
    uint64_t parent_hash;
    bool skipped;         /* a gradient was not finite: nothing is updated */
    double scale;         /* of the gradient, from clipping */
    kl_attempts attempts; /* in slot order */
    kl_optimizers optimizers;
    kl_train_stats train_stats;
    /* In async mode, each lane's last committed step. Otherwise `step` is the position in the data. */
    KL_LIST(uint32_t) cursors;
    /* The losses (f32) of the steps up to this one that are not yet in the job's history, so that none is
     * lost with a master. */
    kl_buf losses;
    kl_batching batching;
} kl_commit;

static inline uint32_t kl_commit_stride(const kl_commit *commit) {
    return KL_MAX(commit->batching.stride, 1);
}
/* Since step 0, skipped ones too. */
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
/* A chain is the latest commits as spans (base/codec.h), oldest first. This appends one, and keeps at most
 * `length`. */
void kl_chain_extend(kl_buf *chain, kl_span commit, size_t length);
bool kl_chain_next(kl_reader *chain, kl_span *commit); /* false at its end */
kl_span kl_chain_last(kl_span chain);                  /* empty if it is */
/* What follows the commit with that hash, which may be the parent of the first. False if the chain does not
 * know it. */
bool kl_chain_after(kl_span chain, uint64_t hash, kl_reader *rest);
uint64_t kl_commit_hash(kl_span bytes);
void kl_commit_free(kl_commit *commit);

#endif
