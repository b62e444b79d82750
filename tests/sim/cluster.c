#include "sim/cluster.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "master/view.h"
#include "proto/rule_switches.h"
#include "sim/script.h"

enum { JOB_ID = 7, TIMEOUT_MS = 1000, STORE_US = 3000, COMPUTE_US = 3000, SUPERVISE_US = 15000 };

void sim_cluster_fail(sim_cluster *cluster, sim_failure failure, const char *fmt, ...) {
    if (cluster->failure || !failure) return;
    cluster->failure = failure;
    int length = snprintf(cluster->problem, sizeof cluster->problem, "%s: ", sim_failure_text(failure));
    va_list args;
    va_start(args, fmt);
    vsnprintf(cluster->problem + length, sizeof cluster->problem - (size_t)length, fmt, args);
    va_end(args);
}

static bool is_done(sim_cluster *cluster) { return kl_job_dir_is_done(&cluster->world.store.storage); }

static void end(sim_process *process) {
    if (!process->node->machine) return;
    sim_node_kill(process->node);
    kl_master_close(process->master);
    kl_pserver_free(process->server);
    kl_worker_close(process->worker);
    kl_spec_free(process->model.spec);
}

void sim_kill(sim_process *process) {
    end(process);
    if (process->host_worker) end(process->host_worker);
}

static void start_server(sim_cluster *cluster, sim_process *host_worker);

static void hear_of(sim_world *world, sim_node *node, void *subject) {
    (void)world;
    const sim_process *member = node->owner;
    const kl_leader *leader = subject;
    if (member->cut_off_from_store) return;
    if (leader->id && member->server) kl_pserver_follow(member->server, leader);
    if (leader->id && member->worker) kl_worker_follow(member->worker, leader);
}

static void tell_of_leader(sim_process *member) {
    sim_world *world = &member->cluster->world;
    sim_schedule(world, sim_delay(world, STORE_US), member->node, hear_of, &member->cluster->leader);
}

static void mislead(sim_world *world, sim_node *node, void *subject) {
    hear_of(world, node, subject);
    tell_of_leader(node->owner);
}

void sim_mislead(sim_process *member) {
    sim_schedule(&member->cluster->world, 0, member->node, mislead, &member->cluster->former_leader);
}

/* This stands in for the thread of store/leader_watch.h, so it goes on while a worker computes. */
static void heartbeat(sim_world *world, sim_node *unused, void *subject) {
    sim_process *member = subject;
    if (!member->node->machine) return;
    sim_schedule(world, KL_HEARTBEAT_US, unused, heartbeat, member);
    if (world->now_us < member->frozen_until_us) return;
    if (member->link->welcomed)
        kl_link_send(member->link, &(kl_message){.type = KL_HEARTBEAT});
    else if (is_done(member->cluster))
        kl_link_end(member->link, NULL);
}

/* Returns true if the member has left. */
static bool leave_if_ended(sim_process *member) {
    if (!member->link->ended) return false;
    const kl_error *outcome = &member->link->outcome;
    bool expected = member->worker ? outcome->code == KL_ECONFLICT && member->model.recipe.is_impostor
                                   : outcome->code == KL_EUNAVAILABLE;
    expected |= outcome->code == KL_EDRAINED && member->link->hello.leaving;
    expected |= outcome->code == KL_EFAILED && member->model.is_faulty;
    if (!outcome->code && !is_done(member->cluster))
        sim_cluster_fail(member->cluster, SIM_RELEASED_EARLY, "a %s has left", kl_role_name(member->role));
    if (outcome->code && !expected)
        sim_cluster_fail(member->cluster, SIM_PROCESS_FAILED, "a %s: %s", kl_role_name(member->role),
                         outcome->text);
    sim_process *host_worker = member->host_worker;
    if (host_worker && member->server && outcome->code == KL_EUNAVAILABLE)
        host_worker->host_worker = NULL; /* The worker may then start another server. */
    if (host_worker && member->worker && outcome->code == KL_EDRAINED) sim_drain(host_worker);
    (member->server || outcome->code == KL_EDRAINED ? end : sim_kill)(member);
    return true;
}

static void after_server_event(sim_node *node) { leave_if_ended(node->owner); }

static void finish_task(sim_world *world, sim_node *node, void *subject) {
    (void)subject;
    sim_process *p = node->owner;
    sim_script_finish(&p->model, p->worker, &p->task, &world->rng);
    p->doing = SIM_WAITING;
}

static bool is_hunted(sim_cluster *cluster, const kl_task *task) {
    if (task->kind != KL_TASK_TRAIN || (!cluster->hunt.kills && !cluster->hunt.is_poison)) return false;
    if (!cluster->hunt.step) cluster->hunt.step = task->step, cluster->hunt.slot = task->slot;
    bool hunted = task->step == cluster->hunt.step && task->slot == cluster->hunt.slot;
    if (hunted) cluster->hunt.last_kill_us = cluster->world.now_us;
    if (hunted && !cluster->hunt.is_poison) cluster->hunt.kills--;
    return hunted;
}

/* This stands in for client/client.c and a training loop. */
static void after_worker_event(sim_node *node) {
    sim_process *p = node->owner;
    sim_world *world = node->world;
    if (kl_worker_is_to_host(p->worker) && !p->host_worker) start_server(p->cluster, p);
    if (p->doing == SIM_WAITING && kl_worker_poll(p->worker, &p->task)) {
        sim_cluster_fail(p->cluster, sim_script_begin(&p->model, p->worker, &p->task), "at step %llu",
                         (unsigned long long)p->task.step);
        p->doing = SIM_LOOKING_UP;
        if (is_hunted(p->cluster, &p->task)) {
            sim_kill(p);
            return;
        }
    }
    if (leave_if_ended(p) || p->doing != SIM_LOOKING_UP || !kl_worker_looked_up(p->worker, p->model.rows))
        return;
    uint64_t took_us = sim_delay(world, COMPUTE_US) + (uint64_t)p->slowness * COMPUTE_US;
    if (p->cluster->storm.kills) took_us += p->cluster->storm.period_us;
    p->doing = SIM_COMPUTING;
    node->held_until_us = world->now_us + took_us;
    sim_schedule(world, took_us, node, finish_task, NULL);
}

static void on_sent_to_worker(sim_node *node, const kl_message *message) {
    sim_process *p = node->owner;
    sim_cluster *cluster = p->cluster;
    if (message->type == KL_REPLY && message->reply.verdict == KL_FULL)
        cluster->staging_full_us = cluster->world.now_us;
    bool runs_call = message->type == KL_PROGRESS && message->progress.runs_call;
    uint32_t bit = runs_call ? SIM_HANG_IN_CALL : message->type == KL_LEASE ? 1U << message->lease.work : 0;
    if (p->hangs || !(cluster->hangs_on & bit)) return;
    cluster->hangs_on &= ~bit;
    p->hangs = true;
    node->held_until_us = UINT64_MAX / 2;
    sim_trace(node->world, "%s hangs", node->address);
}

static void judge_failed_job(const sim_process *p, const kl_error *err) {
    sim_cluster *cluster = p->cluster;
    json_t *status = kl_master_status(p->master);
    const json_t *named = json_object_get(status, "poison");
    if (named && cluster->hunt.is_poison &&
        (uint64_t)kl_json_get_integer(named, "step") == cluster->hunt.step &&
        kl_json_get_integer(named, "slot") == cluster->hunt.slot)
        cluster->poison_named = true;
    else
        sim_cluster_fail(cluster, named ? SIM_SLOT_BLAMED : SIM_JOB_FAILED, "%s", err->text);
    json_decref(status);
}

/* This checks the invariants, and then stands in for master/process.c. */
static void after_master_event(sim_node *node) {
    sim_process *p = node->owner;
    kl_master_end end = *kl_master_outcome(p->master);
    int broken = sim_broken_invariant(p->master, &p->history);
    if (broken) sim_cluster_fail(p->cluster, SIM_BROKEN_INVARIANT, "number %d in src/master/*.h", broken);
    if (kl_master_inspect(p->master).updaters->disagreements && !p->cluster->has_faulty_worker)
        sim_cluster_fail(p->cluster, SIM_FORKED, "the workers' copies differ");
    if (end.fate == KL_MASTER_WORKING) return;
    p->fate = end.fate;
    if (end.fate == KL_MASTER_FAILED) judge_failed_job(p, &end.err);
    sim_trace(node->world, "%s: ends with fate %d", node->address, end.fate);
    if (end.fate == KL_MASTER_DONE && !is_done(p->cluster))
        sim_cluster_fail(p->cluster, SIM_RELEASED_EARLY, "the master has ended");
    sim_kill(p);
    if (end.fate == KL_MASTER_SUPERSEDED && p->cluster->leading == p && !is_done(p->cluster))
        sim_start_master(p->cluster, end.term_seen);
}

static sim_process *new_process(sim_cluster *cluster, kl_role role, void (*after_event)(sim_node *)) {
    sim_process *p = sim_allocate(sizeof *p);
    p->cluster = cluster;
    p->role = role;
    p->node = sim_node_new(&cluster->world, after_event, p);
    snprintf(p->host, sizeof p->host, "h%u", (unsigned)sim_below(&cluster->world, 3));
    sim_push(&cluster->processes, p);
    sim_trace(&cluster->world, "%s starts as a %s", p->node->address, kl_role_name(role));
    return p;
}

void sim_start_master(sim_cluster *cluster, uint32_t least_term) {
    sim_world *world = &cluster->world;
    sim_process *p = new_process(cluster, KL_MASTER, after_master_event);
    kl_error err;
    uint32_t in_folder;
    if (kl_master_last_term(&world->store.storage, &in_folder, &err)) abort();
    cluster->last_term = KL_MAX(cluster->last_term, KL_MAX(in_folder, least_term)) + 1;
    cluster->former_leader = cluster->leader;
    cluster->leader = (kl_leader){p->node->index + 1, JOB_ID,
                                  kl_obeys(&p->node->io, KL_RULE_TERM) ? cluster->last_term : 1, ""};
    cluster->leading = p;
    snprintf(cluster->leader.address, sizeof cluster->leader.address, "%s", p->node->address);
    kl_master_config config = {cluster->leader,
                               SIM_FOLDER,
                               p->host,
                               p->node->index,
                               true,
                               {.servers = cluster->servers,
                                .pins_servers = cluster->servers % 2 == 0,
                                .strategy.kind = cluster->strategy,
                                .replicas = cluster->replicas,
                                .verify = cluster->verify,
                                .timeout_ms = TIMEOUT_MS,
                                .checkpoint_ms = cluster->checkpoint_ms}};
    if (kl_master_open(&p->node->io, &world->store.storage, &config, &p->master, &err)) {
        sim_cluster_fail(cluster, SIM_PROCESS_FAILED, "a master could not start: %s", err.text);
        return;
    }
    p->node->machine = kl_master_machine(p->master);
    for (size_t i = 0; i < cluster->processes.count; i++)
        if (cluster->processes.at[i]->link) tell_of_leader(cluster->processes.at[i]);
}

static kl_hello hello_of(const sim_process *p) {
    uint32_t index = p->node->index;
    return (kl_hello){
        .id = index + 1, .launch = index + 1, .pid = index, .host = p->host, .address = p->node->address};
}

static void start_member(sim_process *p, kl_machine *machine, kl_link *link) {
    p->node->machine = machine;
    p->link = link;
    tell_of_leader(p);
    sim_schedule(&p->cluster->world, KL_HEARTBEAT_US, NULL, heartbeat, p);
}

static void start_server(sim_cluster *cluster, sim_process *host_worker) {
    sim_process *p = new_process(cluster, KL_PSERVER, after_server_event);
    kl_pserver_config config = {.hello = hello_of(p)};
    config.staging_bytes = cluster->staging_bytes;
    config.batch_bytes = 64 + sim_below(&cluster->world, 2048);
    config.parent_storage = cluster->parent_storage;
    if (host_worker) {
        config.hello.host_worker = host_worker->link->hello.id;
        config.hello.host = host_worker->host;
        p->host_worker = host_worker;
        host_worker->host_worker = p;
    }
    p->server = kl_pserver_new(&p->node->io, &config);
    start_member(p, kl_pserver_machine(p->server), kl_pserver_link(p->server));
}

void sim_start_worker(sim_cluster *cluster, bool is_impostor) {
    sim_process *p = new_process(cluster, KL_WORKER, after_worker_event);
    p->node->on_sent_to = on_sent_to_worker;
    sim_recipe recipe = cluster->recipe;
    recipe.is_impostor = is_impostor;
    sim_model_init(&p->model, &recipe, &cluster->world.rng);
    kl_hello hello = hello_of(p);
    kl_error err;
    if (kl_worker_open(&p->node->io, p->model.spec, &hello, &p->worker, &err)) abort();
    sim_script_open(&p->model, p->worker);
    start_member(p, kl_worker_machine(p->worker), kl_worker_link(p->worker));
}

static void drain(sim_world *world, sim_node *node, void *subject) {
    (void)world, (void)node;
    sim_process *p = subject;
    if (p->master) kl_master_hand_over(p->master);
    if (p->host_worker && p->server && p->host_worker->node->machine) {
        sim_drain(p->host_worker); /* A signal reaches the whole process. */
        return;
    }
    if (p->server) kl_pserver_drain(p->server);
    if (p->worker) kl_link_leave(p->link, 0);
}

void sim_drain(sim_process *process) {
    sim_schedule(&process->cluster->world, 0, process->node, drain, process);
}

/* A worker that hangs is not counted, so that the job always has another to give its work to. */
static bool is_staying(const sim_process *p, kl_role role) {
    return p->role == role && p->node->machine && !p->hangs && !p->link->hello.leaving &&
           !p->link->hello.host_worker;
}

static uint32_t count_alive(const sim_cluster *cluster, kl_role role) {
    uint32_t count = 0;
    for (size_t i = 0; i < cluster->processes.count; i++) count += is_staying(cluster->processes.at[i], role);
    return count;
}

static void scale(sim_world *world, sim_node *node, void *subject) {
    (void)world, (void)node;
    const sim_process *p = subject;
    kl_master_scale(p->master, (kl_size){p->cluster->workers, p->cluster->servers});
}

void sim_resize(sim_cluster *cluster, uint32_t workers, uint32_t servers) {
    cluster->workers = workers;
    cluster->servers = servers;
    sim_schedule(&cluster->world, 0, cluster->leading->node, scale, cluster->leading);
    uint32_t kept[2] = {0};
    for (size_t i = 0; i < cluster->processes.count; i++) {
        sim_process *p = cluster->processes.at[i];
        if (p->link && is_staying(p, p->role) && ++kept[p->role] > (p->worker ? workers : servers))
            sim_drain(p);
    }
}

static void end_hung_workers(const sim_cluster *cluster) {
    if (!cluster->leading || !cluster->leading->node->machine) return;
    const kl_members *members = &kl_master_inspect(cluster->leading->master).ctx->members;
    for (size_t i = 0; i < cluster->processes.count; i++) {
        sim_process *p = cluster->processes.at[i];
        const kl_member *member = p->hangs ? kl_members_find(members, hello_of(p).id) : NULL;
        if (member && member->hung_us) sim_kill(p);
    }
}

/* The supervisor starts one missing process at a time, in any order and after any delay. */
static void supervise(sim_world *world, sim_node *unused, void *subject) {
    sim_cluster *cluster = subject;
    sim_schedule(world, sim_delay(world, SUPERVISE_US), unused, supervise, cluster);
    uint64_t role = sim_below(world, 3);
    if (is_done(cluster)) return;
    end_hung_workers(cluster);
    if (role == KL_MASTER && (!cluster->leading || !cluster->leading->node->machine))
        sim_start_master(cluster, 0);
    if (role == KL_PSERVER && count_alive(cluster, KL_PSERVER) < cluster->servers)
        start_server(cluster, NULL);
    if (role == KL_WORKER && count_alive(cluster, KL_WORKER) < cluster->workers)
        sim_start_worker(cluster, false);
}

void sim_cluster_init(sim_cluster *cluster, uint64_t seed) {
    *cluster = (sim_cluster){.workers = 1, .servers = 1, .staging_bytes = UINT32_MAX};
    sim_world_init(&cluster->world, seed, SIM_FOLDER);
    sim_schedule(&cluster->world, 0, NULL, supervise, cluster);
}

void sim_cluster_free(sim_cluster *cluster) {
    for (size_t i = 0; i < cluster->processes.count; i++) end(cluster->processes.at[i]);
    for (size_t i = 0; i < cluster->processes.count; i++) free(cluster->processes.at[i]);
    free(cluster->processes.at);
    sim_world_free(&cluster->world);
}

bool sim_cluster_is_over(sim_cluster *cluster) {
    if (cluster->failure || cluster->poison_named) return true;
    for (size_t i = cluster->processes.count; i--;) {
        const sim_process *p = cluster->processes.at[i];
        if (p->link && p->node->machine && !p->hangs) return false;
    }
    return is_done(cluster);
}
