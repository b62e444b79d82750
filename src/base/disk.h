/* disk.h: the file system behind an interface, so that tests can crash it or fill it. Any thread may call.
 * Errors name the path; a missing one is KL_ENOTFOUND. */
#ifndef KL_BASE_DISK_H
#define KL_BASE_DISK_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

typedef struct kl_file kl_file;
typedef struct kl_disk kl_disk;

typedef enum {
    KL_FILE_READ,
    KL_FILE_CREATE, /* fails if it exists */
    KL_FILE_APPEND, /* creates it if need be */
} kl_file_mode;

struct kl_disk {
    /* The caller owns *out, which is NULL on failure. size_bytes may be NULL. */
    kl_code (*open)(kl_disk *, const char *path, kl_file_mode, kl_file **out, uint64_t *size_bytes,
                    kl_error *);
    /* All n bytes, or KL_ECORRUPT if the file is shorter. */
    kl_code (*read)(kl_disk *, kl_file *, uint64_t offset, void *bytes, size_t n, kl_error *);
    kl_code (*append)(kl_disk *, kl_file *, const void *bytes, size_t n, kl_error *);
    kl_code (*sync)(kl_disk *, kl_file *, kl_error *);
    /* Closes a file whose bytes are wanted, and frees it whatever happens. A network file system may report a
     * failed write, or a full quota, only here. */
    kl_code (*finish)(kl_disk *, kl_file *, kl_error *);
    /* Closes a file that was only read, or that is given up. Accepts NULL. */
    void (*close)(kl_disk *, kl_file *);
    kl_code (*rename)(kl_disk *, const char *from, const char *to, kl_error *);
    kl_code (*remove)(kl_disk *, const char *path, kl_error *);      /* a file, a link or an empty folder */
    kl_code (*make_folder)(kl_disk *, const char *path, kl_error *); /* it may exist */
    kl_code (*sync_folder)(kl_disk *, const char *path, kl_error *);
    kl_code (*list)(kl_disk *, const char *path, kl_strings *names, kl_error *); /* adds them, sorted */
};

kl_disk *kl_disk_real(void);

#endif
