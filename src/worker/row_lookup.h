/* row_lookup.h: reads a table's rows from the servers, asking for each distinct key once. It is part of the
 * worker's state machine. */
#ifndef KL_WORKER_ROW_LOOKUP_H
#define KL_WORKER_ROW_LOOKUP_H

#include "params/sparse_rows.h"
#include "worker/server_requests.h"

/* Start with it zeroed. Its memory is reused from one lookup to the next. */
typedef struct {
    kl_distinct distinct;
    KL_LIST(float) rows; /* The replies put a row here for each distinct key. */
} kl_row_lookup;

/* Asks the servers for the rows of `count` keys as of `version`. Once the requests have been answered,
 * kl_rows_spread gives the rows in the order of the keys. Returns false if out of memory. */
bool kl_row_lookup_ask(kl_row_lookup *lookup, kl_server_requests *exchange, const kl_spec_table *table,
                       const uint64_t *keys, size_t count, int64_t version, uint32_t revision);
void kl_row_lookup_free(kl_row_lookup *lookup);

#endif
