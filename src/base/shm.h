/* shm.h: the memory of this process that others on its host may map, so that bulk data reaches them with no
 * copy. It is one file with no name, which takes memory only where it is used. Any thread may call. */
#ifndef KL_BASE_SHM_H
#define KL_BASE_SHM_H

#include <stdbool.h>

#include "base/blob.h"

/* Makes it, unless it is there, and lends its descriptor. -1 if the system or its limits allow none. It lasts
 * as long as the process, and a forked child starts without it. */
int kl_shm_open(void);
/* As kl_blob_new, but in the shared memory if that is open and has room. */
kl_blob *kl_shm_blob(size_t size);
/* Whether that memory is in the shared memory, and where in its file. */
bool kl_shm_locate(const void *data, uint64_t *offset);
/* Gives the system back what has been freed. Until then it is used again with no page faults. */
void kl_shm_trim(void);

/* Maps all of a shared memory, ours or another's, with mmap's `protection`. NULL if it cannot be. */
void *kl_shm_map(int fd, int protection, size_t *size_bytes);

#endif
