/* buffer_averaging.h: how the slots' values of a float32 buffer become the step's. Workers and servers both
 * combine nodes of the slot tree with these functions, so the result does not depend on who computed which
 * slot. */
#ifndef KL_PARAMS_BUFFER_AVERAGING_H
#define KL_PARAMS_BUFFER_AVERAGING_H

#include <stdbool.h>
#include <stddef.h>

/* A buffer as a node of the slot tree left it. */
typedef struct {
    const float *values; /* NULL if none of the node's slots changed it. */
    double weight;       /* The node's share of the step's records. */
} kl_buffer_node;

/* Writes the weighted mean of two nodes to `out`, which may be the values of either. `base` is the buffer
 * before the step. An element on which the nodes agree keeps its bits. An element that starts as an infinity
 * or a NaN counts as unset, so a node that left it so has no part in its mean. */
void kl_buffer_mean(float *out, const float *base, kl_buffer_node left, kl_buffer_node right, size_t n);

/* For async mode, where a slot's change is added to a buffer that others may have changed meanwhile. Turns
 * `values` into their weighted differences from `base`. Returns false, and changes nothing, if a difference
 * would lose the new value, as when a minimum that starts at 1e9 is first set. */
bool kl_buffer_to_difference(float *values, const float *base, float weight, size_t n);

#endif
