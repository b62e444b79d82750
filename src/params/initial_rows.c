/* initial_rows.c: a table's initial rows, for programs that keep its trained rows themselves. */
#include "kilter/client.h"
#include "params/sparse_rows.h"

void kl_table_initial(const kl_table_config *table, uint64_t seed, const uint64_t *keys, size_t count,
                      float *rows) {
    uint64_t table_seed = kl_rows_seed(seed, table->name);
    for (size_t i = 0; i < count; i++)
        kl_rows_initial(table_seed, table->init_scale, keys[i], table->width, rows + i * table->width);
}
