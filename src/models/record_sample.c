#include "models/record_sample.h"

#include <stdlib.h>

enum { SCAN_RECORDS = 256 };

static bool copy_record(kl_sampled_record *to, const kl_scan *scan, const kl_batch *batch, uint32_t r) {
    size_t width = batch->dense_width;
    to->label = batch->labels[r];
    to->class = batch->classes[r];
    to->weight = batch->weights ? batch->weights[r] : 1;
    to->entries.count = to->kept.size = 0;
    if (!kl_list_reserve(&to->dense, width)) return false;
    if (width) memcpy(to->dense.at, batch->dense + r * width, width * sizeof *to->dense.at);
    for (size_t e = batch->starts[r]; e < batch->starts[r + 1]; e++)
        if (!kl_list_push(&to->entries,
                          (kl_sparse_feature){batch->keys[e], batch->values[e], batch->fields[e]}))
            return false;
    kl_text kept = kl_scan_kept(scan, r);
    kl_write_bytes(&to->kept, kept.at, kept.size);
    return !to->kept.failed;
}

kl_code kl_record_sample_take(kl_record_sample *s, kl_scan *scan, size_t limit, kl_error *err) {
    kl_rng rng = {0};
    kl_batch batch;
    do {
        if (kl_scan_next(scan, SCAN_RECORDS, &batch, err)) return err->code;
        for (uint32_t r = 0; r < batch.count; r++) {
            if (batch.weights && batch.weights[r] == 0) continue;
            size_t place = kl_rng_below(&rng, ++s->scanned);
            /* While there is room, the record in that place moves to the end, which shuffles the sample. */
            if (s->records.count < limit) {
                if (!kl_list_push(&s->records, (kl_sampled_record){0})) return kl_fail_memory(err);
                KL_SWAP(s->records.at[place], s->records.at[s->records.count - 1]);
            }
            if (place < limit && !copy_record(&s->records.at[place], scan, &batch, r))
                return kl_fail_memory(err);
        }
    } while (batch.count);
    return KL_OK;
}

void kl_record_sample_free(kl_record_sample *s) {
    for (size_t r = 0; r < s->records.count; r++) {
        free(s->records.at[r].dense.at);
        free(s->records.at[r].entries.at);
        kl_buf_free(&s->records.at[r].kept);
    }
    free(s->records.at);
    kl_batcher_free(&s->batcher);
}

/* Adds the entries of `field` or, unless `inside`, those of all other fields. */
static void add_entries(kl_batcher *b, const kl_sampled_record *record, uint32_t field, bool inside) {
    for (size_t i = 0; i < record->entries.count; i++) {
        const kl_sparse_feature *e = &record->entries.at[i];
        if ((e->field == field) != inside) continue;
        kl_write_u64(&b->keys, e->key);
        kl_write_bytes(&b->values, &e->value, sizeof e->value);
        kl_write_u32(&b->fields, e->field);
    }
}

kl_code kl_record_sample_batch(kl_record_sample *s, const kl_encoding *encoding, size_t first, uint32_t count,
                               const kl_column *swapped, kl_batch *out, kl_error *err) {
    kl_batcher *b = &s->batcher;
    size_t width = encoding->columns->dense_width;
    uint32_t field = swapped && kl_column_is_field(swapped) ? swapped->first : UINT32_MAX;
    for (kl_batcher_clear(b); b->count < count; b->count++) {
        const kl_sampled_record *own = &s->records.at[first + b->count],
                                *next = &s->records.at[(first + b->count + 1) % s->records.count];
        kl_write_f64(&b->labels, own->label);
        kl_write_u32(&b->classes, (uint32_t)own->class);
        kl_write_bytes(&b->weights, &own->weight, sizeof own->weight);
        float *dense = width ? (float *)kl_buf_extend(&b->dense, width * sizeof *dense) : NULL;
        if (dense) memcpy(dense, own->dense.at, width * sizeof *dense);
        if (dense && swapped && kl_column_is_dense(swapped))
            memcpy(dense + swapped->first, next->dense.at + swapped->first, swapped->width * sizeof *dense);
        add_entries(b, own, field, false);
        add_entries(b, next, field, true);
        kl_write_u32(&b->starts, (uint32_t)(b->keys.size / sizeof(uint64_t)));
    }
    return kl_batcher_finish(b, encoding, out, err);
}
