#include "local/crew.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/system.h"

enum {
    INSPECT_MS = 500,    /* one that is frozen twice running gets a stand-in */
    GRACE_MS = 30000,    /* for one that is too many to leave by itself */
    SPARE_STAND_INS = 2, /* for frozen processes of a role, beyond one for each that is wanted */
    LEAST_SILENCE_MS = 5 * KL_NOTE_BEAT_MS,
};

static void take_note(void *context, const kl_remote *from, const kl_note *note) {
    kl_crew *crew = context;
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (post->host != from || !post->child.running || post->child.launch != note->launch) continue;
        if (note->kind == KL_NOTE_STARTED) post->pid = note->number;
        if (note->kind == KL_NOTE_FROZEN) post->stop_signal = (int)note->number;
        if (note->kind == KL_NOTE_FINISHED) post->child.finished = true;
        if (note->kind == KL_NOTE_OUTPUT) kl_child_feed(&post->child, (int)note->number, note->text);
        if (note->kind == KL_NOTE_REFUSAL)
            kl_error_set(&crew->refusal, KL_EINVAL, 0, "on %s: %.*s", from->host->address.host,
                         (int)note->text.size, (const char *)note->text.data);
        if (note->kind != KL_NOTE_EXITED) continue;
        post->has_exited = true;
        post->exit_status = (int)note->number;
    }
}

/* What dies with its host says nothing about the job, so it is just replaced. */
static void take_loss(void *context, const kl_remote *host) {
    kl_crew *crew = context;
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (post->host != host || !post->child.running || post->has_exited) continue;
        kl_child_ended(&post->child, &crew->keeper);
        kl_child_release_held(&post->child);
    }
}

kl_code kl_crew_open(kl_crew *crew, const kl_supervision *plan, kl_error *err) {
    crew->plan = plan;
    for (kl_role role = KL_WORKER; role <= KL_MASTER; role++) kl_crew_want(crew, role, plan->counts[role]);
    crew->fleet =
        (kl_fleet){.plan = plan,
                   .config = {plan->folder, &crew->keeper, KL_MAX(plan->timeout_ms, LEAST_SILENCE_MS), crew,
                              take_note, plan->log},
                   .on_loss = take_loss};
    return plan->hosts ? kl_fleet_open(&crew->fleet, err) : KL_OK;
}

void kl_crew_free(kl_crew *crew) {
    kl_fleet_close(&crew->fleet);
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_child_free(&crew->posts.at[i]->child);
        free(crew->posts.at[i]);
    }
    free(crew->posts.at);
}

kl_post *kl_crew_find(const kl_crew *crew, int64_t pid) {
    for (size_t i = 0; pid && i < crew->posts.count; i++)
        if (crew->posts.at[i]->child.pid == pid) return crew->posts.at[i];
    return NULL;
}

void kl_post_signal(const kl_post *post, int number, bool with_its_group) {
    if (post->child.pid)
        kill(with_its_group ? -post->child.pid : post->child.pid, number);
    else if (post->child.running)
        kl_remote_tell(post->host, (kl_note){with_its_group ? KL_NOTE_SIGNAL_GROUP : KL_NOTE_SIGNAL,
                                             post->child.launch, .number = (uint32_t)number});
}

void kl_post_signal_unless_finished(const kl_crew *crew, kl_post *post, int number) {
    if (post->host)
        kl_remote_tell(post->host,
                       (kl_note){KL_NOTE_SIGNAL_UNFINISHED, post->child.launch, .number = (uint32_t)number});
    else
        kl_child_signal_unless_finished(&post->child, crew->plan->folder, number);
}

int kl_post_stop_signal(const kl_post *post) {
    if (!post->child.running) return 0;
    return post->host ? post->stop_signal : kl_child_stop_signal(&post->child);
}

/* The kernel's count covers the limits of control groups too. */
static uint64_t count_oom_kills(void) {
    static const char key[] = "oom_kill ";
    FILE *file = fopen("/proc/vmstat", "re");
    uint64_t count = 0;
    for (char line[128]; file && fgets(line, sizeof line, file);)
        if (!strncmp(line, key, strlen(key))) count = strtoull(line + strlen(key), NULL, 10);
    if (file) fclose(file);
    return count;
}

bool kl_post_saw_oom_kill(const kl_post *post) { return !post->host && count_oom_kills() > post->oom_kills; }

kl_path kl_post_name(const kl_post *post) {
    return kl_path_of("%s%s", *post->child.label ? post->child.label : kl_role_name(post->role),
                      kl_post_place(post).text);
}

kl_path kl_post_place(const kl_post *post) {
    return post->host ? kl_path_of(" on %s", post->host->host->address.host) : (kl_path){""};
}

size_t kl_crew_count_alive(const kl_crew *crew, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < crew->posts.count; i++)
        count += crew->posts.at[i]->role == role && crew->posts.at[i]->child.running;
    return count;
}

size_t kl_crew_count_released(const kl_crew *crew, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < crew->posts.count; i++)
        count += crew->posts.at[i]->role == role && crew->posts.at[i]->released;
    return count;
}

static bool is_active(const kl_crew *crew, const kl_post *post, kl_role role) {
    bool frozen = post->frozen_ms && post->frozen_ms < crew->inspected_ms;
    return post->role == role && post->child.running && !post->parting && !frozen;
}

static size_t count_filled(const kl_crew *crew, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < crew->posts.count; i++) {
        const kl_post *post = crew->posts.at[i];
        count += is_active(crew, post, role) || (post->role == role && (post->released || post->abandoned));
    }
    return count;
}

/* What freezes one process may freeze each of its stand-ins, and they all keep their memory. */
static bool may_start_another(kl_crew *crew, kl_role role) {
    size_t staying = 0;
    for (size_t i = 0; i < crew->posts.count; i++) {
        const kl_post *post = crew->posts.at[i];
        staying += post->role == role && post->child.running && !post->parting;
    }
    bool is_full = staying >= 2 * (size_t)crew->wanted[role] + SPARE_STAND_INS;
    if (is_full && !crew->lacks_stand_ins[role])
        kl_logf(
            &crew->plan->log,
            "%ss and their stand-ins keep being stopped by a signal, so no more are started: continue them "
            "(kill -CONT), or kill them",
            kl_role_name(role));
    crew->lacks_stand_ins[role] = is_full;
    return !is_full;
}

void kl_crew_want(kl_crew *crew, kl_role role, uint32_t count) {
    uint32_t had = crew->wanted[role] - crew->unfilled[role];
    crew->unfilled[role] = count - KL_MIN(had, count);
    crew->wanted[role] = count;
}

static kl_code find_vacancy(kl_crew *crew, kl_role role, kl_post **out, kl_error *err) {
    const kl_supervision *plan = crew->plan;
    uint32_t number = 1;
    for (size_t i = 0; i < crew->posts.count; i++) {
        *out = crew->posts.at[i];
        if ((*out)->role == role && !(*out)->child.running && !(*out)->released && !(*out)->abandoned)
            return KL_OK;
        number += (*out)->role == role;
    }
    *out = calloc(1, sizeof **out);
    if (!*out || !kl_list_push(&crew->posts, *out)) {
        free(*out);
        return kl_fail_memory(err);
    }
    (*out)->role = role;
    kl_path label = kl_path_of("worker %u", number),
            log = kl_path_of("%s/logs/%s-%u.log", plan->folder, kl_role_name(role), number);
    bool labelled = role == KL_WORKER && !plan->own_workers;
    return kl_child_init(&(*out)->child, labelled ? label.text : "",
                         labelled || role == KL_MASTER ? log.text : NULL, plan->line, plan->context, err);
}

/* Lets each active process of the role take one of `count` seats on its host. That leaves the first seat that
 * is free in *vacant, and the last process that found none in *stray; either may be NULL. */
static bool take_seats(const kl_crew *crew, kl_role role, size_t count, kl_remote **vacant, kl_post **stray) {
    kl_seats seats = {0};
    bool fits = kl_fleet_seat(&crew->fleet, role, count, &seats);
    *stray = NULL;
    for (size_t i = 0; fits && i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (!is_active(crew, post, role)) continue;
        size_t s = 0;
        while (s < seats.count && seats.at[s] != post->host) s++;
        if (s < seats.count)
            kl_list_remove(&seats, s);
        else
            *stray = post;
    }
    *vacant = seats.count ? seats.at[0] : NULL;
    free(seats.at);
    return fits;
}

static kl_code start_here(kl_crew *crew, kl_post *post, kl_error *err) {
    const kl_strings *words = &crew->plan->argv[post->role];
    kl_strings argv = {0};
    bool fits = true;
    for (size_t i = 0; i < words->count; i++) fits &= kl_strings_add(&argv, words->at[i]);
    if (crew->fleet.count)
        fits &= kl_strings_add(&argv, kl_path_of("--listen=%s", crew->fleet.address.host).text);
    kl_code rc = fits ? kl_child_start(&post->child, argv.at, &crew->plan->environment, &crew->keeper, err)
                      : kl_fail_memory(err);
    post->pid = (uint32_t)post->child.pid;
    kl_strings_free(&argv);
    return rc;
}

kl_code kl_crew_start(kl_crew *crew, kl_role role, kl_error *err) {
    kl_remote *host = NULL;
    kl_post *post;
    if (crew->fleet.count && role != KL_MASTER) {
        if (!take_seats(crew, role, count_filled(crew, role) + 1, &host, &post)) return kl_fail_memory(err);
        if (!host) return KL_OK;
    }
    if (find_vacancy(crew, role, &post, err)) return kl_error_code(err);
    *post = (kl_post){.child = post->child,
                      .role = role,
                      .host = host,
                      .is_last_worker = crew->job_is_done,
                      .started_ms = kl_now_ms(),
                      .oom_kills = count_oom_kills()};
    post->child.finished = false;
    if (crew->unfilled[role])
        crew->unfilled[role]--;
    else
        crew->restarts[role]++;
    post->child.launch = kl_random_id();
    if (!host) return start_here(crew, post, err);
    post->child.running = true;
    kl_remote_tell(host, (kl_note){KL_NOTE_START, post->child.launch, .number = role});
    return KL_OK;
}

kl_code kl_crew_fill(kl_crew *crew, kl_error *err) {
    static const kl_role order[] = {KL_MASTER, KL_PSERVER, KL_WORKER};
    for (size_t r = 0; r < KL_COUNT(order); r++)
        for (size_t filled = count_filled(crew, order[r]);
             filled < crew->wanted[order[r]] && may_start_another(crew, order[r]); filled++)
            if (kl_crew_start(crew, order[r], err)) return err->code;
    return KL_OK;
}

static void inspect(kl_crew *crew, uint64_t now_ms) {
    if (now_ms < crew->inspected_ms + INSPECT_MS) return;
    crew->inspected_ms = now_ms;
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (!kl_post_stop_signal(post))
            post->frozen_ms = 0;
        else if (!post->frozen_ms)
            post->frozen_ms = now_ms;
        if (post->drained_ms && now_ms - post->drained_ms > GRACE_MS) kl_post_signal(post, SIGKILL, true);
    }
}

/* Not its group: a worker's own children are for it to end. */
static void drain(kl_post *post, uint64_t now_ms) {
    post->parting = true;
    post->drained_ms = now_ms;
    kl_post_signal(post, SIGTERM, false);
}

/* A pid alone may repeat between hosts, and under a wrapper it is not that of our child. */
static kl_post *find_process(const kl_crew *crew, const json_t *process) {
    int64_t pid = kl_json_get_integer(process, "pid");
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (post->child.running && post->child.launch == kl_json_get_id(process, "launch")) return post;
        if (!post->child.running || post->pid != pid) continue;
        kl_host_name host = post->host ? post->host->name : kl_this_host();
        if (!strcmp(kl_json_get_text(process, "host"), host.text)) return post;
    }
    return NULL;
}

/* The master knows which servers it has emptied, and which master it is itself. */
static void follow_process(kl_crew *crew, const json_t *process, bool moving, uint64_t now_ms) {
    kl_post *post = find_process(crew, process);
    if (!post) return;
    post->joined = true;
    post->parting |= json_is_true(json_object_get(process, "leaving"));
    bool spare = post->role == KL_PSERVER ? !moving && !kl_json_get_integer(process, "partitions")
                                          : !strcmp(kl_json_get_text(process, "role"), "standby");
    if (spare && is_active(crew, post, post->role) &&
        count_filled(crew, post->role) > crew->wanted[post->role])
        drain(post, now_ms);
}

/* One at a time, and only in a job that is whole: its replacement then starts on the host that lacks one. */
static void reseat(kl_crew *crew, const json_t *status, uint64_t now_ms) {
    size_t running = 0;
    for (size_t i = 0; i < crew->posts.count; i++) {
        const kl_post *post = crew->posts.at[i];
        if (post->child.running && post->parting) return;
        running += post->child.running;
    }
    if (json_array_size(json_object_get(status, "processes")) < running ||
        json_is_true(json_object_get(status, "moving")))
        return;
    for (kl_role role = KL_WORKER; role < KL_MASTER; role++) {
        kl_remote *vacant;
        kl_post *stray;
        if (!take_seats(crew, role, crew->wanted[role], &vacant, &stray) || !vacant || !stray) continue;
        kl_logf(&crew->plan->log, "moving a %s%s to %s", kl_role_name(role), kl_post_place(stray).text,
                vacant->host->address.host);
        drain(stray, now_ms);
        return;
    }
}

void kl_crew_follow(kl_crew *crew, const json_t *status, uint64_t now_ms) {
    const json_t *size = json_object_get(status, "size"), *process;
    if (size) kl_crew_want(crew, KL_PSERVER, (uint32_t)kl_json_get_integer(size, "servers"));
    if (size && crew->plan->counts[KL_WORKER])
        kl_crew_want(crew, KL_WORKER, (uint32_t)kl_json_get_integer(size, "workers"));
    inspect(crew, now_ms);
    size_t index;
    json_array_foreach(json_object_get(status, "processes"), index, process)
        follow_process(crew, process, json_is_true(json_object_get(status, "moving")), now_ms);
    kl_remote *vacant;
    for (kl_post *stray; crew->fleet.count && count_filled(crew, KL_WORKER) > crew->wanted[KL_WORKER] &&
                         take_seats(crew, KL_WORKER, crew->wanted[KL_WORKER], &vacant, &stray) && stray;)
        drain(stray, now_ms);
    for (size_t i = crew->posts.count, filled = count_filled(crew, KL_WORKER);
         i-- && filled > crew->wanted[KL_WORKER];) {
        if (!is_active(crew, crew->posts.at[i], KL_WORKER)) continue;
        drain(crew->posts.at[i], now_ms);
        filled--;
    }
    if (crew->fleet.count) reseat(crew, status, now_ms);
}
