/* prometheus.h: a job in Prometheus's text format. docs/watching.md lists the metrics. */
#ifndef KL_MONITOR_PROMETHEUS_H
#define KL_MONITOR_PROMETHEUS_H

#include <jansson.h>

#include "base/bytes.h"

#define KL_METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* `history` may be NULL. */
void kl_metrics_write(const char *name, const json_t *status, const json_t *history, kl_buf *out);

#endif
