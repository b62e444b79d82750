#include "kernels/matmul.h"

#include <assert.h>

#include "base/util.h"

enum {
    /* A thread takes a block of the result at a time. Both sizes are whole tiles on every instruction set. */
    BLOCK_ROWS = 384,
    BLOCK_COLUMNS = 64,
    MULTIPLIES_PER_BYTE = 4, /* The pool counts work in bytes read, and this many take as long as one. */
};

static size_t blocks_across(const kl_product *p) { return (p->n + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS; }

static void multiply_block(void *context, uint32_t item, uint32_t thread_index) {
    (void)thread_index;
    kl_product block = *(const kl_product *)context;
    size_t across = blocks_across(&block), i = item / across * BLOCK_ROWS, j = item % across * BLOCK_COLUMNS;
    block.m = KL_MIN(block.m - i, BLOCK_ROWS);
    block.n = KL_MIN(block.n - j, BLOCK_COLUMNS);
    block.a.at += i * block.a.row_stride;
    block.b.at += j * block.b.column_stride;
    block.c += i * block.c_stride + j;
    kl_kernels_chosen()->multiply(&block);
}

static kl_matrix transposed(kl_matrix x) { return (kl_matrix){x.at, x.column_stride, x.row_stride}; }

void kl_matmul(const kl_product *product, kl_thread_pool *thread_pool) {
    kl_product p = *product;
    /* Vectors lie along the rows of the result, so a single column is computed as a single row. */
    if (p.n == 1 && p.c_stride == 1)
        p = (kl_product){1, p.m, p.k, transposed(p.b), transposed(p.a), p.c, p.m, p.accumulates};
    assert(p.b.row_stride == 1 || p.b.column_stride == 1);
    size_t blocks = (p.m + BLOCK_ROWS - 1) / BLOCK_ROWS * blocks_across(&p);
    kl_thread_pool_for(thread_pool, (uint32_t)blocks, p.m * p.n * p.k / MULTIPLIES_PER_BYTE, multiply_block,
                       &p);
}
