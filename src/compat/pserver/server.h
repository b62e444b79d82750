/* server.h: a parameter server with no master. It applies each push on arrival, and saves on its own
 * timer. A state machine, as in net/io.h.
 *
 * It counts as initialised only once it has tried to save its first values, so that no trainer builds on a
 * server that a restart would find empty. */
#ifndef KL_COMPAT_PSERVER_SERVER_H
#define KL_COMPAT_PSERVER_SERVER_H

#include "compat/pserver/parameters.h"
#include "net/io.h"

typedef struct kl_standalone kl_standalone;

typedef struct {
    uint32_t index;
    uint64_t lineage; /* The parameters get this nonzero id if a client initialises this server. */
    uint64_t save_interval_us;
    /* If this is set, restored parameters are served only once a client that knew them asks. Until then, a
     * new run may initialise the server afresh. */
    bool restored_for_old_clients;
    kl_log warning;

    void *context;
    bool (*holds_index)(void *context); /* This is asked before every answer. */
    /* This runs in an I/O task, so perhaps on another thread. */
    kl_code (*save)(void *context, const kl_parameter_set *set, kl_error *err);
} kl_standalone_config;

/* Takes over *restored, which may be empty. Returns NULL if out of memory. */
kl_standalone *kl_standalone_new(kl_io *io, const kl_standalone_config *config, kl_parameter_set *restored);
void kl_standalone_free(kl_standalone *server); /* accepts NULL */
kl_machine *kl_standalone_machine(kl_standalone *server);
/* Makes an initialised server save at its next tick, even if nothing has changed. */
void kl_standalone_save_soon(kl_standalone *server);
/* Borrows the parameters if they have changed since the last successful save. Otherwise returns NULL. */
const kl_parameter_set *kl_standalone_unsaved(const kl_standalone *server);

#endif
