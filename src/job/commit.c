#include "job/commit.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"
#include "job/spec.h"

void kl_attempt_codec(kl_codec *codec, kl_attempt *attempt) {
    kl_codec_u64(codec, &attempt->number);
    kl_codec_up_to(codec, &attempt->first, KL_MAX_SLOTS - 1);
    kl_codec_up_to(codec, &attempt->count, KL_MAX_SLOTS);
}

void kl_attempts_codec(kl_codec *codec, kl_attempts *attempts) {
    uint32_t count = (uint32_t)attempts->count;
    kl_codec_up_to(codec, &count, 64 * KL_MAX_SLOTS);
    if (codec->in) {
        if (!kl_list_reserve(attempts, count)) codec->in->failed = true;
        attempts->count = codec->in->failed ? 0 : count;
    }
    for (size_t i = 0; i < attempts->count; i++) kl_attempt_codec(codec, &attempts->at[i]);
}

void kl_optimizers_codec(kl_codec *codec, kl_optimizers *optimizers) {
    uint32_t count = (uint32_t)optimizers->count;
    kl_codec_up_to(codec, &count, KL_MAX_GROUPS);
    if (codec->in) {
        if (!kl_list_reserve(optimizers, count)) codec->in->failed = true;
        optimizers->count = codec->in->failed ? 0 : count;
    }
    for (size_t i = 0; i < optimizers->count; i++) {
        if (codec->out)
            kl_optimizer_write(codec->out, &optimizers->at[i]);
        else
            optimizers->at[i] = kl_optimizer_read(codec->in);
    }
}

static void train_stats_codec(kl_codec *codec, kl_train_stats *train_stats) {
    kl_codec_u64(codec, &train_stats->samples);
    kl_codec_u64(codec, &train_stats->skipped_steps);
    kl_codec_u32(codec, &train_stats->skipped_in_row);
    kl_codec_u32(codec, &train_stats->stalest);
    kl_codec_f64(codec, &train_stats->recent_loss);
    kl_codec_f64(codec, &train_stats->epoch_loss_sum);
    kl_codec_u64(codec, &train_stats->epoch_records);
    kl_metrics_codec(codec, &train_stats->epoch_metrics);
    kl_codec_u64(codec, &train_stats->wall_us);
    kl_codec_u64(codec, &train_stats->train_us);
}

static void batching_codec(kl_codec *codec, kl_batching *batching) {
    if (codec->in) *batching = (kl_batching){0};
    if (codec->in ? !codec->in->left : !batching->stride) return;
    kl_codec_u32(codec, &batching->stride);
    kl_codec_u64(codec, &batching->merged_steps);
    kl_codec_f64(codec, &batching->gain);
    kl_codec_f64(codec, &batching->progress);
    kl_codec_f64(codec, &batching->noise.signal);
    kl_codec_f64(codec, &batching->noise.variance);
    kl_batch_schedule_codec(codec, &batching->strides);
    if (codec->in && !batching->stride) codec->in->failed = true;
}

/* A commit of format 1 lacks these fields. Where they begin, it ends or has a stride, which is never 0. */
static void decisions_codec(kl_codec *codec, kl_commit *commit) {
    kl_validation *validation = &commit->validation;
    bool is_present = commit->revision || commit->stopped || validation->step || commit->loss != 0 ||
                      commit->figures.count || commit->values_hash || commit->digests.size;
    if (codec->in) {
        kl_reader ahead = *codec->in;
        is_present = !kl_read_u32(&ahead) && !ahead.failed;
        if (!is_present) *validation = (kl_validation){0};
        commit->revision = 0;
        commit->stopped = false;
        commit->loss = commit->figures.count = 0;
        commit->values_hash = commit->digests.size = 0;
    }
    if (!is_present) return;
    kl_codec_u32(codec, &(uint32_t){0});
    kl_codec_u32(codec, &commit->revision);
    kl_codec_bool(codec, &commit->stopped);
    kl_codec_i64(codec, &validation->step);
    kl_codec_u32(codec, &validation->since_best);
    kl_codec_i64(codec, &validation->best_step);
    kl_codec_f64(codec, &validation->best_value);
    kl_metrics_codec(codec, &validation->best_figures);
    kl_codec_chars(codec, validation->best_checkpoint, sizeof validation->best_checkpoint);
    kl_codec_f64(codec, &commit->loss);
    kl_metrics_codec(codec, &commit->figures);
    kl_codec_u64(codec, &commit->values_hash);
    kl_span digests = kl_span_of(&commit->digests);
    kl_codec_span(codec, &digests);
    if (codec->in && !kl_buf_assign(&commit->digests, digests)) codec->in->failed = true;
}

static void commit_codec(kl_codec *codec, kl_commit *commit) {
    kl_codec_i64(codec, &commit->step);
    kl_codec_u64(codec, &commit->generation);
    kl_codec_u64(codec, &commit->parent_hash);
    kl_codec_bool(codec, &commit->skipped);
    kl_codec_f64(codec, &commit->scale);
    kl_attempts_codec(codec, &commit->attempts);
    kl_optimizers_codec(codec, &commit->optimizers);
    train_stats_codec(codec, &commit->train_stats);
    uint32_t lanes = (uint32_t)commit->cursors.count;
    kl_codec_up_to(codec, &lanes, KL_MAX_SLOTS);
    if (codec->in) {
        if (!kl_list_reserve(&commit->cursors, lanes)) codec->in->failed = true;
        commit->cursors.count = codec->in->failed ? 0 : lanes;
    }
    for (size_t i = 0; i < commit->cursors.count; i++) kl_codec_u32(codec, &commit->cursors.at[i]);
    kl_span losses = kl_span_of(&commit->losses);
    kl_codec_span(codec, &losses);
    if (codec->in && (losses.size % sizeof(float) || !kl_buf_assign(&commit->losses, losses)))
        codec->in->failed = true;
    decisions_codec(codec, commit);
    batching_codec(codec, &commit->batching);
}

float kl_commit_scale(const kl_commit *commit, uint32_t group) {
    double gain = commit->batching.stride ? commit->batching.gain : 1;
    return (float)(commit->scale * kl_optimizer_gradient_gain(&commit->optimizers.at[group], gain));
}

void kl_commit_write(kl_buf *out, const kl_commit *commit) {
    commit_codec(&(kl_codec){.out = out}, (kl_commit *)commit);
}

bool kl_commit_read(kl_span bytes, kl_commit *commit) {
    if (!bytes.size) {
        kl_commit_free(commit);
        commit->step = KL_NO_VERSION;
        return true;
    }
    kl_reader in = kl_reader_of(bytes);
    commit_codec(&(kl_codec){.in = &in}, commit);
    return !in.failed && !in.left && commit->step >= 0 && commit->step < UINT32_MAX;
}

uint64_t kl_commit_hash(kl_span bytes) { return bytes.size ? kl_hash(bytes.data, bytes.size, 0) : 0; }

void kl_commit_free(kl_commit *commit) {
    free(commit->attempts.at);
    free(commit->cursors.at);
    free(commit->optimizers.at);
    kl_buf_free(&commit->losses);
    kl_buf_free(&commit->digests);
    *commit = (kl_commit){0};
}

bool kl_chain_next(kl_reader *chain, kl_span *commit) {
    if (!chain->left) return false;
    kl_codec_span(&(kl_codec){.in = chain}, commit);
    return !chain->failed;
}

/* A commit begins with its step, which its amendments share. */
static uint64_t step_of(kl_span commit) {
    kl_reader in = kl_reader_of(commit);
    return kl_read_u64(&in);
}

/* Skips the commits of the chain's first version. Returns false if it has none. */
static bool skip_version(kl_reader *chain) {
    kl_span first, next;
    if (!kl_chain_next(chain, &first)) return false;
    for (kl_reader ahead = *chain; kl_chain_next(&ahead, &next) && step_of(next) == step_of(first);)
        *chain = ahead;
    return true;
}

void kl_chain_extend(kl_buf *chain, kl_span commit, size_t length) {
    if (commit.size) kl_codec_span(&(kl_codec){.out = chain}, &commit);
    kl_reader all = kl_reader_of(kl_span_of(chain)), kept = all;
    for (size_t count = 1; skip_version(&all); count++)
        if (count > length) skip_version(&kept);
    if (kept.left) memmove(chain->data, kept.at, kept.left);
    chain->size = kept.left;
}

kl_span kl_chain_last(kl_span chain) {
    kl_reader in = kl_reader_of(chain);
    kl_span last = {0};
    while (kl_chain_next(&in, &last)) continue;
    return last;
}

bool kl_chain_after(kl_span chain, uint64_t hash, kl_reader *rest) {
    kl_reader in = *rest = kl_reader_of(chain);
    kl_commit first = {0};
    kl_span commit = {0};
    kl_chain_next(&in, &commit);
    bool found = kl_commit_read(commit, &first) && first.parent_hash == hash;
    kl_commit_free(&first);
    while (!found && kl_chain_next(rest, &commit)) found = kl_commit_hash(commit) == hash;
    return found;
}
