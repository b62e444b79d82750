/* record_encoding.h: rows become parsed records, the same bytes whatever file they came from:
 *
 *     u64 label | u64 key for each categorical field | dense floats, or bytes if all are pixels | entries
 *
 * Entries are the sparse pairs, and the categories of a cell after its first. */
#ifndef KL_DATA_SCHEMA_RECORD_ENCODING_H
#define KL_DATA_SCHEMA_RECORD_ENCODING_H

#include "data/formats/format.h"
#include "data/schema/columns.h"

typedef struct {
    uint64_t key;
    float value;
    uint32_t field;
} kl_sparse_feature;

typedef struct {
    kl_text bytes;    /* NULL at the end */
    kl_text spelling; /* of its label; empty in a scan */
    size_t file;
} kl_parsed_record;

typedef enum {
    KL_PURPOSE_TRAIN,   /* every record needs a label, if there is such a column */
    KL_PURPOSE_INSPECT, /* as that, but the label may be missing */
    KL_PURPOSE_SCAN,    /* the columns come from other data */
} kl_purpose;

/* Constant once made, so threads may share it. */
typedef struct {
    const kl_columns *columns;
    const kl_column *label; /* may be NULL */
    kl_purpose purpose;
    kl_label_use labels; /* of a scan */
    uint32_t keys;       /* in the fixed part of a record */
    bool bytes;          /* the dense values are */
    kl_buf blank;        /* the fixed part, with everything missing */
    kl_names names;
    bool positional; /* the columns have no names but their numbers */
    kl_id_map classes, loose_classes;
    kl_id_map spellings; /* in a scan: a column's categories, by their keys and by kl_loose_key_of */
} kl_encoding;

/* Borrows the columns. The caller frees *out, also after a failure. */
kl_code kl_encoding_make(const kl_columns *columns, kl_purpose purpose, kl_label_use labels, kl_encoding *out,
                         kl_error *err);
void kl_encoding_free(kl_encoding *encoding);
/* Tells the settings what is known, for the files that are opened from now on. */
void kl_encoding_inform(const kl_encoding *encoding, kl_read_settings *settings);
/* Matches a source's columns to the encoding's. Fails, and names them, if some are lacking. */
kl_code kl_encoding_bind(const kl_encoding *encoding, kl_source *source, kl_error *err);

/* The key of a category of up to eight bytes, which `word` holds. */
static inline uint64_t kl_short_key(uint64_t word, size_t size, uint32_t field) {
    return kl_mix(word ^ kl_mix(((uint64_t)field << 4 | size) + KL_GOLDEN));
}

/* Returns a category's key in the embedding table. Stored models depend on these exact values. */
static inline uint64_t kl_key_of(kl_text category, uint32_t field) {
    /* The seed is mixed, as XXH3 gives neighbouring seeds and similar texts equal hashes. */
    if (category.size > 8) return kl_hash(category.at, category.size, kl_mix(field + KL_GOLDEN));
    uint64_t word = 0;
    memcpy(&word, category.at, category.size);
    return kl_short_key(word, category.size, field);
}

static inline uint64_t kl_loose_key_of(kl_text category, uint32_t field) {
    return kl_derive(kl_text_loose_hash(category), field);
}

/* Copies a record's dense values. */
void kl_record_dense(const kl_encoding *encoding, kl_text record, float *out);

#endif
