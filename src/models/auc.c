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
            auc->bins.at[kept - 1].weights[0] += bin.weights[0];
            auc->bins.at[kept - 1].weights[1] += bin.weights[1];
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
        size_t place = auc->sorter.places.at[left];
        uint32_t rank = (uint32_t)ranks[place];
        for (; binned && bins[binned - 1].rank > rank; binned--) bins[binned + left] = bins[binned - 1];
        bins[binned + left] = (kl_auc_bin){.rank = rank};
        bins[binned + left].weights[positive] = auc->pending_weights[positive].at[place];
    }
    auc->pending[positive].count = auc->pending_weights[positive].count = 0;
    join_bins(auc, 0);
    return true;
}

bool kl_auc_add(kl_auc *auc, float score, bool positive, double weight) {
    if (auc->bins.count + auc->pending[0].count + auc->pending[1].count == 2 * (size_t)KL_AUC_EXACT) {
        if (!merge_pending(auc, false) || !merge_pending(auc, true)) return false;
        while (auc->bins.count > KL_AUC_EXACT) join_bins(auc, 1);
    }
    return kl_list_push(&auc->pending[positive], rank_of(score) >> auc->lost_bits) &&
           kl_list_push(&auc->pending_weights[positive], weight);
}

double kl_auc_value(kl_auc *auc) {
    double negatives = 0, positives = 0, ordered_pairs = 0;
    if (!merge_pending(auc, false) || !merge_pending(auc, true)) return -1;
    for (size_t i = 0; i < auc->bins.count; i++) {
        const double *weights = auc->bins.at[i].weights;
        ordered_pairs += weights[1] * (negatives + weights[0] / 2);
        negatives += weights[0];
        positives += weights[1];
    }
    return negatives > 0 && positives > 0 ? ordered_pairs / (negatives * positives) : NAN;
}

float kl_auc_score(const kl_auc *auc, size_t bin) {
    uint32_t rank = auc->bins.at[bin].rank << auc->lost_bits | (1U << auc->lost_bits) / 2;
    uint32_t bits = rank >> 31 ? rank & ~(1U << 31) : ~rank;
    float score;
    memcpy(&score, &bits, sizeof score);
    return score;
}

void kl_auc_free(kl_auc *auc) {
    free(auc->bins.at);
    for (size_t i = 0; i < KL_COUNT(auc->pending); i++) {
        free(auc->pending[i].at);
        free(auc->pending_weights[i].at);
    }
    kl_sorter_free(&auc->sorter);
    *auc = (kl_auc){0};
}
