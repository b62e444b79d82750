#include "models/auc.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static uint32_t rank_of(float score) {
    uint32_t bits;
    if (score == 0) score = 0; /* This turns -0 into 0. */
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* Drops `bits` more low bits of each rank, and joins the bins whose ranks are then equal. */
static void join_bins(kl_auc *auc, uint32_t bits) {
    size_t kept = 0;
    for (size_t i = 0; i < auc->bins.count; i++) {
        kl_auc_bin bin = auc->bins.at[i];
        bin.rank >>= bits;
        if (kept && auc->bins.at[kept - 1].rank == bin.rank) {
            auc->bins.at[kept - 1].counts[0] += bin.counts[0];
            auc->bins.at[kept - 1].counts[1] += bin.counts[1];
        } else {
            auc->bins.at[kept++] = bin;
        }
    }
    auc->bins.count = kept;
    auc->lost_bits += bits;
}

/* Sorts one class's pending ranks and merges them into the bins, from the back. Returns false if out of
 * memory. */
static bool merge_pending(kl_auc *auc, bool positive) {
    const uint64_t *ranks = auc->pending[positive].at;
    size_t binned = auc->bins.count, left = auc->pending[positive].count;
    if (!left) return true;
    if (!kl_list_reserve(&auc->bins, binned + left) || kl_sort(&auc->sorter, ranks, left, &(kl_error){0}))
        return false;
    kl_auc_bin *bins = auc->bins.at;
    for (auc->bins.count += left; left--;) {
        uint32_t rank = (uint32_t)ranks[auc->sorter.places.at[left]];
        for (; binned && bins[binned - 1].rank > rank; binned--) bins[binned + left] = bins[binned - 1];
        bins[binned + left] = (kl_auc_bin){.rank = rank, .counts = {!positive, positive}};
    }
    auc->pending[positive].count = 0;
    join_bins(auc, 0);
    return true;
}

bool kl_auc_add(kl_auc *auc, float score, bool positive) {
    if (auc->bins.count + auc->pending[0].count + auc->pending[1].count == 2 * (size_t)KL_AUC_EXACT) {
        if (!merge_pending(auc, false) || !merge_pending(auc, true)) return false;
        while (auc->bins.count > KL_AUC_EXACT) join_bins(auc, 1);
    }
    return kl_list_push(&auc->pending[positive], rank_of(score) >> auc->lost_bits);
}

double kl_auc_value(kl_auc *auc) {
    double negatives = 0, positives = 0, ordered_pairs = 0;
    if (!merge_pending(auc, false) || !merge_pending(auc, true)) return -1;
    for (size_t i = 0; i < auc->bins.count; i++) {
        const uint64_t *counts = auc->bins.at[i].counts;
        ordered_pairs += (double)counts[1] * (negatives + (double)counts[0] / 2);
        negatives += (double)counts[0];
        positives += (double)counts[1];
    }
    return negatives > 0 && positives > 0 ? ordered_pairs / (negatives * positives) : NAN;
}

void kl_auc_free(kl_auc *auc) {
    free(auc->bins.at);
    for (size_t i = 0; i < KL_COUNT(auc->pending); i++) free(auc->pending[i].at);
    kl_sorter_free(&auc->sorter);
    *auc = (kl_auc){0};
}
