/* auc.h: the area under the ROC curve of a stream of scores, in bounded memory. Ties count half.
 *
 * It is exact up to KL_AUC_EXACT distinct scores. Beyond that, scores lose as few of their last bits as will
 * leave that many. */
#ifndef KL_MODELS_AUC_H
#define KL_MODELS_AUC_H

#include "params/key_sort.h"

enum { KL_AUC_EXACT = 1 << 19 };

typedef struct {
    uint32_t rank;     /* A score's bits, transformed so that they sort as the scores do. */
    double weights[2]; /* negatives, positives */
} kl_auc_bin;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_auc_bin) bins;     /* Their ranks are distinct and ascending. */
    KL_LIST(uint64_t) pending[2]; /* The ranks of negatives and of positives that are in no bin yet. */
    KL_LIST(double) pending_weights[2];
    kl_sorter sorter;
    uint32_t lost_bits;
} kl_auc;

bool kl_auc_add(kl_auc *auc, float score, bool positive, double weight); /* false if out of memory */
/* Returns NaN unless both classes have been added, and -1 if out of memory. */
double kl_auc_value(kl_auc *auc);
float kl_auc_score(const kl_auc *auc, size_t bin); /* Returns the score in the middle of a bin. */
void kl_auc_free(kl_auc *auc);

#endif
