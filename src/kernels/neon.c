/* The kernels on NEON, which every 64-bit Arm CPU has, and where it follows IEEE 754. */
#include "kernels/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define LANES_ROOT vsqrtq_f32
#define LANES_FUSED(a, b, c) vfmaq_f32(c, a, b)
#define TILE_ROWS 4
#define TILE_VECTORS 4

#include "kernels/matmul_tiles.h"
#include "kernels/optimizer_formulas.h"
#include "kernels/sums.h"

const kl_kernels *kl_kernels_neon(void) {
    static const kl_kernels kernels = KL_KERNELS("neon", kernel_multiply);
    return &kernels;
}
#else
const kl_kernels *kl_kernels_neon(void) { return NULL; }
#endif
