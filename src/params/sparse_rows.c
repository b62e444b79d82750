#include "params/sparse_rows.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "params/row_ops.h"

enum { LOOK_AHEAD = 16 }; /* Rows are prefetched this far ahead. */

void kl_rows_free(kl_rows *rows) {
    if (rows->capacity) {
        free(rows->keys);
        free(rows->seen);
        free(rows->gradients);
    }
    *rows = (kl_rows){0};
}

kl_code kl_rows_reserve(kl_rows *rows, size_t count, uint32_t width, kl_error *err) {
    size_t floats;
    if (__builtin_mul_overflow(count, width, &floats)) return kl_fail_memory(err);
    if (!rows->capacity) *rows = (kl_rows){0};
    rows->count = 0;
    size_t seen_capacity = rows->capacity;
    if (kl_grow(&rows->keys, &rows->capacity, count, sizeof *rows->keys) &&
        kl_grow(&rows->seen, &seen_capacity, count, sizeof *rows->seen) &&
        kl_grow(&rows->gradients, &rows->gradient_capacity, floats, sizeof *rows->gradients))
        return KL_OK;
    kl_rows_free(rows);
    return kl_fail_memory(err);
}

/* Returns the index of the first key in `shard` or a later one. */
static size_t shard_start(const kl_rows *rows, uint32_t shard) {
    size_t low = 0, high = rows->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (kl_shard_of(rows->keys[middle]) < shard)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

kl_rows kl_rows_shard(const kl_rows *rows, uint32_t width, uint32_t shard) {
    if (!rows->count) return (kl_rows){0};
    size_t start = shard_start(rows, shard);
    return (kl_rows){.count = shard_start(rows, shard + 1) - start,
                     .keys = rows->keys + start,
                     .seen = rows->seen ? rows->seen + start : NULL,
                     .gradients = rows->gradients ? rows->gradients + start * width : NULL};
}

bool kl_rows_valid(const uint64_t *keys, size_t count, uint32_t shard) {
    if (!count) return true;
    for (size_t i = 1; i < count; i++)
        if (kl_mix(keys[i - 1]) >= kl_mix(keys[i])) return false;
    return kl_shard_of(keys[0]) == shard && kl_shard_of(keys[count - 1]) == shard;
}

/* Calls function(..., width), with code specialised for a linear model's width and for the usual embedding's.
 */
#define BY_WIDTH(width, function, ...)                                                                       \
    ((width) == 1    ? function(__VA_ARGS__, 1)                                                              \
     : (width) == 16 ? function(__VA_ARGS__, 16)                                                             \
                     : function(__VA_ARGS__, width))

/* A branch on which list has the next key would often be mispredicted, so there is none. The list that lacks
 * the key adds a row of -0, which changes no number, not even the sign of a zero. */
INLINE size_t merge(kl_rows out, kl_rows a, kl_rows b, const float *zeros, size_t width) {
    size_t i = 0, k = 0, n = 0;
    for (; i < a.count && k < b.count; n++) {
        const uint64_t keys[] = {b.keys[k], a.keys[i]};
        const float *from_a[] = {zeros, a.gradients + i * width},
                    *from_b[] = {zeros, b.gradients + k * width};
        uint64_t hash_a = kl_mix(keys[1]), hash_b = kl_mix(keys[0]);
        uint32_t in_a = hash_a <= hash_b, in_b = hash_b <= hash_a;
        uint64_t seen = (uint64_t)(a.seen[i] & -in_a) + (b.seen[k] & -in_b);
        out.keys[n] = keys[in_a];
        out.seen[n] = (uint32_t)KL_MIN(seen, UINT32_MAX);
        kl_row_sum(out.gradients + n * width, from_a[in_a], from_b[in_b], width);
        i += in_a;
        k += in_b;
    }
    const kl_rows *rest = i < a.count ? &a : &b;
    for (size_t at = i < a.count ? i : k; at < rest->count; at++, n++) {
        out.keys[n] = rest->keys[at];
        out.seen[n] = rest->seen[at];
        kl_row_copy(out.gradients + n * width, rest->gradients + at * width, width);
    }
    return n;
}

/* Makes room for `count` rows, and returns one more that is filled with -0, or NULL if out of memory. */
static const float *reserve_with_zeros(kl_rows *rows, size_t count, uint32_t width, kl_error *err) {
    if (kl_rows_reserve(rows, count + 1, width, err)) return NULL;
    float *zeros = rows->gradients + count * width;
    for (size_t i = 0; i < width; i++) zeros[i] = -0.0F;
    return zeros;
}

kl_code kl_rows_add(kl_rows *out, const kl_rows *a, const kl_rows *b, uint32_t width, kl_error *err) {
    const float *zeros = reserve_with_zeros(out, a->count + b->count, width, err);
    if (!zeros) return err->code;
    out->count = BY_WIDTH(width, merge, *out, *a, *b, zeros);
    return KL_OK;
}

INLINE void gather(kl_rows out, kl_distinct distinct, const float *gradients, const float *zeros,
                   size_t width) {
    for (size_t i = 0; i < distinct.given; i++) {
        if (width > 1 && i + LOOK_AHEAD < distinct.given)
            __builtin_prefetch(out.gradients + distinct.position[i + LOOK_AHEAD] * width);
        float *sum = out.gradients + distinct.position[i] * width;
        const float *so_far[] = {zeros, sum};
        kl_row_sum(sum, so_far[out.seen[distinct.position[i]]++ > 0], gradients + i * width, width);
    }
}

kl_code kl_rows_gather(kl_rows *out, const kl_distinct *distinct, const float *gradients, uint32_t width,
                       kl_error *err) {
    const float *zeros = reserve_with_zeros(out, distinct->count, width, err);
    if (!zeros) return err->code;
    if (!distinct->count) return KL_OK;
    out->count = distinct->count;
    memcpy(out->keys, distinct->keys, out->count * sizeof *out->keys);
    memset(out->seen, 0, out->count * sizeof *out->seen);
    BY_WIDTH(width, gather, *out, *distinct, gradients, zeros);
    return KL_OK;
}

INLINE void spread(float *out, kl_distinct distinct, const float *rows, size_t width) {
    for (size_t i = 0; i < distinct.given; i++) {
        if (width > 1 && i + LOOK_AHEAD < distinct.given)
            __builtin_prefetch(rows + distinct.position[i + LOOK_AHEAD] * width);
        kl_row_copy(out + i * width, rows + distinct.position[i] * width, width);
    }
}

void kl_rows_spread(float *out, const kl_distinct *distinct, const float *rows, uint32_t width) {
    BY_WIDTH(width, spread, out, *distinct, rows);
}

uint64_t kl_rows_seed(uint64_t job_seed, const char *table_name) {
    return kl_hash(table_name, strlen(table_name), job_seed);
}

/* Returns an odd multiple of 2^-24 between -1 and 1. These are symmetric about 0, and exact as floats. */
static float signed_unit(uint64_t bits) {
    return (float)(((int32_t)(bits & 0x1ffffff) | 1) - (1 << 24)) * 0x1p-24F;
}

void kl_rows_initial(uint64_t table_seed, float scale, uint64_t key, uint32_t width, float *row) {
    if (scale == 0) {
        memset(row, 0, width * sizeof *row);
        return;
    }
    kl_rng rng = {kl_derive(table_seed, key)};
    for (size_t i = 0; i < width; i += 2) {
        uint64_t bits = kl_rng_next(&rng);
        row[i] = signed_unit(bits) * scale;
        if (i + 1 < width) row[i + 1] = signed_unit(bits >> 32) * scale;
    }
}
