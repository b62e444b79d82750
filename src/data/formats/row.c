#include "data/formats/row.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool kl_row_reject(kl_row *row, const char *fmt, ...) {
    if (row->lost) return false;
    va_list args;
    va_start(args, fmt);
    vsnprintf(row->problem, sizeof row->problem, fmt, args);
    va_end(args);
    row->lost = 1;
    return false;
}

bool kl_row_fail_memory(kl_row *row) {
    row->failed = true;
    return kl_row_reject(row, "out of memory");
}

bool kl_row_grow(kl_row *row) {
    if (row->cells.count == KL_MAX_CELLS)
        return kl_row_reject(row, "the record has more than the limit of %d values", KL_MAX_CELLS);
    return kl_list_reserve(&row->cells, row->cells.count + 1) || kl_row_fail_memory(row);
}

bool kl_row_add_name(kl_row *row, kl_text name) {
    if (row->names.count == KL_MAX_COLUMNS)
        return kl_row_reject(row, "the record has more than the limit of %d columns", KL_MAX_COLUMNS);
    return kl_list_push(&row->names, name) || kl_row_fail_memory(row);
}

/* The order is total, since qsort need not be stable. */
static int by_column(const void *first, const void *second) {
    const kl_cell *a = first, *b = second;
    if (a->column != b->column) return KL_COMPARE(a->column, b->column);
    return a->pair.key != b->pair.key ? KL_COMPARE(a->pair.key, b->pair.key)
                                      : KL_COMPARE(a->pair.value, b->pair.value);
}

void kl_row_group_cells(kl_row *row) {
    size_t sorted = 1;
    while (sorted < row->cells.count && row->cells.at[sorted - 1].column <= row->cells.at[sorted].column)
        sorted++;
    if (sorted < row->cells.count) qsort(row->cells.at, row->cells.count, sizeof(kl_cell), by_column);
}

void kl_row_free(kl_row *row) {
    free(row->cells.at);
    free(row->names.at);
    kl_buf_free(&row->scratch);
    kl_buf_free(&row->nodes);
    kl_buf_free(&row->stack);
    *row = (kl_row){0};
}
