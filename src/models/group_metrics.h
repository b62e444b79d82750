/* group_metrics.h: how well a model ranks the records within each group, such as a user's or a query's. */
#ifndef KL_MODELS_GROUP_METRICS_H
#define KL_MODELS_GROUP_METRICS_H

#include <jansson.h>
#include <stdint.h>

#include "base/util.h"

typedef struct {
    uint64_t group;
    double gain;         /* The label of a regression, or 0 or 1 for the classes. */
    float score, weight; /* The weight is above 0. */
} kl_ranked_record;

/* Sorts the records, and gives an object that the caller owns, or NULL if out of memory:
 *
 *     groups              their number
 *     auc, auc_groups     for `classes`, the mean AUC of the groups that have both, by their weights
 *     ndcg, ndcg_groups   the mean NDCG of the groups that have a gain, by their records' mean weights
 *
 * Equal scores share their gains. A mean of no groups is null, and so is the NDCG if a gain is negative. */
json_t *kl_group_metrics(kl_ranked_record *records, size_t count, bool classes);

#endif
