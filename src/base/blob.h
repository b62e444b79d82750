/* blob.h: counted blocks of memory, so that bulk data is sent and saved without a copy. One thread at a time.
 */
#ifndef KL_BASE_BLOB_H
#define KL_BASE_BLOB_H

#include <stddef.h>
#include <stdint.h>

typedef struct kl_blob kl_blob;
struct kl_blob {
    size_t references, size;
    void (*dispose)(kl_blob *); /* Unless it is NULL, it is called in place of free. */
    _Alignas(64) uint8_t data[];
};

kl_blob *kl_blob_new(size_t size);    /* The bytes are uninitialised. Returns one reference, or NULL. */
kl_blob *kl_blob_keep(kl_blob *blob); /* This and the next accept NULL. */
void kl_blob_release(kl_blob *blob);

#endif
