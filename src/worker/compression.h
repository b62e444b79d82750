/* compression.h: converts a lease's gradient to bfloat16, for a job with compression. */
#ifndef KL_WORKER_COMPRESSION_H
#define KL_WORKER_COMPRESSION_H

#include "worker/gradient.h"

typedef struct {
    KL_LIST(uint16_t) values;
    /* With error feedback, this is the rounding error that the worker's pushes of the tensor have left out so
     * far. */
    float *residual;
} kl_packed;

/* Start with it zeroed. It has an entry for each tensor and each table. */
typedef struct {
    kl_packed *tensors, *tables;
} kl_packing;

/* Packs the parameters and rows of a finite sum. Returns false if out of memory. */
bool kl_packing_fill(kl_packing *packing, const kl_spec *spec, const kl_sum *sum);
void kl_packing_free(kl_packing *packing, const kl_spec *spec);

#endif
