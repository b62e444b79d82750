#include "autoscale/goodput.h"

#include <math.h>

#include "base/util.h"

#define CLEARLY 1.05    /* A choice must be better by this factor to replace the current one. */
#define WORKER_COST 0.2 /* Twice the workers must be 2^0.2 = 1.15 times as fast. */
#define TRIAL_S 1.0     /* A new worker count is timed for this long. */
/* Each return to a count that was tried multiplies the wait before the next change by this. */
#define PATIENCE 4.0
/* After this many such waits, the timings of larger counts are forgotten, so they are tried again. */
#define RETRY_STAYS 16

double kl_goodput_gain(const kl_goodput *model, uint32_t stride) {
    return (model->noise + 1) / (model->noise / stride + 1);
}

static double goodput(const kl_goodput *model, uint32_t workers, uint32_t stride) {
    return kl_goodput_gain(model, stride) / kl_throughput_update_s(&model->throughput, workers, stride);
}

static uint32_t best_stride(const kl_goodput *model, uint32_t workers, uint64_t most) {
    uint32_t best = 1;
    double best_goodput = 0;
    most = KL_MIN(most, model->most_stride);
    for (uint64_t next = 1, stride = 0; stride < most; next += (next + 3) / 4) {
        stride = KL_MIN(next, most);
        double value = goodput(model, workers, (uint32_t)stride);
        if (value <= best_goodput) continue;
        best_goodput = value;
        best = (uint32_t)stride;
    }
    return best;
}

uint32_t kl_goodput_stride(const kl_goodput *model, uint32_t workers, uint32_t current) {
    uint32_t best = best_stride(model, workers, 2 * (uint64_t)current);
    return goodput(model, workers, best) > CLEARLY * goodput(model, workers, current) ? best : current;
}

double kl_goodput_speedup(const kl_goodput *model, uint32_t workers) {
    return goodput(model, workers, best_stride(model, workers, UINT32_MAX)) /
           goodput(model, 1, best_stride(model, 1, UINT32_MAX));
}

uint32_t kl_goodput_reach(const kl_goodput *model) {
    return KL_MIN(2 * kl_throughput_most_tried(&model->throughput), model->throughput.slots + 1);
}

static double merit(const kl_goodput *model, uint32_t workers) {
    return kl_goodput_speedup(model, workers) / pow(workers, WORKER_COST);
}

static uint32_t best_workers(const kl_sizer *sizer, const kl_goodput *model, uint32_t current) {
    uint32_t best = current, most = KL_MIN(sizer->most, kl_goodput_reach(model));
    double bar = CLEARLY * merit(model, current);
    for (uint32_t workers = sizer->least; workers <= most; workers++) {
        double value = merit(model, workers);
        if (value <= bar) continue;
        bar = value;
        best = workers;
    }
    return best;
}

uint32_t kl_sizer_advise(kl_sizer *sizer, kl_goodput *model, uint32_t workers, double seconds) {
    double stay_s = TRIAL_S * pow(PATIENCE, sizer->returns);
    sizer->stayed_s += seconds;
    if (sizer->stayed_s < (sizer->returned ? stay_s : TRIAL_S)) return workers;
    if (sizer->stayed_s > RETRY_STAYS * stay_s) kl_throughput_forget_above(&model->throughput, workers);
    uint32_t best = best_workers(sizer, model, workers);
    if (best == workers) return workers;
    sizer->returned = kl_throughput_has_tried(&model->throughput, best);
    sizer->returns += sizer->returned;
    sizer->stayed_s = 0;
    return best;
}
