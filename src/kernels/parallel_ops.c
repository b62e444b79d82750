#include "kernels/parallel_ops.h"

#include <string.h>

#include "kernels/vector_ops.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    SHORT_BYTES = 16 << 10, /* A range this short is processed at once. */
    LONGEST_BYTES = 1 << 20,
    /* Up to this, another core would only pull the bytes out of this one's cache. */
    CACHED_BYTES = 4 << 20,
    STREAMED_BYTES = 16 << 20, /* Above this, the output would not stay in any cache. */
    LINE_BYTES = 64,
    STRIP_FLOATS = 256,
};

static void run_cached(kl_parallel_op *op, kl_parallel_range s) {
    if (s.kind == KL_PARALLEL_OP_COPY)
        memcpy(s.out, s.in, s.size_bytes);
    else if (!(s.kind == KL_PARALLEL_OP_SCALE ? kl_vector_scale : kl_vector_scale_add)(
                 s.out, s.in, s.scale, s.size_bytes / sizeof(float)))
        op->out_of_range = true;
}

/* Copies with non-temporal stores, because an ordinary store first reads the cache line that it replaces.
 * `out` and `size` must be whole lines. */
static void stream(char *out, const char *in, size_t size) {
#ifdef __SSE2__
    for (size_t at = 0; at < size; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(out + at), _mm_loadu_si128((const __m128i *)(in + at)));
#else
    memcpy(out, in, size);
#endif
}

static kl_parallel_range part_of(kl_parallel_range s, size_t at, size_t most) {
    return (kl_parallel_range){s.kind, s.scale, (char *)s.out + at, (const char *)s.in + at,
                               KL_MIN(s.size_bytes - at, most)};
}

static void run_streamed(kl_parallel_op *op, kl_parallel_range s) {
    size_t start = -(uintptr_t)s.out % LINE_BYTES,
           end = start + (s.size_bytes - start) / LINE_BYTES * LINE_BYTES;
    run_cached(op, part_of(s, 0, start));
    for (size_t at = start; at < end; at += STRIP_FLOATS * sizeof(float)) {
        float strip[STRIP_FLOATS];
        kl_parallel_range part = part_of(s, at, KL_MIN(end - at, sizeof strip));
        if (s.kind == KL_PARALLEL_OP_SCALE &&
            !kl_vector_scale(strip, part.in, s.scale, part.size_bytes / sizeof(float)))
            op->out_of_range = true;
        stream(part.out, s.kind == KL_PARALLEL_OP_SCALE ? (const void *)strip : part.in, part.size_bytes);
    }
    run_cached(op, part_of(s, end, LINE_BYTES));
#ifdef __SSE2__
    _mm_sfence();
#endif
}

void kl_parallel_op_add(kl_parallel_op *op, kl_parallel_range range) {
    for (size_t at = 0; at < range.size_bytes; at += LONGEST_BYTES) {
        kl_parallel_range part = part_of(range, at, LONGEST_BYTES);
        if (part.size_bytes > SHORT_BYTES && kl_list_push(&op->ranges, part))
            op->size_bytes += part.size_bytes;
        else
            run_cached(op, part);
    }
}

static void run_item(void *context, uint32_t item, uint32_t thread_index) {
    (void)thread_index;
    kl_parallel_op *op = context;
    kl_parallel_range s = op->ranges.at[item];
    (op->size_bytes > STREAMED_BYTES && s.kind != KL_PARALLEL_OP_SCALE_ADD ? run_streamed : run_cached)(op,
                                                                                                        s);
}

bool kl_parallel_op_finish(kl_parallel_op *op, kl_thread_pool *thread_pool) {
    kl_thread_pool_for(op->size_bytes > CACHED_BYTES ? thread_pool : NULL, (uint32_t)op->ranges.count,
                       op->size_bytes, run_item, op);
    op->ranges.count = op->size_bytes = 0;
    return !atomic_exchange(&op->out_of_range, false);
}
