#include "net/http_server.h"

#include <errno.h>
#include <microhttpd.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/thread.h"
#include "net/peer_user.h"

/* One peer cannot take every connection, and each has a thread: a slow handler never holds up a probe. */
enum { MOST_CONNECTIONS = 256, MOST_OF_ONE_PEER = 64, IDLE_S = 10, MOST_REQUEST_BYTES = 64 << 10 };

struct kl_http_server {
    kl_http_server_config config;
    kl_address address;
    bool on_loopback;
    struct MHD_Daemon *daemon;
};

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

static void route(const kl_http_server *server, const char *method, const kl_http_request *request,
                  kl_http_reply *reply) {
    const kl_http_server_config *config = &server->config;
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0) {
        reply->status = MHD_HTTP_METHOD_NOT_ALLOWED;
        reply->header.name = "Allow";
        reply->header.value = "GET, HEAD";
    } else if (!strcmp(request->path, "/healthz")) {
        reply->status = MHD_HTTP_OK;
    } else if (!strcmp(request->path, "/readyz")) {
        reply->status = !config->ready || *config->ready ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
    } else if (config->handle) {
        config->handle(config->context, request, reply);
    }
    if (!reply->body.size) kl_buf_printf(&reply->body, "%s\n", MHD_get_reason_phrase_for(reply->status));
}

static enum MHD_Result send_reply(struct MHD_Connection *connection, const kl_http_reply *reply) {
    struct MHD_Response *response =
        MHD_create_response_from_buffer(reply->body.size, reply->body.data, MHD_RESPMEM_MUST_COPY);
    if (!response) return MHD_NO;
    bool sent =
        MHD_add_response_header(response, "Content-Type", reply->type) &&
        MHD_add_response_header(response, "Cache-Control", "no-store") &&
        MHD_add_response_header(response, "X-Content-Type-Options", "nosniff") &&
        (!reply->header.name || MHD_add_response_header(response, reply->header.name, reply->header.value)) &&
        MHD_queue_response(connection, reply->status, response);
    MHD_destroy_response(response);
    return sent ? MHD_YES : MHD_NO;
}

/* A reply that is given before the request's body is read closes the connection, so no body is ever read. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_bytes, /* NOLINT(readability-non-const-parameter) */
                                  void **state) {
    (void)version, (void)upload, (void)upload_bytes, (void)state;
    const kl_http_server *server = context;
    kl_http_reply reply = {.status = MHD_HTTP_NOT_FOUND, .type = "text/plain; charset=utf-8"};
    route(server, method, &(kl_http_request){path, server->on_loopback, connection}, &reply);
    enum MHD_Result result = reply.body.failed ? MHD_NO : send_reply(connection, &reply);
    kl_buf_free(&reply.body);
    return result;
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
        bind(*fd, &bound.any, size) || listen(*fd, MOST_CONNECTIONS) || getsockname(*fd, &bound.any, &size))
        return kl_fail(err, KL_EIO, errno, "listen on %s", text);
    address->port = kl_address_of(&bound.any).port;
    server->on_loopback =
        v6 ? IN6_IS_ADDR_LOOPBACK(&bound.v6.sin6_addr) : ntohl(bound.v4.sin_addr.s_addr) >> 24 == 127;
    if (v6 ? IN6_IS_ADDR_UNSPECIFIED(&bound.v6.sin6_addr) : !bound.v4.sin_addr.s_addr)
        gethostname(address->host, sizeof address->host - 1);
    return KL_OK;
}

/* Its threads inherit a mask that leaves every signal to the program's own. */
static struct MHD_Daemon *start_daemon(kl_http_server *server, int fd) {
    sigset_t before = kl_thread_block_signals();
    struct MHD_Daemon *daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, NULL, NULL, on_request,
        server, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, MOST_CONNECTIONS,
        MHD_OPTION_PER_IP_CONNECTION_LIMIT, MOST_OF_ONE_PEER, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_S,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)MOST_REQUEST_BYTES, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return daemon;
}

kl_code kl_http_server_open(const kl_http_server_config *config, kl_http_server **out, kl_error *err) {
    *out = NULL;
    kl_http_server *server = calloc(1, sizeof *server);
    if (!server) return kl_fail_memory(err);
    server->config = *config;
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
    free(server);
    return kl_error_code(err);
}

void kl_http_server_close(kl_http_server *server) {
    if (server) MHD_stop_daemon(server->daemon);
    free(server);
}

const kl_address *kl_http_server_address(const kl_http_server *server) { return &server->address; }
bool kl_http_server_is_on_loopback(const kl_http_server *server) { return server->on_loopback; }
