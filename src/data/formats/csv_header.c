#include "data/formats/csv_header.h"

enum { MOST_TITLES = 100, COLUMNS_EXAMINED = 256 };

typedef struct {
    const kl_csv_sample *sample;
    const kl_read_settings *settings;
    bool numeric[COLUMNS_EXAMINED]; /* Only rows that hold some number count towards this. */
    size_t numeric_count, examined;
} detector;

static kl_reading reading_of(const detector *d, const kl_csv_sample_row *row, size_t column) {
    double value;
    return column < row->count ? kl_number_read(row->cells[column].text, d->sample->mark, &value)
                               : KL_NUMBER_MISSING;
}

static bool is_number(kl_reading reading) { return reading == KL_NUMBER || reading == KL_NUMBER_AMBIGUOUS; }

static size_t count_numbers(const detector *d, const kl_csv_sample_row *row) {
    size_t numbers = 0;
    for (size_t c = 0; c < KL_MIN(row->count, COLUMNS_EXAMINED); c++)
        numbers += is_number(reading_of(d, row, c));
    return numbers;
}

static void find_numeric_columns(detector *d) {
    const kl_csv_sample *s = d->sample;
    size_t numbers[COLUMNS_EXAMINED] = {0}, texts[COLUMNS_EXAMINED] = {0};
    d->examined = KL_MIN(s->width, COLUMNS_EXAMINED);
    for (size_t r = s->rows.count > 1; r < s->rows.count; r++) {
        const kl_csv_sample_row *row = &s->rows.at[r];
        if (row->count != s->width || !count_numbers(d, row)) continue;
        for (size_t c = 0; c < d->examined; c++) {
            kl_reading reading = reading_of(d, row, c);
            numbers[c] += is_number(reading);
            texts[c] += reading == KL_NUMBER_TEXT;
        }
    }
    for (size_t c = 0; c < d->examined; c++) d->numeric_count += d->numeric[c] = numbers[c] > 3 * texts[c];
}

/* Says whether the row holds the names of the known columns, or the name that --label gives. */
static bool has_expected_names(const detector *d, const kl_csv_sample_row *row) {
    const kl_read_settings *settings = d->settings;
    size_t matches = 0;
    double value;
    if (settings->known.names) {
        /* Columns may be named by numbers, which a record can hold as well. */
        bool worded = false;
        for (size_t c = 0; c < row->count; c++) {
            bool known = kl_names_find(settings->known.names, row->cells[c].text) >= 0;
            matches += known;
            worded |= known && row->cells[c].text.size && !is_number(reading_of(d, row, c));
        }
        bool numbered = kl_names_find_exact(settings->known.names, kl_text_of("0")) == 0;
        return (numbered ? worded : matches > 0) &&
               matches * 2 >= KL_MIN(row->count, settings->known.count) &&
               row->filled * 2 >= KL_MIN(d->sample->width, settings->known.count);
    }
    if (!settings->label || kl_number_read(kl_text_of(settings->label), KL_MARK_POINT, &value) == KL_NUMBER)
        return false;
    uint64_t label = kl_text_loose_hash(kl_text_of(settings->label));
    for (size_t c = 0; c < row->count; c++) matches += kl_text_loose_hash(row->cells[c].text) == label;
    return matches && row->count >= d->sample->width && row->filled * 2 > d->sample->width;
}

static bool is_year(uint64_t number) { return number >= 1800 && number <= 2100; }

static size_t count_years(const kl_csv_sample_row *row) {
    size_t years = 0;
    uint64_t value;
    for (size_t c = 0; c < row->count; c++)
        years += kl_number_read_u64(row->cells[c].text, &value) && is_year(value);
    return years;
}

/* Recognises column names that are consecutive numbers, such as years or the 0,1,2,target of pandas. */
static bool counts_up(const detector *d, const kl_csv_sample_row *row) {
    size_t numbers = 0;
    uint64_t first = 0, value;
    bool text = false;
    for (size_t c = 0; c < d->examined && c < row->count; c++) {
        if (kl_number_read_u64(row->cells[c].text, &value)) {
            if (!numbers) first = value;
            if (value != first + numbers++) return false;
        } else if (is_number(reading_of(d, row, c))) {
            return false;
        } else {
            text |= d->numeric[c] && reading_of(d, row, c) == KL_NUMBER_TEXT;
        }
    }
    const kl_csv_sample_row *last = &d->sample->rows.at[d->sample->rows.count - 1];
    if (numbers >= 2 && (text || (is_year(first) && !count_years(last)))) return true;
    if (numbers < 3 || first) return false;
    size_t fractions = 0; /* In a table of integers, 0,1,2 could as well be a record. */
    for (size_t c = 0; c < last->count; c++)
        fractions += is_number(reading_of(d, last, c)) &&
                     memchr(last->cells[c].text.at, '.', last->cells[c].text.size);
    return fractions * 2 > numbers;
}

/* Says whether the row has words in most of the columns where records have numbers. */
static bool has_words_for_numbers(const detector *d, const kl_csv_sample_row *row) {
    size_t words = 0, numbers = 0;
    for (size_t c = 0; c < d->examined; c++) {
        kl_reading reading = d->numeric[c] ? reading_of(d, row, c) : KL_NUMBER_MISSING;
        words += reading == KL_NUMBER_TEXT;
        numbers += is_number(reading);
    }
    return words > numbers || counts_up(d, row);
}

static bool same(kl_text a, kl_text b) { return a.size == b.size && !memcmp(a.at, b.at, a.size); }

/* Says whether some cell is a category that the training data had in that position. The next position is
 * tried too, because this file may lack the label's column. */
static bool has_known_category(const detector *d, const kl_csv_sample_row *row) {
    const kl_known_columns *known = &d->settings->known;
    for (size_t c = 0; c < KL_MIN(d->examined, row->count); c++)
        for (size_t column = c; column < KL_MIN(c + 2, known->count); column++)
            if (known->is_category(known->columns, column, row->cells[c].text)) return true;
    return false;
}

/* In a table without numbers, a record's values recur further down their columns or in the training data,
 * while names do not. */
static bool is_unique(const detector *d, size_t index) {
    const kl_csv_sample *s = d->sample;
    const kl_csv_sample_row *row = &s->rows.at[index];
    for (size_t r = index + 1; r < s->rows.count; r++)
        for (size_t c = 0; c < KL_MIN(d->examined, KL_MIN(row->count, s->rows.at[r].count)); c++)
            if (row->cells[c].text.size && same(row->cells[c].text, s->rows.at[r].cells[c].text))
                return false;
    return !count_numbers(d, row) && !(d->settings->known.settled && has_known_category(d, row));
}

/* Recognises a header in a table without numbers. In a short file to predict on, a record may be unique too.
 */
static bool stands_apart(const detector *d, size_t index) {
    const kl_known_columns *known = &d->settings->known;
    return is_unique(d, index) &&
           (!known->settled || known->has_numbers || d->sample->rows.count - index > 20);
}

/* Says whether a row that was taken for the first record is unlike the training data, while the next is like
 * it. */
static bool may_be_header(const detector *d, size_t index) {
    const kl_csv_sample *s = d->sample;
    return d->settings->header == KL_HEADER_DETECT && d->settings->known.settled && !d->numeric_count &&
           index + 1 < s->rows.count && is_unique(d, index) && has_known_category(d, &s->rows.at[index + 1]);
}

static bool is_as_wide(const detector *d, const kl_csv_sample_row *row) {
    size_t width = d->sample->width, count = row->count;
    while (count > width && !row->cells[count - 1].text.size) count--;
    return count == width;
}

/* Recognises a title, a comment, or a "Key: value" line such as exports put above a table. */
static bool is_title(const detector *d, const kl_csv_sample_row *row) {
    kl_text first = row->cells[0].text;
    size_t width = d->sample->width;
    if (kl_is_comment_row(row->cells, row->count,
                          (kl_dialect){.separator = d->sample->separator, .width = (uint32_t)width}))
        return true;
    if (reading_of(d, row, 0) != KL_NUMBER_TEXT && (first.size || count_numbers(d, row))) return false;
    if (is_as_wide(d, row) && row->filled == 1 && d->numeric_count)
        return width > 1 && has_words_for_numbers(d, row);
    if (width > 1 && row->filled == 1 && first.size) return true;
    if (first.size && first.at[first.size - 1] == ':') return true;
    return !is_as_wide(d, row) && (d->numeric[0] || row->count * 2 <= width);
}

/* Returns the index of the header among the rows above the first record, or -1. If several rows qualify, such
 * as groups, names and units, the one with the most distinct filled cells wins. */
static ptrdiff_t find_names(const detector *d) {
    const kl_csv_sample *s = d->sample;
    ptrdiff_t best = -1;
    size_t best_score = 0;
    for (size_t r = 0; r < KL_MIN(s->rows.count, MOST_TITLES); r++) {
        const kl_csv_sample_row *row = &s->rows.at[r];
        if (has_expected_names(d, row)) return (ptrdiff_t)r;
        if (!is_as_wide(d, row) || (is_title(d, row) && r + 1 < s->rows.count)) continue;
        bool names = d->numeric_count ? has_words_for_numbers(d, row)
                                      : row->filled * 2 <= s->width || stands_apart(d, r);
        if (!names &&
            (row->filled * 2 > s->width || count_numbers(d, row) > (reading_of(d, row, 0) == KL_NUMBER_TEXT)))
            break;
        size_t score = 2 * row->filled + (r + 1 == s->rows.count || s->rows.at[r + 1].line == row->next_line);
        for (size_t c = 1; c < row->count; c++)
            score -= 2 * (row->cells[c].text.size && same(row->cells[c].text, row->cells[c - 1].text));
        /* Split at blanks, a title may by chance have as many words as the header below it. */
        bool better = score > best_score || (score == best_score && s->separator == ' ');
        if (names && row->filled * 2 > s->width && better) best = (ptrdiff_t)r, best_score = score;
        if (!d->numeric_count && best >= 0) break;
    }
    return best;
}

/* Recognises a header that is one cell wider or narrower than the records, and describes it in *out. */
static bool is_odd_header(const detector *d, size_t index, kl_header *out) {
    const kl_csv_sample *s = d->sample;
    const kl_csv_sample_row *row = &s->rows.at[index], *last = &s->rows.at[s->rows.count - 1];
    if (count_numbers(d, row) || row->filled != row->count || row == last || row[1].line != row->next_line)
        return false;
    if (row->count == s->width + 1 && kl_text_is(row->cells[0].text, "#")) {
        *out = (kl_header){index, true, s->width, .hash = 1};
        return true;
    }
    if (row->count + 1 != s->width || row->count < 2 || !d->numeric_count ||
        kl_text_starts(row->cells[0].text, "#"))
        return false;
    /* Each record ends with a separator. */
    if (last->count == s->width && !last->cells[s->width - 1].text.size)
        *out = (kl_header){index, true, .width = row->count};
    else if (row + 1 < last && kl_text_is(row[1].cells[0].text, "1") && kl_text_is(row[2].cells[0].text, "2"))
        *out = (kl_header){index, true, s->width, .unnamed = 1};
    return out->named;
}

static size_t width_without_names(const detector *d, size_t first) {
    const kl_csv_sample *s = d->sample;
    if (s->separator == '\t' && s->width >= 39 && s->width <= 40)
        return s->width; /* Criteo's last column may be empty throughout the sample. */
    if (s->width < 2 || s->width <= d->settings->known.count) return s->width;
    for (size_t r = first; r < s->rows.count; r++)
        if (s->rows.at[r].count == s->width && s->rows.at[r].cells[s->width - 1].text.size) return s->width;
    return s->width - 1;
}

kl_header kl_header_find(const kl_csv_sample *s, const kl_read_settings *settings) {
    detector d = {.sample = s, .settings = settings};
    find_numeric_columns(&d);
    kl_header header = {0};
    ptrdiff_t names = settings->header == KL_HEADER_NO ? -1 : find_names(&d);
    if (names < 0) {
        for (; header.titles + 1 < s->rows.count; header.titles++) {
            if (settings->header != KL_HEADER_NO && is_odd_header(&d, header.titles, &header)) return header;
            const kl_csv_sample_row *row = &s->rows.at[header.titles];
            bool whole =
                !header.titles && row->filled == row->count && row->count > 1 && !count_numbers(&d, row);
            /* The records are then reported as having the wrong width. */
            if (whole && s->separator != ' ' && row->count * 2 > s->width && !is_as_wide(&d, row) &&
                settings->header != KL_HEADER_NO && row[1].line == row->next_line &&
                !kl_text_starts(row->cells[0].text, "#"))
                return (kl_header){.named = true, .width = row->count};
            if (!is_title(&d, row)) break;
        }
        header.width = width_without_names(&d, header.titles);
        header.doubtful = may_be_header(&d, header.titles);
        if (settings->header != KL_HEADER_YES) return header;
        names = (ptrdiff_t)header.titles;
    }
    const kl_csv_sample_row *row = &s->rows.at[names];
    header = (kl_header){(size_t)names, true, .width = row->count};
    if (is_odd_header(&d, (size_t)names, &(kl_header){0})) is_odd_header(&d, (size_t)names, &header);
    if (header.unnamed || header.hash) return header;
    for (; header.width > 1 && !row->cells[header.width - 1].text.size; header.width--)
        for (size_t r = header.titles + 1; r < s->rows.count; r++)
            if (s->rows.at[r].count >= header.width && s->rows.at[r].cells[header.width - 1].text.size)
                return header;
    return header;
}
