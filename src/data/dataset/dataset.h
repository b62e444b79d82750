/* dataset.h: what the built-in models and the commands need beyond kilter/data.h. */
#ifndef KL_DATA_DATASET_DATASET_H
#define KL_DATA_DATASET_DATASET_H

#include "data/schema/columns.h"
#include "kilter/data.h"

enum { KL_SAMPLE_RECORDS = 100000 };

/* Refuses missing files and wrong options. It reads no record and writes nothing. */
kl_code kl_data_check(const kl_data_options *options, kl_error *err);

/* As kl_data_open, for the job in `job_folder` whatever the environment says. With NULL there is no job. */
kl_code kl_data_open_training(const kl_data_options *options, const char *job_folder, kl_data **out,
                              kl_error *err);
/* Opens a job's test data, which is read by the columns of `training`. That must outlive *out. */
kl_code kl_data_open_test(const kl_data_options *options, const char *job_folder, const kl_data *training,
                          kl_label_use labels, kl_data **out, kl_error *err);
/* Pins these records for the rest of the job's run (pinned_data.h). Call it once the job has accepted them,
 * as kl_data_batch does. */
kl_code kl_data_pin(kl_data *data, kl_error *err);

const kl_columns *kl_data_understood(const kl_data *data); /* borrowed */
/* Tells `log` how the files and columns were understood, and which records were skipped. */
void kl_data_report(const kl_data *data, const kl_log *log);
uint64_t kl_data_skipped(const kl_data *data);

/* Holds `count` of the records out, which must be fewer than all: from now on only kl_data_read_held has
 * them. The choice depends on the records, the seed and the fold (holdout.h) alone, and replaces any earlier
 * one. */
void kl_data_hold_out(kl_data *data, uint64_t count, uint64_t seed, uint32_t fold);

/* Reads up to `limit` records from record `offset` on, in input order. out->count is 0 only at the end. */
kl_code kl_data_read(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
/* Reads in the same way from the records that are held out. */
kl_code kl_data_read_held(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
/* Reads in the same way from a fixed sample: all the records or, if there are more, KL_SAMPLE_RECORDS from
 * all over the data. */
kl_code kl_data_sample(kl_data *data, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err);
/* Appends the files and records of a slot, in one line without a newline. */
void kl_data_describe_slot(kl_data *data, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                           kl_buf *out);

#endif
