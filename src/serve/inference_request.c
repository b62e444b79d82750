#include "serve/inference_request.h"

#include <stdio.h>
#include <stdlib.h>

#include "data/formats/parse_number.h"

enum { LONGEST_INTEGER = 20 };

typedef enum { BOOLEAN, SIGNED, UNSIGNED, REAL, BYTES } family;

typedef struct {
    const char *name;
    family family;
    size_t size_bytes; /* That of a binary value, or of the length before a string. */
} datatype;

static const datatype datatypes[] = {
    {"BYTES", BYTES, 4},     {"FP64", REAL, 8},       {"FP32", REAL, 4},      {"INT64", SIGNED, 8},
    {"INT32", SIGNED, 4},    {"INT16", SIGNED, 2},    {"INT8", SIGNED, 1},    {"UINT64", UNSIGNED, 8},
    {"UINT32", UNSIGNED, 4}, {"UINT16", UNSIGNED, 2}, {"UINT8", UNSIGNED, 1}, {"BOOL", BOOLEAN, 1},
};

/* An input tensor while it is read. Booleans become text, as in files, and so do numbers that may not fit an
 * int64_t. */
typedef struct {
    const datatype *type;
    size_t width, count, filled;
    union {
        double *reals;
        int64_t *integers;
        uint64_t *text_ends;
    };
    bool *missing;
    kl_buf text;
} tensor;

static bool is_text(const datatype *type) {
    return type->family == BYTES || type->family == BOOLEAN ||
           (type->family == UNSIGNED && type->size_bytes == 8);
}

static void add_text(tensor *t, const char *text, size_t size) {
    kl_write_bytes(&t->text, text, size);
    t->text_ends[t->filled] = t->text.size;
}

static void add_truth(tensor *t, bool truth) { add_text(t, truth ? "true" : "false", truth ? 4 : 5); }

static void add_integer(tensor *t, uint64_t bits) {
    char digits[LONGEST_INTEGER + 1];
    if (is_text(t->type))
        add_text(t, digits, (size_t)snprintf(digits, sizeof digits, "%llu", (unsigned long long)bits));
    else
        t->integers[t->filled] = (int64_t)bits;
}

static bool read_count(const kl_token *token, uint64_t *out) {
    return kl_token_is(token, KL_TOKEN_NUMBER) && kl_number_read_u64(token->text, out);
}

static bool add_json_integer(tensor *t, kl_text digits) {
    bool is_signed = t->type->family == SIGNED, negative = is_signed && *digits.at == '-';
    uint64_t size;
    if (!kl_number_read_u64((kl_text){digits.at + negative, digits.size - negative}, &size) ||
        (is_signed && size > (uint64_t)INT64_MAX + negative))
        return false;
    add_integer(t, negative ? -size : size);
    return true;
}

/* Returns false if the value is not of the tensor's type. */
static bool add_json_value(tensor *t, const kl_token *value) {
    family kind = t->type->family;
    if (value->kind == KL_TOKEN_NULL) {
        t->missing[t->filled] = true;
        if (is_text(t->type)) add_text(t, "", 0);
    } else if (value->kind == KL_TOKEN_NUMBER && kind == REAL) {
        return kl_number_read(value->text, KL_MARK_POINT, &t->reals[t->filled]) == KL_NUMBER;
    } else if (value->kind == KL_TOKEN_NUMBER && (kind == SIGNED || kind == UNSIGNED)) {
        return add_json_integer(t, value->text);
    } else if ((value->kind == KL_TOKEN_TRUE || value->kind == KL_TOKEN_FALSE) && kind == BOOLEAN) {
        add_truth(t, value->kind == KL_TOKEN_TRUE);
    } else if (value->kind == KL_TOKEN_STRING && kind == BYTES) {
        add_text(t, value->text.at, value->text.size);
    } else {
        return false;
    }
    return true;
}

static kl_code add_json_values(tensor *t, const kl_token *item, kl_error *err) {
    for (const kl_token *value = item; value < item + item->extent; value++) {
        if (value->kind == KL_TOKEN_ARRAY) continue;
        if (t->filled == t->count) return kl_fail(err, KL_EDATA, 0, "it has more values than its shape");
        if (!add_json_value(t, value))
            return kl_fail(err, KL_EDATA, 0, "value %zu is not %s", t->filled, t->type->name);
        t->filled++;
    }
    return KL_OK;
}

/* The protocol allows both flat and nested data. Nested rows of unequal length would pass their values on to
 * their neighbours. */
static kl_code read_json_data(tensor *t, const kl_token *data, kl_error *err) {
    const kl_token *first = kl_token_next(data, NULL);
    size_t row = 0;
    for (const kl_token *item = first; item; item = kl_token_next(data, item), row++) {
        size_t before = t->filled;
        bool nested = first->kind == KL_TOKEN_ARRAY;
        if (nested != (item->kind == KL_TOKEN_ARRAY))
            return kl_fail(err, KL_EDATA, 0, "its data must be flat, or an array for each row");
        if (add_json_values(t, item, err)) return err->code;
        size_t count = t->filled - before;
        if (nested && count != t->width)
            return kl_fail(err, KL_EDATA, 0, "row %zu has %zu value%s, and its shape gives each row %zu", row,
                           count, count == 1 ? "" : "s", t->width);
    }
    return KL_OK;
}

static kl_code read_binary_data(tensor *t, kl_reader data, kl_error *err) {
    size_t size = t->type->size_bytes, unused_bits = 64 - 8 * size;
    for (const uint8_t *bytes; t->filled < t->count && (bytes = kl_read_bytes(&data, size)); t->filled++) {
        uint64_t bits = 0;
        float narrow;
        memcpy(&bits, bytes, size);
        switch (t->type->family) {
        case BOOLEAN: add_truth(t, bits); break;
        case SIGNED: add_integer(t, (uint64_t)((int64_t)(bits << unused_bits) >> unused_bits)); break;
        case UNSIGNED: add_integer(t, bits); break;
        case REAL:
            memcpy(size == sizeof narrow ? (void *)&narrow : &t->reals[t->filled], bytes, size);
            if (size == sizeof narrow) t->reals[t->filled] = narrow;
            break;
        case BYTES:
            if ((bytes = kl_read_bytes(&data, bits))) add_text(t, (const char *)bytes, bits);
        }
    }
    if (data.failed || data.left)
        return kl_fail(err, KL_EDATA, 0, "its binary_data_size does not fit its shape");
    return KL_OK;
}

/* The first dimension counts the rows. */
static kl_code read_shape(const kl_token *shape, size_t *rows, size_t *width, kl_error *err) {
    const kl_token *first = kl_token_next(shape, NULL);
    if (!first) return kl_fail(err, KL_EDATA, 0, "it needs a shape, such as [1]");
    *width = 1;
    for (const kl_token *item = first; item; item = kl_token_next(shape, item)) {
        uint64_t length;
        if (!read_count(item, &length))
            return kl_fail(err, KL_EDATA, 0, "its shape must be whole numbers of 0 or more");
        if (item == first)
            *rows = length;
        else
            *width = KL_MIN(*width * KL_MIN(length, KL_MAX_REQUEST_VALUES + 1), KL_MAX_REQUEST_VALUES + 1);
    }
    if (*rows <= KL_MAX_REQUEST_ROWS) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "it has more than the limit of %d rows", KL_MAX_REQUEST_ROWS);
}

static const datatype *find_datatype(const char *name) {
    for (size_t i = 0; i < KL_COUNT(datatypes); i++)
        if (!strcmp(name, datatypes[i].name)) return &datatypes[i];
    return NULL;
}

/* Hands the memory to the request, and returns it. Returns NULL if memory has run out. */
static void *own(kl_inference_request *request, void *memory) {
    if (memory && kl_list_push(&request->memory, memory)) return memory;
    free(memory);
    return NULL;
}

static kl_code read_data(tensor *t, const kl_token *input, kl_reader *binary, kl_error *err) {
    const kl_token *data = kl_token_get(input, "data"),
                   *size = kl_token_get(kl_token_get(input, "parameters"), "binary_data_size");
    uint64_t bytes = 0;
    if (size ? data || !read_count(size, &bytes) : !kl_token_is(data, KL_TOKEN_ARRAY))
        return kl_fail(err, KL_EDATA, 0, "it needs either an array \"data\", or a binary_data_size");
    const uint8_t *start = kl_read_bytes(binary, bytes);
    if (binary->failed) return kl_fail(err, KL_EDATA, 0, "its binary data runs past the end of the body");
    if (size ? read_binary_data(t, (kl_reader){.at = start, .left = bytes}, err)
             : read_json_data(t, data, err))
        return err->code;
    return t->filled == t->count ? KL_OK : kl_fail(err, KL_EDATA, 0, "it has fewer values than its shape");
}

/* `room` is the number of values that the request may still have. Each row of a column takes at least one. */
static kl_code read_input(kl_inference_request *request, const kl_token *input, kl_reader *binary,
                          size_t *room, kl_values *out, kl_error *err) {
    size_t rows = 0, width;
    const kl_token *shape = kl_token_get(input, "shape");
    tensor t = {.type = find_datatype(kl_token_string(kl_token_get(input, "datatype")))};
    if (!t.type)
        return kl_fail(err, KL_EDATA, 0,
                       "its datatype must be BYTES, FP64, FP32, BOOL, or one of the integers");
    if (read_shape(shape, &rows, &width, err)) return err->code;
    if (request->columns.count && rows != request->rows)
        return kl_fail(err, KL_EDATA, 0, "it has %zu rows, and the first input has %zu", rows, request->rows);
    if (rows * KL_MAX(width, 1) > *room)
        return kl_fail(err, KL_EDATA, 0, "the request has more than the limit of %d values",
                       KL_MAX_REQUEST_VALUES);
    *room -= rows * KL_MAX(width, 1);
    request->rows = rows;
    t.width = width;
    t.count = rows * width;
    size_t ends = width == 1 ? 0 : rows;
    uint64_t *memory = own(request, calloc(t.count + ends + t.count / 8 + 1, sizeof *memory));
    if (!memory) return kl_fail_memory(err);
    t.text_ends = memory;
    t.missing = (bool *)(memory + t.count + ends);
    for (size_t r = 0; r < ends; r++) memory[t.count + r] = (r + 1) * width;
    kl_code rc = read_data(&t, input, binary, err);
    if ((t.text.data && !own(request, t.text.data)) || t.text.failed) return kl_fail_memory(err);
    out->missing = t.missing;
    out->row_ends = ends ? memory + t.count : NULL;
    if (is_text(t.type))
        out->text = t.text.data ? (const char *)t.text.data : "", out->text_ends = t.text_ends;
    else if (t.type->family == REAL)
        out->reals = t.reals, out->was_float32 = t.type->size_bytes == sizeof(float);
    else
        out->integers = t.integers;
    return rc;
}

kl_code kl_inference_request_parse(kl_text body, size_t json_bytes, kl_inference_request *out,
                                   kl_error *err) {
    *out = (kl_inference_request){0};
    if (!body.size) return kl_fail(err, KL_EDATA, 0, "the request has no body");
    if (json_bytes > body.size)
        return kl_fail(err, KL_EDATA, 0,
                       "Inference-Header-Content-Length must be a number within the body's length");
    if (kl_json_tokens_parse((kl_text){body.at, json_bytes}, &out->json, err)) return err->code;
    const kl_token *inputs = kl_token_get(out->json.list.at, "inputs"), *input = kl_token_next(inputs, NULL);
    if (!input) return kl_fail(err, KL_EDATA, 0, "the request needs \"inputs\", a tensor for each column");
    kl_reader binary = {.at = (const uint8_t *)body.at + json_bytes, .left = body.size - json_bytes};
    size_t room = KL_MAX_REQUEST_VALUES;
    for (; input; input = kl_token_next(inputs, input)) {
        kl_values column = {.name = kl_token_string(kl_token_get(input, "name"))};
        if (!*column.name) return kl_fail(err, KL_EDATA, 0, "input %zu needs a name", out->columns.count);
        if (read_input(out, input, &binary, &room, &column, err))
            return kl_wrap(err, "input '%s'", kl_excerpt_of(kl_text_of(column.name)).text);
        if (!kl_list_push(&out->columns, column)) return kl_fail_memory(err);
    }
    return binary.left
               ? kl_fail(err, KL_EDATA, 0, "the body has %zu bytes that belong to no input", binary.left)
               : KL_OK;
}

void kl_inference_request_free(kl_inference_request *request) {
    for (size_t i = 0; i < request->memory.count; i++) free(request->memory.at[i]);
    free(request->memory.at);
    free(request->columns.at);
    kl_json_tokens_free(&request->json);
}
