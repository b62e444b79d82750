/* aws_credential_sources.h: the places in which AWS's own tools look for credentials, in their order:
 * variables, web identity, the profile (a role, keys or `credential_process`), the container's endpoint and
 * the instance. */
#ifndef KL_STORAGE_AWS_CREDENTIAL_SOURCES_H
#define KL_STORAGE_AWS_CREDENTIAL_SOURCES_H

#include "storage/aws_protocol.h"

/* Asks the first source that is set up. It is no error if none is: the key id is then empty. KL_EUNAVAILABLE
 * means that the source may yet answer. No error holds a secret. */
kl_code kl_aws_credentials_fetch(kl_aws_credentials *out, kl_error *err);

#endif
