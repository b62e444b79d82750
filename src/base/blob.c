#include "base/blob.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/util.h"

enum { HUGE_BYTES = 2 << 20, LARGE_BYTES = 8 << 20 };

kl_blob *kl_blob_new(size_t size) {
    void *memory = NULL;
    if (size > SIZE_MAX / 2 || posix_memalign(&memory, _Alignof(kl_blob), sizeof(kl_blob) + size)) {
        kl_count_failed_allocation();
        return NULL;
    }
    size_t lead = -(uintptr_t)memory % HUGE_BYTES;
    if (size >= LARGE_BYTES)
        madvise((char *)memory + lead, (size - lead) / HUGE_BYTES * HUGE_BYTES, MADV_HUGEPAGE);
    kl_blob *blob = memory;
    *blob = (kl_blob){.references = 1, .size = size};
    return blob;
}

kl_blob *kl_blob_keep(kl_blob *blob) {
    if (blob) blob->references++;
    return blob;
}

void kl_blob_release(kl_blob *blob) {
    if (!blob || --blob->references) return;
    if (blob->dispose)
        blob->dispose(blob);
    else
        free(blob);
}
