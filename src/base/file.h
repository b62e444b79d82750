/* file.h: open files and folder entries of this machine's file system. Any thread may call. Errors name the
 * path, and a missing one is KL_ENOTFOUND. What a job stores goes through storage/storage.h instead. */
#ifndef KL_BASE_FILE_H
#define KL_BASE_FILE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

typedef struct kl_file kl_file;

typedef enum {
    KL_FILE_READ,
    KL_FILE_CREATE, /* This fails if the file exists. */
    KL_FILE_APPEND, /* This creates the file if need be. */
} kl_file_mode;

/* The caller owns *out, which is NULL on failure. size_bytes may be NULL. */
kl_code kl_file_open(const char *path, kl_file_mode mode, kl_file **out, uint64_t *size_bytes, kl_error *err);
/* Reads all n bytes, or gives KL_ECORRUPT if the file is shorter. */
kl_code kl_file_read(kl_file *file, uint64_t offset, void *bytes, size_t n, kl_error *err);
kl_code kl_file_append(kl_file *file, const void *bytes, size_t n, kl_error *err);
kl_code kl_file_sync(kl_file *file, kl_error *err);
/* Closes a file whose bytes are wanted, and frees it whatever happens. A network file system may report a
 * failed write, or a full quota, only here. */
kl_code kl_file_finish(kl_file *file, kl_error *err);
/* Closes a file that was only read, or that is given up. Accepts NULL. */
void kl_file_close(kl_file *file);

kl_code kl_fs_rename(const char *from, const char *to, kl_error *err);
/* Removes a file, a link or an empty folder. */
kl_code kl_fs_remove(const char *path, kl_error *err);
/* The folder may exist already. */
kl_code kl_fs_make_folder(const char *path, kl_error *err);
kl_code kl_fs_sync_folder(const char *path, kl_error *err);
/* Adds the folder's entries to `names`, sorted. */
kl_code kl_fs_list(const char *path, kl_strings *names, kl_error *err);

#endif
