#include "data/dataset/sequential_scan.h"

#include <stdlib.h>

#include "data/dataset/batch.h"
#include "data/dataset/parallel_parse.h"
#include "data/formats/file_list.h"

enum { MOST_BATCH_BYTES = 64 << 20 }; /* A batch of long texts ends early. */

struct kl_scan {
    kl_columns own; /* The scan owns its columns if they came as JSON. */
    kl_log log;
    kl_input input;
    kl_encoding encoding;
    kl_findings findings;
    kl_pipeline *pipeline; /* It is NULL after the end of the input. */
    kl_batcher batcher;
    KL_LIST(uint64_t) skipped; /* For each record of the batch, the bad records before it. */
    kl_buf kept;
    KL_LIST(size_t) kept_ends; /* For each record of the batch, where its cells end in `kept`. */
    kl_error failure;          /* It is reported only after the records that precede it. */
};

static kl_code begin(kl_scan *s, const kl_data_options *options, const kl_columns *columns,
                     kl_scan_options how, kl_error *err) {
    s->log = options->log;
    s->findings.skips.limit = options->skip_bad;
    if (kl_input_resolve(options, NULL, &s->input, err) ||
        kl_encoding_make(columns, KL_PURPOSE_SCAN, how.labels, &s->encoding, err) ||
        kl_kept_columns_make(how.keep, how.keep_count, &s->encoding.kept, err))
        return err->code;
    s->input.settings.label = NULL;
    s->input.settings.every_row = how.labels < KL_LABELS_NUMBERS;
    /* Only files that are no pipes can be stamped. One thread reads a pipe: with more, the caller might wait
     * for input while a block is ready, and closing would wait for the pipe's writer. */
    s->input.settings.prompt = how.prompt && kl_files_stamp(&s->input.files, &(uint64_t){0}, &(uint64_t){0},
                                                            &(kl_error){0}) == KL_EINVAL;
    if (s->input.settings.prompt) s->input.threads = 1;
    return kl_pipeline_open(&s->input, &s->encoding, &s->findings, &s->pipeline, err);
}

static kl_code hand_over(kl_scan *s, kl_code rc, kl_scan **out) {
    if (rc) kl_scan_close(s);
    *out = rc ? NULL : s;
    return rc;
}

kl_code kl_scan_start(const kl_data_options *options, const kl_columns *columns, kl_scan_options how,
                      kl_scan **out, kl_error *err) {
    kl_scan *s = calloc(1, sizeof *s);
    return hand_over(s, s ? begin(s, options, columns, how, err) : kl_fail_memory(err), out);
}

kl_code kl_scan_open(const kl_data_options *options, const char *columns, kl_scan **out, kl_error *err) {
    kl_scan *s = calloc(1, sizeof *s);
    json_t *json = json_loads(columns, 0, NULL);
    kl_code rc = s ? kl_columns_from_json(json, &s->own, err) : kl_fail_memory(err);
    json_decref(json);
    return hand_over(
        s, rc ? rc : begin(s, options, &s->own, (kl_scan_options){.labels = KL_LABELS_OPTIONAL}, err), out);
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
    s->skipped.count = s->kept.size = s->kept_ends.count = 0;
    while (s->pipeline && s->batcher.count < limit &&
           s->batcher.keys.size + s->kept.size < MOST_BATCH_BYTES) {
        if (s->input.settings.prompt && s->batcher.count && !kl_pipeline_has_ready(s->pipeline)) break;
        kl_parsed_record record;
        if (kl_pipeline_next(s->pipeline, &record, &s->failure) || !record.bytes.at) {
            end(s);
        } else {
            if (!kl_list_push(&s->skipped, s->findings.skips.count)) return kl_fail_memory(err);
            kl_batcher_add(&s->batcher, &s->encoding, record.bytes);
            if (!s->encoding.kept.count) continue;
            kl_write_bytes(&s->kept, record.spelling.at, record.spelling.size);
            if (s->kept.failed || !kl_list_push(&s->kept_ends, s->kept.size)) return kl_fail_memory(err);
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

kl_text kl_scan_kept(const kl_scan *s, uint32_t index) {
    if (!s->kept_ends.count) return kl_text_of("");
    size_t start = index ? s->kept_ends.at[index - 1] : 0;
    return (kl_text){(const char *)s->kept.data + start, s->kept_ends.at[index] - start};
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
    kl_buf_free(&s->kept);
    free(s->kept_ends.at);
    free(s);
}
