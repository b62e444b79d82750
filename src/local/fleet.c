#include "local/fleet.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "net/access.h"
#include "net/probe.h"

enum {
    MOST_DIALLING = 64,
    FIRST_PAUSE_MS = 500,
    LONGEST_PAUSE_MS = 30000,
    STEADY_MS = 60000,  /* a host that has been up for this long starts again with the first pause */
    AGENT_TIMEOUTS = 5, /* an agent bears this many times the silence that we do */
    LATE_MS = 5000,
    FAREWELL_MS = 5000,
};

static bool is_same_text(const char *a, const char *b) { return a && b ? !strcmp(a, b) : a == b; }

static bool is_same_login(const kl_host *a, const kl_host *b) {
    return !strcmp(a->address.host, b->address.host) && a->address.port == b->address.port &&
           is_same_text(a->ssh.user, b->ssh.user);
}

kl_code kl_fleet_open(kl_fleet *f, kl_error *err) {
    const kl_hosts *hosts = f->plan->hosts;
    f->count = 0;
    f->berths = calloc(hosts->list.count, sizeof *f->berths);
    f->berth_of = calloc(hosts->list.count, sizeof *f->berth_of);
    if (!f->berths || !f->berth_of) return kl_fail_memory(err);
    for (size_t h = 0; h < hosts->list.count; h++) {
        size_t b = 0;
        while (b < f->count && !is_same_login(f->berths[b].remote.host, &hosts->list.at[h])) b++;
        f->berth_of[h] = b;
        if (b == f->count && kl_remote_init(&f->berths[f->count++].remote, &f->config, &hosts->list.at[h],
                                            f->plan->program, err))
            return err->code;
    }
    return kl_access_of_job(f->plan->folder, 0, true, &(kl_access){0},
                            err); /* the hosts look for the secret */
}

void kl_fleet_close(kl_fleet *f) {
    for (size_t b = 0; b < f->count; b++) kl_remote_free(&f->berths[b].remote);
    kl_relay_close(f->relay);
    free(f->berths);
    free(f->berth_of);
}

static size_t count_in(const kl_fleet *f, kl_remote_state state) {
    size_t count = 0;
    for (size_t b = 0; b < f->count; b++) count += f->berths[b].remote.state == state;
    return count;
}

/* ---- Addresses and names ---- */

static bool is_elsewhere(const kl_remote *r) { return !r->is_here && !kl_is_this_machine(&r->address); }

/* Replicas are kept apart, and processes are told apart, by the names that hosts give themselves. */
static void check_name(const kl_fleet *f, kl_remote *r) {
    const char *other = !strcmp(r->name.text, kl_this_host().text) ? "this machine" : NULL;
    for (size_t b = 0; !other && b < f->count; b++) {
        const kl_remote *peer = &f->berths[b].remote;
        if (peer->state >= KL_REMOTE_BRIEFED && !strcmp(peer->name.text, r->name.text) &&
            strcmp(peer->address.host, r->address.host) != 0)
            other = peer->host->address.host;
    }
    if (other && is_elsewhere(r))
        kl_remote_break(r, "it calls itself '%s', as %s does: give each host a name of its own", r->name.text,
                        other);
}

static kl_code open_relay(kl_fleet *f, kl_error *err) {
    size_t b = 0;
    while (b < f->count && !is_elsewhere(&f->berths[b].remote)) b++;
    f->address = (kl_address){"127.0.0.1", 0};
    if (b < f->count && kl_address_towards(&f->berths[b].remote.address, &f->address, err)) return err->code;
    return kl_relay_open(f->plan->store, f->plan->folder, &f->address, &f->relay, err);
}

/* ---- The brief ---- */

static void tell_text(kl_remote *r, kl_note_kind kind, uint32_t number, const char *text) {
    kl_remote_tell(r, (kl_note){kind, .number = number, .text = kl_note_text(text)});
}

static bool is_named(const char *variable, const char *name) {
    return !strncmp(variable, name, strlen(name)) && variable[strlen(name)] == '=';
}

/* Kilter's settings and those that decide a gradient's bits travel, but not what only this machine needs. So
 * do the search paths, unless the host has a prelude to set them. */
static bool travels(const char *variable, const kl_host *host) {
    static const char *const paths[] = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"};
    for (size_t i = 0; i < KL_COUNT(paths); i++)
        if (is_named(variable, paths[i])) return !host->ssh.prelude;
    if (is_named(variable, "PYTHONHASHSEED") || is_named(variable, "OPENBLAS_CORETYPE")) return true;
    return !strncmp(variable, "KILTER_", 7) && strncmp(variable, "KILTER_ETCD_", 12) != 0 &&
           !is_named(variable, "KILTER_TOKEN") && !is_named(variable, "KILTER_LISTEN");
}

static void tell_environment(const kl_fleet *f, kl_remote *r) {
    for (char **variable = environ; *variable; variable++)
        if (travels(*variable, r->host)) tell_text(r, KL_NOTE_CHANGE, 0, *variable);
    const char *name;
    const json_t *value;
    json_object_foreach((json_t *)r->host->ssh.environment, name, value) {
        kl_buf change = {0};
        kl_buf_printf(&change, "%s=%s", name, json_string_value(value));
        kl_remote_tell(r, (kl_note){KL_NOTE_CHANGE, .text = kl_span_of(&change)});
        r->outbox.failed |= change.failed;
        kl_buf_free(&change);
    }
    for (size_t i = 0; i < f->plan->environment.count; i++)
        tell_text(r, KL_NOTE_CHANGE, 0, f->plan->environment.at[i]);
}

/* A built-in model's words that name files here are its data. A user's might name anything. A host that comes
 * back later needs no files, since the job keeps its records. */
static void tell_commands(const kl_supervision *plan, bool needs_data, kl_remote *r) {
    for (kl_role role = KL_WORKER; role < KL_MASTER; role++)
        for (size_t i = 0; i < plan->argv[role].count; i++) {
            const char *word = plan->argv[role].at[i], *equals = strchr(word, '=');
            tell_text(r, KL_NOTE_WORD, role, i || strcmp(word, plan->program) != 0 ? word : "");
            const char *path = !strncmp(word, "--", 2) && equals ? equals + 1 : word;
            if (needs_data && role == KL_WORKER && plan->own_workers && i > 1 && !access(path, R_OK))
                tell_text(r, KL_NOTE_NEED, 0, path);
        }
}

static void brief(const kl_fleet *f, kl_remote *r) {
    kl_path here, relay;
    if (!getcwd(here.text, sizeof here.text)) kl_remote_break(r, "find this folder: %s", strerror(errno));
    check_name(f, r);
    if (r->state == KL_REMOTE_BROKEN) return;
    kl_address relay_address = f->address;
    relay_address.port = kl_relay_port(f->relay);
    kl_address_format(&relay_address, relay.text, sizeof relay.text);
    const char *own = is_elsewhere(r) ? r->address.host : f->address.host;

    kl_remote_tell(r,
                   (kl_note){KL_NOTE_PATIENCE, .number = (uint32_t)(AGENT_TIMEOUTS * f->config.timeout_ms)});
    tell_text(r, KL_NOTE_ENTER, 0, here.text);
    tell_environment(f, r);
    tell_text(r, KL_NOTE_CHANGE, 0, kl_path_of("KILTER_STORE=relay://%s", relay.text).text);
    tell_text(r, KL_NOTE_CHANGE, 0, kl_path_of("KILTER_LISTEN=%s", own).text);
    tell_commands(f->plan, !f->is_assembled, r);
    tell_text(r, KL_NOTE_WORD, KL_PSERVER, kl_path_of("--listen=%s", own).text);
    for (size_t i = 0; i < json_array_size(r->host->gpu_indices); i++)
        kl_remote_tell(r, (kl_note){KL_NOTE_GPU, .number = (uint32_t)json_integer_value(
                                                     json_array_get(r->host->gpu_indices, i))});
    tell_text(r, KL_NOTE_REACH, 0, relay.text);
    kl_remote_join(r);
}

/* ---- Losses and returns ---- */

static void give_up(kl_fleet *f, kl_berth *berth, uint64_t now_ms) {
    kl_remote *r = &berth->remote;
    kl_remote_drop(r);
    f->on_loss(f->config.context, r);
    if (now_ms > berth->retry_ms + STEADY_MS) berth->pause_ms = 0;
    berth->pause_ms = KL_MIN(KL_MAX(2 * berth->pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    berth->retry_ms = now_ms + berth->pause_ms;
    if (!berth->is_missed)
        kl_logf(&f->config.log, "host %s is lost: %s; %s", r->host->address.host, r->trouble,
                count_in(f, KL_REMOTE_UP) ? "its processes move to the others" : "the job waits for a host");
    else if (berth->pause_ms == LONGEST_PAUSE_MS)
        kl_logf(&f->config.log, "host %s is still away: %s", r->host->address.host, r->trouble);
    berth->is_missed = true;
}

static void note_lateness(const kl_fleet *f, kl_berth *berth, uint64_t now_ms) {
    const kl_remote *r = &berth->remote;
    bool is_awaited = r->state == KL_REMOTE_DIALLING || r->state == KL_REMOTE_BRIEFED;
    if (f->is_assembled || berth->is_late || !is_awaited || now_ms < r->since_ms + LATE_MS) return;
    berth->is_late = true;
    kl_logf(&f->config.log, "waiting for %s to %s", r->host->address.host,
            r->state == KL_REMOTE_DIALLING ? "let ssh in" : "find the job's folder and data");
}

kl_code kl_fleet_tend(kl_fleet *f, kl_error *err) {
    if (f->count && !f->relay && count_in(f, KL_REMOTE_GREETED) == f->count && open_relay(f, err))
        return kl_wrap(err, "--hosts");
    size_t dialling = count_in(f, KL_REMOTE_DIALLING);
    for (size_t b = 0; b < f->count; b++) {
        kl_berth *berth = &f->berths[b];
        kl_remote *r = &berth->remote;
        uint64_t now_ms = kl_now_ms();
        if (r->state == KL_REMOTE_DOWN && now_ms >= berth->retry_ms && dialling++ < MOST_DIALLING)
            kl_remote_dial(r);
        if (r->state == KL_REMOTE_GREETED && f->relay) brief(f, r);
        kl_remote_tend(r);
        note_lateness(f, berth, now_ms);
        if (r->state == KL_REMOTE_BROKEN && !f->is_assembled)
            return kl_fail(err, KL_EINVAL, 0, "--hosts: %s: %s", r->host->address.host, r->trouble);
        if (r->state == KL_REMOTE_BROKEN) give_up(f, berth, now_ms);
        if (r->state != KL_REMOTE_UP || !berth->is_missed) continue;
        berth->is_missed = false;
        kl_logf(&f->config.log, "host %s is back", r->host->address.host);
    }
    f->is_assembled |= count_in(f, KL_REMOTE_UP) == f->count;
    return KL_OK;
}

void kl_fleet_note_exit(kl_fleet *f, pid_t pid) {
    for (size_t b = 0; b < f->count; b++)
        if (f->berths[b].remote.ssh.pid == pid) kl_remote_ended(&f->berths[b].remote);
}

/* An agent's output ends when it does, and it ends last. */
void kl_fleet_dismiss(kl_fleet *f) {
    uint64_t end_ms = kl_now_ms() + FAREWELL_MS;
    for (size_t b = 0; b < f->count; b++) kl_remote_hang_up(&f->berths[b].remote);
    for (size_t b = 0; b < f->count; b++) {
        kl_remote *r = &f->berths[b].remote;
        for (; r->ssh.pipes[0].fd >= 0 && kl_now_ms() < end_ms; kl_sleep_ms(1)) kl_child_read(&r->ssh);
        kl_remote_drop(r);
    }
}

bool kl_fleet_seat(const kl_fleet *f, kl_role role, size_t count, kl_seats *out) {
    const kl_hosts *all = f->plan->hosts;
    kl_hosts up = {0};
    kl_seats remotes = {0};
    kl_seating seating = {0};
    bool fits = true;
    for (size_t h = 0; fits && h < all->list.count; h++) {
        kl_remote *r = &f->berths[f->berth_of[h]].remote;
        if (r->state == KL_REMOTE_UP)
            fits = kl_list_push(&up.list, all->list.at[h]) && kl_list_push(&remotes, r);
    }
    count = remotes.count ? count : 0;
    fits = fits && kl_hosts_seat(&up, (uint32_t)count, (uint32_t)count, &seating);
    for (size_t i = 0; fits && i < count; i++)
        fits =
            kl_list_push(out, remotes.at[role == KL_WORKER ? seating.workers.at[i] : seating.servers.at[i]]);
    kl_seating_free(&seating);
    free(remotes.at);
    free(up.list.at);
    return fits;
}
