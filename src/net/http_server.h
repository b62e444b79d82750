/* http_server.h: an HTTP server, on threads of its own. It is no part of libkilter.
 *
 * It answers /healthz and /readyz itself, to anyone. A server of pages takes only GET and HEAD, and gives
 * each connection a thread, so its handler may wait. A server of calls also takes POST, and keeps connections
 * open. They share a thread for each core, so its handler must only compute. */
#ifndef KL_NET_HTTP_SERVER_H
#define KL_NET_HTTP_SERVER_H

#include <stdatomic.h>

#include "base/codec.h"
#include "net/address.h"

typedef struct kl_http_server kl_http_server;

/* Its texts last until the handler returns. */
typedef struct {
    const char *path;
    bool on_loopback; /* The server listens only on loopback. */
    struct MHD_Connection *connection;
    const kl_http_server *server;
    bool is_post;
    kl_span body;
} kl_http_request;

const char *kl_http_request_header(const kl_http_request *request, const char *name); /* "" if absent */
const char *kl_http_request_parameter(const kl_http_request *request, const char *name);
/* Whether it was sent on this machine by this process's user, or by root. */
bool kl_http_request_is_from_owner(const kl_http_request *request);
/* Whether its Authorization header has this bearer token. An empty token matches nothing. */
bool kl_http_request_has_token(const kl_http_request *request, kl_span token);
/* Without a token, a page from elsewhere could reach a server on loopback by making its own name resolve
 * there. It cannot do that with a number, with localhost, or with the name that the user chose, and this says
 * whether the request used one of those. */
bool kl_http_request_names_server(const kl_http_request *request);
/* Takes the blanks off a token's end. KL_EINVAL, naming where it is from, unless it is fit to be one. */
kl_code kl_http_token_check(kl_span *token, const char *origin, kl_error *err);
enum { KL_LONGEST_TOKEN = 4096 };

typedef struct {
    const char *name; /* If it is NULL, there is no header. */
    char value[32];
} kl_http_header;

#define KL_ASK_FOR_TOKEN ((kl_http_header){"WWW-Authenticate", "Bearer realm=\"kilter\""})

/* A handler starts with an empty plain-text reply of status 404. */
typedef struct {
    unsigned status;
    const char *type;
    kl_http_header header;
    kl_buf body;
} kl_http_reply;

/* What it points to must outlive the server. */
typedef struct {
    const char *listen;       /* This is HOST[:PORT]. With no port, any free one is taken. */
    const atomic_bool *ready; /* /readyz reports this. NULL means always ready. */
    /* It handles all other paths, on several threads at once. It may be NULL. */
    void (*handle)(void *context, const kl_http_request *request, kl_http_reply *reply);
    void *context;

    /* A server of calls sets all of these. */
    size_t max_body_bytes;
    uint32_t transfer_ms; /* As in http_deadlines.h. */
    /* It sees each request before its body is read, and returns false to answer with `reply` at once. A
     * request that is too large, or comes while too many bytes are held, has its status in `reply` already.
     */
    bool (*admit)(void *context, const kl_http_request *request, kl_http_reply *reply);
} kl_http_server_config;

/* The caller owns *out, which is NULL on failure. */
kl_code kl_http_server_open(const kl_http_server_config *config, kl_http_server **out, kl_error *err);
void kl_http_server_close(kl_http_server *server); /* It waits for the handlers, and accepts NULL. */
/* A server of calls stops listening, and closes each connection after its next reply. This returns when none
 * is left, which their deadlines bound. */
void kl_http_server_drain(kl_http_server *server);
/* Returns the address at which it is reached, with a wildcard replaced by this host's name. */
const kl_address *kl_http_server_address(const kl_http_server *server);
bool kl_http_server_is_on_loopback(const kl_http_server *server);

#endif
