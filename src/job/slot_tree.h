/* slot_tree.h: the one binary tree along which the slots of a step are added, whoever computes them. */
#ifndef KL_JOB_SLOT_TREE_H
#define KL_JOB_SLOT_TREE_H

#include <stdint.h>

/* A node of `count` slots, 2 or more, splits at the largest power of two below that. */
static inline uint32_t kl_tree_left(uint32_t count) { return (uint32_t)1 << (31 - __builtin_clz(count - 1)); }

/* Returns the size of the largest node that starts at `first` and ends at `end` or before, in a tree of
 * `slots`. */
static inline uint32_t kl_tree_node(uint32_t slots, uint32_t first, uint32_t end) {
    uint32_t at = 0, count = slots;
    while (at < first || at + count > end) {
        uint32_t left = kl_tree_left(count);
        if (first < at + left) {
            count = left;
        } else {
            at += left;
            count -= left;
        }
    }
    return count;
}

#endif
