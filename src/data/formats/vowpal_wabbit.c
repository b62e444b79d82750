/* vowpal_wabbit.c: lines of `[label [weight]] [tag]|namespace[:scale] feature[:value] ... |namespace ...`.
 * Each namespace is a column of sparse pairs, named with its bar, whose indices are hashes. */
#include "data/formats/csv_tokenizer.h"
#include "data/formats/sparse_text.h"

enum { LABEL, WEIGHT, MOST_NAMESPACES = 1000, LINES_EXAMINED = 200 };

static bool is_space(char c) { return c == ' ' || c == '\t'; }

/* Takes the next word off the text. It is empty if there is none. */
static kl_text take_word(kl_text *text) {
    const char *at = text->at, *end = at + text->size;
    while (at < end && is_space(*at)) at++;
    const char *start = at;
    while (at < end && !is_space(*at)) at++;
    *text = (kl_text){at, (size_t)(end - at)};
    return (kl_text){start, (size_t)(at - start)};
}

/* Returns the part of a line before its first bar, less the tag: a last word that touches the bar or starts
 * with an apostrophe. */
static kl_text without_tag(kl_text head) {
    size_t end = head.size;
    while (end && is_space(head.at[end - 1])) end--;
    size_t start = end;
    while (start && !is_space(head.at[start - 1])) start--;
    bool tagged = start < end && (end == head.size || head.at[start] == '\'');
    return (kl_text){head.at, tagged ? start : end};
}

static bool is_number(kl_text word) { return kl_number_read(word, KL_MARK_POINT, &(double){0}) == KL_NUMBER; }

/* A table may have bars between its cells too. It has blanks on both sides of each bar or of none, a header,
 * or few cells of several words. */
static bool is_vowpal_wabbit(kl_text head) {
    size_t lines = 0, sure = 0;
    for (const char *at = head.at, *end = at + head.size, *stop; at < end && lines < LINES_EXAMINED;
         at = stop + 1) {
        stop = kl_line_end(at, end);
        kl_text line = {at, (size_t)(stop - at)}, labels, rest, part;
        if (!take_word(&(kl_text){line.at, line.size}).size || (stop == end && lines)) continue;
        if (!kl_text_split(line, '|', &labels, &rest)) return false;
        bool tagged = labels.size && !is_space(labels.at[labels.size - 1]), bare = !labels.size;
        labels = without_tag(labels);
        kl_text label = take_word(&labels);
        if (label.size ? !is_number(label) : tagged && line.at[0] != '\'') return false;
        size_t parts = 0, named = 0, paired = 0, filled = 0;
        for (bool more = true; more; parts++) {
            more = kl_text_split(rest, '|', &part, &rest);
            bool has_name = part.size && !is_space(part.at[0]);
            kl_text first = take_word(&part), second = take_word(&part), name, value;
            named += has_name && second.size;
            filled += first.size > 0;
            paired +=
                !has_name && kl_text_split(first, ':', &name, &value) && !is_number(name) && is_number(value);
            paired += !has_name && second.size && parts == 0 && !more;
        }
        sure += (named && (!bare || filled == parts)) || paired;
        lines++;
    }
    return 2 * sure > lines;
}

static kl_code open_vowpal_wabbit(kl_source *source, kl_error *err) {
    (void)err;
    source->unordered = source->weighted = true;
    kl_buf_printf(&source->how, "Vowpal Wabbit");
    return KL_OK;
}

static void parse_labels(kl_text text, kl_row *row) {
    kl_text label = take_word(&text), weight = take_word(&text), base = take_word(&text);
    if (label.size && (!is_number(label) || memchr(label.at, ',', label.size)))
        kl_row_reject(row, "'%s' is not one number, and Vowpal Wabbit's other kinds of label are not read",
                      kl_excerpt_of(label).text);
    if (base.size)
        kl_row_reject(row, "'%s' follows the label and its weight, and an initial prediction is not read",
                      kl_excerpt_of(base).text);
    if (label.size) kl_row_add(row, (kl_cell){.text = label, .column = LABEL, .kind = KL_CELL_TEXT});
    if (weight.size) kl_row_add(row, (kl_cell){.text = weight, .column = WEIGHT, .kind = KL_CELL_TEXT});
}

/* Splits `name[:value]`, whose value is 1 by default. */
static bool read_valued(kl_text word, kl_text *name, double *value, kl_row *row) {
    kl_text number;
    *value = 1;
    bool valued = kl_text_split(word, ':', name, &number);
    if (!kl_text_is_utf8(word)) return kl_row_reject(row, KL_NOT_UTF8, kl_excerpt_of(word).text);
    return !valued || kl_number_read(number, KL_MARK_POINT, value) == KL_NUMBER ||
           kl_row_reject(row, "'%s' is not Vowpal Wabbit's name or name:number", kl_excerpt_of(word).text);
}

bool kl_vowpal_wabbit_add_features(kl_text name, double scale, kl_text text, uint32_t column, kl_row *row) {
    uint64_t seed = kl_mix(kl_hash(name.at, name.size, 0)), unnamed = 0;
    for (kl_text word, feature; (word = take_word(&text)).size;) {
        double value;
        if (!read_valued(word, &feature, &value, row)) return false;
        /* Values with no name are told apart by their order. */
        uint64_t key = feature.size ? kl_hash(feature.at, feature.size, seed) : kl_derive(seed, unnamed++);
        if (!kl_row_add(row, (kl_cell){.pair = {key, scale * value}, .column = column, .kind = KL_CELL_PAIR}))
            return false;
    }
    return true;
}

/* The text starts with its bar. */
static bool parse_namespace(kl_text text, kl_row *row) {
    kl_text name;
    double scale;
    if (!read_valued(take_word(&text), &name, &scale, row)) return false;
    uint32_t column = 0;
    while (column < row->names.count && (row->names.at[column].size != name.size ||
                                         memcmp(row->names.at[column].at, name.at, name.size) != 0))
        column++;
    if (column > WEIGHT + MOST_NAMESPACES)
        return kl_row_reject(row, "the record has more than the limit of %d namespaces", MOST_NAMESPACES);
    if (column == row->names.count && !kl_row_add_name(row, name)) return false;
    return kl_vowpal_wabbit_add_features(name, scale, text, column, row);
}

static void parse_line(kl_text line, kl_row *row) {
    kl_text part, rest;
    bool more = kl_text_split(line, '|', &part, &rest);
    if (!more) kl_row_reject(row, "the line has no '|', which starts Vowpal Wabbit's features");
    kl_row_add_name(row, kl_text_of("label"));
    kl_row_add_name(row, kl_text_of(KL_WEIGHT_COLUMN));
    parse_labels(without_tag(part), row);
    /* A file without weights has no column for them. */
    if (!row->cells.count || row->cells.at[row->cells.count - 1].column != WEIGHT) row->names.count = WEIGHT;
    while (more && !row->lost) {
        more = kl_text_split(rest, '|', &part, &rest);
        if (take_word(&(kl_text){part.at, part.size}).size)
            parse_namespace((kl_text){part.at - 1, part.size + 1}, row);
    }
    kl_row_group_cells(row);
}

static bool parse_vowpal_wabbit(const kl_source *source, kl_input_block *block, kl_row *row) {
    (void)source;
    kl_text line;
    if (!kl_lines_take(block, row, &line)) return false;
    parse_line(line, row);
    return true;
}

const kl_format kl_format_vw = {.name = "vw",
                                .matches = is_vowpal_wabbit,
                                .open = open_vowpal_wabbit,
                                .cut = kl_lines_cut_plain,
                                .parse = parse_vowpal_wabbit};
