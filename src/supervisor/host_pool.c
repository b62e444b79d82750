#include "supervisor/host_pool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "net/access.h"
#include "net/address_probe.h"

enum {
    MOST_DIALLING = 64,
    FIRST_PAUSE_MS = 500,
    LONGEST_PAUSE_MS = 30000,
    /* A host that has been up for this long is retried after the shortest pause again. */
    STEADY_MS = 60000,
    AGENT_TIMEOUTS = 5, /* An agent waits this many of our timeouts before it gives us up. */
    LATE_MS = 5000,
    FAREWELL_MS = 5000,
};

static bool is_same_text(const char *a, const char *b) { return a && b ? !strcmp(a, b) : a == b; }

static bool is_same_login(const kl_host *a, const kl_host *b) {
    return !strcmp(a->address.host, b->address.host) && a->address.port == b->address.port &&
           is_same_text(a->ssh.user, b->ssh.user);
}

kl_code kl_host_pool_open(kl_host_pool *f, kl_error *err) {
    const kl_hosts *hosts = f->plan->hosts;
    f->count = 0;
    f->pool_hosts = calloc(hosts->list.count, sizeof *f->pool_hosts);
    f->host_of = calloc(hosts->list.count, sizeof *f->host_of);
    if (!f->pool_hosts || !f->host_of) return kl_fail_memory(err);
    for (size_t h = 0; h < hosts->list.count; h++) {
        size_t b = 0;
        while (b < f->count && !is_same_login(f->pool_hosts[b].remote.host, &hosts->list.at[h])) b++;
        f->host_of[h] = b;
        if (b == f->count && kl_agent_connection_init(&f->pool_hosts[f->count++].remote, &f->config,
                                                      &hosts->list.at[h], f->plan->program, err))
            return err->code;
    }
    /* The secret must exist before the hosts look for it. */
    return kl_access_of_job(f->plan->storage->url.text, 0, true, &(kl_access){0},
                            err);
}

void kl_host_pool_close(kl_host_pool *f) {
    for (size_t b = 0; b < f->count; b++) kl_agent_connection_free(&f->pool_hosts[b].remote);
    kl_relay_close(f->relay);
    free(f->pool_hosts);
    free(f->host_of);
}

static size_t count_in(const kl_host_pool *f, kl_agent_connection_state state) {
    size_t count = 0;
    for (size_t b = 0; b < f->count; b++) count += f->pool_hosts[b].remote.state == state;
    return count;
}

/* ---- Addresses and names ---- */

static bool is_elsewhere(const kl_agent_connection *r) {
    return !r->is_here && !kl_is_this_machine(&r->address);
}

/* Replicas are kept apart, and processes are told apart, by the names that hosts give themselves. */
static void check_name(const kl_host_pool *f, kl_agent_connection *r) {
    const char *other = !strcmp(r->name.text, kl_this_host().text) ? "this machine" : NULL;
    for (size_t b = 0; !other && b < f->count; b++) {
        const kl_agent_connection *peer = &f->pool_hosts[b].remote;
        if (peer->state >= KL_AGENT_CONNECTION_BRIEFED && !strcmp(peer->name.text, r->name.text) &&
            strcmp(peer->address.host, r->address.host) != 0)
            other = peer->host->address.host;
    }
    if (other && is_elsewhere(r))
        kl_agent_connection_break(r, "it calls itself '%s', as %s does: give each host a name of its own",
                                  r->name.text, other);
}

static kl_code open_relay(kl_host_pool *f, kl_error *err) {
    size_t b = 0;
    while (b < f->count && !is_elsewhere(&f->pool_hosts[b].remote)) b++;
    f->address = (kl_address){"127.0.0.1", 0};
    if (b < f->count && kl_address_towards(&f->pool_hosts[b].remote.address, &f->address, err))
        return err->code;
    return kl_relay_open(f->plan->store, f->plan->storage->url.text, &f->address, &f->relay, err);
}

/* ---- The brief ---- */

static void tell_text(kl_agent_connection *r, kl_agent_message_kind kind, uint32_t number, const char *text) {
    kl_agent_connection_tell(r,
                             (kl_agent_message){kind, .number = number, .text = kl_agent_message_text(text)});
}

static bool is_named(const char *variable, const char *name) {
    return !strncmp(variable, name, strlen(name)) && variable[strlen(name)] == '=';
}

/* Returns whether a variable is passed on to a host. Kilter's settings and those that decide a gradient's bits are, except those that concern only this machine. So are the search paths, unless the host has a prelude to set them. */
static bool travels(const char *variable, const kl_host *host) {
    static const char *const paths[] = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"};
    for (size_t i = 0; i < KL_COUNT(paths); i++)
        if (is_named(variable, paths[i])) return !host->ssh.prelude;
    if (is_named(variable, "PYTHONHASHSEED") || is_named(variable, "OPENBLAS_CORETYPE")) return true;
    return !strncmp(variable, "KILTER_", 7) && strncmp(variable, "KILTER_ETCD_", 12) != 0 &&
           !is_named(variable, "KILTER_TOKEN") && !is_named(variable, "KILTER_LISTEN");
}

static void tell_environment(const kl_host_pool *f, kl_agent_connection *r) {
    for (char **variable = environ; *variable; variable++)
        if (travels(*variable, r->host)) tell_text(r, KL_AGENT_MESSAGE_CHANGE, 0, *variable);
    const char *name;
    const json_t *value;
    json_object_foreach((json_t *)r->host->ssh.environment, name, value) {
        kl_buf change = {0};
        kl_buf_printf(&change, "%s=%s", name, json_string_value(value));
        kl_agent_connection_tell(r, (kl_agent_message){KL_AGENT_MESSAGE_CHANGE, .text = kl_span_of(&change)});
        r->outbox.failed |= change.failed;
        kl_buf_free(&change);
    }
    for (size_t i = 0; i < f->plan->environment.count; i++)
        tell_text(r, KL_AGENT_MESSAGE_CHANGE, 0, f->plan->environment.at[i]);
}

/* An argument of a built-in model that names a file here is its data, which each host must be able to read. A user's command might name anything, so it is not checked. A host that comes back later needs no files, since the job keeps its records. */
static void tell_commands(const kl_supervision *plan, bool needs_data, kl_agent_connection *r) {
    for (kl_role role = KL_WORKER; role < KL_MASTER; role++)
        for (size_t i = 0; i < plan->argv[role].count; i++) {
            const char *word = plan->argv[role].at[i], *equals = strchr(word, '=');
            tell_text(r, KL_AGENT_MESSAGE_WORD, role, i || strcmp(word, plan->program) != 0 ? word : "");
            const char *path = !strncmp(word, "--", 2) && equals ? equals + 1 : word;
            if (needs_data && role == KL_WORKER && plan->own_workers && i > 1 && !access(path, R_OK))
                tell_text(r, KL_AGENT_MESSAGE_NEED, 0, path);
        }
}

static void brief(const kl_host_pool *f, kl_agent_connection *r) {
    kl_path here, relay;
    if (!getcwd(here.text, sizeof here.text))
        kl_agent_connection_break(r, "find this folder: %s", strerror(errno));
    check_name(f, r);
    if (r->state == KL_AGENT_CONNECTION_BROKEN) return;
    kl_address relay_address = f->address;
    relay_address.port = kl_relay_port(f->relay);
    kl_address_format(&relay_address, relay.text, sizeof relay.text);
    const char *own = is_elsewhere(r) ? r->address.host : f->address.host;

    kl_agent_connection_tell(r,
                             (kl_agent_message){KL_AGENT_MESSAGE_PATIENCE,
                                                .number = (uint32_t)(AGENT_TIMEOUTS * f->config.timeout_ms)});
    tell_text(r, KL_AGENT_MESSAGE_ENTER, 0, here.text);
    tell_environment(f, r);
    tell_text(r, KL_AGENT_MESSAGE_CHANGE, 0, kl_path_of("KILTER_STORE=relay://%s", relay.text).text);
    tell_text(r, KL_AGENT_MESSAGE_CHANGE, 0, kl_path_of("KILTER_LISTEN=%s", own).text);
    tell_commands(f->plan, !f->is_assembled, r);
    tell_text(r, KL_AGENT_MESSAGE_WORD, KL_PSERVER, kl_path_of("--listen=%s", own).text);
    for (size_t i = 0; i < json_array_size(r->host->gpu_indices); i++)
        kl_agent_connection_tell(
            r, (kl_agent_message){KL_AGENT_MESSAGE_GPU, .number = (uint32_t)json_integer_value(
                                                            json_array_get(r->host->gpu_indices, i))});
    tell_text(r, KL_AGENT_MESSAGE_REACH, 0, relay.text);
    kl_agent_connection_join(r);
}

/* ---- Losses and returns ---- */

static void give_up(kl_host_pool *f, kl_pool_host *pool_host, uint64_t now_ms) {
    kl_agent_connection *r = &pool_host->remote;
    kl_agent_connection_drop(r);
    f->on_loss(f->config.context, r);
    if (now_ms > pool_host->retry_ms + STEADY_MS) pool_host->pause_ms = 0;
    pool_host->pause_ms = KL_MIN(KL_MAX(2 * pool_host->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    pool_host->retry_ms = now_ms + pool_host->pause_ms;
    if (!pool_host->is_missed)
        kl_logf(&f->config.log, "host %s is lost: %s; %s", r->host->address.host, r->trouble,
                count_in(f, KL_AGENT_CONNECTION_UP) ? "its processes move to the others"
                                                    : "the job waits for a host");
    else if (pool_host->pause_ms == LONGEST_PAUSE_MS)
        kl_logf(&f->config.log, "host %s is still away: %s", r->host->address.host, r->trouble);
    pool_host->is_missed = true;
}

static void note_lateness(const kl_host_pool *f, kl_pool_host *pool_host, uint64_t now_ms) {
    const kl_agent_connection *r = &pool_host->remote;
    bool is_awaited = r->state == KL_AGENT_CONNECTION_DIALLING || r->state == KL_AGENT_CONNECTION_BRIEFED;
    if (f->is_assembled || pool_host->is_late || !is_awaited || now_ms < r->since_ms + LATE_MS) return;
    pool_host->is_late = true;
    kl_logf(&f->config.log, "waiting for %s to %s", r->host->address.host,
            r->state == KL_AGENT_CONNECTION_DIALLING ? "let ssh in" : "find the job's folder and data");
}

kl_code kl_host_pool_tend(kl_host_pool *f, kl_error *err) {
    if (f->count && !f->relay && count_in(f, KL_AGENT_CONNECTION_GREETED) == f->count && open_relay(f, err))
        return kl_wrap(err, "--hosts");
    size_t dialling = count_in(f, KL_AGENT_CONNECTION_DIALLING);
    for (size_t b = 0; b < f->count; b++) {
        kl_pool_host *pool_host = &f->pool_hosts[b];
        kl_agent_connection *r = &pool_host->remote;
        uint64_t now_ms = kl_now_ms();
        if (r->state == KL_AGENT_CONNECTION_DOWN && now_ms >= pool_host->retry_ms &&
            dialling++ < MOST_DIALLING)
            kl_agent_connection_dial(r);
        if (r->state == KL_AGENT_CONNECTION_GREETED && f->relay) brief(f, r);
        kl_agent_connection_tend(r);
        note_lateness(f, pool_host, now_ms);
        if (r->state == KL_AGENT_CONNECTION_BROKEN && !f->is_assembled)
            return kl_fail(err, KL_EINVAL, 0, "--hosts: %s: %s", r->host->address.host, r->trouble);
        if (r->state == KL_AGENT_CONNECTION_BROKEN) give_up(f, pool_host, now_ms);
        if (r->state != KL_AGENT_CONNECTION_UP || !pool_host->is_missed) continue;
        pool_host->is_missed = false;
        kl_logf(&f->config.log, "host %s is back", r->host->address.host);
    }
    f->is_assembled |= count_in(f, KL_AGENT_CONNECTION_UP) == f->count;
    return KL_OK;
}

void kl_host_pool_note_exit(kl_host_pool *f, pid_t pid) {
    for (size_t b = 0; b < f->count; b++)
        if (f->pool_hosts[b].remote.ssh.pid == pid) kl_agent_connection_ended(&f->pool_hosts[b].remote);
}

/* An agent exits only after its processes, so the end of its output shows that they are gone. */
void kl_host_pool_dismiss(kl_host_pool *f) {
    uint64_t end_ms = kl_now_ms() + FAREWELL_MS;
    for (size_t b = 0; b < f->count; b++) kl_agent_connection_hang_up(&f->pool_hosts[b].remote);
    for (size_t b = 0; b < f->count; b++) {
        kl_agent_connection *r = &f->pool_hosts[b].remote;
        for (; r->ssh.pipes[0].fd >= 0 && kl_now_ms() < end_ms; kl_sleep_ms(1)) kl_child_read(&r->ssh);
        kl_agent_connection_drop(r);
    }
}

bool kl_host_pool_assign(const kl_host_pool *f, kl_role role, size_t count, kl_host_assignment_state *out) {
    const kl_hosts *all = f->plan->hosts;
    kl_hosts up = {0};
    kl_host_assignment_state remotes = {0};
    kl_host_assignment host_assignment = {0};
    bool fits = true;
    for (size_t h = 0; fits && h < all->list.count; h++) {
        kl_agent_connection *r = &f->pool_hosts[f->host_of[h]].remote;
        if (r->state == KL_AGENT_CONNECTION_UP)
            fits = kl_list_push(&up.list, all->list.at[h]) && kl_list_push(&remotes, r);
    }
    count = remotes.count ? count : 0;
    fits = fits && kl_hosts_assign(&up, (uint32_t)count, (uint32_t)count, &host_assignment);
    for (size_t i = 0; fits && i < count; i++)
        fits = kl_list_push(
            out,
            remotes.at[role == KL_WORKER ? host_assignment.workers.at[i] : host_assignment.servers.at[i]]);
    kl_host_assignment_free(&host_assignment);
    free(remotes.at);
    free(up.list.at);
    return fits;
}
