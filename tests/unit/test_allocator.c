#include <math.h>
#include <string.h>

#include "autoscale/allocator.h"
#include "base/hash.h"
#include "base/util.h"
#include "support/check.h"

enum { MAX_JOBS = 6, MAX_NODES = 6, MAX_WORKERS = 12 };

static const uint32_t on_node_0[MAX_WORKERS];
static const double linear[] = {1, 2, 3, 4, 5, 6, 7, 8}, fading[] = {1, 1.8, 2.4, 2.8, 3, 3.1, 3.1, 3};
static const double nearly_linear[] = {1, 1.95, 2.9, 3.85, 4.8, 5.75, 6.7, 7.65};
static const double stairs[] = {1, 2, 2.6, 4, 4, 4, 4, 8}, broken[] = {1, NAN, -3, INFINITY};

#define CURVE(values) .speedup = (values), .speedup_count = KL_COUNT(values)
#define HAS(count) .placed = on_node_0, .placed_count = (count)
#define CPUS(count)                                                                                          \
    { .millicpu = (int64_t)(count)*1000 }

static void test_rules(void **state) {
    (void)state;
    static const kl_resources servers[] = {CPUS(1), CPUS(2)};
    static const bool second_only[] = {false, true};
    /* clang-format off */
    static const struct {
        const char *name;
        kl_cluster_node nodes[2];
        double load;
        kl_job_request jobs[2];
        struct {
            uint32_t workers;
            bool waits;
        } want[2];
    } cases[] = {
        {"a lone job stops at its maximum", {{.capacity = CPUS(9)}}, 1,
         {{CPUS(1), 1, 5, CURVE(linear)}}, {{5, false}}},
        {"and where more would not help", {{.capacity = CPUS(9)}}, 1,
         {{CPUS(1), 1, 8, CURVE(fading), HAS(8)}}, {{6, false}}},
        {"and at twice what it has measured", {{.capacity = CPUS(30)}}, 1,
         {{CPUS(1), 1, 30, CURVE(linear)}}, {{16, false}}},
        {"it looks past a flat stretch", {{.capacity = CPUS(9)}}, 1,
         {{CPUS(1), 1, 8, CURVE(stairs), HAS(4)}}, {{8, false}}},
        {"a broken curve promises nothing", {{.capacity = CPUS(9)}}, 1,
         {{CPUS(1), 1, 8, CURVE(broken)}}, {{1, false}}},
        {"the job that gains more takes from the other", {{.capacity = CPUS(8)}}, 1,
         {{CPUS(1), 1, 8, CURVE(fading), HAS(6)}, {CPUS(1), 1, 5, CURVE(linear), HAS(1)}},
         {{3, false}, {5, false}}},
        {"but not for under a tenth more", {{.capacity = CPUS(8)}}, 1,
         {{CPUS(1), 1, 8, CURVE(nearly_linear), HAS(7)}, {CPUS(1), 1, 8, CURVE(linear), HAS(1)}},
         {{7, false}, {1, false}}},
        {"without curves, ranges are filled equally", {{.capacity = CPUS(9)}}, 1,
         {{CPUS(1), 1, 9, HAS(8)}, {CPUS(1), 2, 6, HAS(1)}}, {{5, false}, {4, false}}},
        {"and smaller workers come first", {{.capacity = CPUS(5)}}, 1,
         {{CPUS(2), 1, 2, HAS(1)}, {CPUS(1), 1, 2, HAS(1)}}, {{1, false}, {2, false}}},
        {"a pending job gets room, for its servers too", {{.capacity = CPUS(8)}}, 1,
         {{CPUS(1), 1, 8, CURVE(linear), HAS(8)}, {CPUS(1), 2, 2, .unplaced = servers, .unplaced_count = 2}},
         {{3, false}, {2, false}}},
        {"nobody shrinks for one that cannot run", {{.capacity = CPUS(8)}}, 1,
         {{CPUS(1), 4, 8, HAS(8)}, {CPUS(1), 5, 6, HAS(0)}}, {{8, false}, {5, true}}},
        {"scraps of two nodes hold no worker", {{.capacity = CPUS(3)}, {.capacity = CPUS(3)}}, 1,
         {{CPUS(2), 1, 8, HAS(0)}}, {{2, false}}},
        {"other pods take room", {{CPUS(8), CPUS(5)}}, 1, {{CPUS(1), 1, 8, HAS(0)}}, {{3, false}}},
        {"memory binds", {{.capacity = {8000, 100, 0}}}, 1, {{{1000, 30, 0}, 1, 8, HAS(0)}}, {{3, false}}},
        {"a node that it may not use is no room", {{.capacity = CPUS(8)}, {.capacity = CPUS(2)}}, 1,
         {{CPUS(1), 1, 8, .eligible = second_only}}, {{2, false}}},
        {"above the target load a job shrinks", {{.capacity = CPUS(10)}}, 0.7,
         {{CPUS(1), 1, 10, HAS(10)}}, {{7, false}}},
        {"but not below its minimum", {{.capacity = CPUS(10)}}, 0.5, {{CPUS(1), 8, 10, HAS(0)}}, {{8, false}}},
        {"the last GPU is used, and kept", {{.capacity = {.gpus = 4}}}, 0.97,
         {{{.gpus = 1}, 1, 8, HAS(4)}}, {{4, false}}},
        {"a job that needs no GPU keeps its workers", {{.capacity = {10000, 0, 2}}}, 1,
         {{CPUS(1), 1, 8, CURVE(fading), HAS(6)}, {{1000, 0, 1}, 1, 8, CURVE(linear), HAS(1)}},
         {{6, false}, {2, false}}},
    };
    /* clang-format on */
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        kl_job_allocation got[2];
        assert_ok(kl_allocate(&(kl_allocation_problem){cases[i].nodes, 2, cases[i].jobs, 2, cases[i].load},
                              got, &err));
        for (size_t j = 0; j < KL_COUNT(got); j++)
            if (got[j].workers != cases[i].want[j].workers || got[j].waits != cases[i].want[j].waits)
                fail_msg("%s: job %zu got %u, waits=%d", cases[i].name, j, got[j].workers, got[j].waits);
    }
}

static void test_bad_arguments_are_refused(void **state) {
    (void)state;
    static const kl_job_request jobs[] = {
        {CPUS(1), 3, 2, HAS(0)}, {CPUS(-1), 1, 2, HAS(0)}, {CPUS(1), 1, 2, HAS(1)}};
    kl_error err;
    kl_job_allocation share;
    for (size_t i = 0; i < KL_COUNT(jobs); i++)
        assert_int_equal(kl_allocate(&(kl_allocation_problem){NULL, 0, &jobs[i], 1, 1}, &share, &err),
                         KL_EINVAL);
    assert_int_equal(kl_allocate(&(kl_allocation_problem){.target_load = NAN}, &share, &err), KL_EINVAL);
}

/* A cluster with a scheduler that puts each new worker on any node that has room. */
typedef struct {
    kl_rng rng;
    kl_allocation_problem cluster;
    kl_cluster_node nodes[MAX_NODES];
    kl_job_request jobs[MAX_JOBS];
    double curves[MAX_JOBS][MAX_WORKERS];
    uint32_t placed[MAX_JOBS][MAX_WORKERS];
    kl_job_allocation shares[MAX_JOBS];
} world;

static uint32_t draw(world *w, uint32_t least, uint32_t most) {
    return least + (uint32_t)kl_rng_below(&w->rng, most - least + 1);
}

/* In a plain world all workers are alike, and all curves concave. */
static void make_world(world *w, uint64_t seed, bool plain) {
    *w = (world){.rng = {seed}};
    w->cluster = (kl_allocation_problem){w->nodes, draw(w, 2, MAX_NODES), w->jobs, draw(w, 1, MAX_JOBS), 1};
    if (!plain) w->cluster.target_load = draw(w, 6, 10) / 10.0;
    for (size_t i = 0; i < MAX_NODES; i++)
        w->nodes[i].capacity = (kl_resources){draw(w, 3, 12), draw(w, 8, 30), draw(w, 0, 4)};
    for (size_t j = 0; j < MAX_JOBS; j++) {
        kl_job_request *job = &w->jobs[j];
        *job = (kl_job_request){{1, 0, 0},    1,           draw(w, 3, MAX_WORKERS),
                                w->curves[j], MAX_WORKERS, .placed = w->placed[j]};
        double gain = 1;
        for (size_t k = 0; k < MAX_WORKERS; k++) {
            w->curves[j][k] = (k ? w->curves[j][k - 1] : 0) + gain;
            gain = plain ? gain * draw(w, 75, 100) / 100 : kl_rng_unit(&w->rng) - 0.2;
        }
        if (plain) continue;
        job->worker = (kl_resources){draw(w, 1, 3), draw(w, 0, 6), draw(w, 0, 3) / 3};
        job->min_workers = draw(w, 1, 3);
        job->speedup_count = draw(w, 0, 2) * MAX_WORKERS / 2;
    }
}

static bool has_room(const world *w, uint32_t node, kl_resources need) {
    for (size_t j = 0; j < w->cluster.job_request_count; j++)
        for (size_t k = 0; k < w->jobs[j].placed_count; k++) {
            if (w->placed[j][k] != node) continue;
            need.millicpu += w->jobs[j].worker.millicpu;
            need.memory_bytes += w->jobs[j].worker.memory_bytes;
            need.gpus += w->jobs[j].worker.gpus;
        }
    const kl_resources *has = &w->nodes[node].capacity;
    return need.millicpu <= has->millicpu && need.memory_bytes <= has->memory_bytes && need.gpus <= has->gpus;
}

static bool schedule(world *w, size_t j) {
    uint32_t count = (uint32_t)w->cluster.node_count, first = draw(w, 0, count - 1);
    for (uint32_t i = 0; i < count; i++) {
        if (!has_room(w, (first + i) % count, w->jobs[j].worker)) continue;
        w->placed[j][w->jobs[j].placed_count++] = (first + i) % count;
        return true;
    }
    return false;
}

/* Whether any job has, or was to have, another count than before. */
static bool play_round(world *w) {
    kl_error err;
    kl_job_allocation again[MAX_JOBS];
    assert_ok(kl_allocate(&w->cluster, w->shares, &err));
    assert_ok(kl_allocate(&w->cluster, again, &err));
    bool changed = false;
    for (size_t j = 0; j < w->cluster.job_request_count; j++) {
        kl_job_request *job = &w->jobs[j];
        assert_int_equal(w->shares[j].workers, again[j].workers);
        assert_in_range(w->shares[j].workers, job->min_workers, job->max_workers);
        changed |= !w->shares[j].waits && w->shares[j].workers != job->placed_count;
        job->placed_count = KL_MIN(job->placed_count, w->shares[j].workers);
    }
    for (size_t j = 0; j < w->cluster.job_request_count; j++)
        while (!w->shares[j].waits && w->jobs[j].placed_count < w->shares[j].workers && schedule(w, j)) {
        }
    return changed;
}

/* The jobs arrive one at a time. */
static void play(world *w, uint64_t seed) {
    size_t jobs = w->cluster.job_request_count;
    for (size_t arrived = 1; arrived <= jobs; arrived++) {
        w->cluster.job_request_count = arrived;
        for (int round = 0; play_round(w); round++)
            if (round == 20) fail_msg("seed %d does not settle", (int)seed);
    }
}

static void test_random_clusters_settle_on_counts_that_fit(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 5000; seed++) {
        world w;
        make_world(&w, seed, false);
        play(&w, seed);
    }
}

static double best_total(const world *w, size_t room) {
    double best[MAX_NODES * 12 + 1] = {0}; /* of the jobs so far, by the room that they have */
    for (size_t j = 0; j < w->cluster.job_request_count; j++)
        for (size_t r = room + 1; r--;) {
            best[r] = -INFINITY;
            for (size_t k = 1; k <= KL_MIN(r, w->jobs[j].max_workers); k++)
                best[r] = fmax(best[r], best[r - k] + w->curves[j][k - 1]);
        }
    return best[room];
}

static void assert_near_best(const world *w, double factor) {
    size_t room = 0;
    double total = 0;
    for (size_t i = 0; i < w->cluster.node_count; i++) room += (size_t)w->nodes[i].capacity.millicpu;
    for (size_t j = 0; j < w->cluster.job_request_count; j++) total += w->curves[j][w->shares[j].workers - 1];
    assert_true(total * factor >= best_total(w, room) && total <= best_total(w, room) + 1e-9);
}

static void test_like_workers_get_the_best_total_speedup(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        world w;
        kl_error err;
        make_world(&w, seed, true);
        assert_ok(kl_allocate(&w.cluster, w.shares, &err));
        assert_near_best(&w, 1 + 1e-9);
        play(&w, seed);
        assert_near_best(&w, 1.1); /* those who came first keep their bonus */
    }
}

static void test_noise_in_the_curves_moves_no_pod(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        world w;
        make_world(&w, seed, true);
        play_round(&w);
        for (size_t j = 0; j < MAX_JOBS; j++) {
            double error = 0.96 + 0.08 * kl_rng_unit(&w.rng);
            for (size_t k = 0; k < MAX_WORKERS; k++) w.curves[j][k] *= error;
        }
        assert_false(play_round(&w));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_rules),
        cmocka_unit_test(test_bad_arguments_are_refused),
        cmocka_unit_test(test_random_clusters_settle_on_counts_that_fit),
        cmocka_unit_test(test_like_workers_get_the_best_total_speedup),
        cmocka_unit_test(test_noise_in_the_curves_moves_no_pod),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
