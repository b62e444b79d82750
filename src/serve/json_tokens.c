#include "serve/json_tokens.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    const char *start, *at, *end;
    kl_json_tokens *out;
    char *strings; /* Where the next string goes. None grows, and its quotes make room for its NUL. */
    kl_error *err;
} json_parser;

static kl_code fail(const json_parser *p, const char *wanted) {
    return kl_fail(p->err, KL_EDATA, 0, "the body is not JSON: byte %td should be %s", p->at - p->start,
                   wanted);
}

static void skip_blanks(json_parser *p) {
    while (p->at < p->end && (*p->at == ' ' || *p->at == '\n' || *p->at == '\r' || *p->at == '\t')) p->at++;
}

static bool take(json_parser *p, char c) {
    bool found = p->at < p->end && *p->at == c;
    p->at += found;
    return found;
}

static bool take_word(json_parser *p, const char *word) {
    bool found = kl_text_starts((kl_text){p->at, (size_t)(p->end - p->at)}, word);
    if (found) p->at += strlen(word);
    return found;
}

static bool take_digits(json_parser *p) {
    const char *first = p->at;
    while (p->at < p->end && *p->at >= '0' && *p->at <= '9') p->at++;
    return p->at > first;
}

static bool take_number(json_parser *p) {
    take(p, '-');
    if ((!take(p, '0') && !take_digits(p)) || (take(p, '.') && !take_digits(p))) return false;
    if (!take(p, 'e') && !take(p, 'E')) return true;
    if (!take(p, '+')) take(p, '-');
    return take_digits(p);
}

/* Returns the four hexadecimal digits' value, or -1. */
static int32_t take_code_unit(json_parser *p) {
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        if (p->at == p->end || !isxdigit((uint8_t)*p->at)) return -1;
        unit = unit * 16 + (*p->at <= '9' ? *p->at - '0' : (*p->at | 0x20) - 'a' + 10);
    }
    return unit;
}

static bool take_escape(json_parser *p) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (size_t i = 0; letters[i]; i++) {
        if (!take(p, letters[i])) continue;
        *p->strings++ = meanings[i];
        return true;
    }
    int32_t c = take(p, 'u') ? take_code_unit(p) : -1;
    if (c >= 0xd800 && c < 0xe000) {
        int32_t low = c < 0xdc00 && take_word(p, "\\u") ? take_code_unit(p) : -1;
        c = low >= 0xdc00 && low < 0xe000 ? 0x10000 + (c - 0xd800) * 0x400 + (low - 0xdc00) : -1;
    }
    if (c >= 0) p->strings += utf8proc_encode_char(c, (uint8_t *)p->strings);
    return c >= 0;
}

/* The opening quote has been taken. */
static kl_code take_string(json_parser *p, kl_text *out) {
    out->at = p->strings;
    while (!take(p, '"')) {
        if (p->at == p->end || (uint8_t)*p->at < ' ') return fail(p, "the rest of a string");
        if (!take(p, '\\'))
            *p->strings++ = *p->at++;
        else if (!take_escape(p))
            return fail(p, "part of a valid escape");
    }
    out->size = (size_t)(p->strings - out->at);
    *p->strings++ = '\0';
    return KL_OK;
}

static kl_code take_scalar(json_parser *p, kl_token *token) {
    const char *first = p->at;
    token->kind = KL_TOKEN_STRING;
    if (take(p, '"')) return take_string(p, &token->text);
    if (take_number(p)) {
        *token = (kl_token){.text = {first, (size_t)(p->at - first)}, .kind = KL_TOKEN_NUMBER};
        return KL_OK;
    }
    p->at = first;
    token->kind = take_word(p, "true")    ? KL_TOKEN_TRUE
                  : take_word(p, "false") ? KL_TOKEN_FALSE
                                          : KL_TOKEN_NULL;
    bool known = p->at > first || take_word(p, "null") || take_word(p, "NaN") || take_word(p, "Infinity") ||
                 take_word(p, "-Infinity");
    return known ? KL_OK : fail(p, "a value");
}

static kl_code take_value(json_parser *p, int depth);

static kl_code take_items(json_parser *p, bool keyed, int depth) {
    char closer = keyed ? '}' : ']';
    if (depth > KL_MAX_JSON_DEPTH)
        return kl_fail(p->err, KL_EDATA, 0, "the JSON is nested more than %d deep", KL_MAX_JSON_DEPTH);
    skip_blanks(p);
    if (take(p, closer)) return KL_OK;
    do {
        skip_blanks(p);
        if (keyed && (p->at == p->end || *p->at != '"')) return fail(p, "a key in quotes");
        if (keyed && take_value(p, depth)) return p->err->code;
        if (keyed && !take(p, ':')) return fail(p, "a colon");
        if (take_value(p, depth)) return p->err->code;
    } while (take(p, ','));
    return take(p, closer) ? KL_OK : fail(p, "a comma or a closing bracket");
}

/* It takes the blanks around the value too. */
static kl_code take_value(json_parser *p, int depth) {
    size_t index = p->out->list.count;
    kl_token token = {.kind = KL_TOKEN_ARRAY};
    if (index == KL_MAX_JSON_TOKENS)
        return kl_fail(p->err, KL_EDATA, 0, "the JSON has more than the limit of %d keys and values",
                       KL_MAX_JSON_TOKENS);
    if (!kl_list_push(&p->out->list, token)) return kl_fail_memory(p->err);
    skip_blanks(p);
    bool keyed = take(p, '{');
    if (keyed) token.kind = KL_TOKEN_OBJECT;
    if (keyed || take(p, '[') ? take_items(p, keyed, depth + 1) : take_scalar(p, &token)) return p->err->code;
    skip_blanks(p);
    token.extent = (uint32_t)(p->out->list.count - index);
    p->out->list.at[index] = token;
    return KL_OK;
}

kl_code kl_json_tokens_parse(kl_text json, kl_json_tokens *out, kl_error *err) {
    *out = (kl_json_tokens){.strings = malloc(json.size + 1)};
    if (!out->strings) return kl_fail_memory(err);
    if (!kl_text_is_utf8(json)) return kl_fail(err, KL_EDATA, 0, "the body is not JSON: it is not UTF-8");
    json_parser p = {json.at, json.at, json.at + json.size, out, out->strings, err};
    if (take_value(&p, 0)) return err->code;
    return p.at == p.end ? KL_OK : fail(&p, "its end");
}

void kl_json_tokens_free(kl_json_tokens *tokens) {
    free(tokens->list.at);
    free(tokens->strings);
}

const kl_token *kl_token_get(const kl_token *object, const char *key) {
    if (!kl_token_is(object, KL_TOKEN_OBJECT)) return NULL;
    for (const kl_token *name = object + 1; name < object + object->extent; name += 1 + name[1].extent)
        if (kl_text_is(name->text, key)) return name + 1;
    return NULL;
}

const kl_token *kl_token_next(const kl_token *array, const kl_token *item) {
    if (!kl_token_is(array, KL_TOKEN_ARRAY)) return NULL;
    item = item ? item + item->extent : array + 1;
    return item < array + array->extent ? item : NULL;
}

const char *kl_token_string(const kl_token *token) {
    return kl_token_is(token, KL_TOKEN_STRING) && strlen(token->text.at) == token->text.size ? token->text.at
                                                                                             : "";
}
