/* record_sample.h: a uniform sample of a scan's records, in memory, from which batches are made with one
 * column's cells swapped between records. */
#ifndef KL_MODELS_RECORD_SAMPLE_H
#define KL_MODELS_RECORD_SAMPLE_H

#include "data/dataset/batch.h"
#include "data/dataset/sequential_scan.h"

typedef struct {
    double label;
    int32_t class;
    float weight;
    KL_LIST(float) dense;
    KL_LIST(kl_sparse_feature) entries;
    kl_buf kept; /* As kl_scan_kept gave it. */
} kl_sampled_record;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_sampled_record) records; /* They are in a random order, which is the same in every run. */
    uint64_t scanned;
    kl_batcher batcher;
} kl_record_sample;

/* Reads the whole scan, and keeps at most `limit` of its records that have a weight above 0. */
kl_code kl_record_sample_take(kl_record_sample *sample, kl_scan *scan, size_t limit, kl_error *err);
void kl_record_sample_free(kl_record_sample *sample);
/* Borrows `count` records from `first` on. If `swapped` is a column, each has the next record's cell of it.
 */
kl_code kl_record_sample_batch(kl_record_sample *sample, const kl_encoding *encoding, size_t first,
                               uint32_t count, const kl_column *swapped, kl_batch *out, kl_error *err);

#endif
