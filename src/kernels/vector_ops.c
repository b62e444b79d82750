#include "kernels/vector_ops.h"

bool kl_vector_scale(float *out, const float *x, float scale, size_t n) {
    return kl_kernels_chosen()->scale(out, x, scale, n);
}

bool kl_vector_scale_add(float *out, const float *x, float scale, size_t n) {
    return kl_kernels_chosen()->scale_add(out, x, scale, n);
}

void kl_vector_add(float *out, const float *x, size_t n) { kl_vector_sum(out, out, x, n); }

void kl_vector_sum(float *out, const float *x, const float *y, size_t n) {
    kl_kernels_chosen()->add(out, x, y, n);
}

double kl_vector_sum_squares(const float *x, size_t n) { return kl_kernels_chosen()->sum_squares(x, n); }
