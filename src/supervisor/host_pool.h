/* host_pool.h: the hosts on which a job's workers and servers run: bringing them up, noticing their loss and
 * their return, and saying where each process belongs. Masters stay with the supervisor. */
#ifndef KL_SUPERVISOR_HOST_POOL_H
#define KL_SUPERVISOR_HOST_POOL_H

#include "store/relay_server.h"
#include "supervisor/agent_connection.h"
#include "supervisor/config.h"

typedef struct {
    kl_agent_connection remote;
    uint64_t retry_ms, pause_ms; /* when to dial it again, and how long the wait for that is */
    bool is_late;                /* that has been said, before the job began */
    bool is_missed;              /* its loss has been told */
} kl_pool_host;

/* Zeroed is a job on this machine alone. */
typedef struct {
    const kl_supervision *plan;
    kl_agent_connection_config config;
    void (*on_loss)(void *context, const kl_agent_connection *remote);
    kl_pool_host *pool_hosts; /* one for each host, however often the list names it */
    size_t count, *host_of;   /* by the place in the list */

    kl_address address; /* ours, as the hosts reach it */
    kl_relay *relay;
    bool is_assembled; /* every host has been up */
} kl_host_pool;

/* For a host pool with its first three fields set. Contacts nobody. The caller closes it, also after a
 * failure.
 */
kl_code kl_host_pool_open(kl_host_pool *host_pool, kl_error *err);
void kl_host_pool_close(kl_host_pool *host_pool);

/* To be called at least ten times a second. Fails only before the host pool is assembled, since a host that
 * is lost later is tried again for as long as the job lasts. */
kl_code kl_host_pool_tend(kl_host_pool *host_pool, kl_error *err);
/* For a child that has exited and is not yet reaped, whosever it is. */
void kl_host_pool_note_exit(kl_host_pool *host_pool, pid_t pid);
/* Returns once the hosts that still answer have no process of the job left. */
void kl_host_pool_dismiss(kl_host_pool *host_pool);

/* The hosts of `count` processes of a role, by kl_hosts_assign among those that are up. Fewer or more
 * processes have the same first seats. Zeroed is empty, as it stays while no host is up. */
typedef KL_LIST(kl_agent_connection *) kl_host_assignment_state;
/* False if out of memory. The caller frees out->at either way. */
bool kl_host_pool_assign(const kl_host_pool *host_pool, kl_role role, size_t count,
                         kl_host_assignment_state *out);

#endif
