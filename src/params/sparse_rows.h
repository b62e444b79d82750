/* sparse_rows.h: sparse gradients of an embedding table, and the keys of a lookup.
 *
 * Keys are kept in the order of kl_mix(key), whose top bits are the key's shard. So two sets add by one
 * merge, and the keys of a shard lie together. */
#ifndef KL_PARAMS_SPARSE_ROWS_H
#define KL_PARAMS_SPARSE_ROWS_H

#include <stdbool.h>

#include "base/error.h"
#include "base/hash.h"
#include "job/table_shards.h"
#include "params/key_sort.h"

/* Distinct keys in order, with how often each came and the sum of its gradients. */
typedef struct {
    size_t count;
    uint64_t *keys;
    uint32_t *seen;   /* The counts saturate. */
    float *gradients; /* The shape is [count, width]. */
    size_t capacity;  /* This is 0 in a view, which borrows its arrays. A zeroed kl_rows is empty. */
    /* This counts floats, since one kl_rows may serve tables of several widths in turn. */
    size_t gradient_capacity;
} kl_rows;

/* Empties the rows, and makes room for `count`. A view gets arrays of its own. */
kl_code kl_rows_reserve(kl_rows *rows, size_t count, uint32_t width, kl_error *err);
void kl_rows_free(kl_rows *rows); /* It accepts a view. */
/* Returns a view of the rows that belong to a shard. */
kl_rows kl_rows_shard(const kl_rows *rows, uint32_t width, uint32_t shard);
/* Whether keys from a peer are distinct, in order, and all of that shard. */
bool kl_rows_valid(const uint64_t *keys, size_t count, uint32_t shard);
/* Sets `out` to a + b, copying any row that only one of them has. `out` must be neither, and its memory is
 * reused. */
kl_code kl_rows_add(kl_rows *out, const kl_rows *a, const kl_rows *b, uint32_t width, kl_error *err);

/* A list of keys with its repeats removed. Start with it zeroed. Its memory is reused from call to call. */
typedef struct {
    size_t count, given;
    uint64_t *keys;     /* These are distinct, and in order. */
    uint32_t *position; /* For each key that was given, this has its index in `keys`. */
    void *scratch;
    size_t capacity;
    kl_sorter sorter;
} kl_distinct;

/* Finds the distinct keys among at most 2^31, in linear time. */
kl_code kl_distinct_find(kl_distinct *distinct, const uint64_t *keys, size_t count, kl_error *err);
void kl_distinct_free(kl_distinct *distinct);
/* Whether these are the keys that it was last given. That is far quicker to check than to sort them again. */
bool kl_distinct_is_of(const kl_distinct *distinct, const uint64_t *keys, size_t count);
/* Sums the gradients ([given, width]) of the keys last given to `distinct`, in the order given, into `out`.
 */
kl_code kl_rows_gather(kl_rows *out, const kl_distinct *distinct, const float *gradients, uint32_t width,
                       kl_error *err);
/* Copies the rows of the distinct keys ([count, width]) to the places of the keys given ([given, width]). */
void kl_rows_spread(float *out, const kl_distinct *distinct, const float *rows, uint32_t width);

/* A key with no row reads as values that are uniform between -scale and scale. They depend only on the key
 * and on `table_seed`, which kl_rows_seed gives. */
uint64_t kl_rows_seed(uint64_t job_seed, const char *table_name);
void kl_rows_initial(uint64_t table_seed, float scale, uint64_t key, uint32_t width, float *row);

#endif
