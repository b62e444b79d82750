/* A part's summary is sealed, and holds:
 *
 *     stamp of its files | rows | skipped | how | remarks | bad records | records of each file | labels |
 * segments */
#include "data/dataset/shared_parse.h"

#include <inttypes.h>
#include <stdlib.h>

#include "data/dataset/sealed_bytes.h"
#include "data/formats/file_list.h"

/* A part is long enough for its few requests not to matter. */
enum { PART_BYTES = 64 << 20, PART_FILES = 64, MOST_SUMMARY_BYTES = 1 << 30 };
enum { REMARKS_LISTED = 12, SKIPS_LISTED = 5 };

/* The part that is being parsed, or read back. */
typedef struct {
    kl_input input;
    kl_pipeline *pipeline; /* It is NULL if the part is read back. */
    kl_findings findings;
    uint64_t skipped_before, file_records[PART_FILES];
    size_t file; /* A part that is read back has come to this one of its files. */
    /* A class is spelt as in its first record, which the records themselves do not show. */
    kl_buf labels;
    kl_id_map label_places;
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
static size_t file_count(const data_part *p) { return p->input.end_file - p->input.first_file; }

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
        if (!file || file == files->count || bytes >= PART_BYTES || file - first == PART_FILES) {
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
    *p = (data_part){.input = *s->input, .findings.skips.limit = s->findings->skips.limit};
    p->input.first_file = s->starts.at[s->index];
    p->input.end_file = s->starts.at[s->index + 1];
    p->input.all_names = &s->all_names;
    if (s->index) kl_encoding_inform(s->encoding, &p->input.settings);
    p->findings.skips.count = p->skipped_before = s->findings->skips.count;
    p->first_segment = s->options.segments->count;
    p->stream = (kl_segment_stream){s->options.storage, s->options.segments, .next = p->first_segment};
    s->in_part = true;
}

static void close_part(kl_shared_parse *s) {
    data_part *p = &s->part;
    if (!s->in_part) return;
    kl_pipeline_close(p->pipeline);
    kl_segment_stream_close(&p->stream);
    kl_findings_free(&p->findings);
    kl_buf_free(&p->labels);
    free(p->label_places.slots);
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
    kl_strings files = {p->input.files.at + p->input.first_file, file_count(p), 0};
    return kl_files_stamp(&files, stamp, &(uint64_t){0}, err);
}

static uint64_t label_of(kl_text record) {
    uint64_t label = KL_NO_LABEL;
    memcpy(&label, record.at, KL_MIN(sizeof label, record.size));
    return label;
}

static kl_code store_summary(kl_shared_parse *s, kl_error *err) {
    const data_part *p = &s->part;
    const kl_findings *found = &p->findings;
    uint64_t stamp;
    if (stamp_part(p, &stamp, err)) return err->code;
    kl_buf out = {0};
    kl_write_u64(&out, stamp);
    kl_write_u64(&out, found->rows);
    kl_write_u64(&out, found->skips.count - p->skipped_before);
    const kl_buf *texts[] = {&found->how, &found->remarks, &found->skips.report};
    for (size_t i = 0; i < KL_COUNT(texts); i++) kl_write_sized(&out, texts[i]->data, texts[i]->size);
    kl_write_bytes(&out, p->file_records, file_count(p) * sizeof *p->file_records);
    kl_write_sized(&out, p->labels.data, p->labels.size);
    kl_segments_encode(s->options.segments, p->first_segment, &out);
    kl_seal(&out);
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
    p->file_records[out->file - p->input.first_file]++;
    uint64_t label = label_of(out->bytes);
    /* Beyond that many, the statistics keep no classes. */
    if (p->label_places.count <= KL_MAX_CLASSES && kl_id_map_find(&p->label_places, label) < 0) {
        kl_write_u64(&p->labels, label);
        kl_write_sized(&p->labels, out->spelling.at, out->spelling.size);
        if (p->labels.failed || !kl_id_map_add(&p->label_places, label, 0)) return kl_fail_memory(err);
    }
    return kl_segment_stream_write(&p->stream, out->bytes, err);
}

static bool copy_sized(kl_reader *in, kl_buf *to) {
    kl_text text = kl_read_sized(in);
    if (!in->failed) kl_write_bytes(to, text.at, text.size);
    return !in->failed && !to->failed;
}

static bool index_labels(data_part *p) {
    kl_reader in = {.at = p->labels.data, .left = p->labels.size};
    while (in.left && !in.failed) {
        uint64_t label = kl_read_u64(&in);
        if (!kl_id_map_add(&p->label_places, label, p->labels.size - in.left)) return false;
        kl_read_sized(&in);
    }
    return !in.failed;
}

/* A part with too many bad records is parsed again, for the error that names the last of them. */
static bool read_summary(kl_shared_parse *s, kl_reader in) {
    data_part *p = &s->part;
    kl_findings *found = &p->findings;
    uint64_t stamp;
    if (in.failed || stamp_part(p, &stamp, &(kl_error){0}) || kl_read_u64(&in) != stamp) return false;
    found->rows = kl_read_u64(&in);
    found->skips.count += kl_read_u64(&in);
    if (found->skips.count > found->skips.limit || !copy_sized(&in, &found->how) ||
        !copy_sized(&in, &found->remarks) || !copy_sized(&in, &found->skips.report))
        return false;
    for (size_t i = 0; i < file_count(p); i++) p->file_records[i] = kl_read_u64(&in);
    return copy_sized(&in, &p->labels) && index_labels(p) && kl_segments_decode(&in, s->options.segments);
}

/* Opens the part as somebody has stored it, or else returns false. */
static bool open_stored_part(kl_shared_parse *s) {
    kl_buf bytes = {0};
    open_part(s);
    bool found = !kl_storage_get(s->options.storage, part_key(s, "parts").text, MOST_SUMMARY_BYTES, &bytes,
                                 &(kl_error){0}) &&
                 read_summary(s, kl_unseal(&bytes));
    kl_buf_free(&bytes);
    if (found) return true;
    s->options.segments->count = s->part.first_segment;
    close_part(s);
    return false;
}

static kl_code open_parsed_part(kl_shared_parse *s, kl_error *err) {
    open_part(s);
    return kl_pipeline_open(&s->part.input, s->encoding, &s->part.findings, &s->part.pipeline, err);
}

static kl_code read_next(data_part *p, kl_parsed_record *out, kl_error *err) {
    *out = (kl_parsed_record){0};
    while (p->file < file_count(p) && !p->file_records[p->file]) p->file++;
    if (p->file == file_count(p)) return KL_OK;
    p->file_records[p->file]--;
    out->file = p->input.first_file + p->file;
    if (kl_segment_stream_read(&p->stream, &out->bytes, err)) return err->code;
    int32_t place = kl_id_map_find(&p->label_places, label_of(out->bytes));
    out->spelling = place < 0 ? kl_text_of("")
                              : kl_read_sized(&(kl_reader){.at = p->labels.data + place,
                                                           .left = p->labels.size - (size_t)place});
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
        add_findings(s->findings, &s->part.findings);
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
