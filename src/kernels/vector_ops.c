#include "kernels/vector_ops.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

const kl_kernels *kl_kernels_chosen(void) {
    static const kl_kernels *_Atomic chosen; /* Threads that race here all store the same value. */
    const kl_kernels *kernels = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (kernels) return kernels;
    const char *wanted = getenv("KILTER_ISA");
    kernels = kl_kernels_avx2() ? kl_kernels_avx2() : kl_kernels_neon();
    if (!kernels || (wanted && strcmp(wanted, "portable") == 0)) kernels = kl_kernels_portable();
    atomic_store_explicit(&chosen, kernels, memory_order_relaxed);
    return kernels;
}

const char *kl_kernels_isa(void) { return kl_kernels_chosen()->isa; }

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
