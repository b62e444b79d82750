#include "support/etcd.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "store/etcd_gateway.h"
#include "support/check.h"

enum { START_TIMEOUT_MS = 60000 };

bool test_etcd_installed(void) {
    for (const char *folder = getenv("PATH"); folder && *folder;) {
        int length = (int)strcspn(folder, ":");
        if (!access(kl_path_of("%.*s/etcd", length, folder).text, X_OK)) return true;
        folder += length + (folder[length] == ':');
    }
    return false;
}

int test_free_port(const char *host) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    bool is_v6 = host[0] == '[';
    struct sockaddr *address = is_v6 ? (struct sockaddr *)&v6 : (struct sockaddr *)&v4;
    socklen_t size = is_v6 ? sizeof v6 : sizeof v4;
    int fd = socket(is_v6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return 0;
    bool bound = !bind(fd, address, size) && !getsockname(fd, address, &size);
    close(fd);
    return bound ? ntohs(is_v6 ? v6.sin6_port : v4.sin_port) : 0;
}

static kl_path log_of(const test_etcd *etcd, size_t index) {
    return kl_path_of("%s/etcd%zu.log", etcd->folder.text, index);
}

static void become_member(const test_etcd *etcd, size_t index) {
    const test_etcd_member *member = &etcd->members[index];
    kl_buf cluster = {0};
    for (size_t i = 0; i < etcd->count; i++)
        kl_buf_printf(&cluster, "%sm%zu=http://127.0.0.1:%d", i ? "," : "", i, etcd->members[i].peer_port);
    kl_path clients = kl_path_of("http://%s", member->endpoint);
    kl_path peers = kl_path_of("http://127.0.0.1:%d", member->peer_port);
    int log = open(log_of(etcd, index).text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (log < 0 || dup2(log, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0) _exit(1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
#ifdef __aarch64__
    setenv("ETCD_UNSUPPORTED_ARCH", "arm64", 1); /* etcd 3.4 does not start there without it */
#endif
    execlp("etcd", "etcd", "--name", kl_path_of("m%zu", index).text, "--data-dir",
           kl_path_of("%s/etcd%zu", etcd->folder.text, index).text, "--listen-client-urls", clients.text,
           "--advertise-client-urls", clients.text, "--listen-peer-urls", peers.text,
           "--initial-advertise-peer-urls", peers.text, "--initial-cluster", (char *)cluster.data,
           "--heartbeat-interval", "50", "--election-timeout", "500", (char *)NULL);
    _exit(1);
}

static void spawn(test_etcd *etcd, size_t index) {
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (!pid) become_member(etcd, index);
    etcd->members[index].pid = pid;
}

static kl_code call(const char *endpoints, const char *path, json_t *request, json_t **reply, kl_error *err) {
    int never = eventfd(0, EFD_CLOEXEC);
    kl_gateway *gateway;
    assert_int_equal(kl_gateway_open(endpoints, strlen(endpoints), false, never, &gateway, err), KL_OK);
    kl_code rc = kl_gateway_call(gateway, path, request, reply, err);
    kl_gateway_close(gateway);
    close(never);
    return rc;
}

static void await_member(const test_etcd *etcd, size_t index) {
    kl_error err, unread;
    for (uint64_t deadline_ms = kl_now_ms() + START_TIMEOUT_MS; kl_now_ms() < deadline_ms; kl_sleep_ms(20)) {
        json_t *request = json_pack("{so}", "key", kl_gateway_bytes("ready", 5)), *reply;
        kl_code rc = call(etcd->members[index].endpoint, "kv/put", request, &reply, &err);
        json_decref(reply);
        if (!rc) return;
    }
    kl_buf log = {0};
    kl_fs_read(log_of(etcd, index).text, 1 << 24, &log, &unread);
    if (log.size) fwrite(log.data, 1, log.size, stderr);
    kl_buf_free(&log);
    fail_msg("etcd did not start: %s", err.text);
}

void test_etcd_start(test_etcd *etcd, const char *folder, const char *host, size_t member_count) {
    *etcd = (test_etcd){.folder = kl_path_of("%s", folder), .count = member_count, .url = "etcd://"};
    for (size_t i = 0; i < member_count; i++) {
        test_etcd_member *member = &etcd->members[i];
        member->client_port = test_free_port(host);
        member->peer_port = test_free_port("127.0.0.1");
        snprintf(member->endpoint, sizeof member->endpoint, "%s:%d", host, member->client_port);
        size_t used = strlen(etcd->url);
        snprintf(etcd->url + used, sizeof etcd->url - used, "%s%s:%d", i ? "," : "", host,
                 member->client_port);
    }
    for (size_t i = 0; i < member_count; i++) spawn(etcd, i);
    for (size_t i = 0; i < member_count; i++) await_member(etcd, i);
}

void test_etcd_restart(test_etcd *etcd, size_t member) {
    spawn(etcd, member);
    await_member(etcd, member);
}

void test_etcd_kill(test_etcd *etcd, size_t member) {
    pid_t pid = etcd->members[member].pid;
    if (!pid) return;
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    etcd->members[member].pid = 0;
}

void test_etcd_stop(test_etcd *etcd) {
    for (size_t i = 0; i < etcd->count; i++) test_etcd_kill(etcd, i);
}

json_t *test_etcd_call(const test_etcd *etcd, const char *path, json_t *request) {
    kl_error err;
    json_t *reply;
    assert_ok(call(etcd->url + strlen("etcd://"), path, request, &reply, &err));
    return reply;
}
