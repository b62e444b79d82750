/* predictor.h: predictions of a model from `kilter train`, for rows in memory.
 *
 *     kl_predictor_open("job", &predictor, &err);
 *     kl_values size = {.name = "size", .reals = (double[]){61.5, 140}};
 *     kl_values town = {.name = "town", .text = "OsloBergen", .text_ends = (uint64_t[]){4, 10}};
 *     kl_predictor_predict(predictor, (kl_values[]){size, town}, 2, 2, prices, &err);
 *
 * Any number of threads may share an open predictor, and each call works on its caller's thread. A row's
 * prediction does not depend on the other rows. */
#ifndef KILTER_PREDICTOR_H
#define KILTER_PREDICTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kilter/error.h"

typedef struct kl_predictor kl_predictor;

/* One column of a table. Set one of `reals`, `integers` and `text`; a column with none is missing in every
 * row. Nothing is kept after a call. */
typedef struct {
    const char *name;
    const double *reals; /* NaN is missing. */
    const int64_t *integers;
    /* UTF-8 values, one after another. Each is read as the cell of a CSV file is, so it may be a number, a
     * date, a list such as a|b, or a sparse column's features such as 3:1 17:0.5. */
    const char *text;
    const uint64_t *text_ends; /* For each value, where it ends in `text`. */
    const bool *missing;       /* For each value, whether it is missing. It may be NULL. */
    /* NULL if each row has one value. For lists, vectors and images it has, for each row, the number of
     * values in that row and those before it. */
    const uint64_t *row_ends;
    const uint64_t *indices; /* With `reals`, it makes each value a sparse feature of this index. */
    bool was_float32; /* `reals` were widened from floats, so an id from 2^24 on is refused as rounded. */
} kl_values;

/* `path` is as for kl_model_open. The file is mapped, so while it is open it may be renamed, replaced or
 * deleted, but not written into. On success the caller owns *out. */
KL_API kl_code kl_predictor_open(const char *path, kl_predictor **out, kl_error *err);
KL_API void kl_predictor_close(kl_predictor *predictor); /* accepts NULL */

/* Borrows a JSON object: "model"; "inputs", each with its "name", "kind" and "width"; "classes", which is
 * empty for a regression; "outputs", the numbers predicted for a row; and "dim", the size of an embedding. */
KL_API const char *kl_predictor_describe(const kl_predictor *predictor);
/* Says whether a column of this name is an input. Names match as in files, whatever their letter case. */
KL_API bool kl_predictor_reads(const kl_predictor *predictor, const char *name);

/* Fills `out` ([rows, outputs]) with a regression's value, the probability of the second of two classes, or
 * that of each of more. Columns that are no input are passed over. KL_EDATA if an input is lacking, or if a
 * value does not fit its column; the error then names the row, from 0. */
KL_API kl_code kl_predictor_predict(kl_predictor *predictor, const kl_values *columns, size_t column_count,
                                    size_t rows, double *out, kl_error *err);
/* Fills `out` ([rows, dim]) with what the network sees of each row's cell: a category's embedding, or the
 * weighted sum of those of a list's items or a text's words. It is NaN for a cell that has no value that the
 * model has learnt. KL_EINVAL if the column has no embeddings. */
KL_API kl_code kl_predictor_embed(kl_predictor *predictor, const kl_values *column, size_t rows, float *out,
                                  kl_error *err);

#endif
