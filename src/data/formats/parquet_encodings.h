/* parquet_encodings.h: takes levels and values from an unpacked Parquet page one at a time, so that memory
 * does not depend on how many the page claims to hold. Failure is sticky, and what is read after it is 0. */
#ifndef KL_DATA_FORMATS_PARQUET_ENCODINGS_H
#define KL_DATA_FORMATS_PARQUET_ENCODINGS_H

#include "data/formats/parquet_metadata.h"

enum {
    KL_PARQUET_PLAIN = 0,
    KL_PARQUET_PLAIN_DICTIONARY = 2,
    KL_PARQUET_RLE,
    KL_PARQUET_BIT_PACKED,
    KL_PARQUET_DELTA_BINARY_PACKED,
    KL_PARQUET_DELTA_LENGTH_BYTE_ARRAY,
    KL_PARQUET_DELTA_BYTE_ARRAY,
    KL_PARQUET_RLE_DICTIONARY,
    KL_PARQUET_BYTE_STREAM_SPLIT,
};

/* So many readable bytes must follow a page, since packed bits are loaded a word at a time. */
enum { KL_PARQUET_PADDING = 16 };

/* Small numbers in runs, each of which repeats one value or packs several: the encoding called RLE. */
typedef struct {
    kl_reader reader;      /* It is at the next run. */
    uint64_t left;         /* The values that are left in this run. */
    const uint8_t *packed; /* It is NULL if the run repeats `value`. */
    uint64_t bit;
    uint32_t value, width;
    bool high_bit_first; /* The old encoding BIT_PACKED is one packed run with its bits in this order. */
} kl_parquet_runs;

kl_parquet_runs kl_parquet_runs_of(kl_text bytes, uint32_t width);
/* Takes the levels, of up to `most`, from the start of a page of version 1. */
kl_parquet_runs kl_parquet_take_levels(kl_reader *page, uint64_t encoding, uint32_t most, uint64_t count);
uint32_t kl_parquet_level_width(uint32_t most);
uint32_t kl_parquet_runs_next_slowly(kl_parquet_runs *runs);

static inline uint32_t kl_parquet_runs_next(kl_parquet_runs *runs) {
    if (!runs->left || runs->high_bit_first) return kl_parquet_runs_next_slowly(runs);
    runs->left--;
    if (!runs->packed) return runs->value;
    uint64_t word, bit = runs->bit;
    memcpy(&word, runs->packed + bit / 8, sizeof word);
    runs->bit += runs->width;
    return (uint32_t)(word >> bit % 8 & ((1ULL << runs->width) - 1));
}

void kl_parquet_runs_read(kl_parquet_runs *runs, uint32_t *out, size_t count);

/* Integers as packed differences, in blocks of miniblocks. */
typedef struct {
    kl_reader reader; /* It is at the next miniblock. */
    uint64_t left, value, least_delta;
    uint64_t miniblocks, miniblock_values;
    const uint8_t *widths, *packed;
    uint64_t miniblocks_left, values_left, bit;
    uint32_t width;
    bool started;
} kl_parquet_deltas;

/* The values of one page. Zeroed is ready to start, and the owner frees `value`. */
typedef struct {
    kl_parquet_type type;
    uint64_t encoding;
    kl_reader reader;
    kl_parquet_runs runs; /* They are booleans, or indices into a dictionary. */
    kl_parquet_deltas numbers, prefixes;
    size_t split_count, split_at;
    uint64_t number; /* It holds the last value if that was computed, and `value` if it was put together. */
    kl_buf value;
} kl_parquet_values;

/* Borrows the bytes. Returns false if the type cannot have the encoding. */
bool kl_parquet_values_start(kl_parquet_values *values, kl_parquet_type type, uint64_t encoding,
                             kl_text bytes);
static inline bool kl_parquet_uses_dictionary(const kl_parquet_values *values) {
    return values->encoding == KL_PARQUET_RLE_DICTIONARY || values->encoding == KL_PARQUET_PLAIN_DICTIONARY;
}
/* Borrows the next value's bytes, as PLAIN has them but with no length, until the next call. A boolean is one
 * byte. Returns false on failure. With a dictionary, read `runs` instead. */
bool kl_parquet_values_next(kl_parquet_values *values, kl_text *out);

#endif
