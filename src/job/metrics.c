#include "job/metrics.h"

#include <string.h>

#include "base/json.h"

bool kl_metrics_add(kl_metrics *metrics, const char *name, double sum, double weight) {
    uint32_t i = 0;
    while (i < metrics->count && strcmp(metrics->at[i].name, name) != 0) i++;
    if (i == metrics->count) {
        if (i == KL_MAX_METRICS || strlen(name) >= KL_METRIC_NAME_BYTES) return false;
        memcpy(metrics->at[i].name, name, strlen(name) + 1);
        metrics->at[i].sum = metrics->at[i].weight = 0;
        metrics->count++;
    }
    metrics->at[i].sum += sum;
    metrics->at[i].weight += weight;
    return true;
}

bool kl_metrics_merge(kl_metrics *into, const kl_metrics *from) {
    for (uint32_t i = 0; i < from->count; i++)
        if (!kl_metrics_add(into, from->at[i].name, from->at[i].sum, from->at[i].weight)) return false;
    return true;
}

void kl_metrics_codec(kl_codec *codec, kl_metrics *metrics) {
    kl_codec_up_to(codec, &metrics->count, KL_MAX_METRICS);
    for (uint32_t i = 0; i < metrics->count; i++) {
        kl_codec_chars(codec, metrics->at[i].name, sizeof metrics->at[i].name);
        kl_codec_f64(codec, &metrics->at[i].sum);
        kl_codec_f64(codec, &metrics->at[i].weight);
    }
}

json_t *kl_metrics_to_json(const kl_metrics *metrics) {
    json_t *json = json_object();
    for (uint32_t i = 0; i < metrics->count; i++)
        json_object_set_new(json, metrics->at[i].name,
                            kl_json_real(metrics->at[i].sum / metrics->at[i].weight));
    return json;
}
