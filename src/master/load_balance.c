#include "master/load_balance.h"

#include "job/slot_tree.h"

enum {
    SLACK_US = 1000,   /* Differences in time below this never make a worker slow. */
    TRIAL_TIMES = 200, /* An excluded worker is tried again after this many times its time for one slot. */
    FEWEST_LEASES = 3, /* A worker is not judged by fewer, because the first may have to read its data. */
};

static void note(kl_recent *recent, uint64_t us) {
    recent->us[recent->count++ % KL_RECENT] = KL_MIN(us, UINT32_MAX);
}

static uint64_t least(const kl_recent *recent) {
    uint64_t us = recent->us[0];
    for (size_t i = 1; i < KL_MIN(recent->count, KL_RECENT); i++) us = KL_MIN(us, recent->us[i]);
    return us;
}

void kl_load_note_times(kl_member *worker, uint32_t slots, kl_times times) {
    if (times.pull) note(&worker->pull, times.pull);
    note(&worker->slot, times.compute / slots + 1);
    note(&worker->push, times.push);
}

static bool is_measured(const kl_member *worker) { return worker->slot.count >= KL_RECENT; }

static uint64_t time_for(const kl_member *worker, uint32_t slots, uint32_t pushes) {
    return least(&worker->pull) + slots * least(&worker->slot) + pushes * least(&worker->push);
}

typedef struct {
    kl_member **workers; /* The first `fast` of them are those that are not slow. */
    uint32_t count, fast, slots;
    const kl_member *fastest;
} sharing;

/* All fast workers count as being as fast as the fastest, so that noise does not move slots among them. */
static const kl_member *pace_of(const sharing *s, uint32_t w) {
    return w < s->fast ? s->fastest : s->workers[w];
}

/* A worker is slow if it takes 1.5 times as long as the fastest over KL_RECENT leases. Every lease that it
 * takes to find that out holds up a step, so fewer leases are enough if it takes 4 times as long. */
static bool is_slow(const kl_member *worker, uint32_t slots, uint64_t best_us) {
    if (best_us == UINT64_MAX || worker->slot.count < FEWEST_LEASES) return false;
    return time_for(worker, slots, 1) >
           (is_measured(worker) ? best_us + best_us / 2 : 4 * best_us) + SLACK_US;
}

static void sort_out_the_slow(sharing *s) {
    uint32_t even = (s->slots + s->count - 1) / s->count, slow_count = 0;
    uint64_t best_us = UINT64_MAX;
    for (uint32_t w = 0; w < s->count; w++) {
        if (s->workers[w]->slot.count < FEWEST_LEASES || time_for(s->workers[w], even, 1) >= best_us)
            continue;
        s->fastest = s->workers[w];
        best_us = time_for(s->fastest, even, 1);
    }
    kl_member *slow[KL_MAX_MEMBERS];
    for (uint32_t w = 0; w < s->count; w++) {
        kl_member *worker = s->workers[w];
        if (is_slow(worker, even, best_us))
            slow[slow_count++] = worker;
        else
            s->workers[s->fast++] = worker;
    }
    for (uint32_t w = 0; w < slow_count; w++) s->workers[s->fast + w] = slow[w];
}

static uint32_t share_evenly(uint32_t count, uint32_t slots, uint32_t *shares) {
    count = KL_MIN(count, slots);
    for (uint32_t w = 0; w < count; w++) shares[w] = slots / count + (w < slots % count);
    return count;
}

/* Gives each worker as many slots as it can finish within that time. Returns how many are left over. */
static uint32_t fill(const sharing *s, uint64_t within_us, uint32_t *shares) {
    uint32_t left = s->slots;
    for (uint32_t w = 0; w < s->count; w++) {
        const kl_member *pace = pace_of(s, w);
        uint64_t fixed_us = time_for(pace, 0, 1);
        shares[w] =
            within_us < fixed_us ? 0 : (uint32_t)KL_MIN((within_us - fixed_us) / least(&pace->slot), left);
        left -= shares[w];
    }
    return left;
}

/* Searches for the shortest time within which no slot is left over. */
static void share_by_speed(const sharing *s, uint32_t *shares) {
    uint64_t low_us = 0, high_us = time_for(s->fastest, s->slots, 1);
    while (low_us < high_us) {
        uint64_t middle_us = low_us + (high_us - low_us) / 2;
        if (fill(s, middle_us, shares))
            low_us = middle_us + 1;
        else
            high_us = middle_us;
    }
    fill(s, high_us, shares);
}

/* A share costs one push for each node of the slot tree that it is made of. */
static uint64_t step_time(const sharing *s, const uint32_t *shares, uint32_t count) {
    uint64_t longest_us = 0;
    for (uint32_t w = 0, first = 0; w < count; w++) {
        uint32_t pushes = 0;
        for (uint32_t end = first + shares[w]; first < end; pushes++)
            first += kl_tree_node(s->slots, first, end);
        if (pushes) longest_us = KL_MAX(longest_us, time_for(pace_of(s, w), shares[w], pushes));
    }
    return longest_us;
}

/* Only work shows whether an excluded worker is still slow, so now and then it takes a slot from the last
 * share. Returns the new number of shares. */
static uint32_t try_the_excluded(const sharing *s, uint64_t now_us, uint32_t *shares, uint32_t used) {
    for (uint32_t w = used; w < s->count; w++) {
        kl_member *worker = s->workers[w];
        if (w < s->fast) continue; /* It is fast, and there were only too few slots. */
        if (!worker->excluded_us) worker->excluded_us = now_us;
        if (now_us - worker->excluded_us > TRIAL_TIMES * time_for(worker, 1, 1)) {
            worker->excluded_us = now_us;
            worker->trials = FEWEST_LEASES;
        }
        if (!worker->trials) continue;
        worker->trials--;
        if (!--shares[used - 1]) used--;
        KL_SWAP(s->workers[used], s->workers[w]);
        shares[used] = 1;
        return used + 1;
    }
    return used;
}

uint32_t kl_load_balance(kl_member **workers, uint32_t count, uint32_t slots, bool times_work,
                         uint64_t now_us, uint32_t *shares) {
    if (!count || !slots) return 0;
    sharing s = {.workers = workers, .count = count, .slots = slots};
    sort_out_the_slow(&s);
    uint32_t used = share_evenly(s.fast, slots, shares);
    if (s.fastest && s.fast < count && s.fast < slots) {
        uint32_t uneven[KL_MAX_MEMBERS] = {0};
        share_by_speed(&s, uneven);
        /* Uneven shares cost more pushes, so they must promise to save a tenth of the step. */
        if (step_time(&s, uneven, count) < step_time(&s, shares, used) / 10 * 9) {
            used = 0;
            for (uint32_t w = 0; w < count; w++) {
                if (!uneven[w]) continue;
                KL_SWAP(workers[used], workers[w]);
                shares[used++] = uneven[w];
            }
        }
    }
    for (uint32_t w = 0; w < KL_MAX(used, s.fast); w++) workers[w]->excluded_us = workers[w]->trials = 0;
    return times_work ? try_the_excluded(&s, now_us, shares, used) : used;
}
