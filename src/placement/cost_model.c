#include "placement/cost_model.h"

#include <math.h>
#include <stdio.h>

#define WORTH_A_MOVE 0.95
/* With fewer bytes than this on the busiest link in a step, latency matters more than bandwidth. */
#define LEAST_BYTES 262144.0
/* A larger model with tables is not put on the workers, because each lost worker's share must be copied
 * again. */
#define MOST_HOSTED_BYTES ((uint64_t)1 << 30)

void kl_cost_measurements_add(kl_cost_measurements *measured, const kl_topology *cluster,
                              kl_strategy_kind kind, double step_seconds, double push_seconds) {
    double pushed = kl_traffic_time(cluster, KL_PUSHING), all = kl_traffic_total_time(cluster);
    measured->step_seconds[kind] = step_seconds;
    if (pushed > 0) measured->rate = fmax(pushed / fmax(push_seconds, 1e-6), all / step_seconds);
    measured->other_seconds = step_seconds - (pushed > 0 ? all / measured->rate : 0);
}

double kl_predict_step(const kl_cost_measurements *measured, const kl_topology *cluster) {
    return measured->other_seconds +
           kl_traffic_total_time(cluster) / (measured->rate > 0 ? measured->rate : 1);
}

static double busiest_bytes(const kl_topology *cluster) {
    double most = 0;
    for (size_t i = 0; i < cluster->links.count; i++) {
        double bytes = 0;
        for (kl_flow flow = KL_PULLING; flow < KL_FLOWS; flow++)
            bytes += cluster->links.at[i].sent[flow] + cluster->links.at[i].received[flow];
        most = fmax(most, bytes);
    }
    return most;
}

/* Only three strategies are candidates. The others differ from them only in spreading the load less
 * evenly. */
static bool is_candidate(const kl_topology *cluster, const kl_cost_measurements *measured,
                         kl_strategy_kind kind) {
    bool has_tables = cluster->spec->tables.count, has_tensors = cluster->spec->dense_partitions;
    if (kind == KL_UNEVEN_PS) return true;
    if (cluster->workers.count < 2) return false; /* A single worker could not hold a second copy. */
    if (kind == KL_PARALLAX) return has_tables && has_tensors;
    return kind == KL_ALLREDUCE && !cluster->pins_servers &&
           (!has_tables || measured->model_bytes <= MOST_HOSTED_BYTES);
}

static void explain(const kl_cost_measurements *measured, kl_strategy_choice *choice) {
    kl_buf text = {0};
    kl_buf_printf(&text, "auto keeps to the fastest, unless the gain is under 5%%. A step takes");
    for (size_t kind = 0, said = 0; kind < KL_STRATEGY_KINDS; kind++) {
        if (!(choice->seconds[kind] > 0)) continue;
        const char *name = kl_strategy_name((kl_strategy_kind)kind), *gap = said++ ? ", " : " ";
        if (isinf(choice->seconds[kind]))
            kl_buf_printf(&text, "%sfor ever with %s (the workers cannot reach each other)", gap, name);
        else
            kl_buf_printf(&text, "%s%.1f ms with %s (%s)", gap, choice->seconds[kind] * 1000, name,
                          measured->step_seconds[kind] > 0 ? "measured" : "predicted");
    }
    snprintf(choice->reason, sizeof choice->reason, "%s", kl_buf_text(&text));
    kl_buf_free(&text);
}

bool kl_choose_strategy(kl_topology *cluster, const kl_cost_measurements *measured, kl_strategy_kind current,
                        kl_strategy_choice *out) {
    *out = (kl_strategy_choice){.kind = KL_UNEVEN_PS};
    kl_map map = {0};
    bool fits = true, is_light = false;
    for (kl_strategy_kind kind = KL_UNEVEN_PS; fits && !is_light && kind < KL_STRATEGY_KINDS; kind++) {
        if (!is_candidate(cluster, measured, kind) ||
            !(fits = kl_topology_place(cluster, &(kl_strategy){.kind = kind}, &map)))
            continue;
        kl_traffic_count(cluster, &map);
        is_light = kind == KL_UNEVEN_PS && busiest_bytes(cluster) < LEAST_BYTES;
        out->seconds[kind] = measured->step_seconds[kind] > 0 ? measured->step_seconds[kind]
                                                              : kl_predict_step(measured, cluster);
        if (out->seconds[kind] < out->seconds[out->kind]) out->kind = kind;
    }
    kl_map_free(&map);
    if (out->seconds[current] > 0 && out->seconds[out->kind] > WORTH_A_MOVE * out->seconds[current])
        out->kind = current;
    if (!is_light)
        explain(measured, out);
    else
        snprintf(out->reason, sizeof out->reason, "auto spreads the model evenly over the servers: %s",
                 cluster->links.count == 1 ? "the job is on one machine, so no strategy has a network to save"
                                           : "a step sends too little for the network's bandwidth to matter");
    return fits;
}
