#include "data/dataset/index_build.h"

#include <stdlib.h>

#include "data/schema/column_stats.h"
#include "data/schema/infer.h"
#include "data/schema/positive_class.h"

enum { RETRY_ROWS = 500000, FEWEST_FOR_IDS = 100, IDS_LISTED = 5 };

static kl_code open_pipeline(void *context, const kl_pass_setup *setup, kl_error *err) {
    return kl_pipeline_open(setup->input, setup->encoding, setup->findings, context, err);
}

static kl_code next_from_pipeline(void *context, kl_parsed_record *out, kl_error *err) {
    return kl_pipeline_next(*(kl_pipeline **)context, out, err);
}

static void close_pipeline(void *context) { kl_pipeline_close(*(kl_pipeline **)context); }

/* `stats` may be NULL. */
static kl_code read_all(const kl_record_source *source, kl_column_stats *stats, const kl_record_sink *sink,
                        kl_read_progress *progress, kl_index_build *out, kl_error *err) {
    if (sink && sink->start(sink->context, err)) return err->code;
    for (kl_parsed_record record;;) {
        if (source->next(source->context, &record, err)) return err->code;
        if (!record.bytes.at) return !stats || kl_column_stats_finish(stats) ? KL_OK : kl_fail_memory(err);
        out->file_records.at[record.file]++;
        kl_progress_add(progress, "read");
        if (stats && !kl_column_stats_add(stats, &record)) return kl_fail_memory(err);
        if (sink && sink->add(sink->context, record.bytes, err)) return err->code;
    }
}

/* Copies the findings into `out`, and frees them. */
static void take_findings(kl_findings *findings, kl_index_build *out) {
    out->skipped = findings->skips.count;
    kl_write_bytes(&out->how, findings->how.data, findings->how.size);
    kl_write_bytes(&out->remarks, findings->remarks.data, findings->remarks.size);
    kl_skips_describe(&findings->skips, &out->remarks);
    kl_findings_free(findings);
}

/* Reads all the input once. Unless `measured` is NULL, those columns get the statistics of the records. */
static kl_code run_pass(kl_pass_setup setup, const kl_log *log, kl_columns *measured,
                        const kl_record_sink *sink, kl_index_build *out, kl_error *err) {
    const kl_input *input = setup.input;
    const kl_findings *findings = setup.findings;
    kl_pipeline *pipeline = NULL;
    kl_record_source source = sink && sink->source ? *sink->source
                                                   : (kl_record_source){open_pipeline, next_from_pipeline,
                                                                        close_pipeline, &pipeline, 0};
    out->file_records.at = calloc(input->files.count, sizeof *out->file_records.at);
    out->file_records.count = out->file_records.capacity = input->files.count;
    kl_column_stats *stats = measured ? kl_column_stats_open(setup.encoding, measured) : NULL;
    kl_code rc = !out->file_records.at || (measured && !stats) ? kl_fail_memory(err) : KL_OK;
    if (!rc) rc = source.open(source.context, &setup, err);
    if (!rc) rc = read_all(&source, stats, sink, &(kl_read_progress){.log = log}, out, err);
    source.close(source.context);
    kl_column_stats_close(stats);
    if (rc || !measured || measured->records) return rc;
    const char *first = findings->skips.report.size ? (const char *)findings->skips.report.data + 2 : "";
    return kl_fail(err, KL_EDATA, 0, "every record is bad; the first is %.*s", (int)strcspn(first, "\n"),
                   first);
}

/* Warns of columns that look like ids. A model memorises such a column, and then scores well only on its
 * training data. The threshold is below 1 because `distinct` is an estimate. */
static void remark_on_ids(const kl_columns *columns, kl_buf *remarks) {
    for (size_t i = 0, listed = 0; columns->records >= FEWEST_FOR_IDS && i < columns->list.count; i++) {
        const kl_column *column = &columns->list.at[i];
        double share = (double)column->distinct / (double)columns->records;
        if (column->kind == KL_COLUMN_CATEGORICAL && !column->unique && share > 0.9 && share <= 1 &&
            listed++ < IDS_LISTED)
            kl_buf_printf(
                remarks,
                "column '%s' differs in nearly every record, so a model can only learn it by heart: "
                "if it is an id, leave it out with --ignore\n",
                kl_excerpt_of(kl_text_of(column->name)).text);
    }
}

kl_code kl_index_build_run(const kl_input *input, const kl_data_options *options, kl_purpose purpose,
                           const kl_record_sink *sink, kl_index_build *out, kl_error *err) {
    /* The columns' kinds are inferred from the first rows, and a row that does not fit them may show that the
     * guess was wrong. So the pass starts again with a larger sample: RETRY_ROWS if the row was within the
     * sample, and all the rows if it came later. */
    for (uint64_t least_rows = sink && sink->source ? sink->source->least_rows : 0;;) {
        kl_inference inference;
        kl_encoding encoding = {0};
        kl_findings findings = {.skips.limit = options->skip_bad};
        kl_code rc = kl_infer(input, options, least_rows, &inference, err);
        *out = (kl_index_build){.columns = inference.columns, .remarks = inference.remarks};
        if (!rc) rc = kl_encoding_make(&out->columns, purpose, KL_LABELS_OPTIONAL, &encoding, err);
        if (!rc)
            rc = run_pass((kl_pass_setup){input, &encoding, &findings, least_rows}, &options->log,
                          &out->columns, sink, out, err);
        kl_encoding_free(&encoding);
        take_findings(&findings, out);
        if (!rc && options->positive) rc = kl_columns_choose_positive(&out->columns, options->positive, err);
        const kl_column *label = kl_columns_label(&out->columns);
        if (!rc && label && label->missing)
            kl_buf_printf(&out->remarks,
                          "%llu of the records have no label in column '%s', and are bad records to kilter "
                          "train; --label names another column\n",
                          (unsigned long long)label->missing, kl_excerpt_of(kl_text_of(label->name)).text);
        if (!rc) remark_on_ids(&out->columns, &out->remarks);
        if (!rc && (out->how.failed || out->remarks.failed)) return kl_fail_memory(err);
        uint64_t more_rows = findings.rows <= inference.rows ? RETRY_ROWS : UINT64_MAX;
        if (!rc || !findings.misfit || inference.complete || more_rows <= least_rows) return rc;
        least_rows = more_rows;
        kl_index_build_free(out);
    }
}

kl_code kl_index_build_scan(const kl_input *input, const kl_data_options *options, const kl_columns *columns,
                            kl_label_use labels, const kl_record_sink *sink, kl_index_build *out,
                            kl_error *err) {
    kl_input unlabelled = *input; /* The columns say which is the label. */
    unlabelled.settings.label = NULL;
    kl_encoding encoding;
    kl_findings findings = {.skips.limit = options->skip_bad};
    *out = (kl_index_build){0};
    kl_code rc = kl_encoding_make(columns, KL_PURPOSE_SCAN, labels, &encoding, err);
    if (!rc)
        rc = run_pass((kl_pass_setup){&unlabelled, &encoding, &findings, 0}, &options->log, NULL, sink, out,
                      err);
    kl_encoding_free(&encoding);
    if (!rc && !findings.rows) rc = kl_input_fail_empty(input, err);
    take_findings(&findings, out);
    return !rc && (out->how.failed || out->remarks.failed) ? kl_fail_memory(err) : rc;
}

void kl_index_build_free(kl_index_build *index) {
    kl_columns_free(&index->columns);
    free(index->file_records.at);
    kl_buf_free(&index->how);
    kl_buf_free(&index->remarks);
    *index = (kl_index_build){0};
}

void kl_index_build_describe_files(const kl_index_build *index, const kl_input *input, kl_buf *out) {
    size_t more = input->files.count - 1;
    kl_buf_printf(out, "%s", input->files.at[0]);
    if (more) kl_buf_printf(out, " and %zu more file%s", more, more == 1 ? "" : "s");
    kl_buf_printf(out, ": %llu record%s (%.*s)\n", (unsigned long long)index->columns.records,
                  index->columns.records == 1 ? "" : "s", (int)index->how.size,
                  (const char *)index->how.data);
}
