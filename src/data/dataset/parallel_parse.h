/* parallel_parse.h: parses blocks on several threads, and hands them over in input order. */
#ifndef KL_DATA_DATASET_PARALLEL_PARSE_H
#define KL_DATA_DATASET_PARALLEL_PARSE_H

#include "data/formats/input.h"
#include "data/schema/record_encoding.h"

typedef struct kl_pipeline kl_pipeline;

/* What a pipeline has met so far. */
typedef struct {
    kl_skips skips;
    uint64_t rows;        /* It counts good and bad rows. */
    uint64_t non_records; /* As in a block. */
    bool misfit;          /* The row that ended the pass might fit columns of other kinds. */
    kl_buf how;           /* The first file's format, in words. */
    kl_buf remarks;       /* The remarks of the first few files that have any. */
} kl_findings;

/* Borrows the input, the encoding and `findings`, whose skips.limit is set. The caller owns *out, NULL on
 * failure. */
kl_code kl_pipeline_open(const kl_input *input, const kl_encoding *encoding, kl_findings *findings,
                         kl_pipeline **out, kl_error *err);
/* Borrows the next good record until the next call. After a failure, only close it. */
kl_code kl_pipeline_next(kl_pipeline *pipeline, kl_parsed_record *out, kl_error *err);
/* Says whether the next good record is parsed already, so that taking it cannot wait for the input. */
bool kl_pipeline_has_ready(const kl_pipeline *pipeline);
void kl_pipeline_close(kl_pipeline *pipeline); /* accepts NULL */
void kl_findings_free(kl_findings *findings);

#endif
