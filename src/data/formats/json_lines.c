/* json_lines.c: one JSON object on each line. Its keys name the columns, and nested objects give dotted
 * names. A string is text even if it looks like a number. */
#include <ctype.h>
#include <jansson.h>
#include <strings.h>

#include "data/formats/csv_tokenizer.h"
#include "data/formats/unused_columns.h"

enum { LONGEST_NAME = 1024 };

/* What the settings were when the file was opened. Those of the pass change while blocks are parsed. */
typedef struct {
    kl_known_columns known;
    const char *ignore;
} json_lines;

/* While a row is made, its names are copied one after another into row->nodes, and its strings into
 * row->scratch. Those buffers move as they grow, so the pointers are set at the end. */
typedef struct {
    const json_lines *file;
    kl_row *row;
    char name[LONGEST_NAME];
} row_builder;

static kl_text trim(const char *at, const char *end) {
    while (at < end && (uint8_t)*at <= ' ') at++;
    while (end > at && (uint8_t)end[-1] <= ' ') end--;
    return (kl_text){at, (size_t)(end - at)};
}

static bool is_json_lines(kl_text head) {
    const char *end = head.at + head.size, *start = trim(head.at, end).at,
               *line_end = kl_line_end(start, end);
    kl_text line = trim(start, line_end);
    if (line.size < 2 || line.at[0] != '{') return false;
    kl_text inside = trim(start + 1, line_end);
    return (inside.at[0] == '"' || inside.at[0] == '}') && (line.at[line.size - 1] == '}' || line_end == end);
}

static kl_code open_json_lines(kl_source *source, kl_error *err) {
    (void)err;
    *(json_lines *)source->state = (json_lines){source->settings->known, source->settings->ignore};
    kl_buf_printf(&source->how, "JSON Lines");
    return KL_OK;
}

/* A null is an empty cell, which keeps its place in a list. */
static void add_scalar(kl_row *row, const json_t *value) {
    kl_cell cell = {.column = (uint32_t)row->names.count - 1};
    if (json_is_integer(value)) {
        cell.kind = KL_CELL_INTEGER;
        cell.integer = json_integer_value(value);
    } else if (json_is_real(value)) {
        cell.kind = KL_CELL_REAL;
        cell.real = json_real_value(value);
    } else if (json_is_string(value)) {
        cell.kind = KL_CELL_STRING;
        cell.text.size = json_string_length(value);
        kl_write_bytes(&row->scratch, json_string_value(value), cell.text.size);
    } else {
        cell.kind = KL_CELL_TEXT;
        const char *text = json_is_null(value) ? "" : json_is_true(value) ? "true" : "false";
        kl_write_bytes(&row->scratch, text, cell.text.size = strlen(text));
    }
    kl_row_add(row, cell);
}

static bool is_nested_list(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_array(json_array_get(value, i)) || json_is_object(json_array_get(value, i))) return true;
    return false;
}

static void add_column(row_builder *b, kl_text name, const json_t *value) {
    kl_row *row = b->row;
    if (!kl_row_add_name(row, name)) return;
    kl_write_bytes(&row->nodes, name.at, name.size);
    if (json_is_null(value) || kl_is_unused_column(&b->file->known, b->file->ignore, name)) return;
    if (!json_is_array(value))
        add_scalar(row, value);
    else if (is_nested_list(value))
        kl_row_reject(row, KL_UNREADABLE_COLUMN, kl_excerpt_of(name).text, "a list of lists or of objects",
                      kl_excerpt_of(name).text);
    for (size_t i = 0; !row->lost && i < json_array_size(value); i++)
        add_scalar(row, json_array_get(value, i));
}

/* The first `prefix` bytes of b->name are those of the objects around this one. */
static void add_object(row_builder *b, json_t *object, size_t prefix) {
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        size_t size = prefix + strlen(key);
        if (size >= LONGEST_NAME)
            kl_row_reject(b->row, "a name is longer than the limit of %d bytes", LONGEST_NAME);
        if (b->row->lost) return;
        memcpy(b->name + prefix, key, size - prefix);
        b->name[size] = '.';
        kl_text name = {b->name, size};
        /* An object can be ignored whole, as one whose keys differ in every record must be. */
        if (json_is_object(value) && !kl_is_ignored_column(&b->file->known, b->file->ignore, name))
            add_object(b, value, size + 1);
        else
            add_column(b, name, value);
    }
}

static bool is_label(kl_text name) { return name.size == 5 && !strncasecmp(name.at, "label", 5); }

static void set_pointers(kl_row *row) {
    const char *name = (const char *)kl_buf_extend(&row->nodes, 1),
               *text = (const char *)kl_buf_extend(&row->scratch, KL_BLOCK_PADDING);
    if (!name || !text) kl_row_fail_memory(row);
    if (row->lost) {
        row->cells.count = row->names.count = 0;
        return;
    }
    name = (const char *)row->nodes.data;
    text = (const char *)row->scratch.data;
    for (size_t i = 0; i < row->names.count; name += row->names.at[i++].size) row->names.at[i].at = name;
    /* A key that first appears in a later record is the last column, but is not meant to be the label. */
    for (size_t i = 0; i < row->names.count && !is_label(row->label_name); i++)
        row->label_name = row->names.at[i];
    for (size_t i = 0; i < row->cells.count; i++) {
        kl_cell *cell = &row->cells.at[i];
        if (cell->kind != KL_CELL_TEXT && cell->kind != KL_CELL_STRING) continue;
        cell->text.at = text;
        text += cell->text.size;
    }
}

/* Jansson refuses two things that real files hold. Python writes NaN and Infinity, which become null here.
 * Ids may need all of 64 bits or more, and become strings, which keeps them exact. */
static kl_text respell(kl_text line, kl_buf *out) {
    out->size = 0;
    for (const char *at = line.at, *end = at + line.size, *stop; at < end; at = stop) {
        stop = at + 1;
        if (*at == '"') {
            while (stop < end && *stop != '"') stop += 1 + (*stop == '\\');
            stop = stop < end ? stop + 1 : end;
        } else if (isalnum((uint8_t)*at) || *at == '-') {
            while (stop < end && (isalnum((uint8_t)*stop) || *stop == '.' || *stop == '+' || *stop == '-'))
                stop++;
        }
        kl_text word = {at, (size_t)(stop - at)}, digits = {at + (*at == '-'), word.size - (*at == '-')};
        size_t count = 0;
        while (count < digits.size && isdigit((uint8_t)digits.at[count])) count++;
        uint64_t number;
        bool huge =
            count && count == digits.size && (!kl_number_read_u64(digits, &number) || number > INT64_MAX);
        if (kl_text_is(digits, "NaN") || kl_text_is(digits, "Infinity")) word = kl_text_of("null");
        kl_write_bytes(out, "\"", huge);
        kl_write_bytes(out, word.at, word.size);
        kl_write_bytes(out, "\"", huge);
    }
    return out->failed ? line : (kl_text){(const char *)out->data, out->size};
}

static void parse_line(const kl_source *source, kl_text line, kl_row *row) {
    const size_t flags = JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
    json_error_t error;
    json_t *record = json_loadb(line.at, line.size, flags, &error);
    if (!record) {
        line = respell(line, &row->stack);
        record = json_loadb(line.at, line.size, flags, &error);
    }
    row->scratch.size = row->nodes.size = 0;
    if (json_is_object(record)) {
        row_builder builder;
        builder.file = source->state;
        builder.row = row;
        add_object(&builder, record, 0);
        set_pointers(row);
    } else if (record) {
        kl_row_reject(row, "the line is a JSON array, and a record must be an object");
    } else if (json_error_code(&error) == json_error_out_of_memory || row->stack.failed) {
        kl_row_fail_memory(row);
    } else if (json_error_code(&error) == json_error_invalid_utf8) {
        kl_row_reject(row, KL_NOT_UTF8, kl_excerpt_of(line).text);
    } else {
        kl_row_reject(row, "the line is not a JSON object: %s", kl_excerpt_of(kl_text_of(error.text)).text);
    }
    json_decref(record);
}

static bool parse_json_lines(const kl_source *source, kl_input_block *block, kl_row *row) {
    kl_text line;
    if (!kl_lines_take(block, row, &line)) return false;
    parse_line(source, line, row);
    return true;
}

const kl_format kl_format_jsonl = {.name = "jsonl",
                                   .state_bytes = sizeof(json_lines),
                                   .matches = is_json_lines,
                                   .open = open_json_lines,
                                   .cut = kl_lines_cut_plain,
                                   .parse = parse_json_lines};
