#include "placement/plan_json.h"

#include <math.h>

#include "base/fs.h"
#include "base/json.h"

static json_t *describe_hosts(const kl_topology *cluster, const kl_map *map, kl_servers holders) {
    json_t *hosts = json_array();
    for (size_t i = 0; i < cluster->links.count; i++)
        if (kl_map_on_host(map, cluster->links.at[i].id) & holders)
            json_array_append_new(hosts, kl_json_text(cluster->links.at[i].name));
    return hosts;
}

static json_t *describe_ordinals(const kl_map *map, kl_servers holders) {
    uint64_t ordinals = 0;
    for (; holders; holders &= holders - 1)
        if (map->servers[kl_servers_first(holders)].ordinal)
            ordinals |= kl_server_bit(map->servers[kl_servers_first(holders)].ordinal - 1);
    json_t *numbers = json_array();
    for (; ordinals; ordinals &= ordinals - 1)
        json_array_append_new(numbers, json_integer(kl_servers_first(ordinals) + 1));
    return numbers;
}

static json_t *describe_placed(const kl_topology *cluster, const kl_map *map, size_t index) {
    kl_placed placed = kl_placed_at(cluster->spec, index);
    kl_servers holders = 0;
    for (uint32_t p = 0; p < placed.count; p++) holders |= map->holders.at[placed.first + p];
    kl_servers hosted = holders & kl_map_hosted(map, true);
    json_t *bytes =
        placed.is_table ? json_null() : json_integer((json_int_t)cluster->spec->tensors.at[index].size_bytes);
    json_t *entry = json_pack("{so ss so sI ss so so}", "name", kl_json_text(placed.name), "kind",
                              placed.is_table ? "table" : "tensor", "bytes", bytes, "partitions",
                              (json_int_t)placed.count, "on", hosted ? "workers" : "servers", "numbers",
                              describe_ordinals(map, hosted ? hosted : holders), "hosts",
                              describe_hosts(cluster, map, holders));
    if (hosted && hosted != holders)
        json_object_set_new(entry, "also_on_servers", describe_ordinals(map, holders & ~hosted));
    return entry;
}

static json_t *describe_link(const kl_uplink *link, const kl_cost_measurements *measured) {
    double sent = 0, received = 0, rate = link->rate > 1 ? link->rate : measured->rate;
    for (kl_flow flow = KL_PULLING; flow < KL_FLOWS; flow++) {
        sent += link->sent[flow];
        received += link->received[flow];
    }
    return json_pack("{so sI sI so}", "host", kl_json_text(link->name), "sent_bytes",
                     (json_int_t)llround(sent), "received_bytes", (json_int_t)llround(received),
                     "bytes_per_second", rate > 0 ? kl_json_real(round(rate)) : json_null());
}

static json_t *describe_reason(const kl_strategy *strategy, const kl_strategy_choice *choice) {
    if (choice)
        return kl_json_text(
            *choice->reason ? choice->reason
                            : "auto spreads the model evenly over the servers until it has timed some steps");
    return kl_json_text(
        kl_path_of("it was asked for, with --strategy %s",
                   strategy->file ? json_string_value(strategy->file) : kl_strategy_name(strategy->kind))
            .text);
}

json_t *kl_plan_describe(kl_topology *cluster, const kl_map *map, const kl_strategy *strategy,
                         const kl_cost_measurements *measured, const kl_strategy_choice *choice) {
    kl_traffic_count(cluster, map);
    json_t *placement = json_array(), *links = json_array();
    for (size_t i = 0; i < kl_placed_count(cluster->spec); i++)
        json_array_append_new(placement, describe_placed(cluster, map, i));
    for (size_t i = 0; i < cluster->links.count; i++)
        json_array_append_new(links, describe_link(&cluster->links.at[i], measured));
    bool timed = measured->step_seconds[strategy->kind] > 0,
         has_rates = cluster->links.count && cluster->links.at[0].rate > 1;
    double seconds = timed || has_rates ? kl_predict_step(measured, cluster) : NAN;
    return json_pack(
        "{ss so sI sI so so sI sI so so}", "strategy", kl_strategy_name(strategy->kind), "reason",
        describe_reason(strategy, choice), "workers", (json_int_t)cluster->workers.count, "servers",
        (json_int_t)kl_servers_count(kl_map_hosted(map, false)), "predicted_step_seconds",
        kl_json_real(seconds), "network_seconds", kl_json_real(seconds - measured->other_seconds),
        "pulled_bytes", (json_int_t)llround(cluster->pulled), "pushed_bytes",
        (json_int_t)llround(cluster->pushed), "links", links, "placement", placement);
}
