#include "kilter/path.h"

#include <string.h>

#include "base/error.h"

/* One slash after the colon is enough, since Python's pathlib and others turn s3://bucket into s3:/bucket. */
kl_code kl_path_check(const char *path, kl_error *err) {
    const char *slash = path ? strchr(path, '/') : NULL;
    if (!slash || slash == path || slash[-1] != ':') return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "%s has the unknown scheme '%.*s': give a local or mounted path (for a local folder of that "
        "name, start with ./)",
        path, (int)(slash - path - 1), path);
}
