#include "models/loss.h"

#include <float.h>
#include <math.h>

#include "models/exp_log.h"

kl_loss kl_loss_of(const kl_columns *columns, bool classify) {
    double mean_weight = columns->weight / (double)columns->records;
    if (classify)
        return (kl_loss){.classes = (uint32_t)columns->label.classes.count, .mean_weight = mean_weight};
    bool inherited = columns->label.inherited;
    double scale = inherited ? columns->label.scale : columns->label.moments.deviation;
    return (kl_loss){.mean = inherited ? columns->label.centre : columns->label.moments.mean,
                     .scale = scale > 0 ? scale : 1,
                     .mean_weight = mean_weight};
}

/* A class with no weight, as a parent's may be, counts as half a record. */
static double class_weight(const kl_loss *loss, const kl_columns *columns, uint32_t class) {
    double weight = columns->label.classes.at[class].weight;
    return weight > 0 ? weight : loss->mean_weight / 2;
}

void kl_loss_baseline_outputs(const kl_loss *loss, const kl_columns *columns, float *outputs) {
    if (!loss->classes) {
        outputs[0] = (float)((columns->label.moments.mean - loss->mean) / loss->scale);
    } else if (loss->classes == 2) {
        outputs[0] = (float)kl_ln(class_weight(loss, columns, 1) / class_weight(loss, columns, 0));
    } else {
        for (uint32_t c = 0; c < loss->classes; c++)
            outputs[c] = (float)kl_ln(class_weight(loss, columns, c) * loss->classes / columns->weight);
    }
}

static double lesser_odds(double x) { return kl_exp(-fabs(x)); }
static double sigmoid(double x, double lesser) { return (x < 0 ? lesser : 1) / (1 + lesser); }

/* Each of these three gives one record's loss, and sets its gradient times `weight`. */

static double squared_error(const kl_loss *loss, float output, double label, double weight, float *gradient) {
    double error = output - (label - loss->mean) / loss->scale;
    *gradient = (float)(2 * error * weight);
    return error * loss->scale * error * loss->scale;
}

static double binary_loss(float output, bool second, double weight, float *gradient) {
    double wrong = second ? -output : output; /* These are the log odds of the wrong class. */
    double lesser = lesser_odds(wrong);
    *gradient = (float)((second ? -weight : weight) * sigmoid(wrong, lesser));
    return (wrong > 0 ? wrong : 0) + kl_ln(1 + lesser);
}

static double softmax_loss(const kl_loss *loss, const float *outputs, int32_t class, double weight,
                           float *gradients) {
    double largest = outputs[kl_loss_class(loss, outputs)], sum = 0;
    for (uint32_t c = 0; c < loss->classes; c++) {
        double odds = kl_exp(outputs[c] - largest);
        gradients[c] = (float)odds;
        sum += odds;
    }
    for (uint32_t c = 0; c < loss->classes; c++) gradients[c] = (float)(gradients[c] * (weight / sum));
    gradients[class] -= (float)weight;
    return kl_ln(sum) + (largest - outputs[class]);
}

double kl_loss_compute(const kl_loss *loss, const kl_batch *batch, const float *outputs, float *gradients) {
    double share = 1.0 / batch->count, sum = 0;
    for (size_t r = 0; r < batch->count; r++) {
        size_t at = r * kl_loss_outputs(loss);
        double weight = batch->weights ? batch->weights[r] / loss->mean_weight : 1;
        if (!loss->classes)
            sum +=
                weight * squared_error(loss, outputs[at], batch->labels[r], weight * share, gradients + at);
        else if (loss->classes == 2)
            sum += weight * binary_loss(outputs[at], batch->classes[r] == 1, weight * share, gradients + at);
        else
            sum +=
                weight * softmax_loss(loss, outputs + at, batch->classes[r], weight * share, gradients + at);
    }
    return sum * share;
}

double kl_loss_value(const kl_loss *loss, const float *outputs) {
    return loss->classes ? sigmoid(outputs[0], lesser_odds(outputs[0]))
                         : loss->mean + loss->scale * outputs[0];
}

uint32_t kl_loss_class(const kl_loss *loss, const float *outputs) {
    if (loss->classes == 2) return outputs[0] > 0;
    uint32_t best = 0;
    for (uint32_t c = 1; c < loss->classes; c++)
        if (outputs[c] > outputs[best]) best = c;
    return best;
}

void kl_loss_predictions(const kl_loss *loss, const float *outputs, double *predictions) {
    if (loss->classes <= 2) {
        *predictions = kl_loss_value(loss, outputs);
        return;
    }
    double largest = outputs[kl_loss_class(loss, outputs)], sum = 0;
    for (uint32_t c = 0; c < loss->classes; c++) sum += predictions[c] = kl_exp(outputs[c] - largest);
    for (uint32_t c = 0; c < loss->classes; c++) predictions[c] /= sum;
}

int kl_loss_digits(const kl_loss *loss) {
    int digits = FLT_DECIMAL_DIG;
    double size = fabs(loss->mean);
    while (digits < DBL_DECIMAL_DIG && size > 100 * loss->scale) size /= 10, digits++;
    return digits;
}
