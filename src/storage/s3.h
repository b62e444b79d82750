/* s3.h: storage under a prefix of a bucket, in S3 or in a service that speaks its protocol. */
#ifndef KL_STORAGE_S3_H
#define KL_STORAGE_S3_H

#include "storage/storage.h"

/* `url` is s3://BUCKET or s3://BUCKET/PREFIX. Nothing is contacted yet. */
kl_code kl_s3_open(kl_storage *storage, const char *url, kl_error *err);

#endif
