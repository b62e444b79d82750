/* libsvm.c: lines of `label[:weight] [qid:N] index:value ... [# comment]`, and libffm's lines of
 * `label field:index:value ...`. The label may be absent. */
#include <stdio.h>

#include "data/formats/csv_tokenizer.h"
#include "data/formats/sparse_text.h"

enum { LABEL, WEIGHT }; /* The features are the last column. */
enum { HEAD_BYTES = 64 << 10, LINES_EXAMINED = 2000, FIELD_NAME_BYTES = 16 };

static bool is_space(char c) { return c == ' ' || c == '\t' || c == '\0' || c == 0x1a; }

/* Returns the line's next word, which is empty at the end of the line or at a comment. */
static kl_text next_word(const char **at, const char *end) {
    const char *c = *at;
    while (c < end && is_space(*c)) c++;
    const char *start = c;
    while (c < end && ((uint8_t)*c > '#' || !(is_space(*c) || kl_ends_line(*c) || *c == '#'))) c++;
    *at = c;
    return (kl_text){start, (size_t)(c - start)};
}

static const char *next_line(const char *at, const char *end) {
    at = kl_line_end(at, end);
    return at + (at < end);
}

static bool read_pair(kl_text word, kl_cell *cell) {
    kl_text index, value;
    *cell = (kl_cell){.kind = KL_CELL_PAIR};
    return kl_text_split(word, ':', &index, &value) && kl_number_read_u64(index, &cell->pair.key) &&
           kl_number_read(value, KL_MARK_LIKELY, &cell->pair.value) == KL_NUMBER;
}

/* The cell's column is one more than its field, as the label comes first. */
static bool read_triple(kl_text word, kl_cell *cell) {
    kl_text field, pair;
    uint64_t number;
    if (!kl_text_split(word, ':', &field, &pair) || !kl_number_read_u64(field, &number) ||
        number >= KL_MAX_COLUMNS - 1 || !read_pair(pair, cell))
        return false;
    cell->column = (uint32_t)number + 1;
    return true;
}

static bool is_query(kl_text word) {
    uint64_t query;
    return kl_text_starts(word, "qid:") && kl_number_read_u64((kl_text){word.at + 4, word.size - 4}, &query);
}

/* In both formats, most words after the first of each line are features. A table's times, such as 09:30 or
 * 2024-01-31 12:30, must not count as those. */
static bool is_mostly(kl_text head, bool (*read_feature)(kl_text, kl_cell *)) {
    size_t features = 0, others = 0;
    for (const char *at = head.at, *end = at + head.size; at < end && features + others < 2000;) {
        size_t place = 0;
        for (kl_text word; (word = next_word(&at, end)).size; place++) {
            kl_cell cell;
            bool separated = memchr(word.at, ',', word.size) || memchr(word.at, ';', word.size);
            if ((read_feature == read_pair && is_query(word)) ||
                (!separated && read_feature(word, &cell) && (word.at[0] != '0' || word.at[1] == ':')))
                features++;
            else
                others += place > 0 || separated || memchr(word.at + 1, '-', word.size - 1) ||
                          (word.at[0] | 0x20) >= 'a';
        }
        at = next_line(at, end);
    }
    return features > others;
}

static bool is_libsvm(kl_text head) { return is_mostly(head, read_pair); }

/* A line with several features tells libffm from a table with one column of times, such as 12:30:15. */
static bool is_libffm(kl_text head) {
    const char *at = head.at, *end = at + head.size;
    for (size_t most = 0, lines = 0; most < 2; at = next_line(at, end), lines++) {
        if (at == end || lines == LINES_EXAMINED) return false;
        most = 0;
        for (kl_text word; (word = next_word(&at, end)).size;) most += read_triple(word, &(kl_cell){0});
    }
    return is_mostly(head, read_triple);
}

/* Says whether lines start with `label:weight`, which looks like the first feature of a line with no label.
 * It shows in a label that is no index, in lines that have a plain label, or in a first "index" that breaks
 * the rising order of the others. Otherwise the labels must be 0 and 1, in data that may have weights. */
static bool has_weights(kl_text head, const kl_known_columns *known) {
    size_t lines = 0, plain = 0, paired = 0, no_index = 0, unordered_first = 0, unordered_later = 0,
           binary[2] = {0};
    for (const char *at = head.at, *end = at + head.size; at < end && lines++ < LINES_EXAMINED;
         at = next_line(at, end)) {
        kl_text word = next_word(&at, end), label, weight;
        uint64_t previous = 0;
        if (!word.size || is_query(word) || at == end) continue;
        if (!kl_text_split(word, ':', &label, &weight)) {
            plain += kl_number_read(word, KL_MARK_POINT, &(double){0}) == KL_NUMBER;
            continue;
        }
        paired++;
        no_index += !kl_number_read_u64(label, &previous);
        if (previous < 2) binary[previous]++;
        kl_cell cell;
        for (size_t place = 0; (word = next_word(&at, end)).size && at < end; place++) {
            if (!read_pair(word, &cell)) continue;
            *(place ? &unordered_later : &unordered_first) += cell.pair.key <= previous;
            previous = cell.pair.key;
        }
    }
    if (!paired) return false;
    if (no_index || (unordered_first && !unordered_later)) return true;
    if (!known->settled) return plain || (binary[0] && binary[1] && binary[0] + binary[1] == paired);
    return known->names && kl_names_find_exact(known->names, kl_text_of(KL_WEIGHT_COLUMN)) >= 0 &&
           (plain || binary[0] + binary[1] == paired);
}

static kl_code open_libsvm(kl_source *source, kl_error *err) {
    kl_text head;
    if (kl_stream_peek(source->stream, HEAD_BYTES, &head, err)) return err->code;
    source->label = LABEL;
    source->weighted = has_weights(head, &source->settings->known);
    source->sparse_from = 1 + source->weighted;
    kl_buf_printf(&source->how, source->weighted ? "libsvm with weights" : "libsvm");
    bool named = kl_strings_add(&source->names, "label") &&
                 (!source->weighted || kl_strings_add(&source->names, KL_WEIGHT_COLUMN)) &&
                 kl_strings_add(&source->names, "features");
    return named ? KL_OK : kl_fail_memory(err);
}

static void add_label(kl_text word, kl_row *row) {
    if (memchr(word.at, ',', word.size))
        kl_row_reject(row, "'%s' is several labels, and a model predicts one", kl_excerpt_of(word).text);
    kl_row_add(row, (kl_cell){.text = word, .column = LABEL, .kind = KL_CELL_TEXT});
}

static inline void add_feature(kl_text word, uint32_t column, kl_row *row) {
    kl_cell cell;
    if (read_pair(word, &cell)) {
        cell.column = column;
        kl_row_add(row, cell);
    } else if (!is_query(word)) {
        kl_row_reject(row, "'%s' is not libsvm's index:value, with an index from 0 to 2^64-1",
                      kl_excerpt_of(word).text);
    }
}

bool kl_libsvm_add_features(kl_text text, uint32_t column, kl_row *row) {
    const char *at = text.at, *end = at + text.size;
    for (kl_text word; !row->lost && (word = next_word(&at, end)).size;) add_feature(word, column, row);
    return !row->lost;
}

static void parse_libsvm_word(const kl_source *source, kl_text word, bool first, kl_row *row) {
    kl_text label, weight;
    if (first && !kl_text_split(word, ':', &label, &weight)) {
        add_label(word, row);
    } else if (first && source->weighted && !is_query(word)) {
        add_label(label, row);
        kl_row_add(row, (kl_cell){.text = weight, .column = WEIGHT, .kind = KL_CELL_TEXT});
    } else {
        add_feature(word, source->sparse_from, row);
    }
}

static inline bool parse_line(const kl_source *source, kl_input_block *block, kl_row *row,
                              void (*parse_word)(const kl_source *, kl_text word, bool first, kl_row *)) {
    const char *start = (const char *)block->bytes.data, *end = start + block->bytes.size;
    while (kl_lines_start(block)) {
        const char *at = start + block->at;
        size_t words = 0;
        row->line = block->lines;
        for (kl_text word; !row->lost && (word = next_word(&at, end)).size; words++) {
            if (!words && kl_text_starts(word, "```")) break;
            parse_word(source, word, !words, row);
        }
        kl_lines_finish(block, kl_line_end(at, end));
        if (words) return true;
    }
    return false;
}

static bool parse_libsvm(const kl_source *source, kl_input_block *block, kl_row *row) {
    return parse_line(source, block, row, parse_libsvm_word);
}

static kl_code open_libffm(kl_source *source, kl_error *err) {
    (void)err;
    source->unordered = true;
    kl_buf_printf(&source->how, "libffm");
    return KL_OK;
}

static void parse_libffm_word(const kl_source *source, kl_text word, bool first, kl_row *row) {
    (void)source;
    kl_cell cell;
    if (first && !memchr(word.at, ':', word.size))
        add_label(word, row);
    else if (read_triple(word, &cell))
        kl_row_add(row, cell);
    else
        kl_row_reject(row, "'%s' is not libffm's field:index:value, with a field below %d",
                      kl_excerpt_of(word).text, KL_MAX_COLUMNS - 1);
}

/* Each field is a column of its own, so that a model can tell the fields apart. */
static bool parse_libffm(const kl_source *source, kl_input_block *block, kl_row *row) {
    if (!parse_line(source, block, row, parse_libffm_word)) return false;
    if (row->lost) return true;
    kl_row_group_cells(row);
    row->scratch.size = 0;
    char *name =
        (char *)kl_buf_extend(&row->scratch, KL_MIN(row->cells.count, KL_MAX_COLUMNS) * FIELD_NAME_BYTES);
    if (!name) kl_row_fail_memory(row);
    kl_row_add_name(row, kl_text_of("label"));
    for (size_t i = 0, count; !row->lost && i < row->cells.count; i += count) {
        kl_cell *cells = &row->cells.at[i];
        count = kl_row_run(row, i);
        if (cells->column == LABEL) continue;
        kl_row_add_name(
            row, (kl_text){name, (size_t)snprintf(name, FIELD_NAME_BYTES, "field%u", cells->column - 1)});
        name += FIELD_NAME_BYTES;
        for (size_t c = 0; c < count; c++) cells[c].column = (uint32_t)row->names.count - 1;
    }
    return true;
}

const kl_format kl_format_libsvm = {.name = "libsvm",
                                    .matches = is_libsvm,
                                    .open = open_libsvm,
                                    .cut = kl_lines_cut_plain,
                                    .parse = parse_libsvm};
const kl_format kl_format_libffm = {.name = "libffm",
                                    .matches = is_libffm,
                                    .open = open_libffm,
                                    .cut = kl_lines_cut_plain,
                                    .parse = parse_libffm};
