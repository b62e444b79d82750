#include "serve/request_metrics.h"

/* The last bucket has no bound. */
static const uint64_t bounds_us[KL_LATENCY_BUCKETS - 1] = {100,   250,   500,    1000,   2500,   5000,
                                                           10000, 25000, 100000, 250000, 1000000};

void kl_request_metrics_count(kl_request_metrics *metrics, unsigned status) {
    if (status - KL_FIRST_STATUS < KL_STATUSES) metrics->statuses[status - KL_FIRST_STATUS]++;
}

void kl_request_metrics_time(kl_request_metrics *metrics, size_t rows, uint64_t duration_us) {
    size_t bucket = 0;
    while (bucket < KL_COUNT(bounds_us) && duration_us > bounds_us[bucket]) bucket++;
    metrics->buckets[bucket]++;
    metrics->total_us += duration_us;
    metrics->rows += rows;
}

static void write_head(const char *metric, const char *type, const char *help, kl_buf *out) {
    kl_buf_printf(out, "# HELP kilter_%s %s\n# TYPE kilter_%s %s\n", metric, help, metric, type);
}

static void write_single(const char *metric, const char *type, const char *help, const char *name,
                         unsigned long long value, kl_buf *out) {
    write_head(metric, type, help, out);
    kl_buf_printf(out, "kilter_%s{model=\"%s\"} %llu\n", metric, name, value);
}

static void write_latency(const kl_request_metrics *metrics, const char *name, kl_buf *out) {
    unsigned long long count = 0;
    write_head("inference_seconds", "histogram", "Time from a request's last byte to its predictions.", out);
    for (size_t i = 0; i < KL_LATENCY_BUCKETS; i++) {
        kl_buf_printf(out, "kilter_inference_seconds_bucket{model=\"%s\",le=\"%s\"} %llu\n", name,
                      i < KL_COUNT(bounds_us) ? kl_path_of("%g", (double)bounds_us[i] / 1e6).text : "+Inf",
                      count += metrics->buckets[i]);
    }
    kl_buf_printf(out, "kilter_inference_seconds_sum{model=\"%s\"} %.6f\n", name,
                  (double)metrics->total_us / 1e6);
    kl_buf_printf(out, "kilter_inference_seconds_count{model=\"%s\"} %llu\n", name, count);
}

void kl_request_metrics_write(const kl_request_metrics *metrics, const kl_served_model *model,
                              const char *name, kl_buf *out) {
    write_head("inference_requests_total", "counter", "Inference requests, by the status of their reply.",
               out);
    for (unsigned i = 0; i < KL_STATUSES; i++)
        if (!i || metrics->statuses[i])
            kl_buf_printf(out, "kilter_inference_requests_total{model=\"%s\",code=\"%u\"} %llu\n", name,
                          KL_FIRST_STATUS + i, (unsigned long long)metrics->statuses[i]);
    write_single("inference_rows_total", "counter", "Rows that got a prediction.", name, metrics->rows, out);
    write_latency(metrics, name, out);
    write_single("model_loads_total", "counter", "Models taken up, with the first.", name, model->loads, out);
    write_single("model_refusals_total", "counter", "Changes at the model's path that gave no sound model.",
                 name, model->refusals, out);
    write_single("model_loaded_timestamp_seconds", "gauge", "When the model in use was taken up.", name,
                 model->loaded_s, out);
}
