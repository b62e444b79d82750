/* dataset.h: what the built-in models and the commands need beyond kilter/data.h. */
#ifndef KL_DATA_DATASET_DATASET_H
#define KL_DATA_DATASET_DATASET_H

#include "data/schema/columns.h"
#include "kilter/data.h"

enum { KL_SAMPLE_RECORDS = 100000 };

typedef enum {
    KL_LABELS_OPTIONAL, /* read where the files have them */
    KL_LABELS_UNUSED,   /* to predict: never read, so never wrong */
    KL_LABELS_NUMBERS,  /* to test a regression */
    KL_LABELS_CLASSES,  /* to test a classifier: a label outside the classes is a bad record */
} kl_label_use;

/* Refuses missing files and wrong options. It reads no record and writes nothing. */
kl_code kl_data_check(const kl_data_options *options, kl_error *err);

/* As kl_data_open, for the job in `job_folder` whatever the environment says. With NULL there is no job. */
kl_code kl_data_open_training(const kl_data_options *options, const char *job_folder, kl_data **out,
                              kl_error *err);
/* Likewise, for files that are read as by kl_scan_start with the columns of `training`, which must outlive
 * *out. */
kl_code kl_data_open_test(const kl_data_options *options, const char *job_folder, const kl_data *training,
                          kl_label_use labels, kl_data **out, kl_error *err);
/* Has the rest of the job's run keep these records (data/dataset/pinned_data.h). Call it once the job has
 * accepted them, as kl_data_batch does. */
kl_code kl_data_pin(kl_data *data, kl_error *err);

const kl_columns *kl_data_understood(const kl_data *data); /* borrowed */
/* Tells `log` how the files and columns were understood, and which records were skipped. */
void kl_data_report(const kl_data *data, const kl_log *log);
uint64_t kl_data_skipped(const kl_data *data);

/* Up to `limit` records from record `offset` on, in input order. out->count is 0 only at the end. */
kl_code kl_data_read(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
/* Up to `limit` records from place `offset` of a fixed sample, which is in input order: all the records, or
 * KL_SAMPLE_RECORDS from all over the data. out->count is 0 only at its end. */
kl_code kl_data_sample(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
/* Appends the files and records of a slot, in one line without a newline. */
void kl_data_describe_slot(kl_data *data, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                           kl_buf *out);

/* As kl_scan_open; `columns` must outlive the scan. Of the options, `ignore` and `categorical` are not read,
 * nor is `label` but as the label file of IDX images. Files with no record are an error. */
kl_code kl_scan_start(const kl_data_options *options, const kl_columns *columns, kl_label_use labels,
                      kl_scan **out, kl_error *err);
/* How many of the records before record `index` of the last batch were skipped as bad. An index of the
 * batch's count, or more, gives all so far. With it, predictions stay in line with their input. */
uint64_t kl_scan_skipped(const kl_scan *scan, uint32_t index);

#endif
