/* types.h: what the store's interface (store.h) and its back ends (backend.h) have in common. */
#ifndef KL_STORE_TYPES_H
#define KL_STORE_TYPES_H

#include "base/bytes.h"

enum { KL_STORE_MAX_KEY_BYTES = 1024, KL_STORE_MAX_VALUE_BYTES = 1 << 20 };

typedef struct kl_store kl_store;

/* A key's revision grows with every write of it, unless the store is wiped. An absent key has revision 0. */
typedef uint64_t kl_revision;

/* A condition on a write: that another key is still at this revision. */
typedef struct {
    const char *key;
    kl_revision revision;
} kl_guard;

#endif
