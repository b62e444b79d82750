#include "data/dataset/shuffle.h"

#include <stdlib.h>

#include "job/sampler.h"

enum {
    CHUNK_ORDER_STREAM = 3, /* It follows the random streams of job/sampler.c. */
    NEAR = 4,
    MOST_WINDOWS = 64, /* With more lanes than this, windows shrink no further. */
};

bool kl_shuffle_make(const kl_cache_chunk *chunks, size_t count, uint64_t window_bytes, kl_shuffle *out) {
    *out = (kl_shuffle){.chunks = chunks, .count = count, .window_bytes = window_bytes};
    out->starts = calloc(count + 1, sizeof *out->starts);
    out->epoch_starts = calloc(count + 1, sizeof *out->epoch_starts);
    out->epoch_chunks = calloc(count + 1, sizeof *out->epoch_chunks);
    if (!out->starts || !out->epoch_starts || !out->epoch_chunks) return false;
    for (size_t i = 0; i < count; i++) {
        out->starts[i + 1] = out->starts[i] + chunks[i].records;
        out->bytes += chunks[i].size;
    }
    return true;
}

void kl_shuffle_free(kl_shuffle *order) {
    free(order->starts);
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
    for (size_t i = 0; i < order->count; i++) {
        order->epoch_chunks[i] = kl_permute(i, order->count, seed);
        order->epoch_starts[i + 1] = order->epoch_starts[i] + order->chunks[order->epoch_chunks[i]].records;
    }
    order->ordered = true;
    order->epoch_seed = seed;
}

uint64_t kl_shuffle_lane_bytes(const kl_shuffle *order, uint32_t slots) {
    return order->window_bytes / KL_MIN(slots, MOST_WINDOWS);
}

void kl_shuffle_records(kl_shuffle *order, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                        uint64_t *indices) {
    if (order->bytes <= order->window_bytes) {
        kl_sampler_records(job, step, stride, slot, indices);
        return;
    }
    kl_place place = kl_sampler_place(job, step, stride, slot);
    if (!place.count) return;
    uint64_t seed = kl_derive(kl_derive(job->seed, CHUNK_ORDER_STREAM), place.epoch);
    order_chunks(order, seed);
    uint64_t most = KL_MAX(kl_shuffle_lane_bytes(order, job->slots) / (order->bytes / job->records), 1);
    uint64_t size =
        (uint64_t)1 << ((63 - __builtin_clzll(most)) & ~1); /* A power of four is the quickest to permute. */
    for (uint32_t i = 0; i < place.count; i++) {
        uint64_t within = (place.offset + i) & (size - 1), window = place.offset + i - within,
                 start = place.lane_start + window;
        uint64_t at =
            start + kl_permute(within, KL_MIN(size, place.lane_records - window), kl_derive(seed, start));
        size_t rank = search(order->epoch_starts, order->count, at);
        indices[i] = order->starts[order->epoch_chunks[rank]] + (at - order->epoch_starts[rank]);
    }
}
