/* The allocator for bench/subjects/allocation.py: a cluster in JSON on each line of input, and on each line
 * of output the seconds that planning took and each job's workers, which are 0 for one that waits. */
#include <stdlib.h>

#include "autoscale/allocator.h"
#include "base/clock.h"
#include "base/json.h"

static void *zeroed(size_t count, size_t item_bytes) {
    void *items = calloc(count + 1, item_bytes);
    if (!items) abort();
    return items;
}

static kl_resources resources_of(const json_t *amounts) {
    return (kl_resources){json_integer_value(json_array_get(amounts, 0)),
                          json_integer_value(json_array_get(amounts, 1)),
                          json_integer_value(json_array_get(amounts, 2))};
}

static kl_job_request job_request_of(const json_t *job) {
    const json_t *curve = json_object_get(job, "speedup"), *nodes = json_object_get(job, "placed");
    double *speedup = zeroed(json_array_size(curve), sizeof *speedup);
    uint32_t *placed = zeroed(json_array_size(nodes), sizeof *placed);
    for (size_t i = 0; i < json_array_size(curve); i++)
        speedup[i] = json_number_value(json_array_get(curve, i));
    for (size_t i = 0; i < json_array_size(nodes); i++)
        placed[i] = (uint32_t)json_integer_value(json_array_get(nodes, i));
    return (kl_job_request){.worker = resources_of(json_object_get(job, "worker")),
                            .min_workers = (uint32_t)kl_json_get_integer(job, "min"),
                            .max_workers = (uint32_t)kl_json_get_integer(job, "max"),
                            .speedup = speedup,
                            .speedup_count = json_array_size(curve),
                            .placed = placed,
                            .placed_count = json_array_size(nodes)};
}

static kl_code answer(const json_t *question, kl_error *err) {
    const json_t *capacities = json_object_get(question, "nodes"), *jobs = json_object_get(question, "jobs");
    size_t node_count = json_array_size(capacities), count = json_array_size(jobs);
    kl_cluster_node *nodes = zeroed(node_count, sizeof *nodes);
    kl_job_request *job_requests = zeroed(count, sizeof *job_requests);
    kl_job_allocation *shares = zeroed(count, sizeof *shares);
    for (size_t i = 0; i < node_count; i++) nodes[i].capacity = resources_of(json_array_get(capacities, i));
    for (size_t i = 0; i < count; i++) job_requests[i] = job_request_of(json_array_get(jobs, i));
    kl_allocation_problem cluster = {nodes, node_count, job_requests, count,
                                     kl_json_get_real(question, "load")};
    uint64_t began_us = kl_now_us();
    kl_code rc = kl_allocate(&cluster, shares, err);
    printf("%f", (double)(kl_now_us() - began_us) / 1e6);
    for (size_t i = 0; i < count; i++) {
        printf(" %u", shares[i].waits ? 0 : shares[i].workers);
        free((void *)job_requests[i].speedup);
        free((void *)job_requests[i].placed);
    }
    puts("");
    fflush(stdout);
    free(shares);
    free(job_requests);
    free(nodes);
    return rc;
}

int main(void) {
    kl_error err;
    for (json_t *question; (question = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        kl_code rc = answer(question, &err);
        json_decref(question);
        if (rc) return fprintf(stderr, "%s\n", err.text), 1;
    }
    return 0;
}
