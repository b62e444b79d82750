/* strongest_values.h: finds the values of a column that move a model's predictions most, and their names. */
#ifndef KL_MODELS_STRONGEST_VALUES_H
#define KL_MODELS_STRONGEST_VALUES_H

#include "models/predictor.h"
#include "models/record_sample.h"

/* Says whether the column with this index has values with weights of their own. */
bool kl_column_has_values(const kl_predictor *model, size_t column);

typedef struct {
    const kl_predictor *model;
    const kl_record_sample *sample;
    size_t column;
    size_t kept; /* The column's place among the records' kept cells. */
    /* [records, outputs]: each record's prediction, less its prediction with another record's cell. */
    const double *effects;
} kl_column_effects;

/* Gives at most `most` objects, strongest first: "value", its mean "effect", its "records" and, with more
 * than two classes, the "class" that it favours most. The caller owns the array, which is NULL if out of
 * memory. */
json_t *kl_strongest_values(const kl_column_effects *column, size_t most);

#endif
