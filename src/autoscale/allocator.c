/* allocator.c: each worker above its job's minimum is an "extra", and has a utility that does not depend on
 * what other jobs hold. An extra displaces only extras of lower utility. So every change improves the sorted
 * list of the extras that run, and repeated calls must converge.
 *
 * To find room for a pod, the worst extras are "lifted": their room counts as free for the moment. They are
 * then put back, best first, and those that no longer fit are lost. */
#include "autoscale/allocator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* These keep noise in a curve from moving pods. */
#define HOLDERS_BONUS 1.1
#define LEAST_TO_GAIN 0.02
#define LEAST_TO_KEEP 0.01

#define NO_NODE SIZE_MAX

typedef struct {
    double utility;
    const kl_job_request *demand;
    uint32_t index; /* This is its position among the job's workers. */
} extra;

typedef KL_LIST(extra) extras;

typedef struct {
    size_t node;
    kl_resources request;
} booking;

typedef struct {
    const kl_allocation_problem *cluster;
    kl_job_allocation *shares;
    kl_resources *free;              /* This has an entry for each node. */
    kl_resources headroom;           /* This is what the whole cluster has left below the target load. */
    extras held, wanted;             /* These run already, and could be added. Both are sorted best first. */
    size_t standing;                 /* The held extras from this index on are lifted. */
    bool *closed;                    /* For each job, this says that it may grow no further in this call. */
    const kl_job_request *displacer; /* This is the first job for which another lost a worker. */
} allocation;

static size_t job_of(const allocation *a, const extra *s) {
    return (size_t)(s->demand - a->cluster->job_requests);
}

/* A node may be overcommitted in a resource that the pod does not request. */
static bool fits(const kl_resources *request, const kl_resources *room) {
    return (!request->gpus || request->gpus <= room->gpus) &&
           (!request->millicpu || request->millicpu <= room->millicpu) &&
           (!request->memory_bytes || request->memory_bytes <= room->memory_bytes);
}

static void occupy(allocation *a, size_t node, const kl_resources *request, int64_t times) {
    kl_resources_add(&a->free[node], *request, -times);
    kl_resources_add(&a->headroom, *request, -times);
}

static size_t lift_worst(allocation *a) {
    const extra *s = &a->held.at[--a->standing];
    occupy(a, s->demand->placed[s->index], &s->demand->worker, -1);
    return s->demand->placed[s->index];
}

/* Puts the lifted extras back, best first. A job loses one that no longer fits, and all its later ones. It
 * may then not grow elsewhere in this call: its count would stay the same, so the displaced pod would never
 * be removed. */
static void put_back(allocation *a, const kl_job_request *newcomer, bool within_load) {
    for (size_t i = a->standing; i < a->held.count; i++) {
        const extra *s = &a->held.at[i];
        const kl_resources *request = &s->demand->worker;
        size_t job = job_of(a, s), node = s->demand->placed[s->index];
        if (s->index >= a->shares[job].workers) continue;
        if (fits(request, &a->free[node]) && (!within_load || fits(request, &a->headroom))) {
            occupy(a, node, request, 1);
            a->held.at[a->standing++] = *s;
        } else {
            a->shares[job].workers = s->index;
            a->closed[job] = true;
            if (!a->displacer) a->displacer = newcomer;
        }
    }
    a->held.count = a->standing;
}

static bool suits(const allocation *a, const kl_job_request *demand, const kl_resources *request,
                  size_t node) {
    return fits(request, &a->free[node]) && (!demand->eligible || demand->eligible[node]);
}

/* Finds a node for a pod, and lifts extras of lower utility as needed. A pod of infinite utility, which is
 * part of a job's minimum, ignores the target load. */
static size_t make_room(allocation *a, const kl_job_request *demand, const kl_resources *request,
                        double utility) {
    size_t node = NO_NODE;
    for (size_t i = 0; i < a->cluster->node_count && node == NO_NODE; i++)
        if (suits(a, demand, request, i)) node = i;
    while (node == NO_NODE || (isfinite(utility) && !fits(request, &a->headroom))) {
        if (!a->standing || a->held.at[a->standing - 1].utility >= utility) return NO_NODE;
        size_t freed = lift_worst(a);
        if (node == NO_NODE && suits(a, demand, request, freed)) node = freed;
    }
    return node;
}

/* Makes room for a job's minimum of workers and for its other pods, all or none, so that no job shrinks for
 * one that could not run anyway. Returns false if out of memory. */
static bool admit(allocation *a, size_t job) {
    const kl_job_request *demand = &a->cluster->job_requests[job];
    size_t missing = demand->min_workers - KL_MIN(demand->min_workers, demand->placed_count);
    size_t pods = missing + demand->unplaced_count, booked = 0;
    booking *bookings = malloc((pods + 1) * sizeof *bookings);
    if (!bookings) return false;
    for (; booked < pods; booked++) {
        const kl_resources *request =
            booked < missing ? &demand->worker : &demand->unplaced[booked - missing];
        bookings[booked] = (booking){make_room(a, demand, request, INFINITY), *request};
        if (bookings[booked].node == NO_NODE) break;
        occupy(a, bookings[booked].node, request, 1);
    }
    if (booked < pods) {
        a->shares[job].waits = a->closed[job] = true;
        while (booked--) occupy(a, bookings[booked].node, &bookings[booked].request, -1);
    }
    put_back(a, demand, false);
    free(bookings);
    return true;
}

static bool are_alike(const allocation *a, const kl_job_request *x, const kl_job_request *y) {
    if (memcmp(&x->worker, &y->worker, sizeof x->worker) != 0) return false;
    if (!x->eligible || !y->eligible) return x->eligible == y->eligible;
    return !memcmp(x->eligible, y->eligible, a->cluster->node_count * sizeof *x->eligible);
}

/* The cluster's scheduler does not know for which job room was made. So once a worker has been displaced,
 * jobs whose pods have another shape wait for the next call, or their pods could take that room. */
static void grow(allocation *a, const extra *s) {
    size_t job = job_of(a, s);
    if (a->closed[job] || (a->displacer && !are_alike(a, a->displacer, s->demand))) return;
    size_t node = make_room(a, s->demand, &s->demand->worker, s->utility);
    if (node == NO_NODE) {
        a->closed[job] = true;
    } else {
        occupy(a, node, &s->demand->worker, 1);
        a->shares[job].workers++;
    }
    put_back(a, s->demand, true);
}

/* Among equals, as in EDL, the job with the smaller workers comes first. */
static int compare_extras(const void *left, const void *right) {
    const extra *a = left, *b = right;
    const kl_resources *x = &a->demand->worker, *y = &b->demand->worker;
    int order = KL_COMPARE(b->utility, a->utility);
    if (!order) order = KL_COMPARE(x->gpus, y->gpus);
    if (!order) order = KL_COMPARE(x->millicpu, y->millicpu);
    if (!order) order = KL_COMPARE(x->memory_bytes, y->memory_bytes);
    if (!order) order = KL_COMPARE(a->demand, b->demand);
    return order ? order : KL_COMPARE(a->index, b->index);
}

static double measured(const kl_job_request *demand, size_t workers) {
    double speedup = workers ? demand->speedup[workers - 1] : 0;
    return isfinite(speedup) && speedup > 0 ? KL_MIN(speedup, KL_MAX_ALLOCATED_WORKERS) : 0;
}

/* A curve is extended at its last slope to twice its length, so that a job gets the workers to measure more
 * of it. */
static double gain_of(const kl_job_request *demand, size_t worker) {
    size_t known = demand->speedup_count;
    if (worker > 2 * known) return 0;
    worker = KL_MIN(worker, known);
    return measured(demand, worker) - measured(demand, worker - 1);
}

/* Makes the gains those of the curve's concave hull, by averaging wherever they rise: workers that help only
 * together, as when they come to divide the slots evenly, share the credit. */
static void make_concave(double *gains, size_t count, uint32_t *lengths) {
    size_t runs = 0;
    for (size_t i = 0; i < count; i++) {
        double mean = gains[i];
        uint32_t length = 1;
        for (; runs && gains[runs - 1] < mean; length += lengths[runs]) {
            runs--;
            mean = (mean * length + gains[runs] * lengths[runs]) / (length + lengths[runs]);
        }
        gains[runs] = mean;
        lengths[runs++] = length;
    }
    while (runs--)
        for (double mean = KL_MAX(gains[runs], 0); lengths[runs]--;) gains[--count] = mean;
}

/* Fills in the utility of each of the `count` workers above a job's minimum. The values never rise, and are 0
 * for workers that are not known to help. Returns false if out of memory.
 *
 * Pollux maximises the sum, over jobs, of the speed-up times one worker's dominant share of the cluster. So
 * for each unit of resources, a worker's utility is just the speed-up that it adds. */
static bool worker_utility(const kl_job_request *demand, size_t count, double *utility) {
    /* This is 1 minus EDL's "fulfilment". */
    for (size_t i = 0; i < count; i++)
        utility[i] = demand->speedup_count ? gain_of(demand, demand->min_workers + i + 1)
                                           : 1 - (double)i / (double)count;
    uint32_t *lengths = malloc((count + 1) * sizeof *lengths);
    if (!lengths) return false;
    make_concave(utility, count, lengths);
    free(lengths);
    return true;
}

static bool list_extras(allocation *a, size_t job) {
    const kl_job_request *demand = &a->cluster->job_requests[job];
    uint32_t least = demand->min_workers, most = KL_MIN(demand->max_workers, KL_MAX_ALLOCATED_WORKERS);
    for (size_t i = 0; i < KL_MIN(least, demand->placed_count); i++)
        occupy(a, demand->placed[i], &demand->worker, 1);
    a->shares[job] = (kl_job_allocation){.workers = least};
    double *utility = calloc(most - least + 1, sizeof *utility);
    bool ok = utility && worker_utility(demand, most - least, utility), has_curve = demand->speedup_count;
    for (uint32_t index = least; ok && index < most; index++) {
        extra s = {utility[index - least], demand, index};
        bool is_held = index < demand->placed_count;
        if (has_curve && s.utility < (is_held ? LEAST_TO_KEEP : LEAST_TO_GAIN)) break;
        if (is_held && has_curve) s.utility *= HOLDERS_BONUS;
        ok = is_held ? kl_list_push(&a->held, s) : kl_list_push(&a->wanted, s);
        if (is_held) a->shares[job].workers++;
    }
    free(utility);
    return ok;
}

static void count_free_room(allocation *a) {
    const kl_allocation_problem *cluster = a->cluster;
    kl_resources total = {0};
    for (size_t i = 0; i < cluster->node_count; i++) {
        a->free[i] = cluster->nodes[i].capacity;
        kl_resources_add(&total, cluster->nodes[i].capacity, 1);
        occupy(a, i, &cluster->nodes[i].taken, 1);
    }
    /* The limit is rounded up, or a cluster with a few GPUs could never use its last one. */
    double load = cluster->target_load - 1e-12;
    kl_resources limit = {(int64_t)ceil(load * (double)total.millicpu),
                          (int64_t)ceil(load * (double)total.memory_bytes),
                          (int64_t)ceil(load * (double)total.gpus)};
    kl_resources_add(&a->headroom, limit, 1);
}

static bool is_being_placed(const allocation *a, size_t job) {
    const kl_job_request *demand = &a->cluster->job_requests[job];
    return !a->shares[job].waits && (a->shares[job].workers > demand->placed_count || demand->unplaced_count);
}

/* A pod that waits for a node takes any room that comes free. So no job gets one while room is being made, or
 * is meant for another job, or is only kept free by the target load. */
static void count_unmet(allocation *a) {
    const kl_allocation_problem *cluster = a->cluster;
    size_t being_placed = 0;
    for (size_t job = 0; job < cluster->job_request_count; job++) {
        if (a->shares[job].workers < cluster->job_requests[job].placed_count) return;
        being_placed += is_being_placed(a, job);
    }
    for (size_t i = 0; i < a->wanted.count; i++) {
        const extra *s = &a->wanted.at[i];
        a->shares[job_of(a, s)].unmet += s->index >= a->shares[job_of(a, s)].workers;
    }
    for (size_t job = 0; job < cluster->job_request_count; job++) {
        const kl_job_request *demand = &cluster->job_requests[job];
        kl_job_allocation *share = &a->shares[job];
        if (share->waits || demand->unplaced_count || being_placed > is_being_placed(a, job))
            share->unmet = 0;
        for (size_t node = 0; share->unmet && node < cluster->node_count; node++)
            if (suits(a, demand, &demand->worker, node)) share->unmet = 0;
    }
}

static bool share_out(allocation *a) {
    size_t jobs = a->cluster->job_request_count;
    count_free_room(a);
    for (size_t job = 0; job < jobs; job++)
        if (!list_extras(a, job)) return false;
    if (a->held.count) qsort(a->held.at, a->held.count, sizeof(extra), compare_extras);
    if (a->wanted.count) qsort(a->wanted.at, a->wanted.count, sizeof(extra), compare_extras);
    put_back(a, NULL, false);
    for (size_t job = 0; job < jobs; job++)
        if (!admit(a, job)) return false;
    while (a->standing) lift_worst(a);
    put_back(a, NULL, true);
    for (size_t i = 0; i < a->wanted.count; i++) grow(a, &a->wanted.at[i]);
    count_unmet(a);
    return true;
}

static bool is_request(const kl_resources *r) {
    return r->millicpu >= 0 && r->memory_bytes >= 0 && r->gpus >= 0;
}

static kl_code check(const kl_allocation_problem *cluster, kl_error *err) {
    if (!(cluster->target_load > 0 && cluster->target_load <= 1))
        return kl_fail(err, KL_EINVAL, 0, "the target load must be above 0, and at most 1");
    for (size_t job = 0; job < cluster->job_request_count; job++) {
        const kl_job_request *demand = &cluster->job_requests[job];
        bool valid = is_request(&demand->worker) &&
                     demand->min_workers <= KL_MIN(demand->max_workers, KL_MAX_ALLOCATED_WORKERS);
        for (size_t i = 0; i < demand->placed_count; i++) valid &= demand->placed[i] < cluster->node_count;
        for (size_t i = 0; i < demand->unplaced_count; i++) valid &= is_request(&demand->unplaced[i]);
        if (!valid)
            return kl_fail(err, KL_EINVAL, 0,
                           "job %zu has a minimum above its maximum, a negative request or an unknown node",
                           job);
    }
    return KL_OK;
}

kl_code kl_allocate(const kl_allocation_problem *cluster, kl_job_allocation *shares, kl_error *err) {
    if (check(cluster, err)) return err->code;
    allocation a = {.cluster = cluster,
                    .shares = shares,
                    .free = calloc(cluster->node_count + 1, sizeof *a.free),
                    .closed = calloc(cluster->job_request_count + 1, sizeof *a.closed)};
    bool done = a.free && a.closed && share_out(&a);
    free(a.free);
    free(a.closed);
    free(a.held.at);
    free(a.wanted.at);
    return done ? KL_OK : kl_fail_memory(err);
}
