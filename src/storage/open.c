/* open.c: chooses the back end for a URL. */
#include <string.h>

#include "storage/posix.h"
#include "storage/s3.h"

kl_code kl_storage_open(kl_storage *storage, const char *url, kl_error *err) {
    if (kl_is_bucket_url(url)) return kl_s3_open(storage, url, err);
    kl_posix_open(storage, url);
    return kl_path_or_bucket_check(url, err);
}

kl_code kl_storage_open_object(kl_storage *storage, const char *url, kl_path *key, kl_error *err) {
    if (kl_storage_open(storage, url, err)) return err->code;
    char *slash =
        kl_storage_is_remote(storage) ? strrchr(storage->url.text + strlen(KL_S3_SCHEME), '/') : NULL;
    if (!slash) return kl_fail(err, KL_EINVAL, 0, "%s names no object: write s3://BUCKET/PATH", url);
    *key = kl_path_of("%s", slash + 1);
    *slash = '\0';
    return KL_OK;
}
