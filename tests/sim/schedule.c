#include "sim/schedule.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "job/job_dir.h"
#include "job/sampler.h"
#include "sim/parent.h"

enum { MOST_WORKERS = 5, MOST_SERVERS = 5, MOST_REPLICAS = 3, MOST_FAULTS = 14, WEDGED_US = 120000000 };

static bool is_alive(const sim_process *p) { return p && p->node->machine; }

static sim_process *pick(sim_cluster *cluster) {
    kl_role role = (kl_role)sim_below(&cluster->world, 3);
    sim_process *chosen = NULL;
    for (size_t i = 0, seen = 0; i < cluster->processes.count; i++) {
        sim_process *p = cluster->processes.at[i];
        if (is_alive(p) && p->role == role && !sim_below(&cluster->world, ++seen)) chosen = p;
    }
    return chosen;
}

/* Draws a duration, from a moment to many timeouts. */
static uint64_t some_time(sim_world *world) {
    uint64_t longest_us = (uint64_t[]){5000, 200000, 2000000, 8000000}[sim_below(world, 4)];
    return world->now_us + sim_below(world, longest_us);
}

/* Each fault is given a live process `p`, and returns whether it took effect. */

static bool kill_one(sim_cluster *cluster, sim_process *p) {
    (void)cluster;
    sim_kill(p);
    return true;
}

static bool vanish(sim_cluster *cluster, sim_process *p) {
    p->node->vanished = true;
    return kill_one(cluster, p);
}

static bool kill_two(sim_cluster *cluster, sim_process *p) {
    sim_kill(p);
    p = pick(cluster);
    return p && kill_one(cluster, p);
}

static bool lose_power(sim_cluster *cluster, sim_process *p) {
    (void)p;
    for (size_t i = 0; i < cluster->processes.count; i++) sim_kill(cluster->processes.at[i]);
    sim_storage_lose_power(&cluster->world.store);
    if (sim_below(&cluster->world, 2)) cluster->last_term = 0;
    return true;
}

static bool freeze(sim_cluster *cluster, sim_process *p) {
    uint64_t until_us = some_time(&cluster->world);
    p->node->held_until_us = KL_MAX(p->node->held_until_us, until_us);
    p->frozen_until_us = KL_MAX(p->frozen_until_us, until_us);
    return true;
}

static bool reset_connection(sim_cluster *cluster, sim_process *p) {
    sim_end *chosen = NULL;
    for (size_t i = 0, seen = 0; i < cluster->world.ends.count; i++) {
        sim_end *end = cluster->world.ends.at[i];
        if (end->node == p->node && end->open && end->peer && !sim_below(&cluster->world, ++seen))
            chosen = end;
    }
    if (chosen) sim_reset(&cluster->world, chosen);
    return chosen;
}

/* Cuts the process off in one direction or both, from one other process or from all. */
static bool partition(sim_cluster *cluster, sim_process *p) {
    const sim_process *other = pick(cluster);
    sim_node *far = other && other != p ? other->node : NULL;
    uint64_t until_us = some_time(&cluster->world), ways = 1 + sim_below(&cluster->world, 3);
    if (ways & 1) sim_push(&cluster->world.cuts, (sim_cut){p->node, far, until_us});
    if (ways & 2) sim_push(&cluster->world.cuts, (sim_cut){far, p->node, until_us});
    return true;
}

/* The old master lives on, and never hears from the store that it has a successor. */
static bool second_master(sim_cluster *cluster, sim_process *p) {
    (void)p;
    if (!is_alive(cluster->leading)) return false;
    if (sim_below(&cluster->world, 2)) freeze(cluster, cluster->leading);
    if (!sim_below(&cluster->world, 4)) cluster->last_term = 0; /* The store was wiped. */
    sim_start_master(cluster, 0);
    return true;
}

static bool stale_news(sim_cluster *cluster, sim_process *p) {
    if (p->link && cluster->former_leader.id) sim_mislead(p);
    return p->link && cluster->former_leader.id;
}

static void tell_to_stop(sim_world *world, sim_node *node, void *subject) {
    (void)world, (void)node;
    kl_master_stop(subject);
}

/* Verifying needs three workers to outvote one that is wrong. */
static uint32_t some_workers(sim_cluster *cluster) {
    uint32_t count = 1 + (uint32_t)sim_below(&cluster->world, MOST_WORKERS);
    return KL_MAX(count, cluster->verify > 0 ? 3 : 1);
}

static uint32_t some_servers(sim_cluster *cluster) {
    return 1 + (uint32_t)sim_below(&cluster->world, MOST_SERVERS);
}

static bool resize(sim_cluster *cluster, sim_process *p) {
    (void)p;
    if (!is_alive(cluster->leading)) return false;
    uint32_t workers = some_workers(cluster);
    sim_resize(cluster, workers, some_servers(cluster));
    return true;
}

static bool drain(sim_cluster *cluster, sim_process *p) {
    (void)cluster;
    sim_drain(p);
    return true;
}

static bool slow_down(sim_cluster *cluster, sim_process *p) {
    if (p->worker) p->slowness = (uint32_t)sim_below(&cluster->world, 12);
    return p->worker;
}

static bool break_hardware(sim_cluster *cluster, sim_process *p) {
    if (!p->worker || cluster->verify < 1 || cluster->has_faulty_worker) return false;
    cluster->has_faulty_worker = p->model.is_faulty = true;
    return true;
}

static bool stop_and_resize(sim_cluster *cluster, sim_process *p) {
    (void)p;
    if (!is_alive(cluster->leading)) return false;
    cluster->workers = some_workers(cluster);
    cluster->servers = some_servers(cluster);
    cluster->strategy = (kl_strategy_kind)sim_below(&cluster->world, KL_STRATEGY_KINDS);
    cluster->replicas = 1 + (uint32_t)sim_below(&cluster->world, MOST_REPLICAS);
    sim_schedule(&cluster->world, 0, cluster->leading->node, tell_to_stop, cluster->leading->master);
    return true;
}

static void free_the_disk(sim_world *world, sim_node *unused, void *subject) {
    (void)unused, (void)subject;
    world->store.checkpoints_full = false;
}

static bool fill_the_disk(sim_cluster *cluster, sim_process *p) {
    (void)p;
    sim_world *world = &cluster->world;
    world->store.checkpoints_full = true;
    sim_schedule(world, some_time(world) - world->now_us, NULL, free_the_disk, NULL);
    return true;
}

/* Flips a bit in the newest checkpoint, or in the best one that it names, if an earlier one does without that
 * file. */
static bool damage_file(sim_cluster *cluster, const kl_catalog *catalog) {
    kl_storage *storage = &cluster->world.store.storage;
    kl_manifest newest, earlier = {0};
    kl_strings damaged = {0};
    kl_error err;
    if (kl_catalog_newest(storage, catalog, "", &newest, &damaged, &err)) abort();
    kl_manifest best = {0};
    if (newest.files.count && catalog->spec->job.monitor && !cluster->recipe.has_nonces &&
        !kl_catalog_best(storage, catalog, &newest, &best, &err)) {
        kl_manifest_free(&newest);
        newest = best;
    } else {
        kl_manifest_free(&best);
    }
    bool safe = newest.files.count &&
                !kl_catalog_newest(storage, catalog, newest.name.text, &earlier, &damaged, &err) &&
                earlier.files.count;
    const char *name = safe ? newest.files.at[sim_below(&cluster->world, newest.files.count)].name.text : "";
    sim_object *file = safe && !kl_manifest_uses(&earlier, name)
                           ? sim_storage_find(&cluster->world.store, kl_checkpoint_key(name).text)
                           : NULL;
    if (file) file->bytes.data[sim_below(&cluster->world, file->bytes.size)] ^= 16;
    kl_manifest_free(&newest);
    kl_manifest_free(&earlier);
    kl_strings_free(&damaged);
    return file;
}

static bool damage_checkpoint(sim_cluster *cluster, sim_process *p) {
    if (!p->worker || p->model.recipe.is_impostor || cluster->has_damage) return false;
    cluster->has_damage = damage_file(cluster, &(kl_catalog){cluster->leader.job_id, p->model.spec});
    return cluster->has_damage;
}

static bool send_impostor(sim_cluster *cluster, sim_process *p) {
    (void)p;
    const sim_object *spec = sim_storage_find(&cluster->world.store, KL_SPEC_FILE);
    if (spec && spec->is_durable) sim_start_worker(cluster, true);
    return spec && spec->is_durable;
}

/* A job gets this fault only once, because twice as many kills on one slot could not be told from poison. */
static bool has_hunt(const sim_cluster *cluster) {
    return cluster->hunt.kills || cluster->hunt.is_poison || cluster->hunt.step;
}

static bool preempt_a_slot(sim_cluster *cluster, sim_process *p) {
    (void)p;
    if (has_hunt(cluster)) return false;
    cluster->hunt.kills = 5;
    return true;
}

/* This is kept rare, because it leaves no model to check. */
static bool poison_a_slot(sim_cluster *cluster, sim_process *p) {
    if (!p->worker || has_hunt(cluster)) return false;
    cluster->hunt.is_poison = true;
    return true;
}

/* Kills every worker, or just one. That is one that computes if there is one, which looks most like poison.
 */
static void strike_in_storm(sim_world *world, sim_node *unused, void *subject) {
    sim_cluster *cluster = subject;
    sim_process *victim = NULL;
    for (size_t i = 0; i < cluster->processes.count; i++) {
        sim_process *p = cluster->processes.at[i];
        if (!is_alive(p) || !p->worker) continue;
        if (cluster->storm.takes_all)
            sim_kill(p);
        else if (!victim || (victim->doing == SIM_WAITING && p->doing != SIM_WAITING))
            victim = p;
    }
    if (victim) sim_kill(victim);
    if (--cluster->storm.kills)
        sim_schedule(world, cluster->storm.period_us, unused, strike_in_storm, cluster);
}

static bool start_storm(sim_cluster *cluster, sim_process *p) {
    sim_world *world = &cluster->world;
    if (!p->worker || cluster->storm.kills) return false;
    cluster->storm.kills = 12 + (uint32_t)sim_below(world, 20);
    cluster->storm.period_us = 50000 + sim_below(world, 500000);
    cluster->storm.takes_all = sim_below(world, 2);
    sim_schedule(world, 0, NULL, strike_in_storm, cluster);
    return true;
}

static bool hang_a_worker(sim_cluster *cluster, sim_process *p) {
    (void)p;
    cluster->hangs_on |=
        1U << sim_below(&cluster->world,
                        cluster->recipe.job.worker_updates ? KL_WORK_KINDS + 1 : KL_SNAPSHOT);
    return true;
}

static bool add_worker(sim_cluster *cluster, sim_process *p) {
    (void)p;
    sim_start_worker(cluster, false);
    return true;
}

static const struct {
    const char *name;
    uint32_t weight;
    bool (*strike)(sim_cluster *, sim_process *);
} faults[SIM_FAULT_KINDS] = {
    {"kill", 12, kill_one},
    {"double kill", 3, kill_two},
    {"lost machine", 3, vanish},
    {"power loss", 1, lose_power},
    {"freeze", 5, freeze},
    {"reset", 5, reset_connection},
    {"partition", 4, partition},
    {"second master", 5, second_master},
    {"stale news", 3, stale_news},
    {"stop and resize", 2, stop_and_resize},
    {"full disk", 1, fill_the_disk},
    {"damage", 4, damage_checkpoint},
    {"impostor", 1, send_impostor},
    {"preempted slot", 1, preempt_a_slot},
    {"new worker", 1, add_worker},
    {"resize", 6, resize},
    {"drain", 6, drain},
    {"slow worker", 2, slow_down},
    {"faulty worker", 8, break_hardware},
    {"hung worker", 3, hang_a_worker},
    {"poison slot", 1, poison_a_slot},
    {"preemption storm", 2, start_storm},
};

const char *sim_fault_name(int kind) { return faults[kind].name; }

static bool is_dead(const sim_process *p) { return !is_alive(p); }
static bool is_hung(const sim_process *p) { return p->hangs; }

/* Whether a master's status lists a process for which `test` holds. */
static bool lists(const sim_cluster *cluster, const json_t *status, bool (*test)(const sim_process *)) {
    const json_t *process;
    size_t i;
    json_array_foreach(json_object_get(status, "processes"), i, process) {
        if (test(cluster->world.nodes.at[kl_json_get_integer(process, "pid")]->owner)) return true;
    }
    return false;
}

static bool has_spare_copies(const sim_cluster *cluster) {
    json_t *status = is_alive(cluster->leading) ? kl_master_status(cluster->leading->master) : NULL;
    bool spare = kl_json_get_integer(status, "replicas") > 1 &&
                 json_is_false(json_object_get(status, "moving")) && !lists(cluster, status, is_dead);
    json_decref(status);
    return spare;
}

/* If the workers run the update, one that is up to date must survive. */
static bool leaves_a_copy(const sim_cluster *cluster, const sim_process *p) {
    if (!cluster->recipe.job.worker_updates || (p->server && !p->host_worker)) return true;
    for (size_t i = 0; i < cluster->processes.count; i++) {
        const sim_process *other = cluster->processes.at[i];
        if (other != p && other != p->host_worker && is_alive(other) && other->worker &&
            !other->link->hello.leaving && other->doing == SIM_COMPUTING &&
            other->task.kind == KL_TASK_TRAIN && kl_worker_updater(other->worker)->log.count == 1)
            return true;
    }
    return false;
}

static bool is_harmless(const sim_cluster *cluster, const sim_process *p, int kind) {
    if (faults[kind].strike == kill_one)
        return ((p->worker && !p->host_worker) || (p->link && has_spare_copies(cluster))) &&
               leaves_a_copy(cluster, p);
    return faults[kind].strike == resize || (faults[kind].strike == drain && p->link);
}

static void cause_fault(sim_cluster *cluster, bool only_harmless, sim_verdict *verdict) {
    sim_process *p = pick(cluster);
    int kind = 0;
    for (int k = 0, total = 0; k < SIM_FAULT_KINDS; k++)
        if (sim_below(&cluster->world, (uint64_t)(total += (int)faults[k].weight)) < faults[k].weight)
            kind = k;
    if (!p || (only_harmless && !is_harmless(cluster, p, kind)) || !faults[kind].strike(cluster, p)) return;
    sim_trace(&cluster->world, "FAULT: %s (%s, a %s)", faults[kind].name, p->node->address,
              kl_role_name(p->role));
    verdict->struck[kind]++;
}

static void fail_as_wedged(sim_cluster *cluster) {
    const sim_world *world = &cluster->world;
    json_t *status = is_alive(cluster->leading) ? kl_master_status(cluster->leading->master) : NULL;
    const char *awaited = json_string_value(json_object_get(status, "waiting_for"));
    sim_failure failure = SIM_WEDGED;
    if (world->now_us - cluster->hunt.last_kill_us < WEDGED_US / 2)
        failure = SIM_ENDLESS_KILLS;
    else if (lists(cluster, status, is_dead))
        failure = SIM_WAITS_FOR_THE_DEAD;
    else if (world->now_us - cluster->staging_full_us < WEDGED_US / 2)
        failure = SIM_STAGING_FULL;
    else if (lists(cluster, status, is_hung))
        failure = SIM_WAITS_FOR_THE_HUNG;
    sim_cluster_fail(cluster, failure, "it waits for %s", awaited ? awaited : "a master");
    json_decref(status);
}

/* Faults are spaced by messages, not by time, so that they land where something is going on, and often on the
 * recovery from the one before. */
static void run_to_the_end(sim_cluster *cluster, uint32_t fault_count, bool only_harmless,
                           sim_verdict *verdict) {
    sim_world *world = &cluster->world;
    const kl_job *job = &cluster->recipe.job;
    uint64_t messages = kl_sampler_steps(job) *
                        (job->async ? job->slots : KL_MIN(job->slots, cluster->workers)) *
                        (2 + 3 * cluster->servers) * (job->worker_updates ? 2 : 1);
    uint64_t usual_gap = 1 + 3 * messages / (fault_count + 1), next = sim_below(world, usual_gap),
             last_fault_us = world->now_us;
    while (!sim_cluster_is_over(cluster)) {
        sim_advance(world);
        sim_parent_delete_if_allowed(cluster);
        verdict->events++;
        if (fault_count && world->deliveries >= next) {
            cause_fault(cluster, only_harmless, verdict);
            fault_count--;
            next = world->deliveries + sim_below(world, sim_below(world, 3) ? usual_gap : 12);
            last_fault_us = world->now_us;
        }
        if (world->now_us - last_fault_us > WEDGED_US) fail_as_wedged(cluster);
    }
    if (cluster->poison_named) return;
    sim_cluster_fail(cluster, sim_model_check(&cluster->recipe, &world->store), "at the job's end");
}

static void compare_with_joined_run(sim_cluster *cluster, sim_verdict *verdict) {
    sim_cluster joined;
    sim_cluster_init(&joined, 0);
    verdict->continued = sim_parent_joined_recipe(&cluster->recipe, &joined.recipe);
    if (verdict->continued) run_to_the_end(&joined, 0, false, &(sim_verdict){0});
    if (verdict->continued &&
        (joined.failure || !sim_models_agree(&joined.world.store, &cluster->world.store)))
        sim_cluster_fail(cluster, SIM_DIFFERENT_MODEL, "that is as long as the job and its parent together");
    sim_cluster_free(&joined);
}

static void compare_with_calm_run(sim_cluster *cluster, const char *batch_schedule) {
    sim_cluster calm;
    sim_cluster_init(&calm, 0);
    calm.recipe = cluster->recipe;
    calm.recipe.job.batch_schedule = batch_schedule;
    if (cluster->parent) sim_parent_give(cluster->parent, &calm);
    run_to_the_end(&calm, 0, false, &(sim_verdict){0});
    const sim_object *want = sim_storage_find(&calm.world.store, KL_MODEL_FILE),
                     *got = sim_storage_find(&cluster->world.store, KL_MODEL_FILE);
    if (calm.failure)
        sim_cluster_fail(cluster, calm.failure, "with no faults, %s", calm.problem);
    else if (want->bytes.size != got->bytes.size ||
             memcmp(want->bytes.data, got->bytes.data, want->bytes.size) != 0)
        sim_cluster_fail(cluster, SIM_DIFFERENT_MODEL, "that has one worker and one server");
    sim_cluster_free(&calm);
}

static void judge(sim_cluster *cluster, sim_verdict *verdict) {
    json_t *result;
    kl_error err;
    kl_storage_get_json(&cluster->world.store.storage, KL_RESULT_FILE, &result, &err);
    const char *batch_schedule = json_string_value(json_object_get(result, "batch_schedule"));
    verdict->grew = batch_schedule && strchr(batch_schedule, ',');
    verdict->stopped_early = json_is_true(json_object_get(result, "stopped_early"));
    if (!cluster->failure && !cluster->poison_named && !cluster->recipe.has_nonces)
        compare_with_calm_run(cluster, batch_schedule);
    if (!cluster->failure && !cluster->poison_named && cluster->parent)
        compare_with_joined_run(cluster, verdict);
    json_decref(result);
    verdict->workers_updated = cluster->recipe.job.worker_updates;
    verdict->convictions = cluster->world.convictions;
    verdict->lost_replies = cluster->world.store.lost_replies;
    verdict->poison_named = cluster->poison_named;
    verdict->failure = cluster->failure;
    memcpy(verdict->problem, cluster->problem, sizeof verdict->problem);
}

sim_verdict sim_run_rest(sim_cluster *cluster) {
    sim_verdict verdict = {0};
    run_to_the_end(cluster, 0, false, &verdict);
    judge(cluster, &verdict);
    return verdict;
}

static sim_verdict run(uint64_t seed, uint32_t broken_rules, bool only_harmless, FILE *trace) {
    sim_verdict verdict = {0};
    sim_cluster cluster;
    sim_world *world = &cluster.world;
    sim_cluster_init(&cluster, kl_mix(seed));
    world->broken_rules = broken_rules;
    world->trace = trace;
    cluster.recipe = sim_recipe_draw(&world->rng);
    if (!cluster.recipe.has_nonces && !cluster.recipe.job.worker_updates)
        cluster.verify = (double[]){0, 0, 0.3, 1}[sim_below(world, 4)];
    cluster.workers = some_workers(&cluster);
    cluster.servers = some_servers(&cluster);
    cluster.strategy = (kl_strategy_kind)sim_below(world, KL_STRATEGY_KINDS);
    cluster.replicas = 1 + (uint32_t)sim_below(world, MOST_REPLICAS);
    cluster.checkpoint_ms = (uint64_t[]){0, 1, 30, 60000}[sim_below(world, 4)];
    if (sim_below(world, 2)) cluster.staging_bytes = 0;
    sim_parent parent;
    if (kl_mix(~seed) % 3 == 0) {
        sim_parent_init(&parent, &cluster.recipe);
        run_to_the_end(&parent.cluster, 0, false, &(sim_verdict){0});
        sim_parent_give(&parent, &cluster);
    }
    run_to_the_end(&cluster, only_harmless ? 3 * MOST_FAULTS : 1 + (uint32_t)sim_below(world, MOST_FAULTS),
                   only_harmless, &verdict);
    if (only_harmless && world->rollbacks) sim_cluster_fail(&cluster, SIM_REPLAYED, "after harmless faults");
    judge(&cluster, &verdict);
    sim_cluster_free(&cluster);
    if (cluster.parent) sim_parent_free(&parent);
    return verdict;
}

sim_verdict sim_run(uint64_t seed, uint32_t broken_rules, FILE *trace) {
    return run(seed, broken_rules, false, trace);
}
sim_verdict sim_run_without_replay(uint64_t seed, uint32_t broken_rules, FILE *trace) {
    return run(seed, broken_rules, true, trace);
}
