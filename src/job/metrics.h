/* metrics.h: named means, such as an epoch's loss and accuracy. */
#ifndef KL_JOB_METRICS_H
#define KL_JOB_METRICS_H

#include <jansson.h>

#include "base/codec.h"

enum { KL_MAX_METRICS = 32, KL_METRIC_NAME_BYTES = 48 };

typedef struct {
    uint32_t count;
    struct {
        char name[KL_METRIC_NAME_BYTES];
        double sum, weight;
    } at[KL_MAX_METRICS];
} kl_metrics;

/* Both return false if a name is too long, or if it is new and there is no room for it. */
bool kl_metrics_add(kl_metrics *metrics, const char *name, double sum, double weight);
bool kl_metrics_merge(kl_metrics *into, const kl_metrics *from);
void kl_metrics_codec(kl_codec *codec, kl_metrics *metrics);
json_t *kl_metrics_to_json(const kl_metrics *metrics); /* It returns a new object of the means. */

#endif
