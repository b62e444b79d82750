#include "data/dataset/holdout.h"

#include "base/hash.h"

/* These two spread `total` records evenly over the blocks. */
static uint64_t before_block(const kl_holdout *h, uint64_t total, uint64_t block) {
    return block * total / h->blocks;
}

static uint64_t block_of(const kl_holdout *h, uint64_t total, uint64_t n) {
    return ((n + 1) * h->blocks - 1) / total;
}

static uint64_t kept_before_run(const kl_holdout *h, uint64_t block) {
    uint64_t first = before_block(h, h->kept, block), count = before_block(h, h->kept, block + 1) - first;
    return first + ((kl_derive(h->seed, block) >> 1) + h->fold) % (count + 1);
}

uint64_t kl_holdout_kept(const kl_holdout *h, uint64_t n) {
    if (!h->held) return n;
    uint64_t block = block_of(h, h->kept, n);
    return n + before_block(h, h->held, block + (n >= kept_before_run(h, block)));
}

uint64_t kl_holdout_held(const kl_holdout *h, uint64_t n) {
    return n + kept_before_run(h, block_of(h, h->held, n));
}

uint64_t kl_holdout_kept_before(const kl_holdout *h, uint64_t place) {
    if (!h->held) return place;
    uint64_t low = 0, high = h->kept;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (kl_holdout_kept(h, middle) < place)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
