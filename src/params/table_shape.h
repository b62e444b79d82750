/* table_shape.h: the settings that a table (table.h) is opened with, and keeps for life. */
#ifndef KL_PARAMS_TABLE_SHAPE_H
#define KL_PARAMS_TABLE_SHAPE_H

#include <stdint.h>

#include "kilter/optimizer.h"

typedef struct kl_table kl_table;

typedef struct {
    uint32_t width;
    kl_optimizer optimizer; /* It decides what state each row keeps, and how that state starts. */
    uint64_t seed;          /* This comes from kl_rows_seed. */
    float init_scale;
    uint32_t admit_count, evict_steps; /* See kl_table_config. */
    uint64_t repeats_after; /* The steps after this one bring the same records again. 0 means never. */
} kl_table_shape;

#endif
