#include "models/curves.h"

#include "base/json.h"
#include "models/loss.h"

enum { ROC_POINTS = 100, CALIBRATION_BINS = 10 };

static double total_weight(const kl_auc *auc, bool positive) {
    double sum = 0;
    for (size_t i = 0; i < auc->bins.count; i++) sum += auc->bins.at[i].weights[positive];
    return sum;
}

double kl_average_precision(const kl_auc *auc) {
    double positives = 0, all = 0, sum = 0;
    for (size_t i = auc->bins.count; i--;) {
        const double *weights = auc->bins.at[i].weights;
        positives += weights[1];
        all += weights[0] + weights[1];
        if (weights[1] > 0) sum += weights[1] * (positives / all);
    }
    return positives > 0 ? sum / positives : NAN;
}

/* Takes `item`. The array is released, and NULL returned, if memory has run out. */
static json_t *append(json_t *array, json_t *item) {
    if (!json_array_append_new(array, item)) return array;
    json_decref(array);
    return NULL;
}

json_t *kl_roc_curve(const kl_auc *auc) {
    double totals[] = {total_weight(auc, false), total_weight(auc, true)}, sums[] = {0, 0}, last = 0;
    json_t *points = json_array();
    if (!(totals[0] > 0 && totals[1] > 0)) return points;
    points = append(points, json_pack("[ff]", 0.0, 0.0));
    for (size_t i = auc->bins.count; --i;) {
        double x = (sums[0] += auc->bins.at[i].weights[0]) / totals[0];
        double y = (sums[1] += auc->bins.at[i].weights[1]) / totals[1];
        /* A long straight piece, which equal scores make, keeps its start. */
        double next = auc->bins.at[i - 1].weights[0] / totals[0] + auc->bins.at[i - 1].weights[1] / totals[1];
        if (x + y - last < 2.0 / ROC_POINTS && next < 2.0 / ROC_POINTS) continue;
        points = append(points, json_pack("[ff]", x, y));
        last = x + y;
    }
    return append(points, json_pack("[ff]", 1.0, 1.0));
}

typedef struct {
    double weight, predicted, observed;
} calibration_sums;

json_t *kl_calibration_curve(const kl_auc *auc) {
    calibration_sums bins[CALIBRATION_BINS] = {0};
    double positives = total_weight(auc, true), total = total_weight(auc, false) + positives, below = 0;
    for (size_t i = 0; total > 0 && i < auc->bins.count; i++) {
        const double *weights = auc->bins.at[i].weights;
        double weight = weights[0] + weights[1], place = CALIBRATION_BINS * (below + weight / 2) / total;
        calibration_sums *bin = &bins[KL_MIN((size_t)place, CALIBRATION_BINS - 1)];
        bin->weight += weight;
        bin->predicted += weight * kl_loss_value(&(kl_loss){.classes = 2}, &(float){kl_auc_score(auc, i)});
        bin->observed += weights[1];
        below += weight;
    }
    json_t *list = json_array();
    double predicted = 0, error = 0;
    for (const calibration_sums *bin = bins; bin < bins + CALIBRATION_BINS; bin++) {
        if (!(bin->weight > 0)) continue;
        predicted += bin->predicted;
        error += fabs(bin->predicted - bin->observed);
        list = append(list, json_pack("{so so so}", "predicted", kl_json_real(bin->predicted / bin->weight),
                                      "observed", kl_json_real(bin->observed / bin->weight), "share",
                                      kl_json_real(bin->weight / total)));
    }
    return json_pack("{so so so so}", "predicted", kl_json_real(predicted / total), "observed",
                     kl_json_real(positives / total), "error", kl_json_real(error / total), "bins", list);
}
