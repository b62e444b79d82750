#include "net/http_server.h"

#include <errno.h>
#include <microhttpd.h>
#include <netinet/in.h>
#include <openssl/crypto.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/rlimits.h"
#include "base/system_info.h"
#include "base/util.h"
#include "net/http_deadlines.h"
#include "net/peer_user.h"

/* One peer cannot take every connection to a server of pages. */
enum { MOST_CONNECTIONS = 256, MOST_OF_ONE_PEER = 64, IDLE_S = 10, MOST_REQUEST_BYTES = 64 << 10 };
enum { MOST_CALLERS = 4096, SPARE_FILES = 64, SHORTEST_TOKEN = 16, DRAIN_CHECK_MS = 10 };
/* While bodies and replies hold more than MOST_HELD_BYTES, only small bodies are read. */
enum { MOST_HELD_BYTES = 256 << 20, SMALL_BODY_BYTES = 16 << 10 };

struct kl_http_server {
    kl_http_server_config config;
    kl_address address;
    bool on_loopback;
    struct MHD_Daemon *daemon;
    int drained_fd; /* The listening socket, once the daemon has given it back, or -1. */
    kl_http_deadlines deadlines;
    atomic_size_t held_bytes;
};

/* A connection to a server of calls. */
typedef struct {
    kl_http_timer timer;
    bool admitted; /* Its current request has passed `admit`. */
    kl_buf body;
    size_t held_bytes;
} caller;

static const char *look_up(const kl_http_request *request, enum MHD_ValueKind kind, const char *name) {
    const char *value = MHD_lookup_connection_value(request->connection, kind, name);
    return value ? value : "";
}

const char *kl_http_request_header(const kl_http_request *request, const char *name) {
    return look_up(request, MHD_HEADER_KIND, name);
}

const char *kl_http_request_parameter(const kl_http_request *request, const char *name) {
    return look_up(request, MHD_GET_ARGUMENT_KIND, name);
}

bool kl_http_request_is_from_owner(const kl_http_request *request) {
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(request->connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    uid_t user;
    return info && kl_tcp_peer_user(info->connect_fd, &user) && (user == geteuid() || user == 0);
}

bool kl_http_request_has_token(const kl_http_request *request, kl_span token) {
    static const char scheme[] = "Bearer ";
    const char *given = kl_http_request_header(request, "Authorization");
    if (strncasecmp(given, scheme, strlen(scheme)) != 0) return false;
    given += strlen(scheme);
    return token.size && strlen(given) == token.size && !CRYPTO_memcmp(given, token.data, token.size);
}

bool kl_http_request_names_server(const kl_http_request *request) {
    const char *host = kl_http_request_header(request, "Host");
    kl_address called;
    kl_error ignored;
    if (!*host) return true;
    return !kl_address_parse(host, &called, &ignored) &&
           (!strcasecmp(called.host, "localhost") || kl_address_is_numeric(&called) ||
            !strcasecmp(called.host, request->server->address.host));
}

kl_code kl_http_token_check(kl_span *token, const char *origin, kl_error *err) {
    const uint8_t *bytes = token->data;
    while (token->size && bytes[token->size - 1] <= ' ') token->size--;
    bool plain = token->size >= SHORTEST_TOKEN && token->size <= KL_LONGEST_TOKEN;
    for (size_t i = 0; i < token->size; i++) plain &= bytes[i] > ' ' && bytes[i] < 0x7f;
    if (plain) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "%s must hold %d to %d printable ASCII characters, with no blanks",
                   origin, SHORTEST_TOKEN, KL_LONGEST_TOKEN);
}

static void route(const kl_http_server *server, const char *method, const kl_http_request *request,
                  kl_http_reply *reply) {
    const kl_http_server_config *config = &server->config;
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0 && !request->is_post) {
        reply->status = MHD_HTTP_METHOD_NOT_ALLOWED;
        reply->header.name = "Allow";
        snprintf(reply->header.value, sizeof reply->header.value, "GET, HEAD%s",
                 config->admit ? ", POST" : "");
    } else if (!strcmp(request->path, "/healthz")) {
        reply->status = MHD_HTTP_OK;
    } else if (!strcmp(request->path, "/readyz")) {
        reply->status = !config->ready || *config->ready ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
    } else if (config->handle) {
        config->handle(config->context, request, reply);
    }
    if (!reply->body.size) kl_buf_printf(&reply->body, "%s\n", MHD_get_reason_phrase_for(reply->status));
}

/* It frees the reply's body. */
static enum MHD_Result send_reply(const kl_http_request *request, kl_http_reply *reply) {
    struct MHD_Response *response =
        reply->body.failed
            ? NULL
            : MHD_create_response_from_buffer(reply->body.size, reply->body.data, MHD_RESPMEM_MUST_COPY);
    kl_buf_free(&reply->body);
    if (!response) return MHD_NO;
    bool sent =
        MHD_add_response_header(response, "Content-Type", reply->type) &&
        MHD_add_response_header(response, "Cache-Control", "no-store") &&
        MHD_add_response_header(response, "X-Content-Type-Options", "nosniff") &&
        (!reply->header.name || MHD_add_response_header(response, reply->header.name, reply->header.value)) &&
        (!request->server->deadlines.draining || MHD_add_response_header(response, "Connection", "close")) &&
        MHD_queue_response(request->connection, reply->status, response);
    MHD_destroy_response(response);
    return sent ? MHD_YES : MHD_NO;
}

#define EMPTY_REPLY                                                                                          \
    { .status = MHD_HTTP_NOT_FOUND, .type = "text/plain; charset=utf-8" }

/* A reply that is given before the request's body is read closes the connection, so no body is ever read. */
static enum MHD_Result on_page_request(void *context, struct MHD_Connection *connection, const char *path,
                                       const char *method, const char *version, const char *upload,
                                       size_t *upload_bytes, /* NOLINT(readability-non-const-parameter) */
                                       void **state) {
    (void)version, (void)upload, (void)upload_bytes, (void)state;
    const kl_http_server *server = context;
    kl_http_request request = {
        .path = path, .on_loopback = server->on_loopback, .connection = connection, .server = server};
    kl_http_reply reply = EMPTY_REPLY;
    route(server, method, &request, &reply);
    return send_reply(&request, &reply);
}

static void hold(kl_http_server *server, caller *c, size_t bytes) {
    server->held_bytes += bytes - c->held_bytes;
    c->held_bytes = bytes;
}

/* Returns the status that refuses a body of this size, or 0. */
static unsigned refuse_body(const kl_http_server *server, uint64_t bytes) {
    if (bytes > server->config.max_body_bytes) return MHD_HTTP_CONTENT_TOO_LARGE;
    return bytes > SMALL_BODY_BYTES && server->held_bytes > MOST_HELD_BYTES ? MHD_HTTP_TOO_MANY_REQUESTS : 0;
}

static enum MHD_Result admit(const kl_http_server *server, caller *c, const kl_http_request *request) {
    kl_http_reply reply = EMPTY_REPLY;
    reply.status = refuse_body(server, strtoull(kl_http_request_header(request, "Content-Length"), NULL, 10));
    c->admitted = server->config.admit(server->config.context, request, &reply);
    return c->admitted ? MHD_YES : send_reply(request, &reply);
}

/* It is called for a request's head, then for each piece of its body, and once more at its end. No reply can
 * be given between the pieces, so a body that grows too large there is dropped with its connection. */
static enum MHD_Result on_call(void *context, struct MHD_Connection *connection, const char *path,
                               const char *method, const char *version, const char *upload,
                               size_t *upload_bytes, void **state) {
    (void)version;
    kl_http_server *server = context;
    caller *c = *state;
    if (!c) return MHD_NO;
    kl_http_request request = {path,   server->on_loopback,     connection,
                               server, !strcmp(method, "POST"), kl_span_of(&c->body)};
    if (!c->admitted) return admit(server, c, &request);
    if (*upload_bytes) {
        if (refuse_body(server, c->body.size + *upload_bytes)) return MHD_NO;
        kl_write_bytes(&c->body, upload, *upload_bytes);
        hold(server, c, c->body.size);
        *upload_bytes = 0;
        return c->body.failed ? MHD_NO : MHD_YES;
    }
    kl_http_reply reply = EMPTY_REPLY;
    kl_http_timer_enter(&c->timer, KL_HTTP_HANDLING);
    route(server, method, &request, &reply);
    kl_http_timer_enter(&c->timer, KL_HTTP_TRANSFERRING);
    kl_buf_free(&c->body);
    hold(server, c, reply.body.size);
    return send_reply(&request, &reply);
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode code) {
    kl_http_server *server = context;
    caller *c = *state;
    if (code == MHD_CONNECTION_NOTIFY_STARTED && (*state = c = calloc(1, sizeof *c))) {
        kl_http_timer_add(&server->deadlines, &c->timer,
                          MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    } else if (c) {
        kl_http_timer_remove(&server->deadlines, &c->timer);
        hold(server, c, 0);
        kl_buf_free(&c->body);
        free(c);
    }
}

/* What it returns is the request's state. */
static void *on_first_line(void *context, const char *uri, struct MHD_Connection *connection) {
    (void)context, (void)uri;
    caller *c = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (c) kl_http_timer_enter(&c->timer, KL_HTTP_TRANSFERRING);
    return c;
}

static void on_call_end(void *context, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode code) {
    (void)connection, (void)code;
    caller *c = *state;
    if (!c) return;
    c->admitted = false;
    kl_buf_free(&c->body);
    hold(context, c, 0);
    kl_http_timer_enter(&c->timer, KL_HTTP_IDLE);
}

static kl_code listen_on(kl_http_server *server, int *fd, kl_error *err) {
    const char *text = server->config.listen;
    kl_address *address = &server->address;
    union {
        struct sockaddr_storage storage;
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound;
    if (kl_address_parse(text, address, err) || kl_address_resolve(address, &bound.storage, err))
        return err->code;
    bool v6 = bound.any.sa_family == AF_INET6;
    socklen_t size = v6 ? sizeof bound.v6 : sizeof bound.v4;
    *fd = socket(bound.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*fd < 0 && errno == EAFNOSUPPORT && v6 && IN6_IS_ADDR_UNSPECIFIED(&bound.v6.sin6_addr)) {
        /* A pod's manifest says [::] for every address, whether or not its node has IPv6. */
        bound.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = bound.v6.sin6_port};
        v6 = false;
        size = sizeof bound.v4;
        *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    }
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(*fd, &bound.any, size) || listen(*fd, server->config.admit ? MOST_CALLERS : MOST_CONNECTIONS) ||
        getsockname(*fd, &bound.any, &size))
        return kl_fail(err, KL_EIO, errno, "listen on %s", text);
    address->port = kl_address_of(&bound.any).port;
    server->on_loopback =
        v6 ? IN6_IS_ADDR_LOOPBACK(&bound.v6.sin6_addr) : ntohl(bound.v4.sin_addr.s_addr) >> 24 == 127;
    if (v6 ? IN6_IS_ADDR_UNSPECIFIED(&bound.v6.sin6_addr) : !bound.v4.sin_addr.s_addr)
        gethostname(address->host, sizeof address->host - 1);
    return KL_OK;
}

static struct MHD_Daemon *serve_pages(kl_http_server *server, int fd) {
    return MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0,
                            NULL, NULL, on_page_request, server, MHD_OPTION_LISTEN_SOCKET, fd,
                            MHD_OPTION_CONNECTION_LIMIT, MOST_CONNECTIONS, MHD_OPTION_PER_IP_CONNECTION_LIMIT,
                            MOST_OF_ONE_PEER, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_S,
                            MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)MOST_REQUEST_BYTES, MHD_OPTION_END);
}

static struct MHD_Daemon *serve_calls(kl_http_server *server, int fd) {
    unsigned threads = KL_MAX(kl_usable_cores(), 2);
    size_t spare = SPARE_FILES + 2 * (size_t)threads,
           files = kl_rlimit_raise(RLIMIT_NOFILE, MOST_CALLERS + spare);
    unsigned callers = (unsigned)(files > spare + threads ? files - spare : threads);
    server->deadlines.transfer_ms = server->config.transfer_ms;
    server->deadlines.crowd = callers - callers / 4;
    if (kl_http_deadlines_start(&server->deadlines, &(kl_error){0})) return NULL;
    return MHD_start_daemon(MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_call, server,
                            MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_THREAD_POOL_SIZE, threads,
                            MHD_OPTION_THREAD_STACK_SIZE, (size_t)KL_THREAD_STACK_BYTES,
                            MHD_OPTION_CONNECTION_LIMIT, callers, MHD_OPTION_NOTIFY_CONNECTION, on_connection,
                            server, MHD_OPTION_URI_LOG_CALLBACK, on_first_line, NULL,
                            MHD_OPTION_NOTIFY_COMPLETED, on_call_end, server, MHD_OPTION_END);
}

/* Its threads inherit a mask that leaves every signal to the program's own. */
static struct MHD_Daemon *start_daemon(kl_http_server *server, int fd) {
    sigset_t before = kl_thread_block_signals();
    struct MHD_Daemon *daemon = server->config.admit ? serve_calls(server, fd) : serve_pages(server, fd);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return daemon;
}

kl_code kl_http_server_open(const kl_http_server_config *config, kl_http_server **out, kl_error *err) {
    *out = NULL;
    kl_http_server *server = calloc(1, sizeof *server);
    if (!server) return kl_fail_memory(err);
    server->config = *config;
    server->drained_fd = -1;
    int fd = -1;
    if (listen_on(server, &fd, err)) {
        if (fd >= 0) close(fd);
    } else if ((server->daemon = start_daemon(server, fd))) { /* The daemon now owns the socket. */
        *out = server;
        return KL_OK;
    } else {
        (void)kl_fail_thread(err, errno);
        kl_error_prefix(err, "start serving on %s", config->listen);
    }
    kl_http_server_close(server);
    return kl_error_code(err);
}

void kl_http_server_close(kl_http_server *server) {
    if (!server) return;
    if (server->daemon) MHD_stop_daemon(server->daemon);
    kl_http_deadlines_stop(&server->deadlines);
    if (server->drained_fd >= 0) close(server->drained_fd);
    free(server);
}

void kl_http_server_drain(kl_http_server *server) {
    server->deadlines.draining = true;
    /* The daemon's threads may use the socket until they stop, so it is only shut down here. */
    server->drained_fd = MHD_quiesce_daemon(server->daemon);
    if (server->drained_fd >= 0) shutdown(server->drained_fd, SHUT_RDWR);
    do kl_sleep_ms(DRAIN_CHECK_MS);
    while (server->deadlines.count);
}

const kl_address *kl_http_server_address(const kl_http_server *server) { return &server->address; }
bool kl_http_server_is_on_loopback(const kl_http_server *server) { return server->on_loopback; }
