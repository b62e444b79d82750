#include "models/dense_layer.h"

#include <string.h>

#include "kernels/matmul.h"

void kl_layer_apply(const kl_network *net, float *y, const float *x, const kl_weights *w) {
    kl_product product = {.m = net->batch.count,
                          .n = w->rows,
                          .k = w->columns,
                          .a = {x, w->columns, 1},
                          .b = {w->values, 1, w->columns},
                          .c_stride = w->rows,
                          .accumulates = true};
    product.c = y;
    kl_matmul(&product, net->thread_pool);
}

void kl_layer_weight_gradient(const kl_network *net, const kl_weights *w, const float *dy, const float *x) {
    kl_product product = {.m = w->rows,
                          .n = w->columns,
                          .k = net->batch.count,
                          .a = {dy, 1, w->rows},
                          .b = {x, w->columns, 1},
                          .c = w->gradient,
                          .c_stride = w->columns};
    kl_matmul(&product, net->thread_pool);
}

void kl_layer_input_gradient(const kl_network *net, float *dx, const float *dy, const kl_weights *w,
                             size_t first) {
    size_t wanted = w->columns - first;
    kl_product product = {.m = net->batch.count,
                          .n = wanted,
                          .k = w->rows,
                          .a = {dy, w->rows, 1},
                          .b = {w->values + first, w->columns, 1},
                          .c_stride = wanted};
    product.c = dx;
    kl_matmul(&product, net->thread_pool);
}

void kl_repeat_row(float *matrix, const float *row, size_t count, size_t width) {
    for (size_t r = 0; r < count; r++) memcpy(matrix + r * width, row, width * sizeof *row);
}

void kl_sum_rows(float *restrict row, const float *restrict matrix, size_t count, size_t width) {
    memset(row, 0, width * sizeof *row);
    for (size_t r = 0; r < count; r++)
        for (size_t j = 0; j < width; j++) row[j] += matrix[r * width + j];
}
