#include "models/group_metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/json.h"

typedef struct {
    double sum, weight;
    json_int_t groups;
} mean;

static int by_group_and_falling_score(const void *first, const void *second) {
    const kl_ranked_record *a = first, *b = second;
    return a->group != b->group ? KL_COMPARE(a->group, b->group) : KL_COMPARE(b->score, a->score);
}

static int by_falling_gain(const void *a, const void *b) {
    return KL_COMPARE(((const kl_ranked_record *)b)->gain, ((const kl_ranked_record *)a)->gain);
}

static size_t end_of_tie(const kl_ranked_record *records, size_t count, size_t first) {
    size_t end = first + 1;
    while (end < count && records[end].score == records[first].score) end++;
    return end;
}

static void add_auc(mean *auc, const kl_ranked_record *records, size_t count) {
    double positives = 0, negatives = 0, ordered_pairs = 0;
    for (size_t first = 0, end; first < count; first = end) {
        double tied[] = {0, 0};
        end = end_of_tie(records, count, first);
        for (size_t i = first; i < end; i++) tied[records[i].gain > 0] += records[i].weight;
        ordered_pairs += tied[0] * (positives + tied[1] / 2);
        negatives += tied[0];
        positives += tied[1];
    }
    if (positives == 0 || negatives == 0) return;
    auc->sum += (positives + negatives) * (ordered_pairs / (positives * negatives));
    auc->weight += positives + negatives;
    auc->groups++;
}

static double discount(size_t place) { return 1 / log2((double)place + 2); }

/* It leaves the records in another order. */
static void add_ndcg(mean *ndcg, kl_ranked_record *records, size_t count) {
    double gain = 0, ideal = 0, weight = 0;
    for (size_t first = 0, end; first < count; first = end) {
        double gains = 0, discounts = 0;
        end = end_of_tie(records, count, first);
        for (size_t i = first; i < end; i++) {
            gains += records[i].gain < 0 ? NAN : records[i].gain;
            discounts += discount(i);
            weight += records[i].weight / (double)count;
        }
        gain += gains * discounts / (double)(end - first);
    }
    if (gain == 0) return;
    qsort(records, count, sizeof *records, by_falling_gain);
    for (size_t i = 0; i < count; i++) ideal += records[i].gain * discount(i);
    ndcg->sum += weight * gain / ideal;
    ndcg->weight += weight;
    ndcg->groups++;
}

json_t *kl_group_metrics(kl_ranked_record *records, size_t count, bool classes) {
    mean auc = {0}, ndcg = {0};
    json_int_t groups = 0;
    if (count) qsort(records, count, sizeof *records, by_group_and_falling_score);
    for (size_t first = 0, end = 0; first < count; first = end, groups++) {
        while (end < count && records[end].group == records[first].group) end++;
        if (classes) add_auc(&auc, records + first, end - first);
        add_ndcg(&ndcg, records + first, end - first);
    }
    return json_pack("{sI so* so* so sI}", "groups", groups, "auc",
                     classes ? kl_json_real(auc.sum / auc.weight) : NULL, "auc_groups",
                     classes ? json_integer(auc.groups) : NULL, "ndcg", kl_json_real(ndcg.sum / ndcg.weight),
                     "ndcg_groups", ndcg.groups);
}
