/* Random histories of pods: whatever comes and goes, ranks are unique and their holders keep them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "launch/rank_assignment.h"
#include "support/check.h"

enum { RANKS = 5, EVENTS = 60, HISTORIES = 200 };

static void add_pod(json_t *items, int number, kl_rng *rng) {
    char name[16], ip[16];
    snprintf(name, sizeof name, "n%02d", number);
    snprintf(ip, sizeof ip, "10.0.0.%d", (int)kl_rng_below(rng, 12)); /* some share one */
    json_array_append_new(items, json_pack("{s{ss ss} s{ss ss}}", "metadata", "name", name, "uid", name,
                                           "status", "phase", "Running", "podIP", ip));
}

static void change(json_t *items, int number, kl_rng *rng) {
    size_t count = json_array_size(items), victim = kl_rng_below(rng, count);
    json_t *pod = json_array_get(items, victim);
    switch (count ? kl_rng_below(rng, 6) : 5) {
    case 0: json_array_remove(items, victim); break;
    case 1: json_object_set_new(json_object_get(pod, "status"), "phase", json_string("Failed")); break;
    case 2:
        json_object_set_new(json_object_get(pod, "metadata"), "deletionTimestamp", json_string("1"));
        break;
    default: add_pod(items, number, rng);
    }
}

static void check(const kl_rank_assignment *before, const kl_rank_assignment *after, const kl_pods *pods,
                  uint32_t count) {
    uint32_t live = kl_pods_count(pods, "Running");
    assert_int_equal(kl_rank_assignment_taken(after), count ? KL_MIN(live, count) : live);
    for (size_t rank = 0; rank < after->count; rank++) {
        const kl_pod *holder = kl_pods_find(pods, after->at[rank].uid);
        if (!*after->at[rank].uid) continue;
        assert_true(holder && kl_pod_is_live(holder) && !strcmp(holder->ip, after->at[rank].ip));
        assert_int_equal(kl_rank_assignment_rank_of(after, after->at[rank].uid), rank);
    }
    for (size_t rank = 0; rank < before->count; rank++) {
        const kl_pod *holder = kl_pods_find(pods, before->at[rank].uid);
        if (holder && kl_pod_is_live(holder))
            assert_int_equal(kl_rank_assignment_rank_of(after, holder->uid), rank);
    }
}

static void run_history(uint64_t seed, uint32_t count) {
    kl_rng rng = {seed};
    json_t *items = json_array();
    kl_pods pods = {0};
    kl_rank_assignment record = {0}, next = {0}, again = {0};
    kl_error err;
    for (int event = 0; event < EVENTS; event++) {
        change(items, event, &rng);
        if (kl_rng_below(&rng, 2)) continue; /* nobody saw this state */
        assert_ok(kl_pods_set(&pods, items, &err));
        assert_true(kl_rank_assignment_assign(&record, &pods, count, &next));
        check(&record, &next, &pods, count);
        assert_true(kl_rank_assignment_assign(&next, &pods, count, &again) &&
                    kl_rank_assignment_equal(&next, &again));
        assert_true(kl_rank_assignment_assign(NULL, &pods, count, &again));
        check(&(kl_rank_assignment){0}, &again, &pods, count);
        if (kl_rank_assignment_taken(&next) >= count) assert_true(kl_rank_assignment_copy(&record, &next));
    }
    free(record.at);
    free(next.at);
    free(again.at);
    kl_pods_free(&pods);
    json_decref(items);
}

static void test_histories(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < HISTORIES; seed++) run_history(seed, seed % 4 ? RANKS : 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_histories)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
