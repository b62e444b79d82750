/* open.c: chooses the back end for a URL. */
#include "storage/posix.h"
#include "storage/s3.h"

kl_code kl_storage_open(kl_storage *storage, const char *url, kl_error *err) {
    if (kl_is_bucket_url(url)) return kl_s3_open(storage, url, err);
    kl_posix_open(storage, url);
    return kl_path_or_bucket_check(url, err);
}
