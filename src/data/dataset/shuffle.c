#include "data/dataset/shuffle.h"

#include <stdlib.h>
#include <string.h>

enum {
    CHUNK_ORDER_STREAM = 3, /* It follows the random streams of job/sampler.c. */
    NEAR = 4,
    MOST_WINDOWS = 64, /* With more lanes than this, windows shrink no further. */
};

/* The chunks that have one label throughout form a stratum for each label, and the mixed chunks another.
 * Beyond KL_MAX_STRATA, labels share them. */
static void stratify(kl_shuffle *order) {
    uint64_t labels[KL_MAX_STRATA] = {0};
    for (size_t i = 0; i < order->count; i++) {
        uint64_t label = order->chunks[i].label;
        uint32_t stratum = 0;
        while (stratum < order->stratum_count && labels[stratum] != label) stratum++;
        if (stratum == KL_MAX_STRATA)
            stratum = (uint32_t)(kl_mix(label) % KL_MAX_STRATA);
        else if (stratum == order->stratum_count)
            labels[order->stratum_count++] = label;
        order->strata[i] = (uint8_t)stratum;
    }
}

bool kl_shuffle_make(const kl_cache_chunk *chunks, size_t count, uint64_t window_bytes, bool stratified,
                     kl_shuffle *out) {
    *out = (kl_shuffle){.chunks = chunks, .count = count, .window_bytes = window_bytes};
    out->starts = calloc(count + 1, sizeof *out->starts);
    out->kept_starts = calloc(count + 1, sizeof *out->kept_starts);
    out->strata = calloc(count + 1, sizeof *out->strata);
    out->epoch_starts = calloc(count + 1, sizeof *out->epoch_starts);
    out->epoch_chunks = calloc(count + 1, sizeof *out->epoch_chunks);
    if (!out->starts || !out->kept_starts || !out->strata || !out->epoch_starts || !out->epoch_chunks)
        return false;
    for (size_t i = 0; i < count; i++) {
        out->starts[i + 1] = out->starts[i] + chunks[i].records;
        out->bytes += chunks[i].size;
    }
    if (stratified)
        stratify(out);
    else
        out->stratum_count = 1;
    kl_shuffle_hold_out(out, (kl_holdout){0});
    return true;
}

void kl_shuffle_hold_out(kl_shuffle *order, kl_holdout holdout) {
    order->holdout = holdout;
    order->ordered = false;
    memset(order->stratum_records, 0, sizeof order->stratum_records);
    for (size_t i = 0; i < order->count; i++) {
        order->kept_starts[i + 1] = kl_holdout_kept_before(&holdout, order->starts[i + 1]);
        order->stratum_records[order->strata[i]] += order->kept_starts[i + 1] - order->kept_starts[i];
    }
}

void kl_shuffle_free(kl_shuffle *order) {
    free(order->starts);
    free(order->kept_starts);
    free(order->strata);
    free(order->epoch_starts);
    free(order->epoch_chunks);
    *order = (kl_shuffle){0};
}

/* Finds the last of `count` ascending starts that is not above `index`. Chunks hold similar numbers of
 * records, so interpolation usually narrows the binary search to NEAR entries. */
static size_t search(const uint64_t *starts, size_t count, uint64_t index) {
    size_t low = KL_MAX((size_t)((double)index * (double)count / (double)starts[count]), NEAR / 2) - NEAR / 2;
    if (low + NEAR <= count && starts[low] <= index && index < starts[low + NEAR])
        count = NEAR;
    else
        low = 0;
    /* This has no branch to mispredict. */
    for (; count > 1; count -= count / 2) low += count / 2 & -(size_t)(starts[low + count / 2] <= index);
    return low;
}

kl_record_position kl_shuffle_find(const kl_shuffle *order, uint64_t index) {
    size_t chunk = search(order->starts, order->count, index);
    return (kl_record_position){chunk, (uint32_t)(index - order->starts[chunk])};
}

static void order_chunks(kl_shuffle *order, uint64_t seed) {
    if (order->ordered && order->epoch_seed == seed) return;
    size_t rank = 0;
    for (uint32_t stratum = 0; stratum < order->stratum_count; stratum++) {
        for (size_t i = 0; i < order->count; i++) {
            size_t chunk = kl_permute(i, order->count, seed);
            if (order->strata[chunk] != stratum) continue;
            order->epoch_chunks[rank] = chunk;
            order->epoch_starts[rank + 1] =
                order->epoch_starts[rank] + order->kept_starts[chunk + 1] - order->kept_starts[chunk];
            rank++;
        }
    }
    order->ordered = true;
    order->epoch_seed = seed;
}

static uint64_t lane_bytes(const kl_shuffle *order, uint32_t slots) {
    return order->window_bytes / KL_MIN(slots, MOST_WINDOWS);
}

/* Besides its window, a lane needs the chunks at the two ends of each stratum's part. */
uint64_t kl_shuffle_bytes_needed(const kl_shuffle *order, uint32_t slots) {
    return slots * (lane_bytes(order, slots) + 2 * (uint64_t)order->stratum_count * order->chunks[0].size);
}

/* Shares the first `position` records of an epoch among the strata, in proportion. Sets `ends` to where each
 * share ends in the epoch's order of chunks. No share shrinks as the position grows. */
static void share_among_strata(const kl_shuffle *order, uint64_t position, uint64_t ends[KL_MAX_STRATA]) {
    uint64_t records = order->kept_starts[order->count], start = 0;
    for (uint32_t s = 0; s < order->stratum_count; s++) {
        uint64_t size = order->stratum_records[s];
        uint64_t share = size ? (uint64_t)((unsigned __int128)position * size / (records - start)) : 0;
        ends[s] = start + share;
        position -= share;
        start += size;
    }
}

static uint64_t seed_of_epoch(const kl_job *job, kl_place place) {
    return kl_derive(kl_derive(job->seed, CHUNK_ORDER_STREAM), job->earlier_epochs + place.epoch);
}

uint64_t kl_shuffle_window_records(const kl_shuffle *order, const kl_job *job) {
    uint64_t most = KL_MAX(lane_bytes(order, job->slots) / (order->bytes / job->records), 1);
    /* A power of four is the quickest to permute. */
    return (uint64_t)1 << ((63 - __builtin_clzll(most)) & ~1);
}

void kl_shuffle_visit_window(kl_shuffle *order, const kl_job *job, kl_place place,
                             void (*visit)(void *context, size_t chunk), void *context) {
    order_chunks(order, seed_of_epoch(job, place));
    uint64_t size = kl_shuffle_window_records(order, job), window = place.offset & ~(size - 1);
    uint64_t firsts[KL_MAX_STRATA], ends[KL_MAX_STRATA];
    share_among_strata(order, place.lane_start + window, firsts);
    share_among_strata(order, place.lane_start + KL_MIN(window + size, place.lane_records), ends);
    for (uint32_t s = 0; s < order->stratum_count; s++) {
        if (firsts[s] == ends[s]) continue;
        for (size_t rank = search(order->epoch_starts, order->count, firsts[s]);
             order->epoch_starts[rank] < ends[s]; rank++)
            visit(context, order->epoch_chunks[rank]);
    }
}

static void deal_by_windows(kl_shuffle *order, const kl_job *job, kl_place place, uint64_t *indices) {
    uint64_t seed = seed_of_epoch(job, place), size = kl_shuffle_window_records(order, job);
    order_chunks(order, seed);
    uint64_t firsts[KL_MAX_STRATA] = {0}, ends[KL_MAX_STRATA] = {0};
    for (uint32_t i = 0; i < place.count; i++) {
        uint64_t within = (place.offset + i) & (size - 1), window = place.offset + i - within;
        uint64_t start = place.lane_start + window, length = KL_MIN(size, place.lane_records - window);
        if (!i || !within) {
            share_among_strata(order, start, firsts);
            share_among_strata(order, start + length, ends);
        }
        uint64_t at = firsts[0] + kl_permute(within, length, kl_derive(seed, start));
        for (uint32_t s = 0; s + 1 < order->stratum_count && at >= ends[s]; s++)
            at += firsts[s + 1] - ends[s];
        size_t rank = search(order->epoch_starts, order->count, at);
        indices[i] = order->kept_starts[order->epoch_chunks[rank]] + (at - order->epoch_starts[rank]);
    }
}

void kl_shuffle_records(kl_shuffle *order, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                        uint64_t *indices) {
    kl_place place = kl_sampler_place(job, step, stride, slot);
    if (order->bytes <= order->window_bytes)
        kl_sampler_records(job, step, stride, slot, indices);
    else
        deal_by_windows(order, job, place, indices);
    for (uint32_t i = 0; i < place.count; i++) indices[i] = kl_holdout_kept(&order->holdout, indices[i]);
}
