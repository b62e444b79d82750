#include <string.h>

#include "base/fs.h"
#include "kilter/path.h"

bool kl_is_bucket_url(const char *path) { return path && !strncmp(path, KL_S3_SCHEME, strlen(KL_S3_SCHEME)); }

/* One slash after the colon is enough, since Python's pathlib and others turn s3://bucket into s3:/bucket. */
static kl_code refuse_scheme(const char *path, const char *choices, kl_error *err) {
    const char *slash = path ? strchr(path, '/') : NULL;
    if (!slash || slash == path || slash[-1] != ':') return KL_OK;
    if (kl_is_bucket_url(path))
        return kl_fail(err, KL_EINVAL, 0, "%s is in a bucket, but this must be %s", path, choices);
    return kl_fail(
        err, KL_EINVAL, 0,
        "%s has the unknown scheme '%.*s': give %s (for a local folder of that name, start with ./)", path,
        (int)(slash - path - 1), path, choices);
}

kl_code kl_path_check(const char *path, kl_error *err) {
    return refuse_scheme(path, "a local or mounted path", err);
}

kl_code kl_path_or_bucket_check(const char *path, kl_error *err) {
    return kl_is_bucket_url(path) ? KL_OK
                                  : refuse_scheme(path, "a local or mounted path, or s3://BUCKET/PATH", err);
}
