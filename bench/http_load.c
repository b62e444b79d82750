/* http_load.c: the load of bench/subjects/serving.py, and the limit that it is compared with.
 *
 *     http_load PORT BODIES CONNECTIONS   posts the lines of BODIES in turn, each connection after its last
 * reply, until SIGTERM, and prints the rate, the latencies and the failures http_load answers every request
 * with nothing done, and prints its address */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "net/http_server.h"

enum { MOST_CONNECTIONS = 256, REPLY_BYTES = 4096, POLL_MS = 100 };

typedef struct {
    uint64_t sent_us;
    size_t received;
    char reply[REPLY_BYTES];
} connection;

static volatile sig_atomic_t stopped;
static void stop(int number) { stopped = number; }

static _Noreturn void fail(const char *what) {
    perror(what);
    exit(1);
}

static bool admit(void *context, const kl_http_request *request, kl_http_reply *reply) {
    (void)context, (void)request, (void)reply;
    return true;
}

static void handle(void *context, const kl_http_request *request, kl_http_reply *reply) {
    (void)context, (void)request;
    reply->status = 200;
}

static void serve_nothing(void) {
    kl_http_server_config config = {.listen = "127.0.0.1",
                                    .handle = handle,
                                    .max_body_bytes = 1 << 20,
                                    .transfer_ms = 10000,
                                    .admit = admit};
    kl_http_server *server;
    kl_error err;
    if (kl_http_server_open(&config, &server, &err)) fail(err.text);
    printf("http://%s/\n", kl_address_format(kl_http_server_address(server)).text);
    fflush(stdout);
    while (!stopped) kl_sleep_ms(POLL_MS);
    kl_http_server_close(server);
}

static kl_strings read_requests(const char *path) {
    FILE *file = fopen(path, "r");
    kl_strings requests = {0};
    char *line = NULL, *request;
    for (size_t room = 0; file && getline(&line, &room, file) > 0;)
        if (asprintf(
                &request,
                "POST /v2/models/model/infer HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %zu\r\n\r\n%s",
                strlen(line), line) < 0 ||
            !kl_list_push(&requests, request))
            fail("memory");
    if (!requests.count) fail(path);
    free(line);
    fclose(file);
    return requests;
}

static int connect_to(uint16_t port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)))
        fail("connect");
    return fd;
}

static void post(connection *c, int fd, const char *request) {
    c->sent_us = kl_now_us();
    c->received = 0;
    if (write(fd, request, strlen(request)) != (ssize_t)strlen(request)) fail("write");
}

/* Returns whether the reply is whole. A connection that the server closes ends the run. */
static bool receive(connection *c, int fd) {
    ssize_t got = read(fd, c->reply + c->received, sizeof c->reply - 1 - c->received);
    if (got <= 0) fail("a connection was dropped");
    c->reply[c->received += (size_t)got] = '\0';
    const char *end = strstr(c->reply, "\r\n\r\n"), *length = strstr(c->reply, "Content-Length: ");
    return end && length && strlen(end + 4) == strtoul(length + strlen("Content-Length: "), NULL, 10);
}

static int by_value(const void *a, const void *b) {
    return KL_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static void send_load(uint16_t port, kl_strings requests, size_t count) {
    static connection connections[MOST_CONNECTIONS];
    struct pollfd fds[MOST_CONNECTIONS];
    KL_LIST(uint64_t) latencies = {0};
    size_t sent = 0, failed = 0;
    for (size_t i = 0; i < count; i++) fds[i] = (struct pollfd){.fd = connect_to(port), .events = POLLIN};
    uint64_t start_us = kl_now_us();
    for (size_t i = 0; i < count; i++) post(&connections[i], fds[i].fd, requests.at[sent++ % requests.count]);
    while (latencies.count < sent) {
        if (poll(fds, count, POLL_MS) <= 0) continue;
        for (size_t i = 0; i < count; i++) {
            connection *c = &connections[i];
            if (!fds[i].revents || !receive(c, fds[i].fd)) continue;
            failed += strncmp(c->reply, "HTTP/1.1 200", strlen("HTTP/1.1 200")) != 0;
            if (!kl_list_push(&latencies, kl_now_us() - c->sent_us)) fail("memory");
            if (!stopped) post(c, fds[i].fd, requests.at[sent++ % requests.count]);
        }
    }
    double seconds = (double)(kl_now_us() - start_us) / 1e6;
    if (!latencies.count) fail("no connections");
    qsort(latencies.at, latencies.count, sizeof *latencies.at, by_value);
    printf("{\"requests\": %zu, \"failed\": %zu, \"seconds\": %f, \"max_us\": %llu, \"p99_us\": %llu}\n",
           sent, failed, seconds, (unsigned long long)latencies.at[sent - 1],
           (unsigned long long)latencies.at[sent * 99 / 100]);
    free(latencies.at);
    kl_strings_free(&requests);
}

int main(int argc, char **argv) {
    signal(SIGTERM, stop);
    if (argc == 4)
        send_load((uint16_t)strtoul(argv[1], NULL, 10), read_requests(argv[2]),
                  KL_MIN(strtoul(argv[3], NULL, 10), MOST_CONNECTIONS));
    else
        serve_nothing();
    return 0;
}
