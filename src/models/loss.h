/* loss.h: what a network's outputs mean, and their loss.
 *
 * A regression has one output: the label, standardised. Two classes have one: the log odds of the second.
 * More classes have one each, under a softmax. */
#ifndef KL_MODELS_LOSS_H
#define KL_MODELS_LOSS_H

#include "data/schema/columns.h"
#include "kilter/data.h"

typedef struct {
    uint32_t classes;   /* 0 for a regression */
    double mean, scale; /* These standardise a regression's label. */
    double mean_weight; /* Of the training records. It is needed only for batches that have weights. */
} kl_loss;

kl_loss kl_loss_of(const kl_columns *columns, bool classify);
static inline uint32_t kl_loss_outputs(const kl_loss *loss) { return loss->classes > 2 ? loss->classes : 1; }
static inline const char *kl_loss_name(const kl_loss *loss) { return loss->classes ? "logloss" : "mse"; }
/* The baseline is the best constant prediction for the data that `columns` describes. This gives its outputs.
 */
void kl_loss_baseline_outputs(const kl_loss *loss, const kl_columns *columns, float *outputs);

/* Returns the batch's mean squared error or log loss, in the label's own units. Sets `gradients`, which is
 * shaped like `outputs`. A regression's gradients are in standardised units. Each record counts for its
 * weight divided by the mean weight. Dividing by the batch's own weights instead would bias rare heavy
 * records. */
double kl_loss_compute(const kl_loss *loss, const kl_batch *batch, const float *outputs, float *gradients);

/* These interpret one record's outputs. The first returns a regression's value or, with two classes, the
 * probability of the second class. The other returns the most likely class. */
double kl_loss_value(const kl_loss *loss, const float *outputs);
uint32_t kl_loss_class(const kl_loss *loss, const float *outputs);
/* Sets kl_loss_outputs values: that of kl_loss_value or, with more classes, the probability of each. */
void kl_loss_predictions(const kl_loss *loss, const float *outputs, double *predictions);
/* Returns the significant digits needed to print a prediction in full. A label that varies little around a
 * large mean needs more. */
int kl_loss_digits(const kl_loss *loss);

#endif
