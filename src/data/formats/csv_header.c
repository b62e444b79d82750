#include "data/formats/csv_header.h"

enum { MOST_TITLES = 100, COLUMNS_JUDGED = 256 };

typedef struct {
    const kl_csv_sample *sample;
    const kl_read_settings *settings;
    bool numeric[COLUMNS_JUDGED]; /* by the rows that hold a number */
    size_t numeric_count, judged;
} judge;

static kl_reading reading_of(const judge *j, const kl_csv_sample_row *row, size_t column) {
    double value;
    return column < row->count ? kl_number_read(row->cells[column].text, j->sample->mark, &value)
                               : KL_NUMBER_MISSING;
}

static bool is_number(kl_reading reading) { return reading == KL_NUMBER || reading == KL_NUMBER_AMBIGUOUS; }

static size_t count_numbers(const judge *j, const kl_csv_sample_row *row) {
    size_t numbers = 0;
    for (size_t c = 0; c < KL_MIN(row->count, COLUMNS_JUDGED); c++)
        numbers += is_number(reading_of(j, row, c));
    return numbers;
}

static void find_numeric_columns(judge *j) {
    const kl_csv_sample *s = j->sample;
    size_t numbers[COLUMNS_JUDGED] = {0}, texts[COLUMNS_JUDGED] = {0};
    j->judged = KL_MIN(s->width, COLUMNS_JUDGED);
    for (size_t r = s->rows.count > 1; r < s->rows.count; r++) {
        const kl_csv_sample_row *row = &s->rows.at[r];
        if (row->count != s->width || !count_numbers(j, row)) continue;
        for (size_t c = 0; c < j->judged; c++) {
            kl_reading reading = reading_of(j, row, c);
            numbers[c] += is_number(reading);
            texts[c] += reading == KL_NUMBER_TEXT;
        }
    }
    for (size_t c = 0; c < j->judged; c++) j->numeric_count += j->numeric[c] = numbers[c] > 3 * texts[c];
}

/* Whether it has the names of the known columns, or the label's. */
static bool has_expected_names(const judge *j, const kl_csv_sample_row *row) {
    const kl_read_settings *settings = j->settings;
    size_t matches = 0;
    double value;
    if (settings->known.names) {
        for (size_t c = 0; c < row->count; c++)
            matches += kl_names_find(settings->known.names, row->cells[c].text) >= 0;
        return matches && matches * 2 >= KL_MIN(row->count, settings->known.count) &&
               row->filled * 2 >= KL_MIN(j->sample->width, settings->known.count);
    }
    if (!settings->label || kl_number_read(kl_text_of(settings->label), KL_MARK_POINT, &value) == KL_NUMBER)
        return false;
    uint64_t label = kl_text_loose_hash(kl_text_of(settings->label));
    for (size_t c = 0; c < row->count; c++) matches += kl_text_loose_hash(row->cells[c].text) == label;
    return matches && row->count >= j->sample->width && row->filled * 2 > j->sample->width;
}

static bool is_year(uint64_t number) { return number >= 1800 && number <= 2100; }

static size_t count_years(const kl_csv_sample_row *row) {
    size_t years = 0;
    uint64_t value;
    for (size_t c = 0; c < row->count; c++)
        years += kl_number_read_u64(row->cells[c].text, &value) && is_year(value);
    return years;
}

/* Names such as 0,1,2,target from pandas, or years: numbers that count up. */
static bool counts_up(const judge *j, const kl_csv_sample_row *row) {
    size_t numbers = 0;
    uint64_t first = 0, value;
    bool text = false;
    for (size_t c = 0; c < j->judged && c < row->count; c++) {
        if (kl_number_read_u64(row->cells[c].text, &value)) {
            if (!numbers) first = value;
            if (value != first + numbers++) return false;
        } else if (is_number(reading_of(j, row, c))) {
            return false;
        } else {
            text |= j->numeric[c] && reading_of(j, row, c) == KL_NUMBER_TEXT;
        }
    }
    const kl_csv_sample_row *last = &j->sample->rows.at[j->sample->rows.count - 1];
    if (numbers >= 2 && (text || (is_year(first) && !count_years(last)))) return true;
    if (numbers < 3 || first) return false;
    size_t fractions = 0; /* among whole numbers, 0,1,2 looks like the other rows */
    for (size_t c = 0; c < last->count; c++)
        fractions += is_number(reading_of(j, last, c)) &&
                     memchr(last->cells[c].text.at, '.', last->cells[c].text.size);
    return fractions * 2 > numbers;
}

/* Whether it has words in most of the columns where records have numbers. */
static bool has_words_for_numbers(const judge *j, const kl_csv_sample_row *row) {
    size_t words = 0, numbers = 0;
    for (size_t c = 0; c < j->judged; c++) {
        kl_reading reading = j->numeric[c] ? reading_of(j, row, c) : KL_NUMBER_MISSING;
        words += reading == KL_NUMBER_TEXT;
        numbers += is_number(reading);
    }
    return words > numbers || counts_up(j, row);
}

static bool same(kl_text a, kl_text b) { return a.size == b.size && !memcmp(a.at, b.at, a.size); }

/* Whether a cell is a category of the training data's column in its place, with or without the label. */
static bool has_known_category(const judge *j, const kl_csv_sample_row *row) {
    const kl_known_columns *known = &j->settings->known;
    for (size_t c = 0; c < KL_MIN(j->judged, row->count); c++)
        for (size_t column = c; column < KL_MIN(c + 2, known->count); column++)
            if (known->is_category(known->columns, column, row->cells[c].text)) return true;
    return false;
}

/* With no numbers to go by: a record's values come again in their columns, and names do not. */
static bool stands_apart(const judge *j, size_t index) {
    const kl_csv_sample *s = j->sample;
    const kl_csv_sample_row *row = &s->rows.at[index];
    for (size_t r = index + 1; r < s->rows.count; r++)
        for (size_t c = 0; c < KL_MIN(j->judged, KL_MIN(row->count, s->rows.at[r].count)); c++)
            if (row->cells[c].text.size && same(row->cells[c].text, s->rows.at[r].cells[c].text))
                return false;
    const kl_read_settings *settings = j->settings;
    if (count_numbers(j, row) || (settings->known.settled && has_known_category(j, row))) return false;
    return !settings->known.settled || settings->known.has_numbers || s->rows.count - index > 20;
}

static bool is_as_wide(const judge *j, const kl_csv_sample_row *row) {
    size_t width = j->sample->width, count = row->count;
    while (count > width && !row->cells[count - 1].text.size) count--;
    return count == width;
}

/* A title, a comment, or a "Key: value" of an export's details. */
static bool is_title(const judge *j, const kl_csv_sample_row *row) {
    kl_text first = row->cells[0].text;
    size_t width = j->sample->width;
    if (kl_is_remark(row->cells, row->count, (kl_dialect){j->sample->separator, (uint32_t)width}))
        return true;
    if (reading_of(j, row, 0) != KL_NUMBER_TEXT && (first.size || count_numbers(j, row))) return false;
    if (is_as_wide(j, row) && row->filled == 1 && j->numeric_count)
        return width > 1 && has_words_for_numbers(j, row);
    if (width > 1 && row->filled == 1 && first.size) return true;
    if (first.size && first.at[first.size - 1] == ':') return true;
    return !is_as_wide(j, row) && (j->numeric[0] || row->count * 2 <= width);
}

/* The header among the rows above the first record, or -1. Of several, such as groups, names and units, it is
 * the fullest. */
static ptrdiff_t find_names(const judge *j) {
    const kl_csv_sample *s = j->sample;
    ptrdiff_t best = -1;
    size_t best_score = 0;
    for (size_t r = 0; r < KL_MIN(s->rows.count, MOST_TITLES); r++) {
        const kl_csv_sample_row *row = &s->rows.at[r];
        if (has_expected_names(j, row)) return (ptrdiff_t)r;
        if (!is_as_wide(j, row) || (is_title(j, row) && r + 1 < s->rows.count)) continue;
        bool names = j->numeric_count ? has_words_for_numbers(j, row)
                                      : row->filled * 2 <= s->width || stands_apart(j, r);
        if (!names &&
            (row->filled * 2 > s->width || count_numbers(j, row) > (reading_of(j, row, 0) == KL_NUMBER_TEXT)))
            break;
        size_t score = 2 * row->filled + (r + 1 == s->rows.count || s->rows.at[r + 1].line == row->next_line);
        for (size_t c = 1; c < row->count; c++)
            score -= 2 * (row->cells[c].text.size && same(row->cells[c].text, row->cells[c - 1].text));
        /* Split at blanks, a title may by chance have as many words as the header below it. */
        bool better = score > best_score || (score == best_score && s->separator == ' ');
        if (names && row->filled * 2 > s->width && better) best = (ptrdiff_t)r, best_score = score;
        if (!j->numeric_count && best >= 0) break;
    }
    return best;
}

/* Headers that are not as wide as the records. */
static bool is_odd_header(const judge *j, size_t index, kl_header *out) {
    const kl_csv_sample *s = j->sample;
    const kl_csv_sample_row *row = &s->rows.at[index], *last = &s->rows.at[s->rows.count - 1];
    if (count_numbers(j, row) || row->filled != row->count || row == last || row[1].line != row->next_line)
        return false;
    if (row->count == s->width + 1 && kl_text_is(row->cells[0].text, "#")) {
        *out = (kl_header){index, true, s->width, .hash = 1};
        return true;
    }
    if (row->count + 1 != s->width || row->count < 2 || !j->numeric_count ||
        kl_text_starts(row->cells[0].text, "#"))
        return false;
    if (last->count == s->width && !last->cells[s->width - 1].text.size) /* records end with a separator */
        *out = (kl_header){index, true, row->count, 0, 0};
    else if (row + 1 < last && kl_text_is(row[1].cells[0].text, "1") && kl_text_is(row[2].cells[0].text, "2"))
        *out = (kl_header){index, true, s->width, .unnamed = 1};
    return out->named;
}

static size_t width_without_names(const judge *j, size_t first) {
    const kl_csv_sample *s = j->sample;
    if (s->separator == '\t' && s->width >= 39 && s->width <= 40)
        return s->width; /* Criteo's ends may be empty */
    if (s->width < 2 || s->width <= j->settings->known.count) return s->width;
    for (size_t r = first; r < s->rows.count; r++)
        if (s->rows.at[r].count == s->width && s->rows.at[r].cells[s->width - 1].text.size) return s->width;
    return s->width - 1;
}

kl_header kl_header_find(const kl_csv_sample *s, const kl_read_settings *settings) {
    judge j = {.sample = s, .settings = settings};
    find_numeric_columns(&j);
    kl_header header = {0};
    ptrdiff_t names = settings->header == KL_HEADER_NO ? -1 : find_names(&j);
    if (names < 0) {
        for (; header.titles + 1 < s->rows.count; header.titles++) {
            if (settings->header != KL_HEADER_NO && is_odd_header(&j, header.titles, &header)) return header;
            const kl_csv_sample_row *row = &s->rows.at[header.titles];
            bool whole =
                !header.titles && row->filled == row->count && row->count > 1 && !count_numbers(&j, row);
            if (whole && s->separator != ' ' && row->count * 2 > s->width && !is_as_wide(&j, row) &&
                settings->header != KL_HEADER_NO && row[1].line == row->next_line &&
                !kl_text_starts(row->cells[0].text, "#"))
                return (kl_header){.named = true,
                                   .width = row->count}; /* the records will be found not to fit */
            if (!is_title(&j, row)) break;
        }
        header.width = width_without_names(&j, header.titles);
        if (settings->header != KL_HEADER_YES) return header;
        names = (ptrdiff_t)header.titles;
    }
    const kl_csv_sample_row *row = &s->rows.at[names];
    header = (kl_header){(size_t)names, true, row->count, 0, 0};
    if (is_odd_header(&j, (size_t)names, &(kl_header){0})) is_odd_header(&j, (size_t)names, &header);
    if (header.unnamed || header.hash) return header;
    for (; header.width > 1 && !row->cells[header.width - 1].text.size; header.width--)
        for (size_t r = header.titles + 1; r < s->rows.count; r++)
            if (s->rows.at[r].count >= header.width && s->rows.at[r].cells[header.width - 1].text.size)
                return header;
    return header;
}
