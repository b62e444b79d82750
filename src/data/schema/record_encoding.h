/* record_encoding.h: rows become parsed records, the same bytes whatever file they came from:
 *
 *     u64 label | u64 key for each categorical field | dense values | f32 weight, if there is one | entries
 *
 * Dense values are floats, less their column's origin, or bytes if all are pixels. Entries are the sparse
 * pairs, the items of lists, the words of texts, and the categories of a cell after its first. */
#ifndef KL_DATA_SCHEMA_RECORD_ENCODING_H
#define KL_DATA_SCHEMA_RECORD_ENCODING_H

#include "data/schema/kept_cells.h"

typedef struct {
    uint64_t key;
    float value;
    uint32_t field;
} kl_sparse_feature;

typedef struct {
    kl_text bytes;    /* `bytes.at` is NULL at the end of the input. */
    kl_text spelling; /* The label as written. In a scan it is the kept cells instead. */
    size_t file;
} kl_parsed_record;

typedef enum {
    KL_PURPOSE_TRAIN,   /* Every record needs a label, if there is a label column. */
    KL_PURPOSE_INSPECT, /* It is like training, but a label may be missing. */
    KL_PURPOSE_SCAN,    /* The columns come from other data. */
} kl_purpose;

/* An encoding is constant once made, so threads may share it. */
typedef struct {
    const kl_columns *columns;
    const kl_column *label; /* may be NULL */
    kl_purpose purpose;
    kl_label_use labels; /* Only a scan reads this. */
    uint32_t keys;       /* The number of keys in the fixed part of a record. */
    bool bytes;          /* The dense values are stored as bytes, not floats. */
    bool weighted;       /* A column gives each record its weight. */
    kl_buf blank;        /* The fixed part of a record in which everything is missing. */
    kl_names names;
    bool positional; /* The columns are named only by their indices. */
    kl_id_map classes, loose_classes;
    kl_id_map spellings;  /* In a scan, it finds a column's known categories by exact or loose key. */
    kl_kept_columns kept; /* A scan may set this once the encoding is made. */
} kl_encoding;

/* Borrows the columns. The caller frees *out, also after a failure. */
kl_code kl_encoding_make(const kl_columns *columns, kl_purpose purpose, kl_label_use labels, kl_encoding *out,
                         kl_error *err);
void kl_encoding_free(kl_encoding *encoding);
/* Records the known columns in the settings, for the files that are opened from now on. */
void kl_encoding_inform(const kl_encoding *encoding, kl_read_settings *settings);
/* Matches a source's columns to the encoding's, and sets source->binding. If some are lacking, the error
 * names them. */
kl_code kl_encoding_bind(const kl_encoding *encoding, kl_source *source, kl_error *err);

/* The key of a category of up to eight bytes, which `word` holds. */
static inline uint64_t kl_short_key(uint64_t word, size_t size, uint64_t seed) {
    return kl_mix(word ^ kl_mix((seed << 4 | size) + KL_GOLDEN));
}

/* Returns a category's key in the embedding table, given its column's seed. Stored models depend on these
 * exact values. */
static inline uint64_t kl_key_of(kl_text category, uint64_t seed) {
    /* The seed is mixed first, because XXH3 can collide on neighbouring seeds with similar texts. */
    if (category.size > 8) return kl_hash(category.at, category.size, kl_mix(seed + KL_GOLDEN));
    uint64_t word = 0;
    memcpy(&word, category.at, category.size);
    return kl_short_key(word, category.size, seed);
}

static inline uint64_t kl_loose_key_of(kl_text category, uint64_t seed) {
    return kl_derive(kl_text_loose_hash(category), seed);
}

/* Copies a record's dense values. */
void kl_record_dense(const kl_encoding *encoding, kl_text record, float *out);

static inline float kl_record_weight(const kl_encoding *encoding, kl_text record) {
    float weight = 1;
    if (encoding->weighted) memcpy(&weight, record.at + encoding->blank.size - 4, 4);
    return weight;
}

#endif
