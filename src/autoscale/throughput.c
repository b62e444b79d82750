#include "autoscale/throughput.h"

#include <assert.h>
#include <math.h>

#include "base/util.h"

enum { MEMORY = 8 }; /* A moving mean covers about this many timings. */

static void forget(kl_throughput *model, size_t index) {
    kl_close_gap(model->timings, model->count--, index, sizeof *model->timings);
}

static bool is_like(kl_timing a, kl_timing b) { return a.workers == b.workers && a.stride == b.stride; }

void kl_throughput_add(kl_throughput *model, kl_timing timing) {
    if (!timing.workers || !timing.stride || !(timing.slot_s > 0 && timing.update_s > 0)) return;
    if (model->count && is_like(model->timings[model->count - 1], timing)) {
        kl_timing *last = &model->timings[model->count - 1];
        model->repeats = KL_MIN(model->repeats + 1, MEMORY);
        last->slot_s += (timing.slot_s - last->slot_s) / model->repeats;
        last->update_s += (timing.update_s - last->update_s) / model->repeats;
        return;
    }
    for (size_t i = model->count; i--;)
        if (is_like(model->timings[i], timing)) forget(model, i);
    if (model->count == KL_MOST_TIMINGS) forget(model, 0);
    model->timings[model->count++] = timing;
    model->repeats = 1;
}

void kl_throughput_forget_above(kl_throughput *model, uint32_t workers) {
    for (size_t i = model->count; i--;)
        if (model->timings[i].workers > workers) forget(model, i);
}

/* These return the nearest worker count that has been tried, below or above, or 0 if there is none. */
static uint32_t tried_up_to(const kl_throughput *model, uint32_t workers) {
    uint32_t found = 0;
    for (size_t i = 0; i < model->count; i++)
        if (model->timings[i].workers <= workers) found = KL_MAX(found, model->timings[i].workers);
    return found;
}

static uint32_t tried_from(const kl_throughput *model, uint32_t workers) {
    uint32_t found = 0;
    for (size_t i = 0; i < model->count; i++)
        if (model->timings[i].workers >= workers && (!found || model->timings[i].workers < found))
            found = model->timings[i].workers;
    return found;
}

bool kl_throughput_has_tried(const kl_throughput *model, uint32_t workers) {
    return tried_up_to(model, workers) == workers;
}

bool kl_throughput_has_timed(const kl_throughput *model, uint32_t workers, uint32_t stride) {
    for (size_t i = 0; i < model->count; i++)
        if (is_like(model->timings[i], (kl_timing){.workers = workers, .stride = stride})) return true;
    return false;
}

uint32_t kl_throughput_most_tried(const kl_throughput *model) { return tried_up_to(model, UINT32_MAX); }

/* Returns a slot's fixed time, expressed as the stride whose records take equally long. It fits a line
 * through the timings of the latest worker count that has tried two strides. Until there is one, the fixed
 * time is taken to be half of a slot's time, as in AdaptDL. */
static double fixed_stride(const kl_throughput *model) {
    for (size_t last = model->count; last--;) {
        double n = 0, x = 0, y = 0, xx = 0, xy = 0;
        for (const kl_timing *t = model->timings; t <= &model->timings[last]; t++) {
            if (t->workers != model->timings[last].workers) continue;
            n++, x += t->stride, y += t->slot_s;
            xx += (double)t->stride * t->stride, xy += t->stride * t->slot_s;
        }
        if (n < 2) continue;
        double slope = (n * xy - x * y) / (n * xx - x * x), most = 16 * x / n;
        return slope > 0 ? fmin(fmax((y / slope - x) / n, 0), most) : most;
    }
    return model->timings[model->count - 1].stride;
}

static double busiest_slots(const kl_throughput *model, uint32_t workers) {
    double share = fmax((double)model->slots / workers, 1);
    return model->async ? share : ceil(share);
}

typedef struct {
    double slot_s, overhead_s;
} costs;

/* Returns the costs for a worker count that has been tried, scaled from its timing with the nearest
 * stride. */
static costs costs_at(const kl_throughput *model, uint32_t workers, uint32_t stride, double fixed) {
    kl_timing nearest = {0};
    double least = INFINITY;
    for (const kl_timing *t = model->timings; t < model->timings + model->count; t++) {
        double distance = (double)KL_MAX(t->stride, stride) / KL_MIN(t->stride, stride);
        if (t->workers != workers || distance > least) continue;
        least = distance;
        nearest = *t;
    }
    double slots = busiest_slots(model, workers), slot_s = fmin(nearest.slot_s, nearest.update_s / slots);
    return (costs){slot_s * (fixed + stride) / (fixed + nearest.stride), nearest.update_s - slots * slot_s};
}

/* Interpolates between `low` (at 0) and `high` (at 1). When it extrapolates, a cost never falls. */
static double along(double low, double high, double at) {
    return at > 1 && high < low ? high : low + (high - low) * at;
}

double kl_throughput_update_s(const kl_throughput *model, uint32_t workers, uint32_t stride) {
    assert(model->count && workers && stride);
    workers = KL_MIN(workers, model->slots);
    uint32_t low = tried_up_to(model, workers), high = tried_from(model, workers);
    if (!high) {
        high = low;
        low = tried_up_to(model, high - 1);
    }
    if (!low) low = high;
    double fixed = fixed_stride(model), at = low < high ? (double)(workers - low) / (high - low) : 0;
    costs a = costs_at(model, low, stride, fixed), b = costs_at(model, high, stride, fixed);
    return busiest_slots(model, workers) * along(a.slot_s, b.slot_s, at) +
           along(a.overhead_s, b.overhead_s, at);
}
