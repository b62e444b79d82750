/* The kernels on four lanes, which the compiler maps to whatever the baseline CPU has. */
#define TILE_ROWS 2
#define TILE_VECTORS 2

#include "kernels/matmul_tiles.h"
#include "kernels/optimizer_formulas.h"
#include "kernels/sums.h"

const kl_kernels *kl_kernels_portable(void) {
    static const kl_kernels kernels = KL_KERNELS("portable", kernel_multiply);
    return &kernels;
}
