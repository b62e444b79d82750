/* csv.c: CSV, TSV and whitespace tables. */
#include <stdio.h>
#include <strings.h>

#include "data/formats/csv_header.h"

/* Criteo's click logs have no header. A row has a label (except in the test set), 13 counts and 26 hashed
 * categories. */
enum { CRITEO_COUNTS = 13, CRITEO_FEATURES = 39, CRITEO_HASH_DIGITS = 8 };

enum { BLANK_TAIL_BYTES = 4096 };

typedef struct {
    kl_dialect dialect;
    /* Files that were joined repeat their header. Its last cell is a quick test, which the hash confirms. */
    uint64_t header_hash;
    size_t header_end_size; /* It is 0 if there is no header to look for. */
    char header_end;
    bool refuses_total; /* "Total" is no usual category of this file, whose records are to be learnt from. */
} table;

/* A byte-order mark at the start does not count. */
static uint64_t hash_cells(const kl_cell *cells, size_t count) {
    uint64_t hash = 0;
    for (size_t c = 0; c < count; c++) {
        kl_text text = cells[c].text;
        if (!c && kl_text_starts(text, KL_BYTE_ORDER_MARK)) {
            size_t quotes = text.size > 4 && text.at[3] == '"';
            text = (kl_text){text.at + 3 + quotes, text.size - 3 - 2 * quotes};
        }
        hash = kl_mix(kl_hash(text.at, text.size, hash));
    }
    return hash;
}

/* A header of one word or of numbers alone could also be a record. */
static void remember_header(table *t, const kl_csv_sample_row *row) {
    size_t width = t->dialect.width, words = 0;
    if (width < 2 || row->count < width) return;
    for (size_t c = 0; c < width; c++)
        words += kl_number_read(row->cells[c].text, KL_MARK_EITHER, &(double){0}) == KL_NUMBER_TEXT;
    t->header_hash = hash_cells(row->cells, width);
    t->header_end_size = words ? row->cells[width - 1].text.size : 0;
    t->header_end = *row->cells[width - 1].text.at;
}

static bool repeats_header(const table *t, const kl_row *row) {
    if (!t->header_end_size || row->cells.count < t->dialect.width) return false;
    kl_text end = row->cells.at[t->dialect.width - 1].text;
    return end.size == t->header_end_size && *end.at == t->header_end &&
           hash_cells(row->cells.at, t->dialect.width) == t->header_hash;
}

/* Says whether the first cell that is not empty is the heading of a spreadsheet's sums. */
static bool says_total(const kl_cell *cells, size_t count) {
    static const char *const words[] = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totale"};
    while (count > 1 && !cells->text.size) cells++, count--;
    kl_text text = cells->text;
    text.size -= text.size && text.at[text.size - 1] == ':';
    for (size_t i = 0; i < KL_COUNT(words); i++)
        if (text.size == strlen(words[i]) && !strncasecmp(text.at, words[i], text.size)) return true;
    return false;
}

static bool is_blank_text(const char *at, const char *end, char separator) {
    while (at < end && ((uint8_t)*at <= ' ' || *at == separator)) at++;
    return at >= end;
}

static bool is_criteo(const kl_csv_sample *s, kl_header header) {
    if (header.named || header.width < CRITEO_FEATURES || header.width > CRITEO_FEATURES + 1) return false;
    size_t labels = header.width - CRITEO_FEATURES, texts = 0, misfits = 0;
    /* In any other layout, the categories must also look like Criteo's hashes. */
    bool usual = labels && s->separator == '\t';
    for (size_t r = header.titles; r < s->rows.count; r++) {
        const kl_csv_sample_row *row = &s->rows.at[r];
        for (size_t c = 0; row->count >= header.width && c < header.width; c++) {
            double value = 0;
            bool text = kl_number_read(row->cells[c].text, KL_MARK_POINT, &value) == KL_NUMBER_TEXT;
            misfits +=
                c < labels + CRITEO_COUNTS && (text || (c < labels && value != 0 && value * value != 1));
            texts += c >= labels + CRITEO_COUNTS && text &&
                     (usual || row->cells[c].text.size == CRITEO_HASH_DIGITS);
        }
    }
    size_t rows = s->rows.count - header.titles;
    return texts >= rows * 8 && misfits * 10 <= rows;
}

static bool name_criteo(kl_source *source, size_t width) {
    bool labelled = width > CRITEO_FEATURES, ok = !labelled || kl_strings_add(&source->names, "label");
    for (int i = 0; ok && i < CRITEO_FEATURES; i++) {
        char name[16];
        snprintf(name, sizeof name, "%c%d", i < CRITEO_COUNTS ? 'I' : 'C',
                 i < CRITEO_COUNTS ? i + 1 : i + 1 - CRITEO_COUNTS);
        ok = kl_strings_add(&source->names, name);
    }
    source->label = 0;
    source->unlabelled = !labelled;
    source->categorical_from = CRITEO_COUNTS + labelled;
    return ok;
}

/* A column with no name is named by its index, and a repeated name gets its index appended. Only a header's
 * first cell may stay empty, which marks a column of row numbers, as pandas writes them. */
static bool name_columns(kl_source *source, const kl_csv_sample_row *row, kl_header header) {
    kl_buf name = {0};
    kl_names seen = {0};
    bool ok = true;
    for (size_t c = 0; ok && c < header.width; c++) {
        kl_text text = header.named && c >= header.unnamed ? row->cells[c - header.unnamed + header.hash].text
                                                           : kl_text_of("");
        if (!c && kl_text_starts(text, "# ")) text = (kl_text){text.at + 2, text.size - 2};
        text = kl_text_normalise(text, &name);
        if (!text.size && (c || !header.named))
            kl_buf_printf(&name, "%zu", c);
        else if (kl_names_find_exact(&seen, text) >= 0)
            kl_buf_printf(&name, "#%zu", c);
        ok = !name.failed && kl_strings_add(&source->names, (const char *)name.data) &&
             (!header.named || kl_names_add(&seen, kl_text_of(source->names.at[c]), c));
    }
    kl_buf_free(&name);
    kl_names_free(&seen);
    return ok;
}

static void describe(kl_source *source, const kl_csv_sample *s, kl_header header, bool criteo) {
    char separator = s->separator;
    kl_buf_printf(&source->how, "%s",
                  separator == '\t'  ? "TSV"
                  : separator == ' ' ? "whitespace table"
                                     : "CSV");
    if (separator == KL_HIVE_SEPARATOR)
        kl_buf_printf(&source->how, " separated by Ctrl-A");
    else if (!strchr(",\t ", separator))
        kl_buf_printf(&source->how, " separated by '%c'", separator);
    if (s->mark == KL_MARK_COMMA) kl_buf_printf(&source->how, ", decimal commas");
    kl_buf_printf(&source->how, criteo         ? ", in Criteo's layout"
                                : header.named ? ", with a header"
                                               : ", no header");
    for (size_t r = 0; r < header.titles && !source->remark.size; r++)
        if (!kl_text_starts(s->rows.at[r].cells[0].text, "#"))
            kl_buf_printf(&source->remark,
                          "the table starts on line %llu; what is above it ('%s') is taken for a title",
                          (unsigned long long)s->rows.at[header.titles].line + 1,
                          kl_excerpt_of(s->rows.at[r].cells[0].text).text);
}

static kl_code choose_layout(kl_source *source, const kl_csv_sample *s, kl_error *err) {
    kl_header header = kl_header_find(s, source->settings);
    const kl_csv_sample_row *first = &s->rows.at[header.titles];
    unsigned long long line = first->line + 1;
    if (header.width > KL_MAX_COLUMNS)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, line %llu: more than the limit of %d columns; libsvm suits such data",
                       source->path, line, KL_MAX_COLUMNS);
    for (size_t c = 0; c < first->count; c++)
        if (!kl_text_is_utf8(first->cells[c].text))
            return kl_fail(err, KL_EDATA, 0, "%s, line %llu: " KL_NOT_UTF8, source->path, line,
                           kl_excerpt_of(first->cells[c].text).text);
    if (header.doubtful)
        return kl_fail(
            err, KL_EDATA, 0,
            "%s, line %llu: '%s' and the rest of this row were never seen in training, so it may be "
            "a header; pass --header yes or --header no",
            source->path, line, kl_excerpt_of(first->cells[0].text).text);
    bool criteo = source->settings->criteo ? !header.named : is_criteo(s, header);
    if (source->settings->criteo && header.width != CRITEO_FEATURES && header.width != CRITEO_FEATURES + 1)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, line %llu: %zu cells, but Criteo's layout has 40, with tabs between",
                       source->path, line, header.width);
    table *t = source->state;
    bool format_1 = source->settings->format_1;
    t->dialect = (kl_dialect){s->separator, (uint32_t)header.width, s->quoted, format_1};
    if (header.named && !format_1) remember_header(t, first);
    size_t totals = 0;
    for (size_t r = header.titles + header.named; r < s->rows.count; r++)
        totals += says_total(s->rows.at[r].cells, s->rows.at[r].count);
    t->refuses_total = totals < 2 && header.width > 1 && !format_1 && !source->settings->every_row;
    /* The sample leaves out rows of bare separators, which may be the first records. */
    bool from_start = source->settings->every_row && !header.named && !header.titles && !s->declared;
    source->mark = s->mark;
    source->positional = !header.named;
    source->lines_before = header.named ? first->next_line : from_start ? 0 : first->line;
    describe(source, s, header, criteo);
    if (!(criteo ? name_criteo(source, header.width) : name_columns(source, first, header)))
        return kl_fail_memory(err);
    if (source->settings->criteo && header.named)
        source->label = 0, source->categorical_from = CRITEO_COUNTS + 1;
    kl_stream_skip(source->stream, header.named ? first->end : from_start ? 0 : first->start);
    return KL_OK;
}

static kl_code open_table(kl_source *source, kl_error *err) {
    kl_csv_sample sample = {0};
    kl_code rc = kl_csv_sample_take(source, &sample, err);
    source->empty = !sample.rows.count;
    if (!rc && !source->empty) rc = choose_layout(source, &sample, err);
    kl_csv_sample_free(&sample);
    return rc;
}

static kl_code cut_table(kl_source *source, kl_input_block *block, kl_error *err) {
    kl_dialect dialect = ((const table *)source->state)->dialect;
    if (kl_lines_cut(source, dialect, block, err)) return err->code;
    if (source->settings->prompt) return KL_OK; /* Looking ahead would wait for the next record. */
    /* The file's last row is always in its last block, where a row of totals is looked for. */
    kl_text rest;
    if (block->last || kl_stream_peek(source->stream, BLANK_TAIL_BYTES, &rest, err))
        return block->last ? KL_OK : err->code;
    block->last =
        rest.size < BLANK_TAIL_BYTES && is_blank_text(rest.at, rest.at + rest.size, dialect.separator);
    if (block->last) kl_write_bytes(&block->bytes, rest.at, rest.size);
    return KL_OK;
}

/* Says whether a row has nothing but dashes and empty cells. */
static bool is_void(const kl_row *row) {
    for (size_t i = 0; i < row->cells.count; i++) {
        const kl_cell *cell = &row->cells.at[i];
        if (cell->text.size > 2 ||
            (cell->text.size && (cell->text.at[0] != '-' || cell->text.at[cell->text.size - 1] != '-')))
            return false;
    }
    return true;
}

static bool parse_table(const kl_source *source, kl_input_block *block, kl_row *row) {
    const table *t = source->state;
    kl_dialect dialect = t->dialect;
    bool every_row = source->settings->every_row;
    /* In a table of one column, an empty line has the table's width. */
    while (every_row && dialect.width == 1 ? block->at < block->bytes.size : kl_lines_start(block)) {
        kl_lines_split(block, dialect, row);
        if (row->lost) return true;
        size_t count = row->cells.count, used = count;
        while (used && !row->cells.at[used - 1].text.size) used--;
        bool empty = (count > 1 || !used) && !(every_row && count >= dialect.width) && is_void(row);
        if (empty || (used && kl_is_comment_row(row->cells.at, count, dialect)) || repeats_header(t, row)) {
            block->non_records += used || count > 1;
            continue;
        }
        const char *bytes = (const char *)block->bytes.data;
        if (block->last && t->refuses_total &&
            is_blank_text(bytes + block->at, bytes + block->bytes.size, dialect.separator) &&
            says_total(row->cells.at, count))
            kl_row_reject(
                row,
                "the last row looks like the table's totals; delete it, or move it up if it is a record");
        else if (count >= dialect.width && used <= dialect.width)
            row->cells.count = dialect.width;
        else
            kl_row_reject(row, "%zu cell%s where the table has %u columns", count, count == 1 ? "" : "s",
                          dialect.width);
        return true;
    }
    return false;
}

const kl_format kl_format_csv = {.name = "table",
                                 .tabular = true,
                                 .state_bytes = sizeof(table),
                                 .open = open_table,
                                 .cut = cut_table,
                                 .parse = parse_table};
