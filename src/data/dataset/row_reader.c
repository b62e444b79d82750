#include "data/dataset/row_reader.h"

#include <math.h>
#include <stdlib.h>

#include "data/formats/pickle.h"
#include "data/schema/cell_value.h"

static kl_code opened(void *context, kl_source *source, kl_error *err) {
    kl_row_reader *r = context;
    kl_encoding_inform(&r->encoding, &r->rows.pass.settings);
    if (kl_encoding_bind(&r->encoding, source, err)) return kl_error_code(err);
    if (source->remark.size)
        kl_buf_printf(&r->remarks, "%s: %s\n", source->path, (const char *)source->remark.data);
    return KL_OK;
}

kl_code kl_row_reader_open(const kl_input *input, const kl_columns *columns, uint64_t skip_bad,
                           kl_row_reader *out, kl_error *err) {
    *out = (kl_row_reader){.skips.limit = skip_bad, .runs = calloc(columns->list.count, sizeof *out->runs)};
    out->rows.pass = (kl_pass){.input = input, .settings = input->settings, .opened = opened, .context = out};
    return out->runs ? kl_encoding_make(columns, KL_PURPOSE_INSPECT, KL_LABELS_OPTIONAL, &out->encoding, err)
                     : kl_fail_memory(err);
}

kl_code kl_row_reader_next(kl_row_reader *r, bool *got, kl_error *err) {
    kl_row *row = &r->rows.row;
    for (;;) {
        if (kl_row_pass_next(&r->rows, got, err)) return err->code;
        if (!*got) return KL_OK;
        r->record.size = 0;
        if (!row->lost && kl_encode(&r->encoding, &r->encoder, r->rows.block.source, row, &r->record)) break;
        if (row->failed) return kl_fail_memory(err);
        if (kl_skips_add(&r->skips, r->rows.block.source, row->line, row->offset, row->lost, row->problem,
                         err))
            return err->code;
    }
    memset(r->runs, 0, r->encoding.columns->list.count * sizeof *r->runs);
    for (size_t i = 0, count; i < row->cells.count; i += count) {
        int32_t place = kl_encoding_column(&r->encoding, r->rows.block.source, row, row->cells.at[i].column);
        count = kl_row_run(row, i);
        if (place >= 0) r->runs[place] = (kl_run){&row->cells.at[i], count};
    }
    return KL_OK;
}

void kl_row_reader_close(kl_row_reader *r) {
    kl_row_pass_close(&r->rows);
    kl_encoding_free(&r->encoding);
    kl_encoder_free(&r->encoder);
    kl_buf_free(&r->skips.report);
    kl_buf_free(&r->record);
    kl_buf_free(&r->remarks);
    free(r->runs);
}

/* Converts a cell to what its column holds: a category in its canonical spelling, or a number. Times, lists
 * and texts stay as they were written. */
static kl_cell interpret(kl_row_reader *r, const kl_column *column, const kl_cell *cell, kl_buf *scratch) {
    kl_mark mark = r->rows.block.source->mark;
    bool label = column->kind == KL_COLUMN_LABEL, spelt = label && r->encoder.spelling.size;
    if (cell->kind == KL_CELL_PAIR || cell->kind == KL_CELL_PIXELS) return *cell;
    if (kl_column_is_field(column) || column->kind == KL_COLUMN_IGNORED ||
        (column->kind == KL_COLUMN_TIME && kl_cell_figures(cell, mark, &(double){0}) == KL_NUMBER_TEXT) ||
        (label && r->encoding.columns->label.categorical)) {
        if (cell->kind == KL_CELL_STRING) return *cell;
        return (kl_cell){.text = spelt && mark == KL_MARK_POINT ? r->encoder.spelling
                                                                : kl_category_of(column, cell, mark, scratch),
                         .kind = KL_CELL_STRING};
    }
    if (!kl_cell_has_text(cell)) return *cell;
    double value, plain;
    if ((column->kind == KL_COLUMN_TIME ? kl_cell_figures(cell, mark, &value)
                                        : kl_cell_number(column, cell, mark, &value)) != KL_NUMBER)
        return (kl_cell){.real = NAN, .kind = KL_CELL_REAL};
    kl_text digits = spelt ? r->encoder.spelling : cell->text;
    bool portable = kl_number_read(digits, KL_MARK_POINT, &plain) == KL_NUMBER && plain == value;
    for (size_t i = 0; i < digits.size; i++)
        portable &= digits.at[i] && strchr("0123456789+-.eE", digits.at[i]);
    return portable ? (kl_cell){.text = digits, .kind = KL_CELL_TEXT}
                    : (kl_cell){.real = value, .kind = KL_CELL_REAL};
}

static bool is_missing(kl_cell cell) {
    return cell.kind == KL_CELL_REAL ? isnan(cell.real) : cell.kind == KL_CELL_STRING && !cell.text.size;
}

static json_t *number_json(double value) {
    if (!isfinite(value)) return json_null();
    return fabs(value) <= 0x1p53 && value == floor(value) ? json_integer((json_int_t)value)
                                                          : json_real(value);
}

static json_t *pair_json(kl_cell cell, kl_buf *scratch) {
    scratch->size = 0;
    kl_buf_printf(scratch, "%llu:%s", (unsigned long long)cell.pair.key,
                  kl_number_spell(cell.pair.value).text);
    return scratch->failed ? NULL : json_string((const char *)scratch->data);
}

static json_t *cell_json(kl_cell cell, kl_buf *scratch) {
    double value = NAN;
    if (is_missing(cell)) return json_null();
    if (cell.kind == KL_CELL_STRING) return json_string(kl_text_normalise(cell.text, scratch).at);
    if (cell.kind == KL_CELL_INTEGER) return json_integer(cell.integer);
    if (cell.kind == KL_CELL_PAIR) return pair_json(cell, scratch);
    if (cell.kind == KL_CELL_TEXT) kl_number_read(cell.text, KL_MARK_POINT, &value);
    if (cell.kind != KL_CELL_PIXELS) return number_json(cell.kind == KL_CELL_REAL ? cell.real : value);
    json_t *pixels = json_array();
    for (size_t i = 0; i < cell.text.size; i++)
        json_array_append_new(pixels, json_integer((uint8_t)cell.text.at[i]));
    return pixels;
}

/* A time is shown in one spelling, so that a person can see how it was read. */
static json_t *time_json(const kl_column *column, const kl_cell *cell, kl_mark mark) {
    double seconds;
    if (kl_cell_number(column, cell, mark, &seconds) != KL_NUMBER) return json_null();
    return json_string(kl_time_spell(seconds).text);
}

static bool is_list(const kl_column *column, kl_run run) {
    return column->kind == KL_COLUMN_SPARSE || run.count > 1 ||
           (run.count && run.cells->kind == KL_CELL_PAIR);
}

json_t *kl_row_reader_json(kl_row_reader *r) {
    const kl_columns *columns = r->encoding.columns;
    json_t *record = json_object();
    kl_buf category = {0}, text = {0};
    int failed = !record;
    for (size_t c = 0; c < columns->list.count; c++) {
        const kl_column *column = &columns->list.at[c];
        kl_run run = r->runs[c];
        if (column->kind == KL_COLUMN_IGNORED) continue;
        json_t *values = json_array();
        for (size_t i = 0; i < run.count; i++)
            failed |= json_array_append_new(
                values, column->kind == KL_COLUMN_TIME
                            ? time_json(column, &run.cells[i], r->rows.block.source->mark)
                            : cell_json(interpret(r, column, &run.cells[i], &category), &text));
        failed |= json_object_set(record, column->name,
                                  is_list(column, run) ? values
                                  : run.count          ? json_array_get(values, 0)
                                                       : json_null());
        json_decref(values);
    }
    failed |= category.failed || text.failed;
    kl_buf_free(&category);
    kl_buf_free(&text);
    if (failed) json_decref(record);
    return failed ? NULL : record;
}

#define WRITE_OPCODES(out, opcodes) kl_write_bytes(out, opcodes, sizeof(opcodes) - 1)

static void pickle_string(kl_buf *out, kl_text text, bool utf8) {
    kl_write_u8(out, utf8 ? 'X' : 'B');
    kl_write_u32(out, (uint32_t)text.size);
    kl_write_bytes(out, text.at, text.size);
}

static void pickle_real(kl_buf *out, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    kl_write_u8(out, 'G');
    kl_write_u64(out, __builtin_bswap64(bits));
}

static void pickle_integer(kl_buf *out, uint64_t bits, bool is_signed) {
    uint8_t size = bits <= INT32_MAX ? 4 : is_signed ? 8 : 9;
    kl_write_u8(out, size == 4 ? 'J' : 0x8a);
    if (size > 4) kl_write_u8(out, size);
    kl_write_bytes(out, &bits, KL_MIN(size, 8));
    if (size == 9) kl_write_u8(out, 0);
}

/* Numbers are pickled as text, so that "+1" and "007" keep their spelling. Those go under the float opcode,
 * as Python refuses an integer with a leading zero. */
static void pickle_digits(kl_buf *out, kl_text digits) {
    size_t sign = digits.at[0] == '-';
    uint64_t unused;
    bool whole = kl_number_read_u64((kl_text){digits.at + sign, digits.size - sign}, &unused) &&
                 (digits.at[sign] != '0' || digits.size == 1);
    kl_write_u8(out, whole ? 'I' : 'F');
    kl_write_bytes(out, digits.at, digits.size);
    kl_write_u8(out, '\n');
}

static void pickle_pixels(kl_buf *out, kl_text pixels) {
    WRITE_OPCODES(out, "cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85"
                       "C\x01"
                       "b\x87R(K\x01");
    pickle_integer(out, pixels.size, false);
    WRITE_OPCODES(out, "\x85"
                       "cnumpy\ndtype\nVu1\n\x89\x88\x87R(K\x03V|\nNNNI-1\nI-1\nK\0tb\x89");
    pickle_string(out, pixels, false);
    WRITE_OPCODES(out, "tb");
}

static void pickle_cell(kl_buf *out, kl_cell cell, bool alone) {
    if (alone && is_missing(cell)) {
        kl_write_u8(out, 'N');
        return;
    }
    switch (cell.kind) {
    case KL_CELL_TEXT: pickle_digits(out, cell.text); break;
    case KL_CELL_STRING: pickle_string(out, cell.text, kl_text_is_utf8(cell.text)); break;
    case KL_CELL_INTEGER: pickle_integer(out, (uint64_t)cell.integer, true); break;
    case KL_CELL_REAL: pickle_real(out, cell.real); break;
    case KL_CELL_PIXELS: pickle_pixels(out, cell.text); break;
    case KL_CELL_PAIR:
        pickle_integer(out, cell.pair.key, false);
        pickle_real(out, cell.pair.value);
        kl_write_u8(out, 0x86);
    }
}

/* Says whether the record must name its label. By default a reader takes the column called "label", or else
 * the last. */
static bool hides_label(const kl_encoding *encoding) {
    const kl_columns *columns = encoding->columns;
    int32_t named = kl_names_find(&encoding->names, kl_text_of("label"));
    return encoding->label &&
           encoding->label != &columns->list.at[named >= 0 ? (size_t)named : columns->list.count - 1];
}

void kl_row_reader_pickle(kl_row_reader *r, kl_buf *out) {
    const kl_columns *columns = r->encoding.columns;
    kl_buf category = {0};
    WRITE_OPCODES(out, "\x80\x03}(");
    for (size_t c = 0; c < columns->list.count; c++) {
        const kl_column *column = &columns->list.at[c];
        kl_run run = r->runs[c];
        bool list = is_list(column, run);
        if (column->kind == KL_COLUMN_IGNORED && column->name[0]) continue;
        pickle_string(out, kl_text_of(column->name), true);
        if (list || !run.count) kl_write_u8(out, list ? '(' : 'N');
        for (size_t i = 0; i < run.count; i++)
            pickle_cell(out, interpret(r, column, &run.cells[i], &category), !list);
        if (list) kl_write_u8(out, 'l');
    }
    if (hides_label(&r->encoding)) {
        pickle_string(out, kl_text_of(KL_LABEL_KEY), true);
        pickle_string(out, kl_text_of(r->encoding.label->name), true);
    }
    WRITE_OPCODES(out, "u.");
    out->failed |= category.failed;
    kl_buf_free(&category);
}
