/* features.h: turns a batch of records into a network's inputs: standardised numbers, and keys in fields.
 *
 * feature_plan.c chooses each column's transforms from its statistics, features.c applies them, and
 * features_json.c keeps them in the model. They use only the four operations and sqrt, so every CPU gives the
 * same bits. docs/models.md says what each kind of column becomes. */
#ifndef KL_DATA_SCHEMA_FEATURES_H
#define KL_DATA_SCHEMA_FEATURES_H

#include "data/schema/columns.h"
#include "kilter/data.h"

/* How one dense value becomes a number of the network. It is clamped, centred and scaled. */
typedef struct {
    double centre, scale;
    float low, high;
    bool marked; /* A second number is 1 where it is missing. */
} kl_scaling;

typedef KL_LIST(float) kl_points; /* They rise strictly. */

/* What one column becomes. */
typedef struct {
    uint32_t first_number, first_mark; /* These are places among the network's numbers. */
    bool has_field;
    uint32_t field;
    /* If there are ranks, they replace the scaling: a value becomes the score that lies as it does among
     * them. */
    kl_points ranks, scores;
    /* A value has the keys of the two knots around it, weighted by nearness, which makes a curve of straight
     * pieces. If it is a category too, the nearer knot is enough. */
    kl_points knots;
    bool category;             /* Each whole number has a key. */
    bool hour, weekday, month; /* These parts of a time have keys. */
    uint32_t
        since;   /* If not 0, the time since the column with this index less 1 has a key for each doubling. */
    float limit; /* If not 0, sparse values are clamped to this size. */
} kl_transform;

/* Zeroed is empty. One thread at a time. */
typedef struct {
    const kl_columns *columns;
    KL_LIST(kl_transform) transforms; /* [columns->list.count] */
    KL_LIST(kl_scaling) scalings;     /* [columns->dense_width] */
    KL_LIST(uint32_t)
    numbers, fields;      /* The column that each number and each field of the network comes from. */
    double entries, keys; /* About how many sparse entries a record has, and how many keys all the records. */
    bool implied;         /* Plain columns imply all this, and a model of format 1 does not store it. */

    KL_LIST(uint32_t) field_columns; /* The column of each of the records' fields. */
    bool same_entries;               /* The records' entries are the network's. */
    struct {
        KL_LIST(uint32_t) starts, fields;
        KL_LIST(uint64_t) keys;
        KL_LIST(float) values;
    } batch;
} kl_features;

typedef struct {
    bool classify;
    bool linear;      /* The model is a weighted sum of its inputs. If it regresses, it is least squares. */
    bool only_layers; /* The model is an MLP, which makes its own curves. */
    bool keep_ids;    /* Columns that differ in nearly every record are not left out. */
} kl_feature_options;

/* Plans the columns that `features` has no transforms for: all of them if it is empty, or the new ones if it
 * is a parent's. A parent's numbers and fields keep their places. It borrows the columns from now on. */
kl_code kl_features_extend(kl_features *features, const kl_columns *columns,
                           const kl_feature_options *options, kl_error *err);
void kl_features_free(kl_features *features);

/* The caller owns the result, which is NULL if out of memory. */
json_t *kl_features_to_json(const kl_features *features);
/* With NULL for `json`, the features are those that the columns imply. KL_ECORRUPT if they do not fit the
 * columns, which *out borrows. The caller frees *out, also after a failure. */
kl_code kl_features_from_json(const json_t *json, const kl_columns *columns, kl_features *out, kl_error *err);

/* Points the batch's sparse entries at the network's, which are borrowed until the next call. */
kl_code kl_features_entries(kl_features *features, kl_batch *batch, kl_error *err);
/* Fills `numbers` ([batch->count, features->numbers.count]). */
void kl_features_numbers(const kl_features *features, const kl_batch *batch, float *numbers);

/* Appends a line for each transform that a person may want to overrule, with the columns that get it. */
void kl_features_describe(const kl_features *features, kl_buf *out);

#endif
