/* aws_credentials.h: this process's credentials, which are renewed before they expire. Any thread may call.
 */
#ifndef KL_STORAGE_AWS_CREDENTIALS_H
#define KL_STORAGE_AWS_CREDENTIALS_H

#include "storage/aws_protocol.h"

/* The key id is empty if no source has any. While a renewal fails, credentials that still hold are given. */
kl_code kl_aws_credentials_get(kl_aws_credentials *out, kl_error *err);
/* A server has refused these. Returns whether their source now has others, or may have soon. */
bool kl_aws_credentials_replace(const kl_aws_credentials *refused);

#endif
