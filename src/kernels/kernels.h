/* kernels.h: the set of kernels for each instruction set, and the choice between them.
 *
 * The kernels are written once, in sums.h, optimizer_formulas.h and matmul_tiles.h, on the vectors of simd.h.
 * Each instruction set has a file that picks a vector width and compiles them. */
#ifndef KL_KERNELS_KERNELS_H
#define KL_KERNELS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

/* A gradient is in range if no element is NaN or larger in magnitude than this, so that neither a sum of
 * gradients nor its square overflows. */
#define KL_MAX_GRADIENT 1e18F

typedef enum {
    KL_FORMULA_SGD,
    KL_FORMULA_ADAGRAD,
    KL_FORMULA_ADADELTA,
    KL_FORMULA_ADAM,
    KL_FORMULA_RMSPROP,
    KL_FORMULA_FTRL,
} kl_formula;

/* The values of one optimizer step that are the same for every weight. */
typedef struct {
    kl_formula formula;
    float scale;        /* It multiplies the gradient, and is negative to maximize. */
    float weight_decay; /* The weight times this is added to the gradient. */
    float shrink;       /* AdamW first multiplies the weight by this. */
    float lr;           /* It includes any decay or bias correction. */
    float eps;          /* It includes any bias correction. */
    float keep1, take1; /* A momentum becomes keep1 * itself + take1 * the new value. */
    float keep2, take2; /* A mean of squares is updated likewise. */
    float momentum;     /* Nesterov's update looks ahead by this much. */
    float l1, l2;       /* Both are already multiplied by lr. */
    bool decays, shrinks, has_momentum, nesterov, amsgrad, centered;
} kl_update_params;

/* Element (i, j) is at[i * row_stride + j * column_stride]. One of the strides is 1. */
typedef struct {
    const float *at;
    size_t row_stride, column_stride;
} kl_matrix;

/* c = a b, or c += a b if it accumulates, for a [m, k], b [k, n] and c [m, n]. c overlaps neither. */
typedef struct {
    size_t m, n, k;
    kl_matrix a, b;
    float *c;
    size_t c_stride; /* From one row of c to the next. */
    bool accumulates;
} kl_product;

/* The first four are described in vector_ops.h. */
typedef struct {
    const char *isa;
    bool (*scale)(float *out, const float *x, float scale, size_t n);
    bool (*scale_add)(float *out, const float *x, float scale, size_t n);
    void (*add)(float *out, const float *x, const float *y, size_t n);
    double (*sum_squares)(const float *x, size_t n);
    /* Each values[i] is n weights followed by their arrays of state, and gets gradients[i]. */
    void (*update)(const kl_update_params *rule, float *const *values, const float *const *gradients,
                   size_t count, size_t n);
    void (*multiply)(const kl_product *product);
} kl_kernels;

/* Initialises a kl_kernels in a file that has included sums.h and optimizer_formulas.h. */
#define KL_KERNELS(isa, multiply)                                                                            \
    { isa, kernel_scale, kernel_scale_add, kernel_add, kernel_sum_squares, kernel_update, multiply }

/* Only for a CPU that has AVX-512. */
void kl_multiply_avx512(const kl_product *product);

const kl_kernels *kl_kernels_portable(void);
/* These are NULL on a CPU that lacks them. */
const kl_kernels *kl_kernels_avx512(void);
const kl_kernels *kl_kernels_avx2(void);
const kl_kernels *kl_kernels_neon(void);

/* The set that $KILTER_ISA names, or else the fastest that this CPU has. */
const kl_kernels *kl_kernels_chosen(void);
/* KL_EINVAL if $KILTER_ISA names a set that this CPU lacks, or none at all. */
kl_code kl_kernels_check(kl_error *err);

#endif
