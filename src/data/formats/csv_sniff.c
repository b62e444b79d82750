#include "data/formats/csv_sniff.h"

#include <stdlib.h>

enum { SAMPLE_ROWS = 200, FIRST_BYTES = 64 << 10, ENOUGH_BYTES = 1 << 20, SAMPLE_CELLS = 4 * KL_MAX_COLUMNS };

/* One or two dashes are a missing value, so a row of those is no rule. */
static bool is_rule(const kl_cell *cells, size_t count) {
    size_t longest = 0;
    for (size_t c = 0; c < count; c++) {
        for (size_t i = 0; i < cells[c].text.size; i++)
            if (cells[c].text.at[i] != '-') return false;
        longest = KL_MAX(longest, cells[c].text.size);
    }
    return count > 1 && longest > 2;
}

bool kl_is_comment_row(const kl_cell *cells, size_t count, kl_dialect dialect) {
    kl_text first = cells[0].text;
    if (is_rule(cells, count)) return true;
    if (kl_text_starts(first, "```")) return count == 1;
    bool fits = count == dialect.width && (dialect.separator != ' ' || first.size > 1);
    return kl_text_starts(first, "#") && !fits &&
           (count == 1 || dialect.separator == ' ' || kl_text_starts(first, "# "));
}

static size_t count_lines(kl_text text) {
    size_t lines = 0;
    for (size_t i = 1; i < text.size; i++)
        lines +=
            (text.at[i] == '\n' || text.at[i] == '\r') && text.at[i - 1] != '\n' && text.at[i - 1] != '\r';
    return lines;
}

static kl_code peek_lines(kl_source *source, kl_text *text, kl_error *err) {
    for (size_t wanted = FIRST_BYTES;; wanted *= 2) {
        if (kl_stream_peek(source->stream, wanted, text, err)) return err->code;
        if (kl_stream_paused(source->stream)) {
            text->size = kl_lines_whole(*text, (kl_dialect){0});
            if (count_lines(*text)) return KL_OK;
            if (kl_stream_wait(source->stream, err)) return err->code;
            wanted /= 2;
            continue;
        }
        if (text->size < wanted) return KL_OK;
        size_t lines = count_lines(*text);
        if (lines < (wanted < ENOUGH_BYTES ? SAMPLE_ROWS : 4) && wanted < KL_MAX_LINE_BYTES) continue;
        text->size = kl_lines_whole(*text, (kl_dialect){0});
        if (lines) return KL_OK;
        return kl_fail(err, KL_EDATA, 0, "%s, line 1: %s the limit of %d MiB", source->path,
                       text->size ? "the blank lines at the start are over" : "a line is longer than",
                       KL_MAX_LINE_BYTES >> 20);
    }
}

static size_t usual_width(const kl_csv_sample *s) {
    size_t width = 0, most = 0;
    for (size_t i = 0; i < s->rows.count; i++) {
        size_t votes = 0;
        const kl_csv_sample_row *row = &s->rows.at[i];
        for (size_t j = 0; j < s->rows.count; j++) votes += s->rows.at[j].count == row->count;
        if (kl_is_comment_row(row->cells, row->count, (kl_dialect){.separator = s->separator})) votes = 0;
        if (votes > most || (votes == most && row->count > width)) most = votes, width = row->count;
    }
    return width;
}

static bool keep_row(kl_csv_sample *s, const kl_row *row, kl_csv_sample_row kept) {
    if (!kl_list_reserve(&s->cells, s->cells.count + row->cells.count)) return false;
    for (size_t i = 0; i < row->cells.count; i++) kept.filled += row->cells.at[i].text.size > 0;
    if (!kept.filled) return true;
    for (size_t i = 0; i < row->cells.count; i++) {
        const kl_cell *cell = &row->cells.at[i];
        s->quoted |= kept.next_line == kept.line + 1 && cell->text.at > (const char *)s->text.data &&
                     cell->text.at[-1] == '"';
    }
    for (size_t i = 0; i < row->cells.count; i++) s->cells.at[s->cells.count++] = row->cells.at[i];
    return kl_list_push(&s->rows, kept);
}

static bool split_as(kl_csv_sample *s, kl_text text, kl_dialect dialect) {
    s->separator = dialect.separator;
    s->quoted = false;
    s->text.size = s->cells.count = s->rows.count = 0;
    kl_write_bytes(&s->text, text.at, text.size);
    for (int i = 0; i < KL_BLOCK_PADDING; i++) kl_write_u8(&s->text, '\n');
    kl_input_block block = {.bytes = {.data = s->text.data, .size = text.size}};
    kl_row row = {.failed = s->text.failed};
    while (!row.failed && block.at < text.size && s->rows.count < SAMPLE_ROWS &&
           s->cells.count < SAMPLE_CELLS) {
        size_t start = block.at;
        kl_lines_split(&block, dialect, &row);
        kl_csv_sample_row kept = {NULL,     row.cells.count, 0, start, KL_MIN(block.at, text.size),
                                  row.line, block.lines};
        if (!keep_row(s, &row, kept)) row.failed = true;
    }
    for (size_t i = 0, first = 0; i < s->rows.count; first += s->rows.at[i++].count)
        s->rows.at[i].cells = s->cells.at + first;
    s->width = usual_width(s);
    bool failed = row.failed;
    kl_row_free(&row);
    return !failed;
}

/* Replaces the sample with `text` split at `separator`. How quotes are read depends on the table's width, so
 * a first split finds that. Returns false if out of memory. */
static bool split(kl_csv_sample *s, kl_text text, char separator) {
    return split_as(s, text, (kl_dialect){.separator = separator}) &&
           (!memchr(text.at, '"', text.size) ||
            split_as(s, text, (kl_dialect){separator, (uint32_t)s->width, .quoted = true}));
}

/* Says whether a cell looks like several cells, which suggests that the separator is wrong. */
static bool looks_unsplit(kl_text cell) {
    double value;
    if (kl_number_read(cell, KL_MARK_EITHER, &value) != KL_NUMBER_TEXT) return false;
    for (size_t i = 0; i < cell.size; i++) {
        char c = cell.at[i];
        if (c == ',' || c == ';' || c == '\t' || c == '|' || c == '"' || c == KL_HIVE_SEPARATOR) return true;
        if (c == ' ' && i && cell.at[i - 1] >= '0' && cell.at[i - 1] <= '9') return true;
    }
    return false;
}

static bool has_decimal_comma(kl_text cell) {
    double value;
    return memchr(cell.at, ',', cell.size) && kl_number_read(cell, KL_MARK_COMMA, &value) == KL_NUMBER;
}

/* The score is high if the rows are equally wide and no cell looks unsplit. It is 0 if there is only one
 * column. */
static double separator_score(const kl_csv_sample *s) {
    size_t rows = 0, counted = 0, unsplit = 0, decimals = 0;
    for (size_t i = 0; i < s->rows.count; i++) {
        const kl_csv_sample_row *row = &s->rows.at[i];
        counted += row->count == s->width || !kl_text_starts(row->cells[0].text, "#");
        if (row->count != s->width) continue;
        rows++;
        for (size_t c = 0; c < row->count; c++) {
            unsplit += looks_unsplit(row->cells[c].text);
            decimals += s->separator == ' ' && has_decimal_comma(row->cells[c].text);
        }
    }
    if (s->width < 2) return 0;
    double score = 1 + (double)rows / (double)counted - 0.6 * (double)unsplit / (double)(rows * s->width);
    if (s->separator != ' ') return score;
    /* Any prose can be split at blanks, so blanks get a penalty. It is smaller if every comma then lies
     * inside a number, because commas are unlikely to be the separator in that case. */
    return score - (decimals && !unsplit ? 0.1 : 0.25);
}

static bool find_separator(kl_csv_sample *s, kl_text text, bool not_blanks) {
    char best = ',';
    double best_fit = 0;
    for (const char *c = not_blanks ? "\1\t;|," : "\1\t;|, "; *c; c++) {
        if (!memchr(text.at, *c, text.size) && (*c != ' ' || !memchr(text.at, '\t', text.size))) continue;
        if (!split(s, text, *c)) return false;
        double score = separator_score(s);
        if (score > best_fit) best = *c, best_fit = score;
    }
    return split(s, text, best);
}

/* Says whether a column has both 44.720 and 5. A program that wrote the first with a trailing decimal zero
 * would have written the second as 5.000, so the point may separate thousands. */
static bool suggests_thousands(const kl_csv_sample *s) {
    for (size_t c = 0; c < s->width; c++) {
        bool padded = false, whole = false;
        for (size_t r = 0; r < s->rows.count; r++) {
            if (s->rows.at[r].count != s->width) continue;
            kl_text cell = s->rows.at[r].cells[c].text;
            double value;
            uint64_t number;
            whole |= kl_number_read_u64(cell, &number) && r > 0;
            padded |= kl_number_read(cell, KL_MARK_EITHER, &value) == KL_NUMBER_AMBIGUOUS &&
                      cell.at[cell.size - 1] == '0';
        }
        if (padded && whole) return true;
    }
    return false;
}

static kl_mark find_mark(const kl_csv_sample *s) {
    size_t points = 0, commas = 0;
    for (size_t i = 0; i < s->cells.count; i++) {
        double value;
        bool point = kl_number_read(s->cells.at[i].text, KL_MARK_POINT, &value) == KL_NUMBER;
        bool comma = kl_number_read(s->cells.at[i].text, KL_MARK_COMMA, &value) == KL_NUMBER;
        points += point && !comma;
        commas += comma && !point;
    }
    if (commas > points) return KL_MARK_COMMA;
    if (points || s->separator == ',') return KL_MARK_POINT;
    return s->separator == ';' || suggests_thousands(s) ? KL_MARK_EITHER : KL_MARK_LIKELY;
}

/* Returns the separator that a first line such as `sep=;` declares for Excel, or 0. */
static char declared_separator(kl_text text) {
    bool declared =
        text.size > 5 && kl_text_starts(text, "sep=") && (text.at[5] == '\n' || text.at[5] == '\r');
    return (char)(declared && text.at[4] && strchr(",;\t|:", text.at[4]) ? text.at[4] : 0);
}

kl_code kl_csv_sample_take(kl_source *source, kl_csv_sample *sample, kl_error *err) {
    const kl_read_settings *settings = source->settings;
    kl_text text;
    if (peek_lines(source, &text, err)) return err->code;
    char declared = declared_separator(text),
         separator = (char)(settings->separator ? settings->separator : declared);
    if (!(separator ? split(sample, text, separator) : find_separator(sample, text, settings->not_blanks)))
        return kl_fail_memory(err);
    sample->declared = declared;
    if (declared && sample->rows.count) {
        kl_list_remove(&sample->rows, 0);
        sample->width = usual_width(sample);
    }
    sample->mark = !settings->decimal         ? find_mark(sample)
                   : settings->decimal == ',' ? KL_MARK_COMMA
                                              : KL_MARK_POINT;
    if (sample->rows.count || declared) return KL_OK;
    size_t blank = text.size;
    kl_stream_allow_pauses(source->stream, 0);
    if (kl_stream_peek(source->stream, blank + 2, &text, err)) return err->code;
    if (text.size == blank) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s starts with over %zu bytes of empty rows: remove them", source->path,
                   blank);
}

void kl_csv_sample_free(kl_csv_sample *sample) {
    kl_buf_free(&sample->text);
    free(sample->cells.at);
    free(sample->rows.at);
}
