#include "models/blas.h"

#include <cblas.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/rlimits.h"
#include "base/util.h"

enum {
    /* What OpenBLAS maps for each thread on x86-64, with room for the thread's stack. Other CPUs take less.
     */
    BUFFER_BYTES = (128 + 3) << 20,
    WARM_UP_SIZE = 128, /* A product of up to 100 x 100 x 100 may do without the buffer. */
};

static uint32_t buffers; /* OpenBLAS has this many, and keeps them. */

static kl_code check_room(uint32_t threads, kl_error *err) {
    if (threads <= buffers || kl_rlimit_has_room((size_t)(threads - buffers) * BUFFER_BYTES)) return KL_OK;
    return kl_fail(err, KL_ENOMEM, ENOMEM, "OpenBLAS needs 128 MiB of address space for each thread");
}

/* Makes OpenBLAS map its buffers now, while there is known to be room. */
static kl_code warm_up(uint32_t threads, kl_error *err) {
    if (threads <= buffers) return KL_OK;
    size_t count = (size_t)WARM_UP_SIZE * WARM_UP_SIZE;
    float *zeros = calloc(2 * count, sizeof *zeros);
    if (!zeros) return kl_fail_memory(err);
    kl_layer_apply(zeros + count, zeros, zeros, WARM_UP_SIZE, WARM_UP_SIZE, WARM_UP_SIZE);
    free(zeros);
    buffers = threads;
    return KL_OK;
}

kl_code kl_blas_reserve(kl_error *err) { return check_room(1, err) ? err->code : warm_up(1, err); }

/* A new thread of OpenBLAS maps its buffer as it starts. */
kl_code kl_blas_use_threads(uint32_t threads, kl_error *err) {
    bool adds_threads = threads > 1 && openblas_get_parallel();
    if (adds_threads && check_room(threads, err)) return err->code;
    openblas_set_num_threads((int)KL_MIN(threads, INT_MAX));
    int granted = openblas_get_num_threads();
    if ((uint32_t)granted == threads) return adds_threads ? warm_up(threads, err) : KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "--threads %u: the installed OpenBLAS %s at most %d; use more --workers instead", threads,
                   openblas_get_parallel() ? "runs" : "is built without threads, and runs", granted);
}

const char *kl_blas_name(void) { return openblas_get_corename(); }

void kl_layer_apply(float *y, const float *x, const float *w, size_t count, size_t inputs, size_t outputs) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)count, (int)outputs, (int)inputs, 1, x,
                (int)inputs, w, (int)inputs, 1, y, (int)outputs);
}

void kl_layer_weight_gradient(float *dw, const float *dy, const float *x, size_t count, size_t inputs,
                              size_t outputs) {
    memset(dw, 0, outputs * inputs * sizeof *dw); /* OpenBLAS is four times slower with a beta of 0. */
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, (int)outputs, (int)inputs, (int)count, 1, dy,
                (int)outputs, x, (int)inputs, 1, dw, (int)inputs);
}

void kl_layer_input_gradient(float *dx, const float *dy, const float *w, size_t count, size_t inputs,
                             size_t outputs, size_t first) {
    int wanted = (int)(inputs - first);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)count, wanted, (int)outputs, 1, dy,
                (int)outputs, w + first, (int)inputs, 0, dx, wanted);
}

void kl_repeat_row(float *matrix, const float *row, size_t count, size_t width) {
    for (size_t r = 0; r < count; r++) memcpy(matrix + r * width, row, width * sizeof *row);
}

void kl_sum_rows(float *restrict row, const float *restrict matrix, size_t count, size_t width) {
    memset(row, 0, width * sizeof *row);
    for (size_t r = 0; r < count; r++)
        for (size_t j = 0; j < width; j++) row[j] += matrix[r * width + j];
}
