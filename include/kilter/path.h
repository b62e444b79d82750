/* path.h: the paths that Kilter takes. */
#ifndef KILTER_PATH_H
#define KILTER_PATH_H

#include "kilter/error.h"

/* KL_EINVAL if `path` is a URL, such as s3://bucket/job: the system would take it for a local folder named
 * "s3:". Every function that takes a path checks this first, so a caller needs it only before changing a
 * path, as by making it absolute. Accepts NULL. */
KL_API kl_code kl_path_check(const char *path, kl_error *err);

#endif
