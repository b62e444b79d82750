/* The product of matrices on AVX-512. avx2.c has the rest of this set of kernels. */
#include "kernels/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define LANES_TARGET __attribute__((target("avx512f")))
#define LANES_ROOT _mm512_sqrt_ps
#define LANES_FUSED _mm512_fmadd_ps
#define LANES_ZIP_LOW _mm512_unpacklo_ps
#define LANES_ZIP_HIGH _mm512_unpackhi_ps
#define LANES_FIRST(n) ((__mmask16)((1U << (n)) - 1))
#define LANES_LOAD_FIRST(from, n) _mm512_maskz_loadu_ps(LANES_FIRST(n), from)
#define LANES_STORE_FIRST(to, x, n) _mm512_mask_storeu_ps(to, LANES_FIRST(n), x)
#define LANES_LOAD_QUADS load_four_quads
#define TILE_ROWS 6
#define TILE_VECTORS 4

static inline LANES_TARGET __m512 load_four_quads(const float *from, size_t stride) {
    __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(from));
    x = _mm512_insertf32x4(x, _mm_loadu_ps(from + stride), 1);
    x = _mm512_insertf32x4(x, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(x, _mm_loadu_ps(from + 3 * stride), 3);
}

#include "kernels/matmul_tiles.h"

LANES_TARGET void kl_multiply_avx512(const kl_product *product) { kernel_multiply(product); }
#endif
