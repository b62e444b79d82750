#include "operator/worker_allocation.h"

#include <stdlib.h>

#include "base/util.h"
#include "operator/node_fit.h"
#include "operator/pod_templates.h"
#include "operator/status.h"

typedef struct {
    unsigned long index;
    uint32_t node;
} placed_pod;

/* This owns the arrays that a job's kl_job_request points to. */
typedef struct {
    kl_elastic_job *entry;
    KL_LIST(double) speedup;
    KL_LIST(uint32_t) placed;
    KL_LIST(kl_resources) unplaced;
    KL_LIST(bool) eligible;
} job_demand;

typedef struct {
    const json_t *nodes;
    json_t *node_indexes; /* This maps a node's name to its index. */
    json_t *placed_uids;  /* The keys are the uids of the pods in some job request's `placed`. */
    bool failed;
} cluster_usage;

/* Returns -1 for a pod that takes no room on a known node, or soon will not. */
static int64_t node_of(const cluster_usage *c, const json_t *pod) {
    const json_t *index = json_object_get(c->node_indexes, kl_text_at(pod, "spec.nodeName"));
    return index && !kl_is_terminating(pod) && !kl_pod_has_ended(pod) ? json_integer_value(index) : -1;
}

static int by_index(const void *a, const void *b) {
    return KL_COMPARE(((const placed_pod *)a)->index, ((const placed_pod *)b)->index);
}

/* Lists the nodes of the job's workers, and returns what one worker requests. A real pod may request more
 * than `asked`, because of its namespace's defaults. */
static kl_resources place_workers(cluster_usage *c, job_demand *demand, kl_resources asked) {
    KL_LIST(placed_pod) workers = {0};
    size_t i;
    const json_t *pod;
    json_array_foreach(demand->entry->observed.pods, i, pod) {
        int64_t node = node_of(c, pod);
        if (node < 0 || kl_role_of(pod) != KL_POD_WORKER || !kl_is_current(&demand->entry->job, pod))
            continue;
        asked = kl_pod_request(kl_at(pod, "spec"));
        c->failed |= !kl_list_push(&workers, (placed_pod){kl_pod_index(pod), (uint32_t)node});
        c->failed |= json_object_set_new(c->placed_uids, kl_text_at(pod, "metadata.uid"), json_true()) != 0;
    }
    if (workers.count) qsort(workers.at, workers.count, sizeof *workers.at, by_index);
    for (i = 0; i < workers.count; i++) c->failed |= !kl_list_push(&demand->placed, workers.at[i].node);
    free(workers.at);
    return asked;
}

static void list_unplaced(cluster_usage *c, job_demand *demand, kl_pod_role role) {
    const kl_training_job *job = &demand->entry->job;
    int64_t missing = kl_pods_wanted(job, role, 0);
    size_t i;
    const json_t *pod;
    json_array_foreach(demand->entry->observed.pods, i, pod) {
        missing -= kl_role_of(pod) == role && kl_is_current(job, pod) && node_of(c, pod) >= 0;
    }
    json_t *template = missing > 0 ? kl_pod_template(job, role, 1) : NULL;
    for (; missing > 0; missing--)
        c->failed |= !kl_list_push(&demand->unplaced, kl_pod_request(kl_at(template, "spec")));
    json_decref(template);
}

static kl_job_request describe(cluster_usage *c, job_demand *demand) {
    const kl_training_job *job = &demand->entry->job;
    json_t *template = kl_pod_template(job, KL_POD_WORKER, 1),
           *report = kl_observed_recorded(job, &demand->entry->observed, "report");
    const json_t *item;
    size_t i;
    json_array_foreach(kl_at(report, "speedup"), i, item) c->failed |=
        !kl_list_push(&demand->speedup, json_number_value(item));
    json_array_foreach(c->nodes, i, item) {
        c->failed |= !kl_list_push(&demand->eligible, kl_node_admits(item, kl_at(template, "spec")));
    }
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) list_unplaced(c, demand, role);
    kl_resources worker = place_workers(c, demand, kl_pod_request(kl_at(template, "spec")));
    json_decref(template);
    json_decref(report);
    return (kl_job_request){.worker = worker,
                            .min_workers = job->fewest_workers,
                            .max_workers = job->most_workers,
                            .speedup = demand->speedup.at,
                            .speedup_count = demand->speedup.count,
                            .placed = demand->placed.at,
                            .placed_count = demand->placed.count,
                            .unplaced = demand->unplaced.at,
                            .unplaced_count = demand->unplaced.count,
                            .eligible = demand->eligible.at};
}

static void count_node_usage(const cluster_usage *c, const json_t *pods, kl_cluster_node *nodes) {
    size_t i;
    const json_t *object;
    json_array_foreach(c->nodes, i, object) nodes[i].capacity = kl_node_capacity(object);
    json_array_foreach(pods, i, object) {
        int64_t node = node_of(c, object);
        if (node >= 0 && !json_object_get(c->placed_uids, kl_text_at(object, "metadata.uid")))
            kl_resources_add(&nodes[node].taken, kl_pod_request(kl_at(object, "spec")), 1);
    }
}

static int oldest_first(const void *left, const void *right) {
    const job_demand *a = left, *b = right;
    int order = KL_COMPARE(a->entry->created_s, b->entry->created_s);
    return order ? order : KL_COMPARE(a->entry, b->entry);
}

static kl_code allocate(job_demand *demands, size_t count, const json_t *nodes, const json_t *pods,
                        double max_load, kl_error *err) {
    cluster_usage c = {.nodes = nodes, .node_indexes = json_object(), .placed_uids = json_object()};
    kl_cluster_node *usage = calloc(json_array_size(nodes) + 1, sizeof *usage);
    kl_job_request *job_requests = calloc(count, sizeof *job_requests);
    kl_job_allocation *shares = calloc(count, sizeof *shares);
    c.failed = !usage || !job_requests || !shares;
    for (size_t i = 0; i < json_array_size(nodes); i++)
        c.failed |= json_object_set_new(c.node_indexes, kl_name_of(json_array_get(nodes, i)),
                                        json_integer((json_int_t)i)) != 0;
    for (size_t i = 0; job_requests && i < count; i++) job_requests[i] = describe(&c, &demands[i]);
    if (usage) count_node_usage(&c, pods, usage);
    kl_allocation_problem cluster = {usage, json_array_size(nodes), job_requests, count, max_load};
    kl_code rc = c.failed || !shares ? kl_fail_memory(err) : kl_allocate(&cluster, shares, err);
    for (size_t i = 0; !rc && i < count; i++) demands[i].entry->workers = shares[i].workers + shares[i].unmet;
    json_decref(c.node_indexes);
    json_decref(c.placed_uids);
    free(usage);
    free(job_requests);
    free(shares);
    return rc;
}

kl_code kl_allocate_workers(kl_elastic_job *elastic_jobs, size_t count, const json_t *nodes,
                            const json_t *pods, double max_load, kl_error *err) {
    job_demand *demands = calloc(count + 1, sizeof *demands);
    if (!demands) return kl_fail_memory(err);
    size_t running = 0;
    bool elastic = false;
    for (kl_elastic_job *e = elastic_jobs; e < elastic_jobs + count; e++) {
        if (!e->valid || kl_has_ended(e->status) || kl_is_at(e->status, "reason", "Finishing")) continue;
        /* A queue has its own quotas, and a job that is held takes no room. */
        if (e->job.queued || kl_is_held(&e->job, &e->observed)) continue;
        demands[running++].entry = e;
        elastic |= e->job.fewest_workers < e->job.most_workers;
    }
    qsort(demands, running, sizeof *demands, oldest_first);
    kl_code rc = elastic ? allocate(demands, running, nodes, pods, max_load, err) : KL_OK;
    for (size_t i = 0; i < running; i++) {
        free(demands[i].speedup.at);
        free(demands[i].placed.at);
        free(demands[i].unplaced.at);
        free(demands[i].eligible.at);
    }
    free(demands);
    return rc;
}
