/* libsvm.c: lines of `label [qid:N] index:value ... [# comment]`. The label may be absent. */
#include "data/formats/csv_tokenizer.h"

enum { LABEL, FEATURES };

static bool is_space(char c) { return c == ' ' || c == '\t' || c == '\0' || c == 0x1a; }

/* Returns the line's next word, which is empty at the end of the line or at a comment. */
static kl_text next_word(const char **at, const char *end) {
    const char *c = *at;
    while (c < end && is_space(*c)) c++;
    const char *start = c;
    while (c < end && (*c > '#' || !(is_space(*c) || kl_ends_line(*c) || *c == '#'))) c++;
    *at = c;
    return (kl_text){start, (size_t)(c - start)};
}

static const char *line_end(const char *at, const char *end) {
    while (at < end && !kl_ends_line(*at)) at++;
    return at;
}

static bool read_pair(kl_text word, kl_cell *cell) {
    size_t colon = 0;
    while (colon < word.size && word.at[colon] != ':') colon++;
    *cell = (kl_cell){.column = FEATURES, .kind = KL_CELL_PAIR};
    return colon < word.size && kl_number_read_u64((kl_text){word.at, colon}, &cell->pair.key) &&
           kl_number_read((kl_text){word.at + colon + 1, word.size - colon - 1}, KL_MARK_LIKELY,
                          &cell->pair.value) == KL_NUMBER;
}

static bool is_query(kl_text word) {
    uint64_t query;
    return kl_text_starts(word, "qid:") && kl_number_read_u64((kl_text){word.at + 4, word.size - 4}, &query);
}

/* In libsvm, most words after the first of each line are pairs. A table's times, such as 09:30 or 2024-01-31
 * 12:30, must not count as pairs. */
static bool is_libsvm(kl_text head) {
    size_t pairs = 0, others = 0;
    for (const char *at = head.at, *end = at + head.size; at < end && pairs + others < 2000;) {
        size_t place = 0;
        for (kl_text word; (word = next_word(&at, end)).size; place++) {
            kl_cell cell;
            bool separated = memchr(word.at, ',', word.size) || memchr(word.at, ';', word.size);
            if (is_query(word) ||
                (!separated && read_pair(word, &cell) && (word.at[0] != '0' || word.at[1] == ':')))
                pairs++;
            else
                others += place > 0 || separated || memchr(word.at + 1, '-', word.size - 1);
        }
        at = line_end(at, end);
        at += at < end;
    }
    return pairs > others;
}

static kl_code open_libsvm(kl_source *source, kl_error *err) {
    source->label = LABEL;
    source->sparse_from = FEATURES;
    kl_buf_printf(&source->how, "libsvm");
    bool named = kl_strings_add(&source->names, "label") && kl_strings_add(&source->names, "features");
    return named ? KL_OK : kl_fail_memory(err);
}

static kl_code cut_libsvm(kl_source *source, kl_input_block *block, kl_error *err) {
    return kl_lines_cut(source, 0, block, err);
}

static void parse_word(kl_text word, bool first, kl_row *row) {
    kl_cell cell;
    if (read_pair(word, &cell)) {
        kl_row_add(row, cell);
    } else if (first && !memchr(word.at, ':', word.size)) {
        if (memchr(word.at, ',', word.size))
            kl_row_reject(row, "'%s' is several labels, and a model predicts one", kl_excerpt_of(word).text);
        kl_row_add(row, (kl_cell){.text = word, .column = LABEL, .kind = KL_CELL_TEXT});
    } else if (!is_query(word)) {
        kl_row_reject(row, "'%s' is not libsvm's index:value, with an index from 0 to 2^64-1",
                      kl_excerpt_of(word).text);
    }
}

static bool parse_libsvm(const kl_source *source, kl_input_block *block, kl_row *row) {
    (void)source;
    const char *start = (const char *)block->bytes.data, *end = start + block->bytes.size;
    while (kl_lines_start(block)) {
        const char *at = start + block->at;
        size_t words = 0;
        row->line = block->lines;
        for (kl_text word; !row->lost && (word = next_word(&at, end)).size; words++) {
            if (!words && kl_text_starts(word, "```")) break;
            parse_word(word, !words, row);
        }
        kl_lines_finish(block, line_end(at, end));
        if (words) return true;
    }
    return false;
}

const kl_format kl_format_libsvm = {
    .name = "libsvm", .matches = is_libsvm, .open = open_libsvm, .cut = cut_libsvm, .parse = parse_libsvm};
