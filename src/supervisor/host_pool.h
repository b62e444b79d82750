/* host_pool.h: the hosts on which a job's workers and servers run: bringing them up, noticing their loss and
 * their return, and saying where each process belongs. Masters stay with the supervisor. */
#ifndef KL_SUPERVISOR_HOST_POOL_H
#define KL_SUPERVISOR_HOST_POOL_H

#include "store/relay_server.h"
#include "supervisor/agent_connection.h"
#include "supervisor/config.h"

typedef struct {
    kl_agent_connection connection;
    uint64_t retry_ms, pause_ms; /* When to dial the host again, and the length of that pause. */
    bool is_late;                /* The log has said that the job's start waits for it. */
    bool is_missed;              /* The log has said that it is lost. */
} kl_pool_host;

/* A zeroed pool is that of a job on this machine alone. */
typedef struct {
    const kl_supervision *plan;
    kl_agent_connection_config config;
    void (*on_loss)(void *context, const kl_agent_connection *connection);
    kl_pool_host *hosts;    /* There is one for each host, however often the list names it. */
    size_t count, *host_of; /* `host_of` maps a position in the list to an index in `hosts`. */

    kl_address address; /* This machine's address, as the hosts reach it. */
    kl_relay *relay;
    bool is_assembled; /* All hosts have been up at once, so the job may start. */
} kl_host_pool;

/* The caller sets the pool's first three fields before this, and closes the pool, also after a failure. No
 * host is contacted yet. */
kl_code kl_host_pool_open(kl_host_pool *host_pool, kl_error *err);
void kl_host_pool_close(kl_host_pool *host_pool);

/* Dials, sets up and watches the hosts; call it on every turn of the main loop. It fails only before the pool
 * is assembled, since a host that is lost later is tried again for as long as the job lasts. */
kl_code kl_host_pool_tend(kl_host_pool *host_pool, kl_error *err);
/* Call this for every child that has exited, before it is reaped. It ignores those that are not an ssh. */
void kl_host_pool_note_exit(kl_host_pool *host_pool, pid_t pid);
/* Returns once the hosts that still answer have no process of the job left. */
void kl_host_pool_dismiss(kl_host_pool *host_pool);

/* One host for each process of a role. */
typedef KL_LIST(kl_agent_connection *) kl_assigned_hosts;
/* Places `count` processes on the hosts that are up, by kl_hosts_assign. A larger count only adds to the end
 * of the list, which stays empty while no host is up. Returns false if memory runs out. The caller frees
 * out->at either way. */
bool kl_host_pool_assign(const kl_host_pool *host_pool, kl_role role, size_t count, kl_assigned_hosts *out);

#endif
