/* decompress_gradients.h: widens the bfloat16 gradients of a push, so that staging sees only float32. */
#ifndef KL_PSERVER_DECOMPRESS_GRADIENTS_H
#define KL_PSERVER_DECOMPRESS_GRADIENTS_H

#include "pserver/staging.h"

/* Replaces the body of a compressed push, and leaves any other alone. The caller holds a reference to the
 * body's single owner, both before and after. Returns false, and changes nothing, if the body does not match
 * its sections or there is no memory. */
bool kl_decompress_push(kl_staging *stage, const kl_spec *spec, const kl_message *push, kl_pieces *body);

#endif
