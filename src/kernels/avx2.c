/* The kernels on AVX2, without FMA, which would round differently. */
#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define LANES_TARGET __attribute__((target("avx2")))
#define LANES_ROOT _mm256_sqrt_ps

#include "kernels/optimizer_formulas.h"
#include "kernels/sums.h"

const kl_kernels *kl_kernels_avx2(void) {
    static const kl_kernels kernels = KL_KERNELS("avx2");
    return __builtin_cpu_supports("avx2") ? &kernels : NULL;
}
#else
const kl_kernels *kl_kernels_avx2(void) { return NULL; }
#endif
