/* columns.h: what a data set's columns mean. A model remembers this, and reads other files by it. */
#ifndef KL_DATA_SCHEMA_COLUMNS_H
#define KL_DATA_SCHEMA_COLUMNS_H

#include <jansson.h>
#include <math.h>

#include "data/formats/row.h"

enum { KL_MAX_CLASSES = 1 << 16 };

typedef enum {
    KL_COLUMN_NUMERIC,     /* It holds `width` dense numbers. */
    KL_COLUMN_PIXELS,      /* It holds `width` numbers from 0 to 255, which are scaled together. */
    KL_COLUMN_CATEGORICAL, /* It is a field with a key for each category. */
    KL_COLUMN_SPARSE,      /* It is a field of libsvm's index:value pairs. */
    KL_COLUMN_LABEL,
    KL_COLUMN_IGNORED,
} kl_column_kind;

typedef struct {
    char *name; /* It is UTF-8. If the file has no names, it is the column's index. */
    kl_column_kind kind;
    uint32_t width;    /* It is 1 except for vectors and images. */
    uint32_t first;    /* The index of its first dense number, or of its field. */
    uint64_t missing;  /* Counts missing cells or, in a vector, missing numbers. */
    uint64_t distinct; /* A field's distinct keys: exact up to 4,096, and within a few percent above. */
    /* The words in its first rows, if there are few. They let "MALE" in another file be read as "Male". */
    kl_strings categories;
} kl_column;

static inline bool kl_column_is_dense(const kl_column *c) {
    return c->kind == KL_COLUMN_NUMERIC || c->kind == KL_COLUMN_PIXELS;
}
/* A field is a column whose values are keys of the embedding table. */
static inline bool kl_column_is_field(const kl_column *c) {
    return c->kind == KL_COLUMN_CATEGORICAL || c->kind == KL_COLUMN_SPARSE;
}

/* These describe the values that are not missing, and are 0 if there are none. The deviation is that of the
 * population. */
typedef struct {
    double mean, deviation, min, max;
    uint64_t missing;
} kl_moments;

typedef struct {
    char *text;   /* The first spelling seen. Numbers of equal value are one class. */
    uint64_t id;  /* It is the kl_label_id that records hold. */
    double value; /* It is NaN for text. */
    uint64_t count;
} kl_class;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_column) list; /* They are in the file's order. */
    uint32_t dense_width, fields;
    kl_moments *dense; /* [dense_width] */
    uint64_t records;
    uint64_t entries;     /* The number of sparse entries in all the records. */
    double entry_squares; /* The sum of the squares of those entries' values. */
    struct {
        bool numeric;     /* Every label is a number, so `moments` is valid. */
        bool categorical; /* The labels are classes: they are text, from IDX, or named by --categorical. */
        kl_moments moments;
        /* They are sorted by value if all are numbers, and otherwise by bytes. The list is empty if there are
         * more than KL_MAX_CLASSES or, for a label that is not `categorical`, more than 4,096. */
        KL_LIST(kl_class) classes;
    } label;
} kl_columns;

typedef enum {
    KL_LABELS_OPTIONAL, /* Labels are read where the files have them. */
    KL_LABELS_UNUSED,   /* For predicting: labels are not read, so none can be wrong. */
    KL_LABELS_NUMBERS,  /* For testing a regression: every label must be a number. */
    KL_LABELS_CLASSES,  /* For testing a classifier: an unknown class makes a record bad. */
} kl_label_use;

/* A record holds its label as 64 bits: those of its number, or else a NaN that carries a hash of its text.
 * `value` is NaN for a label that is text. */
#define KL_NO_LABEL 0x7ff8000000000000U
static inline uint64_t kl_label_id(kl_text text, double value) {
    uint64_t bits;
    memcpy(&bits, &(double){value + 0.0}, sizeof bits);
    return isnan(value) ? KL_NO_LABEL | kl_hash(text.at, text.size, 0) >> 13 | 1 : bits;
}

const char *kl_column_kind_name(kl_column_kind kind);
void kl_columns_free(kl_columns *columns);
/* Borrows the label's column. NULL if there is none, as for IDX images without their label file. */
const kl_column *kl_columns_label(const kl_columns *columns);
/* Sets each `first`, the dense width and the number of fields, by the kinds and widths. */
void kl_columns_place(kl_columns *columns);

/* The JSON depends only on the records, and reads back bit for bit. `classes` says whether to include the
 * label's classes, which a regression does not need. The caller owns the result, which is NULL if out of
 * memory. */
json_t *kl_columns_to_json(const kl_columns *columns, bool classes);
/* KL_ECORRUPT if it is not what kl_columns_to_json makes. The caller frees *out, also after a failure. */
kl_code kl_columns_from_json(const json_t *json, kl_columns *out, kl_error *err);

/* Appends a few lines for a person, each with its newline: the label, and the columns of each kind. */
void kl_columns_describe(const kl_columns *columns, kl_buf *out);

#endif
