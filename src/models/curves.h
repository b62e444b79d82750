/* curves.h: what the scores of a model of two classes show besides their AUC. Call kl_auc_value first, which
 * sorts them. The scores are log odds. */
#ifndef KL_MODELS_CURVES_H
#define KL_MODELS_CURVES_H

#include <jansson.h>

#include "models/auc.h"

/* Returns the area under the curve of precision by recall, as steps: the average precision. It is NaN if
 * there is no positive record. */
double kl_average_precision(const kl_auc *auc);

/* The caller owns these results, which are NULL if out of memory. */

/* Gives up to about 100 points [false positive rate, true positive rate], from [0, 0] to [1, 1]. There are
 * none unless both classes have occurred. */
json_t *kl_roc_curve(const kl_auc *auc);
/* Gives the mean probability as "predicted", and the share of positives as "observed". "bins" has the same
 * two, and its "share" of the weight, for each tenth of the records by score; equal scores stay together.
 * "error" is the mean distance between the two in the bins. */
json_t *kl_calibration_curve(const kl_auc *auc);

#endif
