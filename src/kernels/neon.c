/* The kernels on NEON, which every 64-bit Arm CPU has, and where it follows IEEE 754. */
#include "kernels/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define LANES_ROOT vsqrtq_f32

#include "kernels/optimizer_formulas.h"
#include "kernels/sums.h"

const kl_kernels *kl_kernels_neon(void) {
    static const kl_kernels kernels = KL_KERNELS("neon");
    return &kernels;
}
#else
const kl_kernels *kl_kernels_neon(void) { return NULL; }
#endif
