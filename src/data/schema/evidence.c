#include "data/schema/evidence.h"

#include <stdlib.h>

#include "data/schema/cell_value.h"
#include "data/schema/column_names.h"
#include "data/schema/parse_value.h"

enum { FEW_CATEGORIES = 64, LONGEST_CATEGORY = 100, CELLS_COMPARED = 1000, REMARKS_LISTED = 5 };

/* ---- Gathering ---- */

static void note_category(kl_evidence *e, kl_text text, kl_buf *scratch) {
    double value;
    if (e->categories.count == FEW_CATEGORIES || text.size > LONGEST_CATEGORY ||
        kl_number_read(text, KL_MARK_EITHER, &value) != KL_NUMBER_TEXT)
        return;
    text = kl_text_normalise(text, scratch);
    for (size_t i = 0; i < e->categories.count; i++)
        if (!strcmp(e->categories.at[i], text.at)) return;
    if (!kl_strings_add(&e->categories, text.at)) scratch->failed = true;
}

static void vote(kl_typical_value *typical, double value) {
    if (!typical->votes) *typical = (kl_typical_value){.value = value};
    double distance = fabs(value - typical->value);
    bool near = distance <= fabs(typical->value) / 16;
    typical->votes = near ? typical->votes + 1 : typical->votes - 1;
    if (near) typical->reach = fmax(typical->reach, distance);
}

static void note_number(kl_evidence *e, const kl_cell *cell, double value) {
    double seconds = kl_time_from_unix(value);
    uint64_t unused;
    bool digits = cell->kind == KL_CELL_TEXT && kl_number_read_u64(cell->text, &unused);
    bool date = kl_time_from_digits(value, &(double){0}) && kl_time_from_digits(value, &seconds);
    bool unix_time = !date && seconds >= 3e8 && seconds < 4.1e9;
    e->fractions += value != floor(value);
    e->codes += (cell->kind != KL_CELL_REAL && fabs(value) >= 1e15 &&
                 (cell->kind == KL_CELL_INTEGER || cell->text.size > 15)) ||
                (digits && cell->text.size > 3 && *cell->text.at == '0');
    e->digit_dates += date;
    e->unix_times += unix_time;
    e->zeros += value == 0 || value == -1;
    vote(&e->typical_number, value);
    if (date || unix_time) {
        vote(&e->typical_day_first, seconds);
        vote(&e->typical_month_first, seconds);
    } else if (kl_time_from_serial(value, &seconds)) {
        e->serials++;
        vote(&e->typical_serial, seconds);
    }
}

static bool fits_double(uint64_t whole) { return !whole || whole >> __builtin_ctzll(whole) < 1ULL << 53; }

/* Other programs read ids as numbers, which drops their leading zeros or rounds them. */
static void note_id(kl_evidence *e, const kl_cell *cell) {
    uint64_t id;
    if (cell->kind == KL_CELL_INTEGER)
        e->long_ids |= !fits_double(cell->integer < 0 ? -(uint64_t)cell->integer : (uint64_t)cell->integer);
    if (!kl_cell_has_text(cell)) return;
    kl_text whole = kl_without_zero_decimals(cell->text);
    bool negative = whole.size && *whole.at == '-';
    if (!kl_number_read_u64((kl_text){whole.at + negative, whole.size - negative}, &id)) return;
    e->long_ids |= !fits_double(id);
    if (negative || whole.size != cell->text.size || whole.size > KL_MAX_ID_DIGITS) return;
    if (!e->digits) e->digits = (uint8_t)whole.size;
    e->same_digits += whole.size == e->digits;
    e->padded |= whole.size > 1 && *whole.at == '0';
}

static void note_unit(kl_evidence *e, kl_unit unit) {
    if (!*e->unit.text) e->unit = unit;
    e->other_unit |= strcmp(unit.text, e->unit.text) != 0;
}

/* A stray such as 12kg among amounts is a bad record, and says nothing about their currency. */
static void note_measure(kl_evidence *e, const kl_cell *cell, kl_mark mark) {
    kl_unit unit;
    double value;
    if (!kl_measure_read(cell->text, mark, &value, &unit)) return;
    if (!e->measures++) e->measure = unit;
    e->other_measure |= strcmp(unit.text, e->measure.text) != 0;
}

static kl_reading note_amount(kl_evidence *e, const kl_cell *cell, kl_mark mark) {
    const char *unit;
    double value;
    kl_reading reading = kl_amount_read(cell->text, mark, &value, &unit);
    if (reading != KL_NUMBER) return reading;
    e->amounts++;
    e->fractions++; /* Money is no id, even if it is whole. */
    if (unit) note_unit(e, kl_unit_of(unit));
    vote(&e->typical_number, value);
    return reading;
}

static kl_reading note_time(kl_evidence *e, kl_text text) {
    kl_time time;
    kl_reading reading = kl_time_read(text, KL_ORDER_UNKNOWN, &time);
    if (reading != KL_NUMBER && reading != KL_NUMBER_AMBIGUOUS) return reading;
    e->times++;
    e->ambiguous_dates += reading == KL_NUMBER_AMBIGUOUS;
    e->orders[time.order]++;
    vote(&e->typical_day_first, time.seconds);
    if (reading == KL_NUMBER_AMBIGUOUS) kl_time_read(text, KL_MONTH_FIRST, &time);
    vote(&e->typical_month_first, time.seconds);
    return KL_NUMBER;
}

static void note_parts(kl_evidence *e, kl_text text, kl_buf *scratch) {
    bool phrase = false, divided = false;
    for (size_t i = 0; i < text.size && !phrase; i++) phrase = text.at[i] == ' ' || text.at[i] & 0x80;
    e->bracketed += kl_list_is_bracketed(text);
    for (size_t s = 0; s < KL_COUNT(e->separators); s++) {
        kl_separator_counts *counts = &e->separators[s];
        uint64_t more = 0;
        for (size_t i = 0; i < text.size; i++) more += text.at[i] == KL_LIST_SEPARATORS[s];
        if (more == 1 && kl_number_read(text, KL_MARK_COMMA, &(double){0}) == KL_NUMBER) continue;
        counts->cells += more > 0;
        counts->items += more;
        counts->most_items = KL_MAX(counts->most_items, more);
        divided |= more > 0;
    }
    if (!phrase && !divided) return;
    uint64_t words = 0, word, hash = 0;
    for (; kl_next_word(&text, &word); words++) hash = kl_derive(hash, word);
    e->phrases += phrase && words > 1;
    e->words += words - (words > 0);
    if (e->compared == CELLS_COMPARED) return;
    e->compared++;
    if (!kl_id_map_add(&e->distinct, hash, 0)) scratch->failed = true;
}

static void note_truth(kl_evidence *e, kl_text text) {
    static const char letters[] = "tfyn";
    if (kl_truth_read(text) < 0) return;
    e->truths++;
    if (text.size == 1) e->letters |= 1U << (strchr(letters, *text.at | 0x20) - letters);
}

static void note_value(kl_evidence *e, const kl_cell *cell, kl_mark mark, kl_buf *scratch) {
    double value = 0;
    kl_reading reading = kl_cell_figures(cell, mark, &value);
    bool number = reading == KL_NUMBER || reading == KL_NUMBER_AMBIGUOUS;
    if (number && isinf(value)) return;
    if (number) {
        *(cell->kind == KL_CELL_STRING ? &e->quoted : &e->figures) += 1;
        e->truths += value == 0 || value == 1;
        note_number(e, cell, value);
        note_id(e, cell);
    } else if (reading == KL_NUMBER_TEXT) {
        /* Once most values are words, trying each as money and as a time would only cost time. */
        bool wordy = e->present > 2 * (e->figures + e->quoted + e->amounts + e->measures + e->times) + 200;
        if (!wordy) reading = note_amount(e, cell, mark);
        if (!wordy && reading == KL_NUMBER_TEXT) note_measure(e, cell, mark);
        if (!wordy && reading == KL_NUMBER_TEXT) reading = note_time(e, cell->text);
        if (reading == KL_NUMBER_TEXT) note_parts(e, cell->text, scratch);
        note_truth(e, cell->text);
    }
    *(reading == KL_NUMBER_MISSING ? &e->nulls : &e->present) += 1;
}

void kl_evidence_add(kl_evidence *e, const kl_cell *cells, size_t count, kl_mark mark, bool early,
                     kl_buf *scratch) {
    size_t width = cells->kind == KL_CELL_PIXELS ? cells->text.size : count;
    if (!e->width) e->width = (uint32_t)width;
    e->ragged |= width != e->width;
    for (const kl_cell *cell = cells; cell < cells + count; cell++) {
        double value;
        kl_reading reading = cell->kind == KL_CELL_TEXT     ? kl_number_read(cell->text, mark, &value)
                             : cell->kind == KL_CELL_STRING ? KL_NUMBER_TEXT
                                                            : KL_NUMBER;
        e->numbers += reading == KL_NUMBER || reading == KL_NUMBER_AMBIGUOUS;
        e->texts += reading == KL_NUMBER_TEXT;
        e->reals |= cell->kind == KL_CELL_REAL;
        e->pairs |= cell->kind == KL_CELL_PAIR;
        e->pixels |= cell->kind == KL_CELL_PIXELS;
        if (early && reading == KL_NUMBER_TEXT) note_category(e, cell->text, scratch);
        if (cell->kind != KL_CELL_PAIR && cell->kind != KL_CELL_PIXELS) note_value(e, cell, mark, scratch);
    }
}

void kl_evidence_free(kl_evidence *e) {
    kl_strings_free(&e->categories);
    free(e->distinct.slots);
}

/* ---- Deciding ---- */

/* A few words among numbers are bad records. Many mean that the column holds codes, such as V27 beside
 * 250.01. */
static bool nearly_all(uint64_t fitting, uint64_t others) {
    return fitting && (others * 99 <= fitting || (others <= 50 && others * 9 <= fitting) ||
                       (others <= 2 && fitting > others * others));
}

/* Letters count only as one whole pair, since F beside N, or alone, is more likely a code. */
static bool holds_truths(const kl_evidence *e) {
    return e->present && e->truths == e->present && (!e->letters || e->letters == 0x3 || e->letters == 0xc);
}

/* A few values, such as 4G and 5G, or 36 months and 60 months, lose nothing by being categories. */
static bool holds_measures(const kl_evidence *e) {
    return 2 * e->measures > e->present && !e->other_measure && !*e->unit.text &&
           e->categories.count >= FEW_CATEGORIES / 2;
}

static bool hides_order(const kl_evidence *e) {
    return e->ambiguous_dates && !e->orders[KL_DAY_FIRST] && !e->orders[KL_MONTH_FIRST];
}

bool kl_evidence_is_lacking(const kl_evidence *e, bool plain) {
    if (e->named_categorical || e->pairs || e->pixels) return false;
    return plain ? !e->numbers && !e->texts : !e->present || (hides_order(e) && 2 * e->times > e->present);
}

kl_column_kind kl_evidence_basic_kind(const kl_evidence *e, bool plain) {
    if (e->pairs) return KL_COLUMN_SPARSE;
    if (e->pixels) return KL_COLUMN_PIXELS;
    uint64_t numbers = e->figures + (e->amounts && !e->other_unit ? e->amounts + e->quoted : 0);
    if (holds_measures(e)) numbers = e->figures + e->quoted + e->amounts + e->measures;
    bool numeric = plain ? nearly_all(e->numbers, e->texts) : nearly_all(numbers, e->present - numbers);
    bool lists_of_ids = e->ragged && !e->reals;
    return numeric && !lists_of_ids && !e->named_categorical ? KL_COLUMN_NUMERIC : KL_COLUMN_CATEGORICAL;
}

static bool holds_serials(const kl_evidence *e) { return e->serials && e->serials == e->present; }

static bool holds_times(const kl_evidence *e, const char *name) {
    if (holds_serials(e)) return kl_name_suggests_date(name);
    uint64_t unix_times = kl_name_suggests_time(name) ? e->unix_times : 0;
    uint64_t times = e->times + e->digit_dates + unix_times;
    if (e->present < times + e->zeros || (e->digit_dates && kl_name_suggests_id(name))) return false;
    /* A number that is no date is no bad record either: the others were dates by chance. */
    uint64_t others = e->present - times - e->zeros;
    return times > e->zeros / 20 && (e->times ? nearly_all(times, others) : !others);
}

/* Returns the separator by which most of the cells are lists of short items, or 0. */
static char list_separator(const kl_evidence *e) {
    if (2 * e->bracketed > e->present) return ',';
    for (size_t s = 0; s < KL_COUNT(e->separators); s++) {
        const kl_separator_counts *counts = &e->separators[s];
        uint64_t items = e->present + counts->items, words = e->present + e->words;
        /* Commas and semicolons also stand in names and places, but there always equally often. */
        bool bar = KL_LIST_SEPARATORS[s] == '|', varied = counts->items < counts->most_items * e->present;
        bool usual = bar ? 10 * counts->cells >= e->present
                         : 5 * counts->cells >= e->present && varied && e->distinct.count >= 8;
        if (counts->cells && (usual || items >= 8 * e->present) && 2 * words <= (bar ? 8 : 5) * items)
            return KL_LIST_SEPARATORS[s];
    }
    return '\0';
}

/* A phrase that comes again and again, such as a job's title, says more as one category. */
static bool holds_text(const kl_evidence *e) {
    uint64_t words = e->present + e->words;
    if (e->present && words >= 32 * e->present) return true;
    return 2 * e->phrases >= e->present && e->distinct.count >= 32 &&
           (words >= 6 * e->present || (words >= 2 * e->present && 2 * e->distinct.count >= e->compared));
}

kl_column_kind kl_evidence_kind(const kl_evidence *e, const kl_column *column) {
    bool numeric = column->kind == KL_COLUMN_NUMERIC;
    if ((!numeric && column->kind != KL_COLUMN_CATEGORICAL) || e->named_categorical) return column->kind;
    bool ids = !e->fractions && (100 * e->codes > e->figures || kl_name_suggests_id(column->name));
    if (e->ragged || e->width > 1) return numeric && !ids ? column->kind : KL_COLUMN_LIST;
    if (holds_times(e, column->name)) return KL_COLUMN_TIME;
    if (numeric) return ids ? KL_COLUMN_CATEGORICAL : KL_COLUMN_NUMERIC;
    return list_separator(e) ? KL_COLUMN_LIST : holds_text(e) ? KL_COLUMN_TEXT : KL_COLUMN_CATEGORICAL;
}

/* Ordinary numbers get no origin, so that a float from a binary file equals the same number in a table. */
static double origin_of(const kl_evidence *e) {
    const kl_typical_value *typical = &e->typical_number;
    double size = fabs(typical->value);
    if (2 * typical->votes < e->figures + e->amounts || size > 1e30) return 0;
    if (size >= 0x1p20) return floor(typical->value);
    return typical->reach > 0 && typical->reach < size * 0x1p-12 ? typical->value : 0;
}

static char commonest_separator(const kl_evidence *e) {
    size_t best = 0;
    for (size_t s = 1; s < KL_COUNT(e->separators); s++)
        if (e->separators[s].cells > e->separators[best].cells) best = s;
    return e->separators[best].cells ? KL_LIST_SEPARATORS[best] : e->phrases ? ' ' : '\0';
}

void kl_evidence_apply(kl_evidence *e, kl_column *column) {
    kl_column_kind kind = column->kind;
    if (kind == KL_COLUMN_NUMERIC || kind == KL_COLUMN_PIXELS) column->width = KL_MAX(e->width, 1);
    if (kind == KL_COLUMN_CATEGORICAL && e->categories.count < FEW_CATEGORIES) {
        column->categories = e->categories;
        e->categories = (kl_strings){0};
    }
    if (kind == KL_COLUMN_LIST && !e->ragged && e->width == 1 && !(column->separator = list_separator(e)))
        column->separator = commonest_separator(e);
    uint64_t day_first = e->orders[KL_DAY_FIRST], month_first = e->orders[KL_MONTH_FIRST];
    if (kind == KL_COLUMN_TIME && (day_first || month_first || e->ambiguous_dates))
        column->order = day_first > month_first ? KL_DAY_FIRST : KL_MONTH_FIRST;
    if (column->plain) return;
    /* With --categorical, a label of yes, no and none has three classes. */
    bool null_is_class = kind == KL_COLUMN_LABEL && e->named_categorical && e->nulls;
    column->boolean = holds_truths(e) && column->width == 1 && !null_is_class &&
                      (kind == KL_COLUMN_NUMERIC || kind == KL_COLUMN_CATEGORICAL || kind == KL_COLUMN_LABEL);
    if (kind == KL_COLUMN_CATEGORICAL || kind == KL_COLUMN_LIST) column->long_ids = e->long_ids;
    if (kind == KL_COLUMN_CATEGORICAL && e->padded && e->same_digits == e->figures + e->quoted &&
        !column->boolean)
        column->digits = e->digits;
    if (kind == KL_COLUMN_NUMERIC && column->width == 1) column->origin = origin_of(e);
    bool amounts = kind == KL_COLUMN_NUMERIC || kind == KL_COLUMN_LABEL;
    if (amounts && !e->other_unit && !e->named_categorical && !column->named) column->unit = e->unit;
    if (amounts && !e->named_categorical && !e->other_measure &&
        (holds_measures(e) || (column->named && 2 * e->measures > e->present)))
        column->unit = e->measure;
    if (kind != KL_COLUMN_TIME) return;
    const kl_typical_value *typical = holds_serials(e)                ? &e->typical_serial
                                      : column->order == KL_DAY_FIRST ? &e->typical_day_first
                                                                      : &e->typical_month_first;
    column->origin = floor(typical->value / KL_DAY_SECONDS) * KL_DAY_SECONDS;
}

/* ---- Remarks ---- */

static void remark_on_spellings(const kl_evidence *e, kl_excerpt name, kl_buf *remarks, size_t *listed) {
    uint64_t hashes[FEW_CATEGORIES];
    for (size_t i = 0; e->categories.count < FEW_CATEGORIES && i < e->categories.count; i++) {
        kl_text text = kl_text_of(e->categories.at[i]);
        hashes[i] = kl_text_loose_hash(text);
        for (size_t j = 0; j < i; j++) {
            if (hashes[j] != hashes[i]) continue;
            kl_text earlier = kl_text_of(e->categories.at[j]);
            if ((*listed)++ < REMARKS_LISTED)
                kl_buf_printf(remarks,
                              "column '%s' has both '%s' and '%s': they differ only in letter case or "
                              "punctuation, but are two categories\n",
                              name.text, kl_excerpt_of(earlier).text, kl_excerpt_of(text).text);
        }
    }
}

void kl_evidence_remark(const kl_evidence *e, const kl_column *column, bool categories, kl_buf *remarks,
                        size_t *listed) {
    kl_excerpt name = kl_excerpt_of(kl_text_of(column->name));
    if (column->kind == KL_COLUMN_TIME && hides_order(e) && (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(remarks,
                      "no date in column '%s' shows whether the day or the month is first, so the month is "
                      "taken to be; if it is not, write the dates as YYYY-MM-DD\n",
                      name.text);
    bool words = categories || kl_column_is_set(column);
    if (words && !column->named && !column->plain && e->other_measure &&
        e->categories.count == FEW_CATEGORIES && nearly_all(e->measures, e->present - e->measures) &&
        (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(remarks,
                      "column '%s' is not read as numbers, because they have other units besides '%s'\n",
                      name.text, kl_excerpt_of(kl_text_of(e->measure.text)).text);
    if (!categories || (!column->plain && holds_truths(e))) return;
    bool unasked = !e->named_categorical && e->categories.count;
    kl_excerpt example = kl_excerpt_of(kl_text_of(unasked ? e->categories.at[0] : ""));
    if (unasked && e->numbers > e->texts && (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(
            remarks,
            "column '%s' is mostly numbers, but is read as categories because of cells such as '%s'\n",
            name.text, example.text);
    if (unasked && 2 * (e->amounts + e->times) > e->present && (*listed)++ < REMARKS_LISTED)
        kl_buf_printf(remarks, "column '%s' is read as categories, though it has cells such as '%s'%s\n",
                      name.text, example.text,
                      e->other_unit   ? ": it has more than one currency or unit"
                      : column->plain ? ""
                      : e->amounts    ? "; --numeric shows the first that is no number"
                                      : "; --time shows the first that is no date or time");
    remark_on_spellings(e, name, remarks, listed);
}
