/* bucket.h: the small files of a job whose folder is in a bucket, such as its result.json. Each `url` is of
 * the form s3://BUCKET/PATH, and is reached with the same settings and credentials as the job. Any thread may
 * call. */
#ifndef KILTER_BUCKET_H
#define KILTER_BUCKET_H

#include <stddef.h>

#include "kilter/error.h"

/* The caller releases *bytes with kl_bucket_free. A missing object is KL_ENOTFOUND. */
KL_API kl_code kl_bucket_read(const char *url, void **bytes, size_t *size, kl_error *err);
/* Gives the names directly below the URL in the same way. They are sorted, and each ends with a NUL. */
KL_API kl_code kl_bucket_list(const char *url, void **bytes, size_t *size, kl_error *err);
KL_API void kl_bucket_free(void *bytes);
KL_API kl_code kl_bucket_write(const char *url, const void *bytes, size_t size, kl_error *err);

/* A lock that passes to another process some seconds after its holder has died or lost touch with the bucket.
 * One thread at a time may use it. */
typedef struct kl_bucket_lock kl_bucket_lock;

/* The caller owns *out, which is NULL on failure. */
KL_API kl_code kl_bucket_lock_open(const char *url, kl_bucket_lock **out, kl_error *err);
/* Gives KL_EAGAIN while another process has it. */
KL_API kl_code kl_bucket_lock_try(kl_bucket_lock *lock, kl_error *err);
/* Releases the lock if it is held. Accepts NULL. */
KL_API void kl_bucket_lock_close(kl_bucket_lock *lock);

#endif
