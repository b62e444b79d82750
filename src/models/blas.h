/* blas.h: arithmetic on row-major matrices. The only place that calls OpenBLAS. */
#ifndef KL_MODELS_BLAS_H
#define KL_MODELS_BLAS_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* For the whole process. KL_EINVAL, naming --threads, if this OpenBLAS cannot use that many. */
kl_code kl_blas_use_threads(uint32_t threads, kl_error *err);
/* Call it before the first product. OpenBLAS maps a large buffer then, and retries for ever if it cannot;
 * this gives KL_ENOMEM instead. */
kl_code kl_blas_reserve(kl_error *err);
/* Names the kernels that OpenBLAS chose for this CPU, which decide the last bits of a product. */
const char *kl_blas_name(void);

/* A layer y = x w' maps x [count, inputs] to y [count, outputs], with w [outputs, inputs]. */

/* y += x w' */
void kl_layer_apply(float *y, const float *x, const float *w, size_t count, size_t inputs, size_t outputs);
/* dw = dy' x */
void kl_layer_weight_gradient(float *dw, const float *dy, const float *x, size_t count, size_t inputs,
                              size_t outputs);
/* dx = dy w, for the inputs from `first` on: dx is [count, inputs - first]. */
void kl_layer_input_gradient(float *dx, const float *dy, const float *w, size_t count, size_t inputs,
                             size_t outputs, size_t first);

/* Copies `row` into each row of `matrix`, and the reverse: sets `row` to the sum of those rows. */
void kl_repeat_row(float *matrix, const float *row, size_t count, size_t width);
void kl_sum_rows(float *restrict row, const float *restrict matrix, size_t count, size_t width);

#endif
