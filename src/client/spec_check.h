/* spec_check.h: for a command that declares a job only to see whether it may start. */
#ifndef KL_CLIENT_SPEC_CHECK_H
#define KL_CLIENT_SPEC_CHECK_H

#include "job/spec.h"
#include "storage/storage.h"

/* Seals the client's spec. Returns KL_ECONFLICT, naming the differences, if the storage holds another job. */
kl_code kl_client_check(kl_client *client, kl_storage *storage, kl_error *err);

/* Seals the client's spec. *out is valid until the client is closed. */
kl_code kl_client_spec(kl_client *client, const kl_spec **out, kl_error *err);

/* Borrows the spec, for declarations that kilter/client.h does not offer. */
kl_spec *kl_client_unsealed_spec(kl_client *client);

#endif
