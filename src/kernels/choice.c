/* Chooses the set of kernels for this CPU, or the one that $KILTER_ISA names. */
#include "kernels/kernels.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* Returns the fastest set if `name` is NULL or empty, and NULL if this CPU has none of that name. */
static const kl_kernels *find(const char *name) {
    const kl_kernels *sets[] = {kl_kernels_avx512(), kl_kernels_avx2(), kl_kernels_neon(),
                                kl_kernels_portable()};
    for (size_t i = 0; i < KL_COUNT(sets); i++)
        if (sets[i] && (!name || !*name || !strcmp(name, sets[i]->isa))) return sets[i];
    return NULL;
}

const kl_kernels *kl_kernels_chosen(void) {
    static const kl_kernels *_Atomic chosen; /* Threads that race here all store the same value. */
    const kl_kernels *kernels = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (kernels) return kernels;
    kernels = find(getenv("KILTER_ISA"));
    if (!kernels) kernels = find(NULL);
    atomic_store_explicit(&chosen, kernels, memory_order_relaxed);
    return kernels;
}

kl_code kl_kernels_check(kl_error *err) {
    const char *wanted = getenv("KILTER_ISA");
    if (find(wanted)) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "KILTER_ISA is '%s', but this CPU runs %s%s%sportable: name one, or unset it", wanted,
                   kl_kernels_avx512() ? "avx512, " : "", kl_kernels_avx2() ? "avx2, " : "",
                   kl_kernels_neon() ? "neon, " : "");
}
