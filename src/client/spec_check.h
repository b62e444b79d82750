/* spec_check.h: a client's spec, for Kilter's own commands and models. */
#ifndef KL_CLIENT_SPEC_CHECK_H
#define KL_CLIENT_SPEC_CHECK_H

#include "job/spec.h"

/* Seals the client's spec. *out is valid until the client is closed. */
kl_code kl_client_spec(kl_client *client, const kl_spec **out, kl_error *err);

/* Borrows the spec, for declarations that kilter/client.h does not offer. */
kl_spec *kl_client_unsealed_spec(kl_client *client);

#endif
