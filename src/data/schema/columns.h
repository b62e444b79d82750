/* columns.h: what a data set's columns mean. A model remembers this, and reads other files by it. */
#ifndef KL_DATA_SCHEMA_COLUMNS_H
#define KL_DATA_SCHEMA_COLUMNS_H

#include <jansson.h>
#include <math.h>

#include "data/formats/row.h"
#include "data/schema/parse_time.h"
#include "data/schema/parse_value.h"

enum {
    KL_MAX_CLASSES = 1 << 16,
    KL_QUANTILES = 33,     /* They lie at the normal scores from -3.2 to 3.2, in steps of 0.2. */
    KL_SMALLEST_KEYS = 32, /* A categorical column remembers this many of its keys. */
    KL_MAX_ID_DIGITS = 20, /* No integer of 64 bits has more. */
};

typedef enum {
    KL_COLUMN_NUMERIC,     /* It holds `width` dense numbers. */
    KL_COLUMN_PIXELS,      /* It holds `width` numbers from 0 to 255, which are scaled together. */
    KL_COLUMN_CATEGORICAL, /* It is a field with a key for each category. */
    KL_COLUMN_SPARSE,      /* It is a field of libsvm's index:value pairs. */
    KL_COLUMN_TIME,        /* It holds one dense number, of seconds. */
    KL_COLUMN_LIST,        /* It is a field with a key for each item of a cell. */
    KL_COLUMN_TEXT,        /* It is a field with a key for each word of a cell. */
    KL_COLUMN_WEIGHT,
    KL_COLUMN_LABEL,
    KL_COLUMN_IGNORED,
} kl_column_kind;

typedef struct {
    char *name; /* It is UTF-8. If the file has no names, it is the column's index. */
    kl_column_kind kind;
    uint32_t width; /* It is 1 except for vectors and images. */
    uint32_t first; /* The index of its first dense number, or of its field. */

    /* A plain column is read as kl_data_open and models of format 1 read all: numbers have no units and no
     * origin, spellings of true and of null stay apart, and the seed is the number of the field. */
    bool plain;
    bool boolean;   /* All spellings of true are one value, and so are all of false. */
    bool named;     /* A flag gave it its kind. */
    bool absent;    /* It is not read: only the parent model's data had it, or the model leaves it out. */
    bool long_ids;  /* Its first rows have a whole number that a double would round. */
    uint8_t digits; /* If not 0, leading zeros bring all its values to this length, as in 00501. */
    char separator; /* It stands between a list's items, and is 0 if the format has lists of its own. */
    kl_date_order order; /* Only a time has one. */
    uint64_t seed;       /* Its keys are hashed with this, which comes from its name. */
    double origin;       /* Records hold its numbers less this, so that floats do not round them away. */
    kl_unit unit;        /* The one unit of its first rows, if any. A cell with another does not fit. */
    /* The words in its first rows, if there are few. They let "MALE" in another file be read as "Male". */
    kl_strings categories;

    uint64_t missing; /* Counts missing cells or, in a vector, missing numbers. */
    /* A field's distinct keys, or a column's distinct whole numbers if they were counted. It is exact up to
     * 4,096, and within a few percent above. */
    uint64_t distinct;
    bool whole;  /* Its numbers are whole, its times are dates, or its categories are true and false. */
    bool unique; /* It is categorical, differs in nearly every record, and no flag asked for it. */
    KL_LIST(float) quantiles; /* There are none or KL_QUANTILES, in order, and less the origin. */
    /* The upper halves of its smallest keys, in order. They are a sample by which to recognise other data. */
    KL_LIST(uint32_t) smallest_keys;
} kl_column;

static inline bool kl_column_is_dense(const kl_column *c) {
    return c->kind == KL_COLUMN_NUMERIC || c->kind == KL_COLUMN_PIXELS || c->kind == KL_COLUMN_TIME;
}
/* Only a column of single numbers or times that is not plain may have an origin and quantiles. */
static inline bool kl_column_is_scalar(const kl_column *c) {
    return (c->kind == KL_COLUMN_NUMERIC || c->kind == KL_COLUMN_TIME) && c->width == 1 && !c->plain;
}
static inline bool kl_column_is_unread(const kl_column *c) {
    return c->kind == KL_COLUMN_IGNORED || c->absent;
}
static inline bool kl_column_is_set(const kl_column *c) {
    return c->kind == KL_COLUMN_LIST || c->kind == KL_COLUMN_TEXT;
}
/* A field is a column whose values are keys of the embedding table. */
static inline bool kl_column_is_field(const kl_column *c) {
    return c->kind == KL_COLUMN_CATEGORICAL || c->kind == KL_COLUMN_SPARSE || kl_column_is_set(c);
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
    double weight; /* The sum of its records' weights, which is `count` if there is no weight column. */
} kl_class;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_column) list; /* They are in the file's order, but those of a parent model come first. */
    uint32_t dense_width, fields;
    kl_moments *dense; /* [dense_width] */
    uint64_t records;
    double weight;    /* The sum of the records' weights, which is `records` if there is no weight column. */
    uint64_t entries; /* The number of sparse entries in all the records. */
    double entry_squares; /* The sum of the squares of those entries' values. */
    struct {
        bool numeric;       /* Every label is a number, so `moments` is valid. */
        bool categorical;   /* The labels are classes: they are text, from IDX, or named by --categorical. */
        bool rest;          /* The first of two classes stands for every label but the second. */
        bool inherited;     /* The classes, centre and scale are a parent model's. */
        kl_moments moments; /* They are weighted. */
        double centre,
            scale; /* If they are inherited, a regression standardises by these, not the moments. */
        /* They are sorted by value if all are numbers, and otherwise by bytes, but --positive's is last. The
         * list is empty if there are more than KL_MAX_CLASSES or, for a label that is not `categorical`, more
         * than 4,096. */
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
/* Gives the kind as people are shown it, which may also be "boolean" or "id". */
const char *kl_column_kind_shown(const kl_column *column);
void kl_column_free(kl_column *column);
void kl_columns_free(kl_columns *columns);
/* Borrows the label's column. NULL if there is none, as for IDX images without their label file. */
const kl_column *kl_columns_label(const kl_columns *columns);
/* Borrows the column of weights, or gives NULL. */
const kl_column *kl_columns_weight(const kl_columns *columns);
/* Sets each `first`, the seeds of plain columns, the dense width and the number of fields. */
void kl_columns_place(kl_columns *columns);

/* The JSON depends only on the records, and reads back bit for bit. `classes` says whether to include the
 * label's classes, which a regression does not need. The caller owns the result, which is NULL if out of
 * memory. */
json_t *kl_columns_to_json(const kl_columns *columns, bool classes);
/* KL_ECORRUPT if it is not what kl_columns_to_json makes. The caller frees *out, also after a failure. */
kl_code kl_columns_from_json(const json_t *json, kl_columns *out, kl_error *err);
/* The same, from the JSON's text. */
kl_code kl_columns_parse(const char *text, kl_columns *out, kl_error *err);

/* Appends a few lines for a person, each with its newline: the label, and the columns of each kind. */
void kl_columns_describe(const kl_columns *columns, kl_buf *out);

#endif
