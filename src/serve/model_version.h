/* model_version.h: one model that is being served: checked for damage, and safe from whoever writes into its
 * file.
 *
 * Writing into a mapped file would change the weights under the requests, and shortening it would kill the
 * process. So this holds a lease on the file (fcntl(2)), by which the kernel keeps a writer waiting until the
 * model has been copied into memory. Where there can be no lease, a file that may be written is copied at
 * once. */
#ifndef KL_SERVE_MODEL_VERSION_H
#define KL_SERVE_MODEL_VERSION_H

#include <stdatomic.h>

#include "base/fs.h"
#include "models/predictor.h"

typedef struct {
    kl_predictor *predictor;
    int lease_fd;        /* It is -1 if there is no lease. */
    atomic_size_t users; /* The requests that are using it. */
} kl_model_version;

/* Returns the path of the model file at `path`, which is that file or its job's folder. */
kl_path kl_model_file_at(const char *path);

/* KL_EAGAIN if some process has the file open for writing, unless `impatient`. The caller owns *out. */
kl_code kl_model_version_open(const char *path, bool impatient, const kl_log *log, kl_model_version **out,
                              kl_error *err);
void kl_model_version_close(kl_model_version *version); /* accepts NULL */
/* Lets a waiting writer have the file. Call it often: the kernel waits only for some seconds. */
kl_code kl_model_version_yield(kl_model_version *version, kl_error *err);

#endif
