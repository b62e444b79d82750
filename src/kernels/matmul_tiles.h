/* matmul_tiles.h: the kernel behind matmul.h, compiled once for each instruction set.
 *
 * A tile of the result stays in registers while k runs. The includer defines TILE_ROWS and TILE_VECTORS, so
 * that a tile and one row of b fill the registers that it has. */
#ifndef KL_KERNELS_MATMUL_TILES_H
#define KL_KERNELS_MATMUL_TILES_H

#include "base/util.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

#define UNROLLED _Pragma("GCC unroll 8")

enum {
    TILE_COLUMNS = TILE_VECTORS * LANES,
    /* So many rows of b are copied at a time, and then stay in the nearest caches. */
    PANEL_DEPTH = LANES == 8 ? 384 : 128,
    FEW_ROWS = 4,
    FEW_VECTORS = 2, /* Even a single row then has two chains under way. */
    FEW_COLUMNS = FEW_VECTORS * LANES,
};

/* Computes `rows` rows from row i on. `p` is at most a tile wide, and the rows of its b are whole vectors. */
INLINE void multiply_tile(const kl_product *p, size_t i, size_t rows, size_t vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    size_t last = p->n - (vectors - 1) * LANES, c_stride = p->c_stride;
    float *c = p->c + i * c_stride;
    UNROLLED for (size_t r = 0; r < rows; r++) {
        UNROLLED for (size_t v = 0; v < vectors; v++) {
            const float *from = c + r * c_stride + v * LANES;
            sums[r][v] = p->accumulates ? load_first(from, v + 1 < vectors ? LANES : last) : (vec){0};
        }
    }
    const float *a = p->a.at + i * p->a.row_stride, *b = p->b.at;
    for (size_t k = 0; k < p->k; k++) {
        vec across[TILE_VECTORS];
        UNROLLED for (size_t v = 0; v < vectors; v++) {
            across[v] = load(b + k * p->b.row_stride + v * LANES, LANES);
        }
        UNROLLED for (size_t r = 0; r < rows; r++) {
            vec factor = broadcast(a[r * p->a.row_stride + k * p->a.column_stride]);
            UNROLLED for (size_t v = 0; v < vectors; v++) sums[r][v] = fused(factor, across[v], sums[r][v]);
        }
    }
    UNROLLED for (size_t r = 0; r < rows; r++) {
        UNROLLED for (size_t v = 0; v < vectors; v++) {
            store_first(c + r * c_stride + v * LANES, sums[r][v], v + 1 < vectors ? LANES : last);
        }
    }
}

INLINE void multiply_tiles(const kl_product *p, size_t vectors) {
    size_t i = 0;
    for (; i + TILE_ROWS <= p->m; i += TILE_ROWS) multiply_tile(p, i, TILE_ROWS, vectors);
    for (; TILE_ROWS > 4 && i + 4 <= p->m; i += 4) multiply_tile(p, i, 4, vectors);
    for (; TILE_ROWS > 2 && i + 2 <= p->m; i += 2) multiply_tile(p, i, 2, vectors);
    if (i < p->m) multiply_tile(p, i, 1, vectors);
}

/* Each width is a loop of its own, whose sums the compiler can keep in registers. */
KERNEL void multiply_panel(const kl_product *p) {
    size_t vectors = (p->n + LANES - 1) / LANES;
    if (vectors == 1) multiply_tiles(p, 1);
    if (vectors == 2) multiply_tiles(p, 2);
#if TILE_VECTORS == 4
    if (vectors == 3) multiply_tiles(p, 3);
    if (vectors == 4) multiply_tiles(p, 4);
#endif
}

/* Reads four floats from each of LANES columns, which lie `stride` apart, as four rows. */
INLINE void load_transposed(vec rows[4], const float *from, size_t stride) {
    vec quads[4];
    UNROLLED for (size_t q = 0; q < 4; q++) quads[q] = load_quads(from + q * stride, 4 * stride);
    vec even_low = zip_low(quads[0], quads[2]), even_high = zip_high(quads[0], quads[2]);
    vec odd_low = zip_low(quads[1], quads[3]), odd_high = zip_high(quads[1], quads[3]);
    rows[0] = zip_low(even_low, odd_low);
    rows[1] = zip_high(even_low, odd_low);
    rows[2] = zip_low(even_high, odd_high);
    rows[3] = zip_high(even_high, odd_high);
}

/* Copies up to LANES columns of a b whose columns are contiguous into one vector of each row of a panel. */
KERNEL void pack_columns(vec (*panel)[TILE_VECTORS], size_t v, const float *from, size_t stride,
                         size_t columns, size_t depth) {
    size_t k = 0;
    for (; columns == LANES && k + 4 <= depth; k += 4) {
        vec rows[4];
        load_transposed(rows, from + k, stride);
        UNROLLED for (size_t q = 0; q < 4; q++) panel[k + q][v] = rows[q];
    }
    for (size_t rest = k; rest < depth; rest++) panel[rest][v] = (vec){0};
    for (size_t j = 0; j < columns; j++)
        for (size_t rest = k; rest < depth; rest++)
            ((loose_float *)&panel[rest][v])[j] = from[j * stride + rest];
}

/* Copies p's b into aligned rows of whole vectors. */
KERNEL void pack(vec (*panel)[TILE_VECTORS], const kl_product *p) {
    const kl_matrix b = p->b;
    size_t n = p->n, depth = p->k;
    if (b.column_stride != 1) {
        for (size_t j = 0; j < n; j += LANES)
            pack_columns(panel, j / LANES, b.at + j * b.column_stride, b.column_stride, KL_MIN(n - j, LANES),
                         depth);
        return;
    }
    for (size_t k = 0; k < depth; k++)
        for (size_t j = 0; j < n; j += LANES)
            panel[k][j / LANES] = load_first(b.at + k * b.row_stride + j, KL_MIN(n - j, LANES));
}

/* So few rows would not repay a panel, so b is transposed in registers and never stored. */
INLINE void multiply_few_rows(const kl_product *p, size_t j, size_t rows) {
    size_t stride = p->b.column_stride, k = 0;
    const float *b = p->b.at + j * stride;
    const kl_matrix a = p->a;
    vec sums[FEW_ROWS][FEW_VECTORS];
    UNROLLED for (size_t r = 0; r < rows; r++) {
        UNROLLED for (size_t v = 0; v < FEW_VECTORS; v++) {
            sums[r][v] = p->accumulates ? load(p->c + r * p->c_stride + j + v * LANES, LANES) : (vec){0};
        }
    }
    for (; k + 4 <= p->k; k += 4) {
        UNROLLED for (size_t v = 0; v < FEW_VECTORS; v++) {
            vec across[4];
            load_transposed(across, b + v * LANES * stride + k, stride);
            UNROLLED for (size_t q = 0; q < 4; q++) {
                UNROLLED for (size_t r = 0; r < rows; r++) {
                    sums[r][v] = fused(broadcast(a.at[r * a.row_stride + k + q]), across[q], sums[r][v]);
                }
            }
        }
    }
    UNROLLED for (size_t v = 0; v < FEW_VECTORS; v++) {
        for (size_t rest = k; rest < p->k; rest++) {
            vec across = {0};
            for (size_t lane = 0; lane < LANES; lane++) across[lane] = b[(v * LANES + lane) * stride + rest];
            UNROLLED for (size_t r = 0; r < rows; r++) {
                sums[r][v] = fused(broadcast(a.at[r * a.row_stride + rest]), across, sums[r][v]);
            }
        }
        UNROLLED for (size_t r = 0; r < rows; r++) {
            store(p->c + r * p->c_stride + j + v * LANES, sums[r][v], LANES);
        }
    }
}

/* Returns how many columns it has done, which is 0 unless p is of the shape that multiply_few_rows takes. */
KERNEL size_t multiply_without_panels(const kl_product *p) {
    if (p->m > FEW_ROWS || p->a.column_stride != 1 || p->b.column_stride == 1) return 0;
    size_t j = 0;
    for (; j + FEW_COLUMNS <= p->n; j += FEW_COLUMNS) {
        if (p->m == 1) multiply_few_rows(p, j, 1);
        if (p->m == 2) multiply_few_rows(p, j, 2);
        if (p->m == 3) multiply_few_rows(p, j, 3);
        if (p->m == 4) multiply_few_rows(p, j, 4);
    }
    return j;
}

/* A chain that is longer than a panel rests in c between panels, which rounds nothing. */
KERNEL void kernel_multiply(const kl_product *p) {
    vec panel[PANEL_DEPTH][TILE_VECTORS];
    for (size_t j = multiply_without_panels(p); j < p->n; j += TILE_COLUMNS) {
        for (size_t k = 0; k < p->k || !k; k += PANEL_DEPTH) {
            kl_product part = *p;
            part.n = KL_MIN(p->n - j, TILE_COLUMNS);
            part.k = KL_MIN(p->k - k, PANEL_DEPTH);
            part.a.at += k * p->a.column_stride;
            part.b.at += k * p->b.row_stride + j * p->b.column_stride;
            part.c += j;
            part.accumulates |= k > 0;
            /* A copy that only makes b aligned must be read often to pay. */
            if (p->b.column_stride != 1 || part.n % LANES || p->m > (size_t)4 * TILE_ROWS) {
                pack(panel, &part);
                part.b = (kl_matrix){(const float *)panel, TILE_COLUMNS, 1};
            }
            multiply_panel(&part);
        }
    }
}

#endif
