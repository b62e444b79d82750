#include "data/dataset/sequential_scan.h"

#include <stdlib.h>

#include "data/dataset/batch.h"
#include "data/dataset/parallel_parse.h"

struct kl_scan {
    kl_columns own; /* The scan owns its columns if they came as JSON. */
    kl_log log;
    kl_input input;
    kl_encoding encoding;
    kl_findings findings;
    kl_pipeline *pipeline; /* It is NULL after the end of the input. */
    kl_batcher batcher;
    KL_LIST(uint64_t) skipped; /* For each record of the batch, the bad records before it. */
    kl_error failure;          /* It is reported only after the records that precede it. */
};

static kl_code begin(kl_scan *s, const kl_data_options *options, const kl_columns *columns,
                     kl_label_use labels, kl_error *err) {
    s->log = options->log;
    s->findings.skips.limit = options->skip_bad;
    if (kl_input_resolve(options, NULL, &s->input, err) ||
        kl_encoding_make(columns, KL_PURPOSE_SCAN, labels, &s->encoding, err))
        return err->code;
    s->input.settings.label = NULL;
    s->input.settings.every_row = labels < KL_LABELS_NUMBERS;
    return kl_pipeline_open(&s->input, &s->encoding, &s->findings, &s->pipeline, err);
}

static kl_code hand_over(kl_scan *s, kl_code rc, kl_scan **out) {
    if (rc) kl_scan_close(s);
    *out = rc ? NULL : s;
    return rc;
}

kl_code kl_scan_start(const kl_data_options *options, const kl_columns *columns, kl_label_use labels,
                      kl_scan **out, kl_error *err) {
    kl_scan *s = calloc(1, sizeof *s);
    return hand_over(s, s ? begin(s, options, columns, labels, err) : kl_fail_memory(err), out);
}

kl_code kl_scan_open(const kl_data_options *options, const char *columns, kl_scan **out, kl_error *err) {
    kl_scan *s = calloc(1, sizeof *s);
    json_t *json = json_loads(columns, 0, NULL);
    kl_code rc = s ? kl_columns_from_json(json, &s->own, err) : kl_fail_memory(err);
    json_decref(json);
    return hand_over(s, rc ? rc : begin(s, options, &s->own, KL_LABELS_OPTIONAL, err), out);
}

static void end(kl_scan *s) {
    kl_pipeline_close(s->pipeline);
    s->pipeline = NULL;
    if (s->failure.code) return;
    /* A table that has a header and no rows is described, and is a sound file of no records. */
    if (!s->findings.rows && !s->findings.how.size) kl_input_fail_empty(&s->input, &s->failure);
    kl_skips_describe(&s->findings.skips, &s->findings.remarks);
    kl_log_lines(&s->log, &s->findings.remarks);
}

kl_code kl_scan_next(kl_scan *s, uint32_t limit, kl_batch *out, kl_error *err) {
    if (!limit) return kl_fail(err, KL_EINVAL, 0, "a batch must have room for a record");
    kl_batcher_clear(&s->batcher);
    s->skipped.count = 0;
    while (s->pipeline && s->batcher.count < limit) {
        kl_parsed_record record;
        if (kl_pipeline_next(s->pipeline, &record, &s->failure) || !record.bytes.at) {
            end(s);
        } else {
            if (!kl_list_push(&s->skipped, s->findings.skips.count)) return kl_fail_memory(err);
            kl_batcher_add(&s->batcher, &s->encoding, record.bytes);
        }
    }
    if (s->failure.code && !s->batcher.count) return (*err = s->failure).code;
    return kl_batcher_finish(&s->batcher, &s->encoding, out, err);
}

uint64_t kl_scan_skipped(const kl_scan *s, uint32_t index) {
    if (index < s->skipped.count) return s->skipped.at[index];
    return s->failure.code && s->skipped.count ? s->skipped.at[s->skipped.count - 1]
                                               : s->findings.skips.count;
}

void kl_scan_close(kl_scan *s) {
    if (!s) return;
    kl_pipeline_close(s->pipeline);
    kl_findings_free(&s->findings);
    kl_encoding_free(&s->encoding);
    kl_input_free(&s->input);
    kl_columns_free(&s->own);
    kl_batcher_free(&s->batcher);
    free(s->skipped.at);
    free(s);
}
