#include "data/dataset/batch.h"

void kl_batcher_clear(kl_batcher *b) {
    b->dense.size = b->starts.size = b->keys.size = b->values.size = b->fields.size = 0;
    b->labels.size = b->classes.size = b->weights.size = b->count = 0;
    kl_write_u32(&b->starts, 0);
}

static kl_sparse_feature entry_at(const char *entries, size_t index) {
    kl_sparse_feature entry;
    memcpy(&entry, entries + index * sizeof entry, sizeof entry);
    return entry;
}

/* Copies entries field by field, and in their own order within each. */
static void copy_by_field(const char *entries, size_t count, uint64_t *keys, float *values,
                          uint32_t *fields) {
    for (uint32_t field = 0, next; field != UINT32_MAX; field = next) {
        next = UINT32_MAX;
        for (size_t i = 0; i < count; i++) {
            kl_sparse_feature entry = entry_at(entries, i);
            if (entry.field == field) *keys++ = entry.key, *values++ = entry.value, *fields++ = field;
            if (entry.field > field) next = KL_MIN(next, entry.field);
        }
    }
}

static void add_entries(kl_batcher *b, const kl_encoding *encoding, kl_text record) {
    size_t fixed = encoding->keys,
           count = fixed + (record.size - encoding->blank.size) / sizeof(kl_sparse_feature);
    uint64_t *keys = (uint64_t *)kl_buf_extend(&b->keys, count * sizeof *keys);
    float *values = (float *)kl_buf_extend(&b->values, count * sizeof *values);
    uint32_t *fields = (uint32_t *)kl_buf_extend(&b->fields, count * sizeof *fields);
    if (!keys || !values || !fields) return;
    memcpy(keys, record.at + 8, fixed * sizeof *keys);
    for (uint32_t i = 0; i < fixed; i++) values[i] = 1, fields[i] = i;
    const char *entries = record.at + encoding->blank.size;
    bool ordered = true;
    for (size_t i = fixed; i < count; i++) {
        kl_sparse_feature entry = entry_at(entries, i - fixed);
        keys[i] = entry.key, values[i] = entry.value, fields[i] = entry.field;
        ordered &= i == fixed || fields[i - 1] <= entry.field;
    }
    /* A network adds entries up in their order, and that of a table's columns must not change a prediction.
     */
    if (!ordered && encoding->purpose == KL_PURPOSE_SCAN)
        copy_by_field(entries, count - fixed, keys + fixed, values + fixed, fields + fixed);
}

void kl_batcher_add(kl_batcher *b, const kl_encoding *encoding, kl_text record) {
    uint64_t label;
    memcpy(&label, record.at, sizeof label);
    kl_write_u64(&b->labels, label);
    int32_t class = kl_id_map_find(&encoding->classes, label);
    if (class < 0 && encoding->columns->label.rest && label != KL_NO_LABEL) class = 0;
    kl_write_u32(&b->classes, (uint32_t) class);
    if (encoding->weighted) kl_write_bytes(&b->weights, &(float){kl_record_weight(encoding, record)}, 4);
    float *dense = (float *)kl_buf_extend(&b->dense, encoding->columns->dense_width * sizeof *dense);
    if (dense) kl_record_dense(encoding, record, dense);
    add_entries(b, encoding, record);
    kl_write_u32(&b->starts, (uint32_t)(b->keys.size / sizeof(uint64_t)));
    b->count++;
}

kl_code kl_batcher_finish(kl_batcher *b, const kl_encoding *encoding, kl_batch *out, kl_error *err) {
    if (b->dense.failed || b->starts.failed || b->keys.failed || b->values.failed || b->fields.failed ||
        b->labels.failed || b->classes.failed || b->weights.failed)
        return kl_fail_memory(err);
    if (b->keys.size / sizeof(uint64_t) > UINT32_MAX)
        return kl_fail(err, KL_EINVAL, 0, "a batch has over 2^32 sparse entries: use a smaller one");
    *out = (kl_batch){
        .count = b->count,
        .dense_width = encoding->columns->dense_width,
        .dense = (const float *)b->dense.data,
        .starts = (const uint32_t *)b->starts.data,
        .keys = (const uint64_t *)b->keys.data,
        .values = (const float *)b->values.data,
        .fields = (const uint32_t *)b->fields.data,
        .labels = (const double *)b->labels.data,
        .classes = (const int32_t *)b->classes.data,
        .weights = (const float *)b->weights.data,
    };
    return KL_OK;
}

void kl_batcher_free(kl_batcher *b) {
    kl_buf *arrays[] = {&b->dense,  &b->starts, &b->keys,    &b->values,
                        &b->fields, &b->labels, &b->classes, &b->weights};
    for (size_t i = 0; i < KL_COUNT(arrays); i++) kl_buf_free(arrays[i]);
}
