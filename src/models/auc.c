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

/* Moves the sorted bins that start at `first` to the front of the list. On the way it drops `bits` more low
 * bits of each rank, and joins the bins whose ranks are then equal. */
static void merge(kl_auc *auc, size_t first, uint32_t bits) {
    size_t kept = 0;
    for (size_t i = 0; i < auc->bins.count; i++) {
        kl_auc_bin bin = auc->bins.at[first + i];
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

/* Sorts the bins and joins those of equal rank. Returns false if out of memory. */
static bool compact(kl_auc *auc) {
    size_t count = auc->bins.count;
    if (!kl_list_reserve(&auc->ranks, count)) return false;
    for (size_t i = 0; i < count; i++) auc->ranks.at[i] = auc->bins.at[i].rank;
    if (kl_sort(&auc->sorter, auc->ranks.at, count, &(kl_error){0})) return false;
    for (size_t i = 0; i < count; i++) auc->bins.at[count + i] = auc->bins.at[auc->sorter.places.at[i]];
    merge(auc, count, 0);
    return true;
}

bool kl_auc_add(kl_auc *auc, float score, bool positive) {
    if (auc->bins.count == 2 * (size_t)KL_AUC_EXACT) {
        if (!compact(auc)) return false;
        while (auc->bins.count > KL_AUC_EXACT) merge(auc, 0, 1);
    }
    kl_auc_bin bin = {.rank = rank_of(score) >> auc->lost_bits, .counts = {!positive, positive}};
    return kl_list_reserve(&auc->bins, 2 * (auc->bins.count + 1)) && kl_list_push(&auc->bins, bin);
}

double kl_auc_value(kl_auc *auc) {
    double negatives = 0, positives = 0, ordered_pairs = 0;
    if (!compact(auc)) return -1;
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
    free(auc->ranks.at);
    kl_sorter_free(&auc->sorter);
    *auc = (kl_auc){0};
}
