#include "data/schema/encode_columns.h"

#include <stdlib.h>

#include "data/formats/added_columns.h"
#include "data/formats/column_block.h"

typedef struct {
    const kl_encoding *encoding;
    kl_encoder *encoder;
    const kl_source *source;
    kl_row *row;
    kl_record_batch *batch;
    bool labelled; /* The label's column has been met. */
} batch_builder;

static bool put_cell(batch_builder *b, const kl_column *column, const kl_cell *cell, size_t record) {
    return kl_encode_cell(b->encoding, b->encoder, b->source, b->row, column, cell, &b->batch->records,
                          record * b->encoding->blank.size);
}

/* These encode a column's cells from `at` on, and return their end, or NULL. This one takes any cell that is
 * alone in its row. */
static const uint8_t *put_packed(batch_builder *b, const kl_column *column, const uint8_t *at,
                                 size_t record) {
    kl_cell cell = {0};
    const uint8_t *next = kl_unpack_cell(at, &cell);
    if (*at & KL_PACKED_MORE) return NULL;
    return put_cell(b, column, *at == KL_PACKED_NULL ? NULL : &cell, record) ? next : NULL;
}

static const uint8_t *put_labels(batch_builder *b, const kl_column *column, const uint8_t *at) {
    kl_record_batch *batch = b->batch;
    b->labelled = true;
    for (size_t i = 0; at && i < batch->count; i++) {
        b->encoder->spelling = kl_text_of("");
        at = put_packed(b, column, at, i);
        kl_write_bytes(&batch->spellings, b->encoder->spelling.at, b->encoder->spelling.size);
        batch->spelling_ends[i + 1] = batch->spellings.size;
    }
    return at;
}

static const uint8_t *put_categories(batch_builder *b, const kl_column *column, const uint8_t *at) {
    size_t stride = b->encoding->blank.size, count = b->batch->count;
    uint8_t *out = b->batch->records.data + 8 + 8 * (size_t)column->first;
    const uint64_t seed = column->seed;
    for (size_t i = 0; at && i < count; i++, out += stride) {
        kl_text text = {(const char *)at + 1, *at / KL_PACKED_SIZE};
        /* A constant size lets the compiler take what depends on it out of the loop. */
        if (*at == KL_CELL_STRING + 8 * KL_PACKED_SIZE
                ? kl_put_short_category((kl_text){text.at, 8}, seed, out)
                : *at == KL_PACKED_NULL || (*at % KL_PACKED_SIZE == KL_CELL_STRING && text.size < 8 &&
                                            kl_put_short_category(text, seed, out)))
            at += KL_PACKED_BYTES;
        else
            at = put_packed(b, column, at, i);
    }
    return at;
}

static const uint8_t *put_numbers(batch_builder *b, const kl_column *column, const uint8_t *at) {
    size_t stride = b->encoding->blank.size, count = b->batch->count;
    uint8_t *out = b->batch->records.data + 8 + 8 * (size_t)b->encoding->keys + 4 * (size_t)column->first;
    const double origin = column->origin;
    for (size_t i = 0; at && i < count; i++, out += stride) {
        double real;
        int64_t integer;
        memcpy(&real, at + 1, 8);
        memcpy(&integer, at + 1, 8);
        if (*at == KL_CELL_REAL      ? kl_put_float(real - origin, out)
            : *at == KL_CELL_INTEGER ? kl_put_float((double)integer - origin, out)
                                     : *at == KL_PACKED_NULL)
            at += KL_PACKED_BYTES;
        else
            at = put_packed(b, column, at, i);
    }
    return at;
}

/* Gives NULL if the records take nothing from the source's column. */
static const kl_column *column_of(const batch_builder *b, uint32_t source_column) {
    int32_t place = b->source->binding[source_column];
    const kl_column *column = place < 0 ? NULL : &b->encoding->columns->list.at[place];
    return column && (column->kind == KL_COLUMN_LABEL || !kl_column_is_unread(column)) ? column : NULL;
}

static bool has_entries(const kl_column *column) {
    return kl_column_is_field(column) && column->kind != KL_COLUMN_CATEGORICAL;
}

static const uint8_t *put_column(batch_builder *b, const kl_column *column, const uint8_t *at) {
    if (!column) {
        for (size_t i = 0; i < b->batch->count; at = kl_unpack_cell(at, &(kl_cell){0}))
            i += !(*at & KL_PACKED_MORE);
        return at;
    }
    if (has_entries(column)) return NULL;
    if (column->kind == KL_COLUMN_LABEL) return put_labels(b, column, at);
    if (column->kind == KL_COLUMN_NUMERIC && column->width == 1) return put_numbers(b, column, at);
    if (column->kind == KL_COLUMN_CATEGORICAL && !column->boolean && !kl_has_spellings(b->encoding, column))
        return put_categories(b, column, at);
    for (size_t i = 0; at && i < b->batch->count; i++) at = put_packed(b, column, at, i);
    return at;
}

/* The columns that folders' names add are the same in every record, so they are encoded once. */
static bool start_records(batch_builder *b) {
    kl_buf *records = &b->batch->records;
    size_t size = b->encoding->blank.size;
    records->size = b->batch->spellings.size = b->row->cells.count = b->row->lost = 0;
    memset(b->batch->spelling_ends, 0, sizeof b->batch->spelling_ends);
    if (!kl_buf_extend(records, b->batch->count * size)) return false;
    memcpy(records->data, b->encoding->blank.data, size);
    kl_added_columns_fill(b->source, b->row);
    for (size_t i = 0; i < b->row->cells.count; i++) {
        const kl_cell *cell = &b->row->cells.at[i];
        const kl_column *column = column_of(b, cell->column);
        if (column &&
            (column->kind == KL_COLUMN_LABEL || has_entries(column) || !put_cell(b, column, cell, 0)))
            return false;
    }
    for (size_t i = 1; i < b->batch->count; i++) memcpy(records->data + i * size, records->data, size);
    return !b->row->lost;
}

bool kl_encode_columns(const kl_encoding *encoding, kl_encoder *encoder, kl_input_block *block, kl_row *row,
                       kl_record_batch *batch) {
    if (block->at >= block->bytes.size || !block->source->format->columnar || encoding->kept.count ||
        (encoding->bytes && encoding->columns->dense_width))
        return false;
    batch_builder b = {encoding, encoder, block->source, row, batch, false};
    const uint8_t *bytes = block->bytes.data;
    kl_column_block *head = (kl_column_block *)block->bytes.data;
    batch->count = KL_MIN(head->rows - block->lines, KL_BATCH_RECORDS);
    if (!kl_list_reserve(&batch->offsets, head->count + 1) || !start_records(&b)) return false;
    for (uint32_t i = 0; i < head->count; i++) {
        const uint8_t *end =
            put_column(&b, column_of(&b, head->cursors[i].column), bytes + head->cursors[i].offset);
        if (!end) return false;
        batch->offsets.at[i] = (uint32_t)(end - bytes);
    }
    if (encoding->label && !b.labelled && !put_cell(&b, encoding->label, NULL, 0)) return false;
    if (batch->spellings.failed || encoder->scratch.failed) return false;
    for (uint32_t i = 0; i < head->count; i++) head->cursors[i].offset = batch->offsets.at[i];
    if ((block->lines += batch->count) == head->rows) block->at = block->bytes.size;
    return true;
}

void kl_record_batch_free(kl_record_batch *batch) {
    kl_buf_free(&batch->records);
    kl_buf_free(&batch->spellings);
    free(batch->offsets.at);
}
