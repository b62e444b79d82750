/* sequential_scan.h: reads files once, in order, by the columns of other data. These calls add to
 * kilter/data.h. */
#ifndef KL_DATA_DATASET_SEQUENTIAL_SCAN_H
#define KL_DATA_DATASET_SEQUENTIAL_SCAN_H

#include "data/schema/kept_cells.h"
#include "kilter/data.h"

typedef struct {
    kl_label_use labels;
    const char *const *keep; /* The columns whose cells kl_scan_kept gives. They must outlive the scan. */
    size_t keep_count;
    /* A batch ends early when a pipe of text pauses, so that its writer can wait for answers. It is for
     * KL_LABELS_UNUSED. */
    bool prompt;
} kl_scan_options;

/* As kl_scan_open; `columns` must outlive the scan. Of the options, `ignore` and `categorical` are not read,
 * nor is `label` but as the label file of IDX images. Files with no record are an error. */
kl_code kl_scan_start(const kl_data_options *options, const kl_columns *columns, kl_scan_options how,
                      kl_scan **out, kl_error *err);
/* Counts the bad records that were skipped before record `index` of the last batch, so that predictions can
 * stay aligned with their input. An index past the batch counts all so far. */
uint64_t kl_scan_skipped(const kl_scan *scan, uint32_t index);
/* Borrows the kept cells of record `index` of the last batch, for kl_next_kept_cell. */
kl_text kl_scan_kept(const kl_scan *scan, uint32_t index);

#endif
