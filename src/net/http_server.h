/* http_server.h: a read-only HTTP server, on threads of its own. It is no part of libkilter.
 *
 * It answers /healthz and /readyz itself, to anyone, and refuses every method but GET and HEAD. */
#ifndef KL_NET_HTTP_SERVER_H
#define KL_NET_HTTP_SERVER_H

#include <stdatomic.h>

#include "base/bytes.h"
#include "net/address.h"

typedef struct kl_http_server kl_http_server;

/* Its texts last until the handler returns. */
typedef struct {
    const char *path;
    bool on_loopback; /* The server listens only on loopback. */
    struct MHD_Connection *connection;
} kl_http_request;

const char *kl_http_request_header(const kl_http_request *request, const char *name); /* "" if absent */
const char *kl_http_request_parameter(const kl_http_request *request, const char *name);
/* Whether it was sent on this machine by this process's user, or by root. */
bool kl_http_request_is_from_owner(const kl_http_request *request);

/* A handler starts with an empty plain-text reply of status 404. */
typedef struct {
    unsigned status;
    const char *type;
    struct {
        const char *name, *value; /* If `name` is NULL, no header is added. */
    } header;
    kl_buf body;
} kl_http_reply;

/* What it points to must outlive the server. */
typedef struct {
    const char *listen;       /* This is HOST[:PORT]. With no port, any free one is taken. */
    const atomic_bool *ready; /* /readyz reports this. NULL means always ready. */
    /* It handles all other paths, on several threads at once. It may be NULL. */
    void (*handle)(void *context, const kl_http_request *request, kl_http_reply *reply);
    void *context;
} kl_http_server_config;

/* The caller owns *out, which is NULL on failure. */
kl_code kl_http_server_open(const kl_http_server_config *config, kl_http_server **out, kl_error *err);
void kl_http_server_close(kl_http_server *server); /* It waits for the handlers, and accepts NULL. */
/* Returns the address at which it is reached, with a wildcard replaced by this host's name. */
const kl_address *kl_http_server_address(const kl_http_server *server);
bool kl_http_server_is_on_loopback(const kl_http_server *server);

#endif
