/* columns.h: what a data set's columns mean. A model remembers this, and reads other files by it. */
#ifndef KL_DATA_SCHEMA_COLUMNS_H
#define KL_DATA_SCHEMA_COLUMNS_H

#include <jansson.h>
#include <math.h>

#include "data/formats/row.h"

enum { KL_MAX_CLASSES = 1 << 16 };

typedef enum {
    KL_COLUMN_NUMERIC,     /* `width` dense numbers */
    KL_COLUMN_PIXELS,      /* likewise, each from 0 to 255: best scaled together, not one by one */
    KL_COLUMN_CATEGORICAL, /* a field with a key for each category */
    KL_COLUMN_SPARSE,      /* a field of libsvm's pairs */
    KL_COLUMN_LABEL,
    KL_COLUMN_IGNORED,
} kl_column_kind;

typedef struct {
    char *name; /* UTF-8; its 0-based number where the file has no names */
    kl_column_kind kind;
    uint32_t width;    /* 1 but for vectors and images */
    uint32_t first;    /* its first place among the dense numbers, or its field */
    uint64_t missing;  /* cells; of a vector, numbers */
    uint64_t distinct; /* keys of a field: exact up to 4,096, and within a few percent above */
    /* Where they are few, the words among its first rows. In other files, "MALE" then reads as "Male". */
    kl_strings categories;
} kl_column;

static inline bool kl_column_is_dense(const kl_column *c) {
    return c->kind == KL_COLUMN_NUMERIC || c->kind == KL_COLUMN_PIXELS;
}
/* A field is a column whose values are keys of the embedding table. */
static inline bool kl_column_is_field(const kl_column *c) {
    return c->kind == KL_COLUMN_CATEGORICAL || c->kind == KL_COLUMN_SPARSE;
}

/* Of the values that are not missing; 0 if there are none. The deviation is the population's. */
typedef struct {
    double mean, deviation, min, max;
    uint64_t missing;
} kl_moments;

typedef struct {
    char *text;   /* as first spelt; numbers of equal value are one class */
    uint64_t id;  /* how parsed records hold it */
    double value; /* NaN for text */
    uint64_t count;
} kl_class;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_column) list; /* in the file's order */
    uint32_t dense_width, fields;
    kl_moments *dense; /* [dense_width] */
    uint64_t records;
    uint64_t entries;     /* sparse ones, in all the records */
    double entry_squares; /* the sum of their values' squares */
    struct {
        bool numeric;     /* every label is a number, and `moments` holds */
        bool categorical; /* it is text, IDX's, or named by --categorical: classes rather than amounts */
        kl_moments moments;
        /* By value if all are numbers, else by bytes. None if there are more than KL_MAX_CLASSES, or
         * than 4,096 that are not `categorical`. */
        KL_LIST(kl_class) classes;
    } label;
} kl_columns;

typedef enum {
    KL_LABELS_OPTIONAL, /* read where the files have them */
    KL_LABELS_UNUSED,   /* to predict: never read, so never wrong */
    KL_LABELS_NUMBERS,  /* to test a regression */
    KL_LABELS_CLASSES,  /* to test a classifier: a label outside the classes is a bad record */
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

/* Depends on the records alone, and survives the round trip bit for bit. A regression has no use for
 * `classes`, which may be many. The caller owns the result; NULL if out of memory. */
json_t *kl_columns_to_json(const kl_columns *columns, bool classes);
/* KL_ECORRUPT if it is not what kl_columns_to_json makes. The caller frees *out, also after a failure. */
kl_code kl_columns_from_json(const json_t *json, kl_columns *out, kl_error *err);

/* Appends a few lines for a person, each with its newline: the label, and the columns of each kind. */
void kl_columns_describe(const kl_columns *columns, kl_buf *out);

#endif
