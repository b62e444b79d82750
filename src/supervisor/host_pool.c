#include "supervisor/host_pool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "net/address_probe.h"
#include "net/job_secret.h"

enum {
    MOST_DIALLING = 64,
    FIRST_PAUSE_MS = 500,
    LONGEST_PAUSE_MS = 30000,
    /* A host that has been up for this long is retried after the shortest pause again. */
    STEADY_MS = 60000,
    AGENT_TIMEOUTS = 5, /* An agent waits this many of our timeouts before it gives us up. */
    LATE_MS = 5000,
    SHUTDOWN_MS = 5000,
};

static bool is_same_text(const char *a, const char *b) { return a && b ? !strcmp(a, b) : a == b; }

static bool is_same_login(const kl_host *a, const kl_host *b) {
    return !strcmp(a->address.host, b->address.host) && a->address.port == b->address.port &&
           is_same_text(a->ssh.user, b->ssh.user);
}

kl_code kl_host_pool_open(kl_host_pool *pool, kl_error *err) {
    const kl_hosts *hosts = pool->plan->hosts;
    pool->count = 0;
    pool->hosts = calloc(hosts->list.count, sizeof *pool->hosts);
    pool->host_of = calloc(hosts->list.count, sizeof *pool->host_of);
    if (!pool->hosts || !pool->host_of) return kl_fail_memory(err);
    for (size_t h = 0; h < hosts->list.count; h++) {
        size_t index = 0;
        while (index < pool->count && !is_same_login(pool->hosts[index].connection.host, &hosts->list.at[h]))
            index++;
        pool->host_of[h] = index;
        if (index == pool->count &&
            kl_agent_connection_init(&pool->hosts[pool->count++].connection, &pool->config,
                                     &hosts->list.at[h], pool->plan->program, err))
            return err->code;
    }
    /* The secret must exist before the hosts look for it. */
    return kl_access_of_job(pool->plan->storage->url.text, 0, true, &(kl_access){0}, err);
}

void kl_host_pool_close(kl_host_pool *pool) {
    for (size_t index = 0; index < pool->count; index++)
        kl_agent_connection_free(&pool->hosts[index].connection);
    kl_relay_close(pool->relay);
    free(pool->hosts);
    free(pool->host_of);
}

static size_t count_in(const kl_host_pool *pool, kl_agent_connection_state state) {
    size_t count = 0;
    for (size_t index = 0; index < pool->count; index++)
        count += pool->hosts[index].connection.state == state;
    return count;
}

/* ---- Addresses and names ---- */

static bool is_elsewhere(const kl_agent_connection *conn) {
    return !conn->is_here && !kl_is_this_machine(&conn->address);
}

/* Replicas are kept apart, and processes are told apart, by the names that hosts give themselves. */
static void check_name(const kl_host_pool *pool, kl_agent_connection *conn) {
    const char *other = !strcmp(conn->name.text, kl_this_host().text) ? "this machine" : NULL;
    for (size_t index = 0; !other && index < pool->count; index++) {
        const kl_agent_connection *peer = &pool->hosts[index].connection;
        if (peer->state >= KL_AGENT_CONNECTION_SETTING_UP && !strcmp(peer->name.text, conn->name.text) &&
            strcmp(peer->address.host, conn->address.host) != 0)
            other = peer->host->address.host;
    }
    if (other && is_elsewhere(conn))
        kl_agent_connection_break(conn, "it calls itself '%s', as %s does: give each host a name of its own",
                                  conn->name.text, other);
}

static kl_code open_relay(kl_host_pool *pool, kl_error *err) {
    size_t index = 0;
    while (index < pool->count && !is_elsewhere(&pool->hosts[index].connection)) index++;
    pool->address = (kl_address){"127.0.0.1", 0};
    if (index < pool->count &&
        kl_address_towards(&pool->hosts[index].connection.address, &pool->address, err))
        return err->code;
    return kl_relay_open(pool->plan->store, pool->plan->storage->url.text, &pool->address, &pool->relay, err);
}

/* ---- The brief ---- */

static void tell_text(kl_agent_connection *conn, kl_agent_message_kind kind, uint32_t number,
                      const char *text) {
    kl_agent_connection_tell(conn, (kl_agent_message){kind, .number = number, .text = kl_span_of_text(text)});
}

static bool is_named(const char *variable, const char *name) {
    return !strncmp(variable, name, strlen(name)) && variable[strlen(name)] == '=';
}

/* Returns whether a variable is passed on to a host. Kilter's settings and those that decide a gradient's
 * bits are, except those that concern only this machine. So are the search paths, unless the host has a
 * prelude to set them. */
static bool is_passed_on(const char *variable, const kl_host *host) {
    static const char *const paths[] = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"};
    for (size_t i = 0; i < KL_COUNT(paths); i++)
        if (is_named(variable, paths[i])) return !host->ssh.prelude;
    /* Python, NumPy and PyTorch read these. */
    static const char *const switches[] = {"PYTHONHASHSEED", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA",
                                           "MKL_CBWR", "OPENBLAS_CORETYPE"};
    for (size_t i = 0; i < KL_COUNT(switches); i++)
        if (is_named(variable, switches[i])) return true;
    return !strncmp(variable, "KILTER_", 7) && strncmp(variable, "KILTER_ETCD_", 12) != 0 &&
           !is_named(variable, "KILTER_TOKEN") && !is_named(variable, "KILTER_LISTEN");
}

static void tell_environment(const kl_host_pool *pool, kl_agent_connection *conn) {
    for (char **variable = environ; *variable; variable++)
        if (is_passed_on(*variable, conn->host)) tell_text(conn, KL_AGENT_MESSAGE_CHANGE, 0, *variable);
    const char *name;
    const json_t *value;
    json_object_foreach((json_t *)conn->host->ssh.environment, name, value) {
        kl_buf change = {0};
        kl_buf_printf(&change, "%s=%s", name, json_string_value(value));
        kl_agent_connection_tell(conn,
                                 (kl_agent_message){KL_AGENT_MESSAGE_CHANGE, .text = kl_span_of(&change)});
        conn->outbox.failed |= change.failed;
        kl_buf_free(&change);
    }
    for (size_t i = 0; i < pool->plan->environment.count; i++)
        tell_text(conn, KL_AGENT_MESSAGE_CHANGE, 0, pool->plan->environment.at[i]);
}

/* An argument of a built-in model that names a file here is its data, which each host must be able to read. A
 * user's command might name anything, so it is not checked. A host that comes back later needs no files,
 * since the job keeps its records. */
static void tell_commands(const kl_supervision *plan, bool needs_data, kl_agent_connection *conn) {
    for (kl_role role = KL_WORKER; role < KL_MASTER; role++)
        for (size_t i = 0; i < plan->argv[role].count; i++) {
            const char *word = plan->argv[role].at[i], *equals = strchr(word, '=');
            tell_text(conn, KL_AGENT_MESSAGE_WORD, role, i || strcmp(word, plan->program) != 0 ? word : "");
            const char *path = !strncmp(word, "--", 2) && equals ? equals + 1 : word;
            if (needs_data && role == KL_WORKER && plan->own_workers && i > 1 && !access(path, R_OK))
                tell_text(conn, KL_AGENT_MESSAGE_NEED, 0, path);
        }
}

static void send_setup(const kl_host_pool *pool, kl_agent_connection *conn) {
    kl_path here;
    if (!getcwd(here.text, sizeof here.text))
        kl_agent_connection_break(conn, "find this folder: %s", strerror(errno));
    check_name(pool, conn);
    if (conn->state == KL_AGENT_CONNECTION_BROKEN) return;
    kl_address relay_address = pool->address;
    relay_address.port = kl_relay_port(pool->relay);
    kl_address_text relay = kl_address_format(&relay_address);
    const char *own = is_elsewhere(conn) ? conn->address.host : pool->address.host;

    tell_text(conn, KL_AGENT_MESSAGE_PATIENCE, (uint32_t)(AGENT_TIMEOUTS * pool->config.timeout_ms), "");
    tell_text(conn, KL_AGENT_MESSAGE_ENTER, 0, here.text);
    tell_environment(pool, conn);
    tell_text(conn, KL_AGENT_MESSAGE_CHANGE, 0, kl_path_of("KILTER_STORE=relay://%s", relay.text).text);
    tell_text(conn, KL_AGENT_MESSAGE_CHANGE, 0, kl_path_of("KILTER_LISTEN=%s", own).text);
    tell_commands(pool->plan, !pool->is_assembled, conn);
    tell_text(conn, KL_AGENT_MESSAGE_WORD, KL_PSERVER, kl_path_of("--listen=%s", own).text);
    const json_t *gpus = conn->host->gpu_indices;
    for (size_t i = 0; i < json_array_size(gpus); i++)
        tell_text(conn, KL_AGENT_MESSAGE_GPU, (uint32_t)json_integer_value(json_array_get(gpus, i)), "");
    tell_text(conn, KL_AGENT_MESSAGE_REACH, 0, relay.text);
    kl_agent_connection_join(conn);
}

/* ---- Losses and returns ---- */

static void give_up(kl_host_pool *pool, kl_pool_host *pool_host, uint64_t now_ms) {
    kl_agent_connection *conn = &pool_host->connection;
    kl_agent_connection_drop(conn);
    pool->on_loss(pool->config.context, conn);
    if (now_ms > pool_host->retry_ms + STEADY_MS) pool_host->pause_ms = 0;
    pool_host->pause_ms = KL_MIN(KL_MAX(2 * pool_host->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    pool_host->retry_ms = now_ms + pool_host->pause_ms;
    if (!pool_host->is_missed)
        kl_logf(&pool->config.log, "host %s is lost: %s; %s", conn->host->address.host, conn->trouble,
                count_in(pool, KL_AGENT_CONNECTION_UP) ? "its processes move to the others"
                                                       : "the job waits for a host");
    else if (pool_host->pause_ms == LONGEST_PAUSE_MS)
        kl_logf(&pool->config.log, "host %s is still away: %s", conn->host->address.host, conn->trouble);
    pool_host->is_missed = true;
}

static void note_lateness(const kl_host_pool *pool, kl_pool_host *pool_host, uint64_t now_ms) {
    const kl_agent_connection *conn = &pool_host->connection;
    bool is_awaited =
        conn->state == KL_AGENT_CONNECTION_DIALLING || conn->state == KL_AGENT_CONNECTION_SETTING_UP;
    if (pool->is_assembled || pool_host->is_late || !is_awaited || now_ms < conn->since_ms + LATE_MS) return;
    pool_host->is_late = true;
    kl_logf(&pool->config.log, "waiting for %s to %s", conn->host->address.host,
            conn->state == KL_AGENT_CONNECTION_DIALLING ? "let ssh in" : "find the job's folder and data");
}

kl_code kl_host_pool_tend(kl_host_pool *pool, kl_error *err) {
    if (pool->count && !pool->relay && count_in(pool, KL_AGENT_CONNECTION_GREETED) == pool->count &&
        open_relay(pool, err))
        return kl_wrap(err, "--hosts");
    size_t dialling = count_in(pool, KL_AGENT_CONNECTION_DIALLING);
    for (size_t index = 0; index < pool->count; index++) {
        kl_pool_host *pool_host = &pool->hosts[index];
        kl_agent_connection *conn = &pool_host->connection;
        uint64_t now_ms = kl_now_ms();
        if (conn->state == KL_AGENT_CONNECTION_DOWN && now_ms >= pool_host->retry_ms &&
            dialling++ < MOST_DIALLING)
            kl_agent_connection_dial(conn);
        if (conn->state == KL_AGENT_CONNECTION_GREETED && pool->relay) send_setup(pool, conn);
        kl_agent_connection_tend(conn);
        note_lateness(pool, pool_host, now_ms);
        if (conn->state == KL_AGENT_CONNECTION_BROKEN && !pool->is_assembled)
            return kl_fail(err, KL_EINVAL, 0, "--hosts: %s: %s", conn->host->address.host, conn->trouble);
        if (conn->state == KL_AGENT_CONNECTION_BROKEN) give_up(pool, pool_host, now_ms);
        if (conn->state != KL_AGENT_CONNECTION_UP || !pool_host->is_missed) continue;
        pool_host->is_missed = false;
        kl_logf(&pool->config.log, "host %s is back", conn->host->address.host);
    }
    pool->is_assembled |= count_in(pool, KL_AGENT_CONNECTION_UP) == pool->count;
    return KL_OK;
}

void kl_host_pool_note_exit(kl_host_pool *pool, pid_t pid) {
    for (size_t index = 0; index < pool->count; index++)
        if (pool->hosts[index].connection.ssh.pid == pid)
            kl_agent_connection_ended(&pool->hosts[index].connection);
}

/* An agent exits only after its processes, so the end of its output shows that they are gone. */
void kl_host_pool_dismiss(kl_host_pool *pool) {
    uint64_t end_ms = kl_now_ms() + SHUTDOWN_MS;
    for (size_t index = 0; index < pool->count; index++)
        kl_agent_connection_hang_up(&pool->hosts[index].connection);
    for (size_t index = 0; index < pool->count; index++) {
        kl_agent_connection *conn = &pool->hosts[index].connection;
        for (; conn->ssh.pipes[0].fd >= 0 && kl_now_ms() < end_ms; kl_sleep_ms(1)) kl_child_read(&conn->ssh);
        kl_agent_connection_drop(conn);
    }
}

bool kl_host_pool_assign(const kl_host_pool *pool, kl_role role, size_t count, kl_assigned_hosts *out) {
    const kl_hosts *all = pool->plan->hosts;
    kl_hosts up = {0};
    kl_assigned_hosts connections = {0};
    kl_host_assignment host_assignment = {0};
    bool fits = true;
    for (size_t h = 0; fits && h < all->list.count; h++) {
        kl_agent_connection *conn = &pool->hosts[pool->host_of[h]].connection;
        if (conn->state == KL_AGENT_CONNECTION_UP)
            fits = kl_list_push(&up.list, all->list.at[h]) && kl_list_push(&connections, conn);
    }
    count = connections.count ? count : 0;
    fits = fits && kl_hosts_assign(&up, (uint32_t)count, (uint32_t)count, &host_assignment);
    for (size_t i = 0; fits && i < count; i++)
        fits = kl_list_push(out, connections.at[role == KL_WORKER ? host_assignment.workers.at[i]
                                                                  : host_assignment.servers.at[i]]);
    kl_host_assignment_free(&host_assignment);
    free(connections.at);
    free(up.list.at);
    return fits;
}
