#include "data/schema/quantiles.h"

#include <stdlib.h>

enum { MOST_COLUMNS = 1024, MOST_ROWS = 1 << 14, MOST_VALUES = 1 << 20 };

double kl_quantile_share(size_t index) {
    /* This is the normal distribution function at 0, 0.2, 0.4 and so on. */
    static const double upper[] = {0.5,     0.57926, 0.65542, 0.72575, 0.78814, 0.84134,
                                   0.88493, 0.91924, 0.94520, 0.96407, 0.97725, 0.98610,
                                   0.99180, 0.99534, 0.99744, 0.99865, 0.99931};
    size_t middle = KL_QUANTILES / 2;
    return index >= middle ? upper[index - middle] : 1 - upper[middle - index];
}

bool kl_quantile_sample_open(kl_quantile_sample *sample, kl_columns *columns) {
    *sample = (kl_quantile_sample){0};
    for (kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++)
        if (kl_column_is_scalar(c) && !kl_list_push(&sample->columns, c)) return false;
    if (sample->columns.count > MOST_COLUMNS) sample->columns.count = 0;
    if (!sample->columns.count) return true;
    sample->rows = KL_MIN(MOST_ROWS, MOST_VALUES / sample->columns.count);
    return (sample->values = malloc(sample->rows * sample->columns.count * sizeof(float)));
}

void kl_quantile_sample_add(kl_quantile_sample *sample, const float *dense) {
    uint64_t row = sample->seen < sample->rows ? sample->seen : kl_rng_below(&sample->rng, sample->seen + 1);
    sample->seen++;
    for (size_t i = 0; row < sample->rows && i < sample->columns.count; i++)
        sample->values[row * sample->columns.count + i] = dense[sample->columns.at[i]->first];
}

static int by_value(const void *a, const void *b) { return KL_COMPARE(*(const float *)a, *(const float *)b); }

bool kl_quantile_sample_finish(kl_quantile_sample *sample) {
    float *sorted = malloc((sample->rows + 1) * sizeof *sorted);
    bool ok = sorted;
    for (size_t i = 0; ok && i < sample->columns.count; i++) {
        size_t count = 0;
        for (size_t row = 0; row < KL_MIN(sample->seen, sample->rows); row++) {
            sorted[count] = sample->values[row * sample->columns.count + i];
            count += !isnan(sorted[count]);
        }
        qsort(sorted, count, sizeof *sorted, by_value);
        for (size_t q = 0; ok && count && q < KL_QUANTILES; q++)
            ok = kl_list_push(&sample->columns.at[i]->quantiles,
                              sorted[(size_t)(kl_quantile_share(q) * (double)count)]);
    }
    free(sorted);
    return ok;
}

void kl_quantile_sample_close(kl_quantile_sample *sample) {
    free(sample->columns.at);
    free(sample->values);
}
