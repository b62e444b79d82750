#include "worker/row_lookup.h"

#include <stdlib.h>

bool kl_row_lookup_ask(kl_row_lookup *lookup, kl_server_requests *exchange, const kl_spec_table *table,
                       const uint64_t *keys, size_t count, int64_t version, uint32_t revision) {
    const kl_distinct *distinct = &lookup->distinct;
    uint32_t width = table->declared.width;
    kl_server_requests_begin(exchange);
    if (kl_distinct_find(&lookup->distinct, keys, count, &(kl_error){0}) ||
        !kl_list_reserve(&lookup->rows, distinct->count * width))
        return false;
    kl_rows all = {.count = distinct->count, .keys = distinct->keys, .gradients = lookup->rows.at};
    for (uint32_t shard = 0; shard < KL_SHARDS; shard++) {
        kl_rows some = kl_rows_shard(&all, width, shard);
        if (!some.count) continue;
        kl_server_request *call = kl_server_requests_reader(exchange, table->first_partition + shard);
        kl_section_write(&call->sections, (kl_section){table->first_partition + shard, (uint32_t)some.count});
        if (!kl_pieces_add(&call->body, some.keys, some.count * sizeof *some.keys, NULL) ||
            !kl_pieces_add(&call->into, some.gradients, some.count * width * sizeof(float), NULL))
            return false;
    }
    return kl_server_requests_ask(
        exchange, (kl_message){KL_LOOKUP, .request = {.version = version, .revision = revision}});
}

void kl_row_lookup_free(kl_row_lookup *lookup) {
    kl_distinct_free(&lookup->distinct);
    free(lookup->rows.at);
}
