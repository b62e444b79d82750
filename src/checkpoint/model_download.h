/* model_download.h: brings a model from a bucket to this machine, where it can be mapped. */
#ifndef KL_CHECKPOINT_MODEL_DOWNLOAD_H
#define KL_CHECKPOINT_MODEL_DOWNLOAD_H

#include "base/fs.h"

/* `url` names a job's folder or a model file, and *name gets the file's URL. The caller closes *fd, a file in
 * $TMPDIR that has no name. A job's model is checked against the hash in its result. */
kl_code kl_model_download(const char *url, kl_path *name, int *fd, kl_error *err);

#endif
