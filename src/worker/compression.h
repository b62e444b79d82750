/* compression.h: a lease's gradient in 16 bits, for a job with compression. */
#ifndef KL_WORKER_COMPRESSION_H
#define KL_WORKER_COMPRESSION_H

#include "worker/gradient.h"

typedef struct {
    KL_LIST(uint16_t) values;
    float *owed; /* with feedback: what this worker's pushes of the tensor have left out so far */
} kl_packed;

/* Zeroed is empty. */
typedef struct {
    kl_packed *tensors, *tables;
} kl_packing;

/* Packs the parameters and rows of a tame sum. False if out of memory. */
bool kl_packing_fill(kl_packing *packing, const kl_spec *spec, const kl_sum *sum);
void kl_packing_free(kl_packing *packing, const kl_spec *spec);

#endif
