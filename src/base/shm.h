/* shm.h: the memory of this process that others on its host may map, so that bulk data reaches them with no
 * copy. It is one file with no name, which takes memory only where it is used. Any thread may call. */
#ifndef KL_BASE_SHM_H
#define KL_BASE_SHM_H

#include <stdbool.h>

#include "base/blob.h"
#include "base/thread_pool.h"

/* Creates the shared memory on the first call, and returns its descriptor, which the caller must not close.
 * Returns -1 if the system or its limits allow none. It lasts as long as the process, and a forked child
 * starts without it. */
int kl_shm_open(void);
/* This is like kl_blob_new, but uses the shared memory if that is open and has room. */
kl_blob *kl_shm_blob(size_t size);
/* Has the pool's threads fetch the blob's pages, since new ones take much longer to get than to fill. `pool`
 * may be NULL. */
void kl_shm_prefault(kl_blob *blob, kl_thread_pool *pool);
/* Returns whether `data` points into the shared memory, and sets its offset in the file. */
bool kl_shm_locate(const void *data, uint64_t *offset);
/* Gives freed pages back to the system. Until then they are reused, which saves page faults. */
void kl_shm_trim(void);

/* Maps the whole of our own or another process's shared memory, with mmap's `protection`. Returns NULL on
 * failure. */
void *kl_shm_map(int fd, int protection, size_t *size_bytes);

#endif
