#include "data/schema/encode_row.h"

#include <float.h>
#include <stdlib.h>

#include "data/schema/cell_value.h"
#include "data/schema/parse_value.h"
#include "data/schema/split_cell.h"

/* The record that is being made. */
typedef struct {
    const kl_encoding *encoding;
    kl_encoder *encoder;
    kl_mark mark;
    kl_row *row;
    kl_buf *out;
    size_t start, dense_at; /* These are offsets, because appending entries may move `out`. */
    size_t pixels;          /* The number of pixels written so far. */
    bool labelled;
} record_builder;

int32_t kl_encoding_column(const kl_encoding *encoding, const kl_source *source, const kl_row *row,
                           uint32_t column) {
    if (source->binding) return source->binding[column];
    return kl_names_find(&encoding->names, row->names.at[column]);
}

static kl_excerpt name_of(const kl_column *column) { return kl_excerpt_of(kl_text_of(column->name)); }

static bool reject_time(record_builder *b, const kl_column *column, const char *text, kl_reading reading) {
    static const char *const usual[] = {"a date or time", "a date with the day first",
                                        "a date with the month first"};
    bool scan = b->encoding->purpose == KL_PURPOSE_SCAN;
    kl_excerpt name = name_of(column);
    b->encoder->misfit = !scan;
    if (reading == KL_NUMBER_AMBIGUOUS)
        return kl_row_reject(b->row,
                             "'%s' in column '%s' may have the day or the month first; write it as "
                             "YYYY-MM-DD",
                             text, name.text);
    if (scan)
        return kl_row_reject(b->row, "'%s' is not %s, as column '%s' was in training", text,
                             usual[column->order], name.text);
    return kl_row_reject(
        b->row, "'%s' is not %s, as the rest of column '%s' is; correct it, or pass --categorical %s", text,
        usual[column->order], name.text, name.text);
}

static bool reject_number(record_builder *b, const kl_column *column, const kl_cell *cell,
                          kl_reading reading) {
    kl_excerpt name = name_of(column),
               text = kl_excerpt_of(kl_cell_spelling(cell, b->mark, false, &b->encoder->scratch));
    double value;
    if (column->kind == KL_COLUMN_TIME) return reject_time(b, column, text.text, reading);
    if (reading == KL_NUMBER)
        return kl_row_reject(b->row, "'%s' in column '%s' is too large for a 32-bit float", text.text,
                             name.text);
    if (reading == KL_NUMBER_AMBIGUOUS)
        return kl_row_reject(
            b->row, "'%s' in column '%s' may have decimals or thousands; pass --decimal . or --decimal ,",
            text.text, name.text);
    if (kl_number_read(cell->text, KL_MARK_EITHER, &value) == KL_NUMBER)
        return kl_row_reject(b->row,
                             "'%s' in column '%s' has another decimal mark than the file's other numbers; "
                             "--decimal chooses one",
                             text.text, name.text);
    if (*column->unit.text) {
        bool scan = b->encoding->purpose == KL_PURPOSE_SCAN;
        b->encoder->misfit = !scan;
        return kl_row_reject(b->row, "'%s' is not a number in %s, as column '%s' %s; convert it", text.text,
                             kl_excerpt_of(kl_text_of(column->unit.text)).text, name.text,
                             scan ? "was in training" : "is elsewhere");
    }
    if (b->encoding->purpose == KL_PURPOSE_SCAN)
        return kl_row_reject(b->row, "'%s' is not a number, as column '%s' was in training", text.text,
                             name.text);
    b->encoder->misfit = true;
    return kl_row_reject(
        b->row, "'%s' is not a number, as the rest of column '%s' is; correct it, or pass --categorical %s",
        text.text, name.text, name.text);
}

static bool reject_shape(record_builder *b, const kl_column *column, size_t count) {
    b->encoder->misfit = true;
    return kl_row_reject(b->row, "column '%s' has %zu value%s here and %u elsewhere", name_of(column).text,
                         count, count == 1 ? "" : "s", column->width);
}

static inline bool put_number(record_builder *b, const kl_column *column, const kl_cell *cell, size_t place) {
    double value;
    kl_reading reading = kl_cell_number(column, cell, b->mark, &value);
    if (reading == KL_NUMBER_MISSING) return true;
    if (reading != KL_NUMBER || fabs(value -= column->origin) > FLT_MAX)
        return reject_number(b, column, cell, reading);
    float narrow = (float)value + 0.0F; /* Adding 0 turns -0 into 0. */
    memcpy(b->out->data + b->dense_at + 4 * (column->first + place), &narrow, 4);
    return true;
}

static bool put_pixels(record_builder *b, const kl_column *column, const kl_cell *cells, size_t count) {
    kl_text pixels = cells->text;
    if (count > 1 || pixels.size != column->width) return reject_shape(b, column, pixels.size * count);
    uint8_t *dense = b->out->data + b->dense_at;
    if (b->encoding->bytes) memcpy(dense + column->first, pixels.at, pixels.size);
    for (size_t i = 0; !b->encoding->bytes && i < pixels.size; i++)
        memcpy(dense + 4 * (column->first + i), &(float){(uint8_t)pixels.at[i]}, 4);
    b->pixels += pixels.size;
    return true;
}

static uint64_t category_key(record_builder *b, const kl_column *column, const kl_cell *cell) {
    kl_text text = kl_category_of(column, cell, b->mark, &b->encoder->scratch);
    int truth = column->boolean ? kl_truth_read(text) : -1;
    if (truth >= 0) return kl_key_of(kl_text_of(truth ? "true" : "false"), column->seed);
    if (!column->plain && kl_text_is_null(text)) return kl_key_of(kl_text_of(""), column->seed);
    uint64_t key = kl_key_of(text, column->seed);
    if (!kl_has_spellings(b->encoding, column) || kl_id_map_find(&b->encoding->spellings, key) >= 0)
        return key;
    size_t alike = (size_t)kl_id_map_find(&b->encoding->spellings, kl_loose_key_of(text, column->seed));
    return alike < column->categories.count
               ? kl_key_of(kl_text_of(column->categories.at[alike]), column->seed)
               : key;
}

static void put_entry(record_builder *b, const kl_column *column, uint64_t key) {
    kl_write_bytes(b->out, &(kl_sparse_feature){key, 1, column->first}, sizeof(kl_sparse_feature));
}

static inline void put_category(record_builder *b, const kl_column *column, const kl_cell *cell,
                                size_t place) {
    uint64_t key = category_key(b, column, cell);
    if (place)
        put_entry(b, column, key);
    else
        memcpy(b->out->data + b->start + 8 + 8 * (size_t)column->first, &key, 8);
}

/* Adds a key to the set that is being collected for a cell. Returns false if there are too many. */
static bool collect(record_builder *b, const kl_column *column, uint64_t key) {
    if (b->encoder->keys.count < KL_MAX_CELL_ITEMS)
        return kl_list_push(&b->encoder->keys, key) || kl_row_fail_memory(b->row);
    return kl_row_reject(b->row, "the cell of column '%s' has more than the limit of %d %s; shorten it",
                         name_of(column).text, KL_MAX_CELL_ITEMS,
                         column->kind == KL_COLUMN_TEXT ? "words" : "items");
}

static bool collect_words(record_builder *b, const kl_column *column, const kl_cell *cell) {
    kl_text rest =
        kl_cell_has_text(cell) ? cell->text : kl_category_of(column, cell, b->mark, &b->encoder->scratch);
    if (kl_text_is_null(rest)) return true;
    for (uint64_t word; kl_next_word(&rest, &word);)
        if (!collect(b, column, kl_derive(column->seed, word))) return false;
    return true;
}

static bool collect_item(record_builder *b, const kl_column *column, const kl_cell *item) {
    kl_text text = kl_category_of(column, item, KL_MARK_POINT, &b->encoder->scratch);
    return kl_text_is_null(text) || collect(b, column, kl_key_of(text, column->seed));
}

/* A cell is cut up unless its format has done that already. A list that came from such a format in training
 * has no separator of its own, and may have any in a table. */
static bool collect_items(record_builder *b, const kl_column *column, const kl_cell *cell, bool alone) {
    char separator = column->separator;
    for (const char *s = KL_LIST_SEPARATORS; !separator && *s && cell->kind == KL_CELL_TEXT; s++)
        if (memchr(cell->text.at, *s, cell->text.size)) separator = *s;
    if (!alone || !kl_cell_has_text(cell) || (!separator && !kl_list_is_bracketed(cell->text)))
        return collect_item(b, column, cell);
    kl_item_reader reader = kl_items_of(cell->text, separator);
    for (kl_cell item = {.kind = KL_CELL_TEXT}; kl_next_item(&reader, &item.text);)
        if (!collect_item(b, column, &item)) return false;
    return true;
}

static int by_key(const void *a, const void *b) {
    return KL_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

/* Lists and texts are sets, so neither the order nor the repeats of their items reach the record. */
static bool put_set(record_builder *b, const kl_column *column, const kl_cell *cells, size_t count) {
    b->encoder->keys.count = 0;
    for (size_t i = 0; i < count; i++)
        if (!(column->kind == KL_COLUMN_TEXT ? collect_words(b, column, &cells[i])
                                             : collect_items(b, column, &cells[i], count == 1)))
            return false;
    uint64_t *keys = b->encoder->keys.at;
    if (keys) qsort(keys, b->encoder->keys.count, sizeof *keys, by_key);
    for (size_t i = 0; keys && i < b->encoder->keys.count; i++)
        if (!i || keys[i] != keys[i - 1]) put_entry(b, column, keys[i]);
    return true;
}

static bool put_weight(record_builder *b, const kl_column *column, const kl_cell *cell) {
    if (b->encoding->purpose == KL_PURPOSE_SCAN && b->encoding->labels == KL_LABELS_UNUSED) return true;
    double value;
    if (kl_cell_number(column, cell, b->mark, &value) != KL_NUMBER || value < 0 || value > FLT_MAX)
        return kl_row_reject(b->row, "the weight '%s' in column '%s' is not a number of 0 or more",
                             kl_excerpt_of(kl_cell_spelling(cell, b->mark, false, &b->encoder->scratch)).text,
                             name_of(column).text);
    memcpy(b->out->data + b->start + b->encoding->blank.size - 4, &(float){(float)value + 0.0F}, 4);
    return true;
}

static bool put_pair(record_builder *b, const kl_column *column, const kl_cell *cell) {
    if (!(fabs(cell->pair.value) <= FLT_MAX))
        return kl_row_reject(b->row, "the value of index %llu does not fit a 32-bit float",
                             (unsigned long long)cell->pair.key);
    kl_write_bytes(b->out,
                   &(kl_sparse_feature){cell->pair.key, (float)cell->pair.value + 0.0F, column->first},
                   sizeof(kl_sparse_feature));
    return true;
}

/* In a scan, "Yes" and "yes." are the class "yes" unless they are classes themselves. */
static bool match_class(record_builder *b, const kl_column *column, kl_text text, uint64_t *id) {
    const kl_encoding *encoding = b->encoding;
    if (kl_id_map_find(&encoding->classes, *id) >= 0) return true;
    int32_t class = kl_id_map_find(&encoding->loose_classes, kl_text_loose_hash(text));
    if (class >= 0) *id = encoding->columns->label.classes.at[class].id;
    bool scan = encoding->purpose == KL_PURPOSE_SCAN;
    if (class >= 0 || (scan && encoding->labels != KL_LABELS_CLASSES) || encoding->columns->label.rest)
        return true;
    const kl_class *classes = encoding->columns->label.classes.at;
    return kl_row_reject(b->row, "'%s' in column '%s' is none of the classes of the %s, such as '%s'",
                         kl_excerpt_of(text).text, name_of(column).text,
                         scan ? "training data" : "parent model",
                         encoding->classes.count ? kl_excerpt_of(kl_text_of(classes->text)).text : "");
}

/* "None" may well be a class, though not beside true and false. */
static bool names_a_class(const kl_column *column, const kl_cell *cell) {
    if (!kl_cell_has_text(cell) || !cell->text.size || kl_text_is(cell->text, "?")) return false;
    return column->plain || !kl_text_is_null(cell->text) ||
           (!column->boolean && kl_null_is_a_word(cell->text));
}

static bool put_label(record_builder *b, const kl_column *column, const kl_cell *cell) {
    const kl_encoding *encoding = b->encoding;
    bool scan = encoding->purpose == KL_PURPOSE_SCAN;
    bool amount = scan ? encoding->labels == KL_LABELS_NUMBERS : !encoding->columns->label.categorical;
    double value = 0;
    kl_reading reading = kl_cell_number(column, cell, b->mark, &value);
    if (reading == KL_NUMBER_MISSING && (amount || !names_a_class(column, cell))) return true;
    bool number = reading == KL_NUMBER && fabs(value) <= FLT_MAX;
    if (amount && !number) return reject_number(b, column, cell, reading);
    kl_text text = kl_cell_spelling(cell, b->mark, number, &b->encoder->scratch);
    uint64_t id = kl_label_id(text, number ? value : NAN);
    bool known = scan ? !amount : encoding->columns->label.inherited && encoding->classes.count;
    if (known && !match_class(b, column, text, &id)) return false;
    if (!scan) b->encoder->spelling = text;
    memcpy(b->out->data + b->start, &id, 8);
    return b->labelled = true;
}

static bool fits(kl_column_kind kind, kl_cell_kind cell) {
    if (cell == KL_CELL_PAIR) return kind == KL_COLUMN_SPARSE;
    if (cell == KL_CELL_PIXELS) return kind == KL_COLUMN_PIXELS || kind == KL_COLUMN_NUMERIC;
    return kind != KL_COLUMN_SPARSE && kind != KL_COLUMN_PIXELS;
}

static bool reject_kind(record_builder *b, const kl_column *column) {
    return kl_row_reject(b->row, "column '%s' holds another kind of data here than elsewhere",
                         name_of(column).text);
}

/* pandas makes floats of ids once one is missing, and it and spreadsheets write long ones as 7.0186e+18. */
static bool is_rounded_id(const record_builder *b, const kl_cell *cell) {
    double value;
    bool is_float =
        cell->kind == KL_CELL_REAL || (cell->kind == KL_CELL_TEXT && cell->text.size &&
                                       *cell->text.at != '+' && memchr(cell->text.at, '+', cell->text.size));
    return is_float && kl_cell_figures(cell, b->mark, &value) == KL_NUMBER && isfinite(value) &&
           fabs(value) >= 0x1p53;
}

bool kl_reject_rounded_id(kl_row *row, const kl_column *column) {
    return kl_row_reject(row,
                         "the id in column '%s' is a float, which rounds one of its size; keep the column as "
                         "integers or strings",
                         name_of(column).text);
}

static bool put_cells(record_builder *b, const kl_column *column, const kl_cell *cells, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!fits(column->kind, cells[i].kind) || (i && cells[i].kind == KL_CELL_PIXELS))
            return reject_kind(b, column);
    for (size_t i = 0; column->long_ids && b->encoding->purpose == KL_PURPOSE_SCAN && i < count; i++)
        if (is_rounded_id(b, &cells[i])) return kl_reject_rounded_id(b->row, column);
    if (cells->kind == KL_CELL_PIXELS) return put_pixels(b, column, cells, count);
    if (kl_column_is_set(column)) return put_set(b, column, cells, count);
    if (!kl_column_is_field(column) && count != column->width) return reject_shape(b, column, count);
    if (column->kind == KL_COLUMN_WEIGHT) return put_weight(b, column, cells);
    for (size_t i = 0; i < count && !b->row->lost && !b->out->failed; i++) {
        if (kl_column_is_dense(column))
            put_number(b, column, &cells[i], i);
        else if (column->kind == KL_COLUMN_CATEGORICAL)
            put_category(b, column, &cells[i], i);
        else
            put_pair(b, column, &cells[i]);
    }
    return !b->row->lost;
}

/* The label is encoded last, so that no other cell overwrites its spelling in the scratch buffer. */
static bool finish_label(record_builder *b, const kl_cell *cells, size_t count) {
    const kl_encoding *encoding = b->encoding;
    bool scan = encoding->purpose == KL_PURPOSE_SCAN;
    bool needed = scan ? encoding->labels >= KL_LABELS_NUMBERS : encoding->purpose == KL_PURPOSE_TRAIN;
    const kl_column *column = encoding->label;
    if (!column || (scan && encoding->labels == KL_LABELS_UNUSED)) return true;
    bool single = count == 1 && fits(KL_COLUMN_LABEL, cells->kind);
    if (single && !put_label(b, column, cells)) return false;
    if (b->labelled || !needed) return true;
    return kl_row_reject(b->row, "the label, column '%s', %s%s", name_of(column).text,
                         count && !single ? "has several values" : "is missing",
                         scan ? "" : " (--label names another)");
}

static bool reject_unknown(record_builder *b, kl_text name) {
    b->encoder->misfit = b->encoder->unknown = true;
    return kl_row_reject(b->row, "the first file has no column '%s'", kl_excerpt_of(name).text);
}

/* Parses a cell of up to eight bytes, held in `word`, without branching. It accepts digits with an optional
 * minus and point, and gives NaN for an empty cell. The result equals that of kl_number_read: with a point,
 * the digits and the power of ten are exact floats, so rounding their quotient to a double first would change
 * nothing. */
static inline bool read_short_number(uint64_t word, size_t size, bool points, float *out) {
    static const float powers[] = {1e0F, 1e1F, 1e2F, 1e3F, 1e4F, 1e5F, 1e6F, 1e7F}, blanks[] = {NAN, 0};
    size_t negative = (word & 0xff) == '-', length = size - negative;
    word >>= 8 * negative;
    uint64_t others = word ^ '.' * KL_EACH_BYTE,
             marks = (others - KL_EACH_BYTE) & ~others & 0x80 * KL_EACH_BYTE;
    size_t pointed = (marks != 0) & points, whole = (size_t)__builtin_ctzll(marks | 1ULL << 63) / 8;
    uint64_t kept = kl_low_bytes(whole) | (pointed - 1);
    word = (word & kept) | (word >> 8 & ~kept);
    length -= pointed;
    uint64_t digits = (word ^ '0' * KL_EACH_BYTE) << 4 * (8 - length) << 4 * (8 - length);
    if ((((digits + 6 * KL_EACH_BYTE) | digits) & 0xf0 * KL_EACH_BYTE) | (size && !length)) return false;
    /* Combine digits into pairs, then into fours. */
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ffU;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffffU;
    int64_t number = (int64_t)((digits & 0xffff) * 10000 + (digits >> 32)) * (1 - 2 * (int64_t)negative);
    *out = (float)number / powers[(length - whole) & -pointed] + blanks[size > 0];
    return true;
}

/* The fast path for a table's common cells: numbers and plain categories of up to eight bytes. The block's
 * padding lets it load a whole word whatever the cell's length. Returns false for any other cell. */
__attribute__((always_inline)) static inline bool
put_short(uint8_t *keys, uint8_t *dense, const kl_column *column, kl_text text, bool points) {
    if (text.size > 8) return false;
    if (column->kind == KL_COLUMN_CATEGORICAL)
        return !column->boolean && text.size >= column->digits &&
               kl_put_short_category(text, column->seed, keys + 8 * (size_t)column->first);
    uint64_t word, mask = kl_low_bytes(text.size);
    memcpy(&word, text.at, 8);
    float value;
    if (column->kind != KL_COLUMN_NUMERIC || column->width != 1 || column->origin != 0 ||
        !read_short_number(word & mask, text.size, points, &value))
        return false;
    memcpy(dense + 4 * (size_t)column->first, &value, 4);
    return true;
}

/* A table's row has one text cell for each column. */
static bool put_table_row(record_builder *b, const int32_t *binding) {
    uint8_t *keys = b->out->data + b->start + 8, *dense = b->out->data + b->dense_at;
    const kl_column *columns = b->encoding->columns->list.at;
    const kl_cell *label = NULL, *end = b->row->cells.at + b->row->cells.count;
    bool points = b->mark == KL_MARK_POINT || b->mark == KL_MARK_LIKELY,
         spellings = b->encoding->spellings.count;
    for (const kl_cell *cell = b->row->cells.at; cell < end; cell++, binding++) {
        if (*binding < 0) continue;
        const kl_column *column = &columns[*binding];
        if (!(spellings && kl_has_spellings(b->encoding, column)) && !column->absent &&
            put_short(keys, dense, column, cell->text, points))
            continue;
        if (column->kind == KL_COLUMN_LABEL)
            label = cell;
        else if (!kl_column_is_unread(column) && !put_cells(b, column, cell, 1))
            return false;
        keys = b->out->data + b->start + 8, dense = b->out->data + b->dense_at; /* Entries may move them. */
    }
    return finish_label(b, label, label != NULL);
}

/* The fast path for a cell of a declared type that is alone in its column. Its text must be padded. */
static inline bool put_typed(record_builder *b, const kl_column *column, const kl_cell *cell) {
    uint8_t *keys = b->out->data + b->start + 8, *dense = b->out->data + b->dense_at;
    if (column->absent) return false;
    if (cell->kind == KL_CELL_STRING)
        return column->kind == KL_COLUMN_CATEGORICAL && !kl_has_spellings(b->encoding, column) &&
               put_short(keys, dense, column, cell->text, true);
    if (column->kind != KL_COLUMN_NUMERIC || column->width != 1 ||
        (cell->kind != KL_CELL_REAL && cell->kind != KL_CELL_INTEGER))
        return false;
    double value = (cell->kind == KL_CELL_REAL ? cell->real : (double)cell->integer) - column->origin;
    return kl_put_float(value, dense + 4 * (size_t)column->first);
}

static bool put_row(record_builder *b, const kl_source *source) {
    const kl_encoding *encoding = b->encoding;
    const kl_row *row = b->row;
    const kl_cell *label = NULL;
    size_t label_count = 0, matches = 0;
    for (size_t i = 0, count; i < row->cells.count; i += count) {
        const kl_cell *cells = &row->cells.at[i];
        count = kl_row_run(row, i);
        int32_t place = kl_encoding_column(encoding, source, row, cells->column);
        if (place < 0 && !source->binding && encoding->purpose != KL_PURPOSE_SCAN)
            return reject_unknown(b, row->names.at[cells->column]);
        if (place < 0) continue;
        matches++;
        const kl_column *column = &encoding->columns->list.at[place];
        /* The formats that name their columns in advance keep their text in the block. */
        if (count == 1 && source->binding && !b->out->failed && put_typed(b, column, cells)) continue;
        if (column->kind == KL_COLUMN_LABEL) {
            label = cells, label_count = count;
        } else if (!kl_column_is_unread(column) && !put_cells(b, column, cells, count)) {
            return false;
        }
    }
    if (!matches && row->cells.count && !source->binding)
        return kl_row_reject(b->row, "it has none of the columns of the training data");
    if (encoding->bytes && b->pixels != encoding->columns->dense_width)
        return kl_row_reject(b->row, "it lacks its image");
    return finish_label(b, label, label_count);
}

bool kl_encode(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
               kl_buf *out) {
    record_builder b = {
        .encoding = encoding, .encoder = encoder, .mark = source->mark, .row = row, .out = out};
    b.start = out->size;
    b.dense_at = b.start + 8 + 8 * (size_t)encoding->keys;
    encoder->spelling = kl_text_of("");
    encoder->misfit = encoder->unknown = false;
    kl_write_bytes(out, encoding->blank.data, encoding->blank.size);
    bool good =
        !out->failed && (source->format->tabular ? put_table_row(&b, source->binding) : put_row(&b, source));
    if (out->failed || encoder->scratch.failed) good = kl_row_fail_memory(row);
    if (!good) out->size = b.start;
    return good;
}

bool kl_encode_cell(const kl_encoding *encoding, kl_encoder *encoder, const kl_source *source, kl_row *row,
                    const kl_column *column, const kl_cell *cell, kl_buf *out, size_t start) {
    record_builder b = {
        .encoding = encoding, .encoder = encoder, .mark = source->mark, .row = row, .out = out};
    b.start = start;
    b.dense_at = start + 8 + 8 * (size_t)encoding->keys;
    if (column->kind == KL_COLUMN_LABEL) return finish_label(&b, cell, cell != NULL);
    return !cell || put_typed(&b, column, cell) || put_cells(&b, column, cell, 1);
}

void kl_encoder_free(kl_encoder *encoder) {
    kl_buf_free(&encoder->scratch);
    free(encoder->keys.at);
}
