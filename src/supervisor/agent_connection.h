/* agent_connection.h: the supervisor's end of the connection to one host's agent, from dialling it to giving
 * it up.
 */
#ifndef KL_SUPERVISOR_AGENT_CONNECTION_H
#define KL_SUPERVISOR_AGENT_CONNECTION_H

#include "base/system_info.h"
#include "placement/hosts.h"
#include "supervisor/agent_protocol.h"
#include "supervisor/child.h"

typedef enum {
    KL_AGENT_CONNECTION_DOWN,
    KL_AGENT_CONNECTION_DIALLING,
    KL_AGENT_CONNECTION_GREETED, /* The agent has said hello, and waits for its setup. */
    KL_AGENT_CONNECTION_SETTING_UP,
    KL_AGENT_CONNECTION_UP,
    KL_AGENT_CONNECTION_BROKEN, /* `trouble` says why. The caller must drop it. */
} kl_agent_connection_state;

typedef struct kl_agent_connection kl_agent_connection;

/* What all the connections of a job share. */
typedef struct {
    const char *folder;
    const kl_watchdog *watchdog;
    uint64_t timeout_ms; /* This much silence breaks a connection. */
    void *context;
    /* It gets each message that is about one of the host's processes. */
    void (*on_message)(void *context, const kl_agent_connection *from, const kl_agent_message *message);
    kl_log log;
} kl_agent_connection_config;

struct kl_agent_connection {
    const kl_agent_connection_config *config;
    const kl_host *host;
    bool is_here; /* The host is this machine, and is reached without ssh. */
    kl_strings command;

    kl_agent_connection_state state;
    kl_child ssh;
    kl_buf outbox;
    /* `since_ms` is when the connection came into its present state. */
    uint64_t since_ms, heard_ms, beat_ms, mark;
    char last_said[512], trouble[1024];

    kl_host_name name;  /* The name that the host gives itself, and that its processes tell the master. */
    kl_address address; /* Where ssh has reached the host. It is empty if `is_here`. */
};

/* The arguments are borrowed, and the connection must not move. The caller frees it, also after a failure. */
kl_code kl_agent_connection_init(kl_agent_connection *connection, const kl_agent_connection_config *config,
                                 const kl_host *host, const char *program, kl_error *err);
void kl_agent_connection_free(kl_agent_connection *connection);

void kl_agent_connection_dial(kl_agent_connection *connection);
void kl_agent_connection_tell(kl_agent_connection *connection, kl_agent_message message);
/* Ends the setup messages that the caller has sent, and asks the agent to check them. */
void kl_agent_connection_join(kl_agent_connection *connection);
/* Does the I/O that is ready, and breaks the connection if it has been silent for too long. */
void kl_agent_connection_tend(kl_agent_connection *connection);
KL_PRINTF(2, 3) void kl_agent_connection_break(kl_agent_connection *connection, const char *fmt, ...);
/* Call this when its ssh has exited, before that is reaped. */
void kl_agent_connection_ended(kl_agent_connection *connection);
/* Kills its ssh if that still runs. The connection is then down. */
void kl_agent_connection_drop(kl_agent_connection *connection);
/* Asks the agent to kill its processes and end. */
void kl_agent_connection_hang_up(kl_agent_connection *connection);

#endif
