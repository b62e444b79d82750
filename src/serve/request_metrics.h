/* request_metrics.h: counts a server's requests, for Prometheus. Any thread may call. */
#ifndef KL_SERVE_REQUEST_METRICS_H
#define KL_SERVE_REQUEST_METRICS_H

#include "serve/served_model.h"

enum { KL_LATENCY_BUCKETS = 12, KL_FIRST_STATUS = 200, KL_STATUSES = 400 };

/* Zeroed is empty. */
typedef struct {
    _Atomic uint64_t statuses[KL_STATUSES], rows;
    _Atomic uint64_t buckets[KL_LATENCY_BUCKETS], total_us;
} kl_request_metrics;

void kl_request_metrics_count(kl_request_metrics *metrics, unsigned status);
void kl_request_metrics_time(kl_request_metrics *metrics, size_t rows, uint64_t duration_us);
/* `name` must need no escaping. */
void kl_request_metrics_write(const kl_request_metrics *metrics, const kl_served_model *model,
                              const char *name, kl_buf *out);

#endif
