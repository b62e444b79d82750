/* posix.h: storage in a folder of a file system. */
#ifndef KL_STORAGE_POSIX_H
#define KL_STORAGE_POSIX_H

#include "storage/storage.h"

void kl_posix_open(kl_storage *storage, const char *folder);

#endif
