/* record_encoding.h: rows become parsed records, the same bytes whatever file they came from:
 *
 *     u64 label | u64 key for each categorical field | dense floats, or bytes if all are pixels | entries
 *
 * Entries are the sparse pairs, and the categories of a cell after its first. */
#ifndef KL_DATA_SCHEMA_RECORD_ENCODING_H
#define KL_DATA_SCHEMA_RECORD_ENCODING_H

#include "data/dataset/dataset.h"
#include "data/formats/format.h"

typedef struct {
    uint64_t key;
    float value;
    uint32_t field;
} kl_sparse_feature;

/* A label is the bits of its number, or else a NaN that holds a hash of its text. */
#define KL_NO_LABEL 0x7ff8000000000000U
uint64_t kl_label_id(kl_text text, double value); /* `value` is NaN for text */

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
/* The place among the encoding's columns of a cell's column, or -1. */
int32_t kl_encoding_column(const kl_encoding *encoding, const kl_source *source, const kl_row *row,
                           uint32_t column);

/* One thread's. Zeroed is ready; the owner frees `scratch`. */
typedef struct {
    kl_buf scratch;
    kl_text spelling; /* of the last record's label, until the next; empty in a scan */
    bool misfit;  /* the last row was rejected, and might not have been if the columns were of other kinds */
    bool unknown; /* it was, for a column that the encoding lacks */
} kl_encoder;

/* Appends a good row's record to `out`, or rejects the row and gives false. */
bool kl_encode(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
               kl_buf *out);
/* A cell as the category that it names, in one spelling. It may lie in `scratch`. */
kl_text kl_category_of(const kl_cell *cell, kl_mark mark, kl_buf *scratch);
uint64_t kl_key_of(kl_text category, uint32_t field); /* stored models depend on its exact values */

static inline uint64_t kl_loose_key_of(kl_text category, uint32_t field) {
    return kl_derive(kl_text_loose_hash(category), field);
}

/* Builds batches from records. Zeroed is empty. */
typedef struct {
    kl_buf dense, starts, keys, values, fields, labels, classes;
    uint32_t count;
} kl_batcher;

void kl_batcher_clear(kl_batcher *batcher);
void kl_batcher_add(kl_batcher *batcher, const kl_encoding *encoding, kl_text record);
kl_code kl_batcher_finish(kl_batcher *batcher, const kl_encoding *encoding, kl_batch *out, kl_error *err);
void kl_batcher_free(kl_batcher *batcher);
/* Copies a record's dense values. */
void kl_record_dense(const kl_encoding *encoding, kl_text record, float *out);

#endif
