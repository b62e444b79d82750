#include "worker/compression.h"

#include <stdlib.h>

#include "kernels/bfloat16.h"

static bool pack(kl_packed *packed, const float *values, size_t count, bool feedback) {
    if (!count) return true;
    if (feedback && !packed->residual) packed->residual = calloc(count, sizeof *packed->residual);
    if ((feedback && !packed->residual) || !kl_list_reserve(&packed->values, count)) return false;
    kl_bfloat_pack(packed->values.at, values, packed->residual, count);
    return true;
}

/* Rows get no error feedback, since their residuals would be a second table in every worker. */
bool kl_packing_fill(kl_packing *packing, const kl_spec *spec, const kl_sum *sum) {
    if (!packing->tensors) packing->tensors = calloc(spec->tensors.count + 1, sizeof *packing->tensors);
    if (!packing->tables) packing->tables = calloc(spec->tables.count + 1, sizeof *packing->tables);
    bool fits = packing->tensors && packing->tables;
    for (size_t t = 0; fits && t < spec->tensors.count; t++)
        if (sum->tensors[t].present && spec->tensors.at[t].declared.role == KL_PARAMETER)
            fits = pack(&packing->tensors[t], (const float *)sum->tensors[t].values->data,
                        spec->tensors.at[t].size_bytes / sizeof(float),
                        spec->job.compression == KL_BFLOAT16_FEEDBACK);
    for (size_t t = 0; fits && t < spec->tables.count; t++)
        fits = pack(&packing->tables[t], sum->tables[t].gradients,
                    sum->tables[t].count * spec->tables.at[t].declared.width, false);
    return fits;
}

static void free_packed(kl_packed *packed, size_t count) {
    for (size_t i = 0; packed && i < count; i++) {
        free(packed[i].values.at);
        free(packed[i].residual);
    }
    free(packed);
}

void kl_packing_free(kl_packing *packing, const kl_spec *spec) {
    free_packed(packing->tensors, spec->tensors.count);
    free_packed(packing->tables, spec->tables.count);
}
