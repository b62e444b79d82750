#include "supervisor/process_set.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/system_info.h"
#include "job/local_folder.h"

enum {
    INSPECT_MS = 500, /* A process that is found frozen at two inspections in a row gets a stand-in. */
    GRACE_MS = 30000, /* A surplus process has this long to leave before it is killed. */
    /* A role may have this many stand-ins for frozen processes, beyond one for each that is wanted. */
    SPARE_STAND_INS = 2,
    LEAST_SILENCE_MS = 5 * KL_AGENT_MESSAGE_BEAT_MS,
};

static void take_message(void *context, const kl_agent_connection *from, const kl_agent_message *message) {
    kl_process_set *set = context;
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (proc->host != from || !proc->child.running || proc->child.launch != message->launch) continue;
        if (message->kind == KL_AGENT_MESSAGE_STARTED) proc->pid = message->number;
        if (message->kind == KL_AGENT_MESSAGE_FROZEN) proc->stop_signal = (int)message->number;
        if (message->kind == KL_AGENT_MESSAGE_FINISHED) proc->child.finished = true;
        if (message->kind == KL_AGENT_MESSAGE_OUTPUT)
            kl_child_feed(&proc->child, (int)message->number, message->text);
        if (message->kind == KL_AGENT_MESSAGE_REFUSAL)
            kl_error_set(&set->refusal, KL_EINVAL, 0, "on %s: %.*s", from->host->address.host,
                         (int)message->text.size, (const char *)message->text.data);
        if (message->kind != KL_AGENT_MESSAGE_EXITED) continue;
        proc->has_exited = true;
        proc->exit_status = (int)message->number;
    }
}

/* A process that dies with its host says nothing about the job, so it is replaced without counting as a
 * crash. */
static void take_loss(void *context, const kl_agent_connection *host) {
    kl_process_set *set = context;
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (proc->host != host || !proc->child.running || proc->has_exited) continue;
        kl_child_ended(&proc->child, &set->watchdog);
        kl_child_release_held(&proc->child);
    }
}

static void want(kl_process_set *set, kl_role role, uint32_t count) {
    uint32_t had = set->wanted[role] - set->unfilled[role];
    set->unfilled[role] = count - KL_MIN(had, count);
    set->wanted[role] = count;
}

kl_code kl_process_set_open(kl_process_set *set, const kl_supervision *plan, kl_error *err) {
    set->plan = plan;
    for (kl_role role = KL_WORKER; role <= KL_MASTER; role++) want(set, role, plan->counts[role]);
    set->host_pool =
        (kl_host_pool){.plan = plan,
                       .config = {plan->storage->url.text, &set->watchdog,
                                  KL_MAX(plan->timeout_ms, LEAST_SILENCE_MS), set, take_message, plan->log},
                       .on_loss = take_loss};
    return plan->hosts ? kl_host_pool_open(&set->host_pool, err) : KL_OK;
}

void kl_process_set_free(kl_process_set *set) {
    kl_host_pool_close(&set->host_pool);
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_child_free(&set->processes.at[i]->child);
        free(set->processes.at[i]);
    }
    free(set->processes.at);
}

kl_job_process *kl_process_set_find(const kl_process_set *set, int64_t pid) {
    for (size_t i = 0; pid && i < set->processes.count; i++)
        if (set->processes.at[i]->child.pid == pid) return set->processes.at[i];
    return NULL;
}

static void tell_host(const kl_job_process *proc, kl_agent_message_kind kind, uint32_t number) {
    kl_agent_connection_tell(proc->host, (kl_agent_message){kind, proc->child.launch, .number = number});
}

void kl_job_process_signal(const kl_job_process *proc, int number, bool with_its_group) {
    if (proc->child.pid)
        kill(with_its_group ? -proc->child.pid : proc->child.pid, number);
    else if (proc->child.running)
        tell_host(proc, with_its_group ? KL_AGENT_MESSAGE_SIGNAL_GROUP : KL_AGENT_MESSAGE_SIGNAL, number);
}

void kl_job_process_signal_unless_finished(const kl_process_set *set, kl_job_process *proc, int number) {
    if (proc->host)
        tell_host(proc, KL_AGENT_MESSAGE_SIGNAL_UNFINISHED, number);
    else
        kl_child_signal_unless_finished(&proc->child, set->plan->storage->url.text, number);
}

int kl_job_process_stop_signal(const kl_job_process *proc) {
    if (!proc->child.running) return 0;
    return proc->host ? proc->stop_signal : kl_process_stopped_by(proc->child.pid);
}

/* The kernel's count covers the limits of control groups too. */
static uint64_t count_oom_kills(void) {
    return strtoull(kl_fs_find_line("/proc/vmstat", "oom_kill ").text, NULL, 10);
}

bool kl_job_process_saw_oom_kill(const kl_job_process *proc) {
    return !proc->host && count_oom_kills() > proc->oom_kills;
}

kl_path kl_job_process_name(const kl_job_process *proc) {
    return kl_path_of("%s%s", *proc->child.label ? proc->child.label : kl_role_name(proc->role),
                      kl_job_process_place(proc).text);
}

kl_path kl_job_process_place(const kl_job_process *proc) {
    return proc->host ? kl_path_of(" on %s", proc->host->host->address.host) : (kl_path){""};
}

size_t kl_process_set_count_alive(const kl_process_set *set, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < set->processes.count; i++)
        count += set->processes.at[i]->role == role && set->processes.at[i]->child.running;
    return count;
}

size_t kl_process_set_count_released(const kl_process_set *set, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < set->processes.count; i++)
        count += set->processes.at[i]->role == role && set->processes.at[i]->released;
    return count;
}

static bool is_active(const kl_process_set *set, const kl_job_process *proc, kl_role role) {
    bool frozen = proc->frozen_ms && proc->frozen_ms < set->inspected_ms;
    return proc->role == role && proc->child.running && !proc->leaving && !frozen;
}

static size_t count_filled(const kl_process_set *set, kl_role role) {
    size_t count = 0;
    for (size_t i = 0; i < set->processes.count; i++) {
        const kl_job_process *proc = set->processes.at[i];
        count += is_active(set, proc, role) || (proc->role == role && (proc->released || proc->abandoned));
    }
    return count;
}

/* What freezes one process may freeze each of its stand-ins, and they all keep their memory. */
static bool may_start_another(kl_process_set *set, kl_role role) {
    size_t staying = 0;
    for (size_t i = 0; i < set->processes.count; i++) {
        const kl_job_process *proc = set->processes.at[i];
        staying += proc->role == role && proc->child.running && !proc->leaving;
    }
    bool is_full = staying >= 2 * (size_t)set->wanted[role] + SPARE_STAND_INS;
    if (is_full && !set->lacks_stand_ins[role])
        kl_logf(
            &set->plan->log,
            "%ss and their stand-ins keep being stopped by a signal, so no more are started: continue them "
            "(kill -CONT), or kill them",
            kl_role_name(role));
    set->lacks_stand_ins[role] = is_full;
    return !is_full;
}

static kl_code find_vacancy(kl_process_set *set, kl_role role, kl_job_process **out, kl_error *err) {
    const kl_supervision *plan = set->plan;
    uint32_t number = 1;
    for (size_t i = 0; i < set->processes.count; i++) {
        *out = set->processes.at[i];
        if ((*out)->role == role && !(*out)->child.running && !(*out)->released && !(*out)->abandoned)
            return KL_OK;
        number += (*out)->role == role;
    }
    *out = calloc(1, sizeof **out);
    if (!*out || !kl_list_push(&set->processes, *out)) {
        free(*out);
        return kl_fail_memory(err);
    }
    (*out)->role = role;
    kl_path label = kl_path_of("worker %u", number),
            log = kl_path_of("%s/logs/%s-%u.log", kl_job_local_folder(plan->storage->url.text).text,
                             kl_role_name(role), number);
    bool labelled = role == KL_WORKER && !plan->own_workers;
    return kl_child_init(&(*out)->child, labelled ? label.text : "",
                         labelled || role == KL_MASTER ? log.text : NULL, plan->line, plan->context, err);
}

/* Matches the role's active processes with the hosts that `count` of them should be on. *vacant is then the
 * first host that lacks its process, and *stray the last process that is not needed where it is. Either may
 * be NULL. Returns false if memory runs out. */
static bool match_hosts(const kl_process_set *set, kl_role role, size_t count, kl_agent_connection **vacant,
                        kl_job_process **stray) {
    kl_assigned_hosts hosts = {0};
    bool fits = kl_host_pool_assign(&set->host_pool, role, count, &hosts);
    *stray = NULL;
    for (size_t i = 0; fits && i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (!is_active(set, proc, role)) continue;
        size_t s = 0;
        while (s < hosts.count && hosts.at[s] != proc->host) s++;
        if (s < hosts.count)
            kl_list_remove(&hosts, s);
        else
            *stray = proc;
    }
    *vacant = hosts.count ? hosts.at[0] : NULL;
    free(hosts.at);
    return fits;
}

static kl_code start_here(kl_process_set *set, kl_job_process *proc, kl_error *err) {
    kl_strings argv = {0};
    bool fits = kl_argv_extend(&argv, &set->plan->argv[proc->role]);
    if (set->host_pool.count) fits &= kl_argv_add(&argv, "--listen=%s", set->host_pool.address.host);
    kl_code rc = fits ? kl_child_start(&proc->child, argv.at, &set->plan->environment, &set->watchdog, err)
                      : kl_fail_memory(err);
    proc->pid = (uint32_t)proc->child.pid;
    kl_strings_free(&argv);
    return rc;
}

kl_code kl_process_set_start(kl_process_set *set, kl_role role, kl_error *err) {
    kl_agent_connection *host = NULL;
    kl_job_process *proc;
    if (set->host_pool.count && role != KL_MASTER) {
        if (!match_hosts(set, role, count_filled(set, role) + 1, &host, &proc)) return kl_fail_memory(err);
        if (!host) return KL_OK;
    }
    if (find_vacancy(set, role, &proc, err)) return kl_error_code(err);
    *proc = (kl_job_process){.child = proc->child,
                             .role = role,
                             .host = host,
                             .is_last_worker = set->job_is_done,
                             .started_ms = kl_now_ms(),
                             .oom_kills = count_oom_kills()};
    proc->child.finished = false;
    if (set->unfilled[role])
        set->unfilled[role]--;
    else
        set->restarts[role]++;
    proc->child.launch = kl_random_id();
    if (!host) return start_here(set, proc, err);
    proc->child.running = true;
    tell_host(proc, KL_AGENT_MESSAGE_START, role);
    return KL_OK;
}

kl_code kl_process_set_fill(kl_process_set *set, kl_error *err) {
    static const kl_role order[] = {KL_MASTER, KL_PSERVER, KL_WORKER};
    for (size_t r = 0; r < KL_COUNT(order); r++)
        for (size_t filled = count_filled(set, order[r]);
             filled < set->wanted[order[r]] && may_start_another(set, order[r]); filled++)
            if (kl_process_set_start(set, order[r], err)) return err->code;
    return KL_OK;
}

static void inspect(kl_process_set *set, uint64_t now_ms) {
    if (now_ms < set->inspected_ms + INSPECT_MS) return;
    set->inspected_ms = now_ms;
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (!kl_job_process_stop_signal(proc))
            proc->frozen_ms = 0;
        else if (!proc->frozen_ms)
            proc->frozen_ms = now_ms;
        if (proc->drained_ms && now_ms - proc->drained_ms > GRACE_MS)
            kl_job_process_signal(proc, SIGKILL, true);
    }
}

/* Only the process is signalled, and not its group, since a worker should end its own children. */
static void drain(kl_job_process *proc, uint64_t now_ms) {
    proc->leaving = true;
    proc->drained_ms = now_ms;
    kl_job_process_signal(proc, SIGTERM, false);
}

/* A pid alone may repeat between hosts, and under a wrapper it is not that of our child. */
static kl_job_process *find_process(const kl_process_set *set, const json_t *process) {
    int64_t pid = kl_json_get_integer(process, "pid");
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (proc->child.running && proc->child.launch == kl_json_get_id(process, "launch")) return proc;
        if (!proc->child.running || proc->pid != pid) continue;
        kl_host_name host = proc->host ? proc->host->name : kl_this_host();
        if (!strcmp(kl_json_get_text(process, "host"), host.text)) return proc;
    }
    return NULL;
}

/* Only the master knows which servers it has emptied and which masters are standbys, so the status decides
 * which surplus process may go. */
static void follow_process(kl_process_set *set, const json_t *process, bool moving, uint64_t now_ms) {
    kl_job_process *proc = find_process(set, process);
    if (!proc) return;
    proc->joined = true;
    if (proc->role == KL_WORKER && proc->child.launch == kl_json_get_id(process, "launch")) {
        set->workers_know_launch = true;
        /* The master gives a hung worker's evaluation to no other worker until it is gone. */
        if (json_is_true(json_object_get(process, "hung"))) kl_job_process_signal(proc, SIGKILL, true);
    }
    proc->leaving |= json_is_true(json_object_get(process, "leaving"));
    bool spare = proc->role == KL_PSERVER ? !moving && !kl_json_get_integer(process, "partitions")
                                          : !strcmp(kl_json_get_text(process, "role"), "standby");
    if (spare && is_active(set, proc, proc->role) && count_filled(set, proc->role) > set->wanted[proc->role])
        drain(proc, now_ms);
}

/* Drains a process that is on the wrong host, so that its replacement starts on the host that lacks one. It
 * moves one at a time, and only while every process has joined and no partitions are moving. */
static void move_stray(kl_process_set *set, const json_t *status, uint64_t now_ms) {
    size_t running = 0;
    for (size_t i = 0; i < set->processes.count; i++) {
        const kl_job_process *proc = set->processes.at[i];
        if (proc->child.running && proc->leaving) return;
        running += proc->child.running;
    }
    if (json_array_size(json_object_get(status, "processes")) < running ||
        json_is_true(json_object_get(status, "moving")))
        return;
    for (kl_role role = KL_WORKER; role < KL_MASTER; role++) {
        kl_agent_connection *vacant;
        kl_job_process *stray;
        if (!match_hosts(set, role, set->wanted[role], &vacant, &stray) || !vacant || !stray) continue;
        kl_logf(&set->plan->log, "moving a %s%s to %s", kl_role_name(role), kl_job_process_place(stray).text,
                vacant->host->address.host);
        drain(stray, now_ms);
        return;
    }
}

void kl_process_set_follow(kl_process_set *set, const json_t *status, uint64_t now_ms) {
    const json_t *size = json_object_get(status, "size"), *process;
    if (size) want(set, KL_PSERVER, (uint32_t)kl_json_get_integer(size, "servers"));
    if (size && set->plan->counts[KL_WORKER])
        want(set, KL_WORKER, (uint32_t)kl_json_get_integer(size, "workers"));
    inspect(set, now_ms);
    size_t index;
    json_array_foreach(json_object_get(status, "processes"), index, process)
        follow_process(set, process, json_is_true(json_object_get(status, "moving")), now_ms);
    kl_agent_connection *vacant;
    for (kl_job_process *stray;
         set->host_pool.count && count_filled(set, KL_WORKER) > set->wanted[KL_WORKER] &&
         match_hosts(set, KL_WORKER, set->wanted[KL_WORKER], &vacant, &stray) && stray;)
        drain(stray, now_ms);
    for (size_t i = set->processes.count, filled = count_filled(set, KL_WORKER);
         i-- && filled > set->wanted[KL_WORKER];) {
        if (!is_active(set, set->processes.at[i], KL_WORKER)) continue;
        drain(set->processes.at[i], now_ms);
        filled--;
    }
    if (set->host_pool.count) move_stray(set, status, now_ms);
}
