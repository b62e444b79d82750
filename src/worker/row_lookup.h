/* row_lookup.h: reading a table's rows from the servers, each key once. Part of the worker's machine. */
#ifndef KL_WORKER_ROW_LOOKUP_H
#define KL_WORKER_ROW_LOOKUP_H

#include "params/sparse_rows.h"
#include "worker/server_requests.h"

/* Zeroed is empty, and its memory is reused from call to call. */
typedef struct {
    uint32_t width; /* the caller sets these two */
    size_t count;   /* of the keys given */
    kl_distinct distinct;
    KL_LIST(float) rows; /* one for each distinct key */
} kl_row_lookup;

/* Begins an exchange that asks for the rows as of `version`. False if out of memory. */
bool kl_row_lookup_ask(kl_row_lookup *lookup, kl_server_requests *exchange, const kl_spec_table *table,
                       const uint64_t *keys, int64_t version);
/* Once it is over: fills rows ([count, width]), with zeros unless it was `answered`. */
void kl_row_lookup_take(const kl_row_lookup *lookup, bool answered, float *rows);
void kl_row_lookup_free(kl_row_lookup *lookup);

#endif
