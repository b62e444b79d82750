#include "data/dataset/read_ahead.h"

enum { SEQUENCE_CHUNKS = 32 };

static void expect(void *context, size_t chunk) {
    kl_chunk_cache *chunks = context;
    if (!chunks->entries[chunk].bytes) kl_chunk_fetcher_expect(chunks->fetcher, chunk);
}

/* Returns NULL if out of memory. */
static kl_shuffle *next_epoch(kl_read_ahead *ahead) {
    const kl_shuffle *order = ahead->order;
    kl_shuffle *next = &ahead->next_epoch;
    if (!next->chunks &&
        !kl_shuffle_make(order->chunks, order->count, order->window_bytes, order->stratum_count > 1, next)) {
        kl_shuffle_free(next);
        return NULL;
    }
    const kl_holdout *a = &order->holdout, *b = &next->holdout;
    if (a->held != b->held || a->seed != b->seed || a->fold != b->fold) kl_shuffle_hold_out(next, *a);
    return next;
}

static void expect_windows(kl_read_ahead *ahead, const kl_job *job, uint64_t step, uint32_t slot) {
    kl_place now = kl_sampler_place(job, step, 1, slot);
    if (!now.count) return;
    kl_shuffle_visit_window(ahead->order, job, now, expect, ahead->chunks);
    kl_place next = now;
    next.offset += kl_shuffle_window_records(ahead->order, job);
    if (next.offset < now.lane_records) {
        kl_shuffle_visit_window(ahead->order, job, next, expect, ahead->chunks);
        return;
    }
    /* The lane ends within a window's length, and its last window may be short. */
    next.offset = now.lane_records - 1;
    kl_shuffle_visit_window(ahead->order, job, next, expect, ahead->chunks);
    uint64_t epoch_steps = kl_sampler_epoch_steps(job),
             later = ((step - 1) / epoch_steps + 1) * epoch_steps + 1;
    if (later <= kl_sampler_steps(job) && next_epoch(ahead))
        kl_shuffle_visit_window(&ahead->next_epoch, job, kl_sampler_place(job, later, 1, slot), expect,
                                ahead->chunks);
}

void kl_read_ahead_slot(kl_read_ahead *ahead, const kl_job *job, uint64_t step, uint32_t slot) {
    kl_job settled = *job;
    if (!ahead->chunks->fetcher || kl_sampler_settle(&settled, &(kl_error){0})) return;
    const kl_shuffle *order = ahead->order;
    if (order->bytes > order->window_bytes)
        expect_windows(ahead, &settled, step, slot);
    else if (ahead->chunks->loaded.count < order->count)
        for (size_t chunk = 0; chunk < order->count; chunk++) expect(ahead->chunks, chunk);
    kl_chunk_fetcher_advance(ahead->chunks->fetcher);
}

void kl_read_ahead_sequence(kl_read_ahead *ahead, kl_sequence *sequence, uint64_t size, uint64_t offset,
                            size_t count) {
    if (!ahead->chunks->fetcher) return;
    const kl_shuffle *order = ahead->order;
    for (uint64_t later = offset + count, ahead_chunks = 0; ahead_chunks < SEQUENCE_CHUNKS && offset < size;
         ahead_chunks += offset >= later) {
        size_t chunk = kl_shuffle_find(order, sequence(order, offset)).chunk;
        expect(ahead->chunks, chunk);
        /* A binary search finds the sequence's first record after that chunk. */
        for (uint64_t end = size; offset < end;) {
            uint64_t middle = offset + (end - offset) / 2;
            if (sequence(order, middle) < order->starts[chunk + 1])
                offset = middle + 1;
            else
                end = middle;
        }
    }
    kl_chunk_fetcher_advance(ahead->chunks->fetcher);
}

void kl_read_ahead_free(kl_read_ahead *ahead) { kl_shuffle_free(&ahead->next_epoch); }
