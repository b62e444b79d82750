#include "data/dataset/shared_parse.h"

#include <inttypes.h>
#include <stdlib.h>

#include "data/dataset/part_summary.h"
#include "data/formats/file_list.h"

/* A part is long enough for its few requests not to matter. */
enum { PART_BYTES = 64 << 20, MOST_SUMMARY_BYTES = 1 << 30 };
enum { REMARKS_LISTED = 12, SKIPS_LISTED = 5 };

/* The part that is being parsed, or read back. */
typedef struct {
    kl_input input;
    kl_pipeline *pipeline; /* It is NULL if the part is read back. */
    kl_part_summary summary;
    size_t file;    /* A part that is read back has come to this one of its files. */
    uint64_t stamp; /* It is that of its files before they were parsed. */
    size_t first_segment;
    kl_segment_stream stream;
} data_part;

struct kl_shared_parse {
    kl_shared_parse_options options;
    const kl_input *input;
    const kl_encoding *encoding;
    kl_findings *findings;
    uint64_t least_rows;
    kl_strings all_names;
    KL_LIST(size_t) starts; /* The first file of each part, and then the number of files. */
    size_t index, reused;
    bool in_part;
    data_part part;
};

kl_shared_parse *kl_shared_parse_new(kl_shared_parse_options options) {
    kl_shared_parse *s = calloc(1, sizeof *s);
    if (s) s->options = options;
    return s;
}

static size_t part_count(const kl_shared_parse *s) { return s->starts.count - 1; }

static kl_path pass_key(const kl_shared_parse *s) {
    return kl_path_of("%s/%" PRIu64, s->options.prefix, s->least_rows);
}

static kl_path part_key(const kl_shared_parse *s, const char *kind) {
    return kl_path_of("%s/%s/%zu", pass_key(s).text, kind, s->index);
}

static kl_code divide(kl_shared_parse *s, kl_error *err) {
    const kl_strings *files = &s->input->files;
    kl_file_facts *facts;
    kl_code rc = kl_files_examine(files, &facts, err);
    s->starts.count = 0;
    for (size_t file = 0, first = 0, bytes = 0; !rc && file <= files->count; file++) {
        if (!file || file == files->count || bytes >= PART_BYTES || file - first == KL_PART_FILES) {
            if (!kl_list_push(&s->starts, first = file)) rc = kl_fail_memory(err);
            bytes = 0;
        }
        if (file < files->count) bytes += facts[file].size_bytes;
    }
    free(facts);
    return rc;
}

static kl_code begin_pass(kl_shared_parse *s, const kl_pass_setup *setup, kl_error *err) {
    s->input = setup->input;
    s->encoding = setup->encoding;
    s->findings = setup->findings;
    s->least_rows = setup->least_rows;
    s->index = s->reused = s->options.segments->count = 0;
    kl_read_settings settings = s->input->settings;
    if (s->encoding->purpose == KL_PURPOSE_SCAN) kl_encoding_inform(s->encoding, &settings);
    return divide(s, err) ? err->code : kl_input_list_names(s->input, settings, &s->all_names, err);
}

/* ---- One part ---- */

static void open_part(kl_shared_parse *s) {
    data_part *p = &s->part;
    *p = (data_part){.input = *s->input, .summary.findings.skips.limit = s->findings->skips.limit};
    p->input.first_file = s->starts.at[s->index];
    p->input.end_file = s->starts.at[s->index + 1];
    p->input.all_names = &s->all_names;
    if (s->index) kl_encoding_inform(s->encoding, &p->input.settings);
    p->summary.files = p->input.end_file - p->input.first_file;
    p->summary.findings.skips.count = p->summary.skipped_before = s->findings->skips.count;
    p->first_segment = s->options.segments->count;
    p->stream = (kl_segment_stream){s->options.storage, s->options.segments, .next = p->first_segment};
    s->in_part = true;
}

static void close_part(kl_shared_parse *s) {
    data_part *p = &s->part;
    if (!s->in_part) return;
    kl_pipeline_close(p->pipeline);
    kl_segment_stream_close(&p->stream);
    kl_part_summary_free(&p->summary);
    s->in_part = false;
}

/* A claim only spares others the work, so any failure counts as a claim that somebody else holds. */
static bool claim_part(const kl_shared_parse *s) {
    return !kl_storage_put(s->options.storage, part_key(s, "claims").text, "1", 1, KL_PUT_IF_ABSENT,
                           &(kl_error){0});
}

/* By this a part is not trusted if its files had been replaced when it was parsed. */
static kl_code stamp_part(const data_part *p, uint64_t *stamp, kl_error *err) {
    *stamp = 0;
    kl_strings files = {p->input.files.at + p->input.first_file, p->summary.files, 0};
    return kl_files_stamp(&files, stamp, &(uint64_t){0}, err);
}

/* An object's version comes back with its bytes, so the files must be the same before and after the parsing.
 */
static kl_code store_summary(kl_shared_parse *s, kl_error *err) {
    const data_part *p = &s->part;
    uint64_t stamp;
    if (stamp_part(p, &stamp, err)) return err->code;
    if (stamp != p->stamp) return KL_OK;
    kl_buf out = {0};
    kl_part_summary_encode(&p->summary, stamp, s->options.segments, p->first_segment, &out);
    kl_code rc = out.failed ? kl_fail_memory(err)
                            : kl_storage_put(s->options.storage, part_key(s, "parts").text, out.data,
                                             out.size, KL_PUT_DURABLE, err);
    kl_buf_free(&out);
    return rc;
}

/* Gives the part's next record from its files, and stores it. */
static kl_code parse_next(kl_shared_parse *s, kl_parsed_record *out, kl_error *err) {
    data_part *p = &s->part;
    if (kl_pipeline_next(p->pipeline, out, err)) return err->code;
    if (!out->bytes.at) {
        if (kl_segment_stream_flush(&p->stream, err)) return err->code;
        return part_count(s) > 1 ? store_summary(s, err) : KL_OK;
    }
    if (!kl_part_summary_add(&p->summary, out->file - p->input.first_file, out)) return kl_fail_memory(err);
    return kl_segment_stream_write(&p->stream, out->bytes, err);
}

/* Opens the part as somebody has stored it, or else returns false. A part with too many bad records is parsed
 * again, for the error that names the last of them. */
static bool open_stored_part(kl_shared_parse *s) {
    kl_buf bytes = {0};
    uint64_t stamp;
    open_part(s);
    bool found = !kl_storage_get(s->options.storage, part_key(s, "parts").text, MOST_SUMMARY_BYTES, &bytes,
                                 &(kl_error){0}) &&
                 !stamp_part(&s->part, &stamp, &(kl_error){0}) &&
                 kl_part_summary_decode(&bytes, stamp, &s->part.summary, s->options.segments);
    kl_buf_free(&bytes);
    if (found) return true;
    s->options.segments->count = s->part.first_segment;
    close_part(s);
    return false;
}

static kl_code open_parsed_part(kl_shared_parse *s, kl_error *err) {
    open_part(s);
    if (part_count(s) > 1 && stamp_part(&s->part, &s->part.stamp, err)) return err->code;
    return kl_pipeline_open(&s->part.input, s->encoding, &s->part.summary.findings, &s->part.pipeline, err);
}

static kl_code read_next(data_part *p, kl_parsed_record *out, kl_error *err) {
    *out = (kl_parsed_record){0};
    while (p->file < p->summary.files && !p->summary.file_records[p->file]) p->file++;
    if (p->file == p->summary.files) return KL_OK;
    p->summary.file_records[p->file]--;
    out->file = p->input.first_file + p->file;
    if (kl_segment_stream_read(&p->stream, &out->bytes, err)) return err->code;
    out->spelling = kl_part_summary_spelling(&p->summary, out->bytes);
    return KL_OK;
}

/* ---- The lead ---- */

/* Adds the lines that `to` lacks, while it has fewer than `most`. Returns how many it has. */
static uint32_t add_lines(kl_buf *to, const kl_buf *from, uint32_t most) {
    uint32_t count = 0;
    for (size_t i = 0; i < to->size; i++) count += to->data[i] == '\n';
    for (kl_text rest = {(const char *)from->data, from->size}, line;
         rest.size && count < most && kl_text_split(rest, '\n', &line, &rest);) {
        if (to->size && memmem(to->data, to->size, line.at, line.size + 1)) continue;
        kl_write_bytes(to, line.at, line.size + 1);
        count++;
    }
    return count;
}

static void add_findings(kl_findings *all, const kl_findings *found) {
    all->rows += found->rows;
    all->misfit = found->misfit;
    all->skips.count = found->skips.count;
    all->skips.listed = add_lines(&all->skips.report, &found->skips.report, SKIPS_LISTED);
    if (!all->how.size) kl_write_bytes(&all->how, found->how.data, found->how.size);
    add_lines(&all->remarks, &found->remarks, all->remarks.size ? REMARKS_LISTED : UINT32_MAX);
}

static kl_code open_lead(void *context, const kl_pass_setup *setup, kl_error *err) {
    kl_shared_parse *s = context;
    *s->options.least_rows = setup->least_rows;
    return begin_pass(s, setup, err);
}

static kl_code open_next_part(kl_shared_parse *s, kl_error *err) {
    if (part_count(s) == 1 || s->options.alone || claim_part(s) || !open_stored_part(s))
        return open_parsed_part(s, err);
    s->reused++;
    return KL_OK;
}

static kl_code next_record(void *context, kl_parsed_record *out, kl_error *err) {
    kl_shared_parse *s = context;
    for (; s->index < part_count(s); s->index++) {
        if (!s->in_part && open_next_part(s, err)) return err->code;
        kl_code rc = s->part.pipeline ? parse_next(s, out, err) : read_next(&s->part, out, err);
        if (!rc && out->bytes.at) return KL_OK;
        add_findings(s->findings, &s->part.summary.findings);
        close_part(s);
        if (rc) return rc;
    }
    if (s->reused)
        kl_logf(s->options.log, "other processes parsed %zu of the data's %zu parts", s->reused,
                part_count(s));
    return KL_OK;
}

static void end_pass(void *context) {
    kl_shared_parse *s = context;
    close_part(s);
    kl_strings_free(&s->all_names);
}

kl_record_source kl_shared_parse_lead(kl_shared_parse *s) {
    return (kl_record_source){open_lead, next_record, end_pass, s, 0};
}

/* ---- Helpers ---- */

static kl_code parse_part(kl_shared_parse *s, kl_error *err) {
    kl_parsed_record record = {.bytes.at = ""};
    kl_code rc = open_parsed_part(s, err);
    while (!rc && record.bytes.at) rc = parse_next(s, &record, err);
    close_part(s);
    if (!rc) kl_logf(s->options.log, "parsed part %zu of the data's %zu", s->index + 1, part_count(s));
    return rc;
}

static kl_code list_claims(const kl_shared_parse *s, kl_id_map *claimed, kl_error *err) {
    kl_strings names = {0};
    kl_code rc =
        kl_storage_list(s->options.storage, kl_path_of("%s/claims", pass_key(s).text).text, &names, err);
    for (size_t i = 0; !rc && i < names.count; i++)
        if (!kl_id_map_add(claimed, strtoull(names.at[i], NULL, 10), 0)) rc = kl_fail_memory(err);
    kl_strings_free(&names);
    return rc;
}

/* The first part is the lead's in any case. */
static kl_code open_helper(void *context, const kl_pass_setup *setup, kl_error *err) {
    kl_shared_parse *s = context;
    kl_id_map claimed = {0};
    kl_code rc = begin_pass(s, setup, err);
    for (s->index = rc ? 0 : part_count(s) - 1; !rc && s->index; s->index--)
        if (kl_id_map_find(&claimed, s->index) < 0)
            rc = claim_part(s) ? parse_part(s, err) : list_claims(s, &claimed, err);
    free(claimed.slots);
    return rc ? rc : kl_fail(err, KL_ECONFLICT, 0, "every part of the data has been claimed");
}

kl_record_source kl_shared_parse_help(kl_shared_parse *s) {
    return (kl_record_source){open_helper, next_record, end_pass, s, *s->options.least_rows};
}

void kl_shared_parse_free(kl_shared_parse *s) {
    if (s) free(s->starts.at);
    free(s);
}
