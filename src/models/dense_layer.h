/* dense_layer.h: the arithmetic of a fully connected layer, on row-major matrices. */
#ifndef KL_MODELS_DENSE_LAYER_H
#define KL_MODELS_DENSE_LAYER_H

#include "models/network_tensors.h"

/* A layer y = x w' maps x [count, w->columns] to y [count, w->rows], for the count of the network's batch. */

/* y += x w' */
void kl_layer_apply(const kl_network *net, float *y, const float *x, const kl_weights *w);
/* w->gradient = dy' x */
void kl_layer_weight_gradient(const kl_network *net, const kl_weights *w, const float *dy, const float *x);
/* dx = dy w, for the inputs from `first` on: dx is [count, w->columns - first]. */
void kl_layer_input_gradient(const kl_network *net, float *dx, const float *dy, const kl_weights *w,
                             size_t first);

/* Copies `row` into each row of `matrix`, and the reverse: sets `row` to the sum of those rows. */
void kl_repeat_row(float *matrix, const float *row, size_t count, size_t width);
void kl_sum_rows(float *restrict row, const float *restrict matrix, size_t count, size_t width);

#endif
