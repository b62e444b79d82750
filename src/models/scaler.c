#include "models/scaler.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

uint32_t kl_scaler_features(const kl_columns *columns) {
    uint32_t features = columns->dense_width;
    for (uint32_t j = 0; j < columns->dense_width; j++) features += columns->dense[j].missing > 0;
    return features;
}

/* A column that was constant in training gets a scale of 0, whatever it holds later. The scale is also
 * capped, so that float32 rounding noise is not magnified. */
static double scale_of(const kl_moments *moments) {
    if (moments->min == moments->max || !(moments->deviation > 0)) return 0;
    return 1 / fmax(moments->deviation, fabs(moments->mean) * FLT_EPSILON);
}

static void share_scale(const kl_moments *moments, double *scales, uint32_t width) {
    double variances = 0;
    for (uint32_t j = 0; j < width; j++) variances += moments[j].deviation * moments[j].deviation;
    for (uint32_t j = 0; j < width; j++)
        if (scales[j] > 0) scales[j] = sqrt(width / variances);
}

kl_code kl_scaler_open(kl_scaler *scaler, const kl_columns *columns, kl_error *err) {
    *scaler = (kl_scaler){.width = columns->dense_width};
    if (!scaler->width) return KL_OK;
    scaler->centres = calloc(scaler->width, sizeof(double));
    scaler->scales = calloc(scaler->width, sizeof(double));
    if (!scaler->centres || !scaler->scales) return kl_fail_memory(err);
    for (uint32_t j = 0; j < scaler->width; j++) {
        scaler->centres[j] = columns->dense[j].mean;
        scaler->scales[j] = scale_of(&columns->dense[j]);
        if (columns->dense[j].missing && !kl_list_push(&scaler->flagged, j)) return kl_fail_memory(err);
    }
    for (size_t c = 0; c < columns->list.count; c++) {
        const kl_column *column = &columns->list.at[c];
        if (column->kind == KL_COLUMN_PIXELS)
            share_scale(columns->dense + column->first, scaler->scales + column->first, column->width);
    }
    return KL_OK;
}

void kl_scaler_close(kl_scaler *scaler) {
    free(scaler->centres);
    free(scaler->scales);
    free(scaler->flagged.at);
}

static void standardise(float *restrict out, const float *restrict in, const double *centres,
                        const double *scales, size_t width) {
    for (size_t j = 0; j < width; j++) {
        float feature = (float)((in[j] - centres[j]) * scales[j]);
        out[j] = isnan(feature) ? 0 : feature;
    }
}

void kl_scaler_apply(const kl_scaler *scaler, const kl_batch *batch, float *features) {
    size_t width = scaler->width;
    assert(batch->dense_width == width);
    for (size_t r = 0; width && r < batch->count; r++) {
        const float *in = batch->dense + r * width;
        float *out = features + r * (width + scaler->flagged.count);
        standardise(out, in, scaler->centres, scaler->scales, width);
        for (size_t f = 0; f < scaler->flagged.count; f++)
            out[width + f] = isnan(in[scaler->flagged.at[f]]) ? 1 : 0;
    }
}
