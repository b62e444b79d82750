/* Maps of random models on random clusters. */
#include "support/check.h"

#include <stdio.h>

#include "base/hash.h"
#include "placement/cost_model.h"
#include "placement/placement.h"

static uint32_t below(uint64_t *state, uint32_t limit) {
    ++*state;
    return (uint32_t)(kl_hash(state, sizeof *state, 0) % limit);
}

static kl_spec *declare(uint32_t tensors, uint64_t most_elements, bool has_table, uint64_t *state) {
    kl_error err;
    kl_spec *spec;
    kl_optimizer sgd = kl_optimizer_defaults(KL_SGD);
    assert_ok(
        kl_spec_new(&(kl_job){.records = 4096, .batch_size = 1024, .slots = 8, .epochs = 1}, &spec, &err));
    assert_ok(kl_spec_add_group(spec, &sgd, &err));
    for (uint32_t t = 0; t < tensors; t++) {
        char name[16];
        snprintf(name, sizeof name, "t%u", t);
        uint64_t elements = most_elements - below(state, (uint32_t)most_elements / 2);
        assert_ok(kl_spec_add_tensor(spec, &(kl_tensor){.name = name, .rank = 1, .shape = {elements}}, &err));
    }
    if (has_table) assert_ok(kl_spec_add_table(spec, &(kl_table_config){.name = "table", .width = 16}, &err));
    assert_ok(kl_spec_seal(spec, &err));
    return spec;
}

/* Server i is on host i / per_host. */
static kl_map deal(const kl_spec *spec, kl_strategy_kind kind, uint32_t servers, uint32_t per_host,
                   uint32_t replicas) {
    kl_map map = {.server_count = servers};
    for (uint32_t s = 0; s < servers; s++)
        map.servers[s] = (kl_holder){s + 1, s / per_host + 1, false, s + 1, ""};
    assert_true(kl_placement_assign(&map, spec, &(kl_strategy){.kind = kind}, replicas));
    return map;
}

static void test_each_partition_has_its_copies_on_different_hosts(void **unused) {
    (void)unused;
    for (uint64_t seed = 0, state = 0; seed < 300; seed++) {
        kl_spec *spec = declare(1 + below(&state, 6), 2 + below(&state, 500000), below(&state, 2), &state);
        uint32_t replicas = 1 + below(&state, 3), per_host = 1 + below(&state, 2);
        uint32_t servers = per_host * (replicas + below(&state, 4));
        kl_map map = deal(spec, below(&state, KL_STRATEGY_KINDS), servers, per_host, replicas);
        for (size_t p = 0; p < spec->partitions.count; p++) {
            uint64_t hosts = 0;
            for (kl_servers rest = map.holders.at[p]; rest; rest &= rest - 1)
                hosts |= (uint64_t)1 << map.servers[kl_servers_first(rest)].host;
            assert_int_equal(kl_servers_count(map.holders.at[p]), replicas);
            assert_int_equal(kl_servers_count(hosts), replicas);
        }
        kl_map_free(&map);
        kl_spec_free(spec);
    }
}

static void test_a_new_server_takes_an_even_share_and_nothing_else_moves(void **unused) {
    (void)unused;
    uint64_t state = 0;
    kl_spec *spec = declare(12, 3000000, true, &state);
    for (uint32_t servers = 1; servers < 8; servers++) {
        kl_map before = deal(spec, KL_AUTO, servers, 1, 1), after = deal(spec, KL_AUTO, servers + 1, 1, 1);
        double taken = 0, all = 0;
        for (size_t p = 0; p < spec->partitions.count; p++) {
            double size = p < spec->dense_partitions ? spec->partitions.at[p].size_bytes : 0;
            all += size;
            if (after.holders.at[p] == before.holders.at[p]) continue;
            assert_int_equal(after.holders.at[p], kl_server_bit(servers));
            taken += size;
        }
        assert_in_range((uint64_t)(100 * taken / all * (servers + 1)), 85, 115);
        kl_map_free(&before);
        kl_map_free(&after);
    }
    kl_spec_free(spec);
}

static void test_steps_reach_any_goal_and_never_lose_a_copy(void **unused) {
    (void)unused;
    for (uint64_t seed = 0, state = 0; seed < 200; seed++) {
        kl_spec *spec = declare(1 + below(&state, 6), 2 + below(&state, 500000), below(&state, 2), &state);
        uint32_t replicas = 1 + below(&state, 3);
        kl_map now = deal(spec, below(&state, KL_STRATEGY_KINDS), replicas + below(&state, 5), 1, replicas);
        kl_map goal = deal(spec, below(&state, KL_STRATEGY_KINDS), replicas + below(&state, 5), 1, replicas),
               next = {0};
        for (uint32_t step = 0; step < replicas; step++) {
            assert_true(kl_placement_step(&now, &goal, &next));
            for (size_t p = 0; p < spec->partitions.count; p++) {
                assert_int_equal(kl_servers_count(next.holders.at[p]), replicas);
                assert_in_range(kl_servers_count(next.holders.at[p] & ~now.holders.at[p]), 0, 1);
            }
            KL_SWAP(now, next);
        }
        for (size_t p = 0; p < spec->partitions.count; p++)
            assert_int_equal(kl_map_translate(&now, now.holders.at[p], &goal), goal.holders.at[p]);
        kl_map_free(&now);
        kl_map_free(&goal);
        kl_map_free(&next);
        kl_spec_free(spec);
    }
}

static kl_strategy_kind choose(const kl_spec *spec, uint32_t workers, uint32_t servers,
                               kl_cost_measurements evidence) {
    static const char *const hosts[] = {"a", "b", "c", "d", "e", "f", "g", "h",
                                        "i", "j", "k", "l", "m", "n", "o", "p"};
    kl_topology cluster = {.spec = spec, .keys = &(kl_table_keys){20000, 20000}, .replicas = 1};
    for (uint32_t i = 0; i < workers + servers; i++)
        assert_true(kl_topology_add(&cluster, i < workers, hosts[i], 1e8));
    kl_strategy_choice choice;
    assert_true(kl_choose_strategy(&cluster, &evidence, KL_UNEVEN_PS, &choice));
    kl_topology_free(&cluster);
    return choice.kind;
}

static void test_auto_goes_by_the_cluster_the_model_and_what_it_has_measured(void **unused) {
    (void)unused;
    uint64_t state = 0;
    kl_spec *dense = declare(8, 1000000, false, &state), *mixed = declare(8, 1000000, true, &state);
    kl_spec *tiny = declare(2, 100, false, &state);
    assert_int_equal(choose(dense, 8, 1, (kl_cost_measurements){0}), KL_ALLREDUCE);
    assert_int_equal(choose(dense, 8, 8, (kl_cost_measurements){0}), KL_UNEVEN_PS);
    assert_int_equal(choose(dense, 1, 1, (kl_cost_measurements){0}), KL_UNEVEN_PS);
    assert_int_equal(choose(tiny, 8, 1, (kl_cost_measurements){0}), KL_UNEVEN_PS);
    assert_int_equal(choose(mixed, 8, 1, (kl_cost_measurements){.model_bytes = (uint64_t)8 << 30}),
                     KL_PARALLAX);
    assert_int_equal(
        choose(dense, 8, 1,
               (kl_cost_measurements){.step_seconds = {[KL_UNEVEN_PS] = 1, [KL_ALLREDUCE] = 0.97}}),
        KL_UNEVEN_PS);
    kl_spec_free(dense);
    kl_spec_free(mixed);
    kl_spec_free(tiny);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_partition_has_its_copies_on_different_hosts),
        cmocka_unit_test(test_a_new_server_takes_an_even_share_and_nothing_else_moves),
        cmocka_unit_test(test_steps_reach_any_goal_and_never_lose_a_copy),
        cmocka_unit_test(test_auto_goes_by_the_cluster_the_model_and_what_it_has_measured),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
