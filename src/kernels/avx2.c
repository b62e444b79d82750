/* The kernels on AVX2 with FMA. */
#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define LANES_TARGET __attribute__((target("avx2,fma")))
#define LANES_ROOT _mm256_sqrt_ps
#define LANES_FUSED _mm256_fmadd_ps
#define LANES_ZIP_LOW _mm256_unpacklo_ps
#define LANES_ZIP_HIGH _mm256_unpackhi_ps
#define LANES_FIRST(n)                                                                                       \
    _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(n)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LANES_LOAD_FIRST(from, n) _mm256_maskload_ps(from, LANES_FIRST(n))
#define LANES_STORE_FIRST(to, x, n) _mm256_maskstore_ps(to, LANES_FIRST(n), x)
#define LANES_LOAD_QUADS(from, stride) _mm256_loadu2_m128((from) + (stride), from)
#define TILE_ROWS 6
#define TILE_VECTORS 2

#include "kernels/matmul_tiles.h"
#include "kernels/optimizer_formulas.h"
#include "kernels/sums.h"

const kl_kernels *kl_kernels_avx2(void) {
    static const kl_kernels kernels = KL_KERNELS("avx2", kernel_multiply);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernels : NULL;
}

/* Only the product gains from wider vectors. The rest wait for memory, or work on rows too short to fill one.
 */
const kl_kernels *kl_kernels_avx512(void) {
    static const kl_kernels kernels = KL_KERNELS("avx512", kl_multiply_avx512);
    return __builtin_cpu_supports("avx512f") && kl_kernels_avx2() ? &kernels : NULL;
}
#else
const kl_kernels *kl_kernels_avx512(void) { return NULL; }
const kl_kernels *kl_kernels_avx2(void) { return NULL; }
#endif
