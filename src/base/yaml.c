#include "base/yaml.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/fs.h"
#include "base/util.h"
#include "kilter/path.h"

/* Whether `text` is one of `words`, which each have a space on both sides. */
static bool is_among(const char *text, const char *words) {
    char word[16];
    return !strchr(text, ' ') && snprintf(word, sizeof word, " %s ", text) < (int)sizeof word &&
           strstr(words, word);
}

/* Returns NULL if the text is no number that JSON can hold. */
static json_t *number_of(const char *text) {
    char digits[64], *end;
    size_t n = 0;
    if (strlen(text) >= sizeof digits || !strchr("+-.0123456789", *text)) return NULL;
    for (; *text; text++)
        if (*text != '_') digits[n++] = *text;
    digits[n] = '\0';
    if (!strncmp(digits, "0o", 2)) digits[1] = '0';
    errno = 0;
    long long integer = strtoll(digits, &end, 0);
    if (end != digits && !*end && !errno) return json_integer(integer);
    if (digits[strspn(digits, "+-.0123456789eE")]) return NULL;
    double real = strtod(digits, &end);
    return end != digits && !*end && isfinite(real) ? json_real(real) : NULL;
}

/* Returns what a scalar without quotes means, or NULL if it is plain text. */
static json_t *meaning_of(const char *text) {
    if (!*text || is_among(text, " ~ null Null NULL ")) return json_null();
    if (is_among(text, " true True TRUE yes Yes YES on On ON ")) return json_true();
    if (is_among(text, " false False FALSE no No NO off Off OFF ")) return json_false();
    return number_of(text);
}

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event; /* The next event to be used. */
    kl_span text;
    const char *name;
    json_t *anchors;
    size_t values, scalar_bytes;
    kl_error *err;
} reader;

static kl_code refuse(const reader *r, const char *problem) {
    return kl_fail(r->err, KL_EINVAL, 0, "%s:%zu: %s", r->name, r->event.start_mark.line + 1, problem);
}

/* Gives a hint for the faults of pasted text, which cannot be seen or which libyaml does not name. */
static const char *hint_for(const reader *r, size_t line) {
    const char *at = (const char *)r->text.data, *end = at + r->text.size;
    for (size_t i = 0; at < end && i <= line; i++) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        size_t length = (size_t)((newline ? newline : end) - at);
        if (i == line && length >= 3 && !memcmp(at, "```", 3)) return "; remove the ``` lines";
        if (i == line && memchr(at, '\t', length)) return "; indent with spaces, not tabs";
        if (i + 1 >= line && memmem(at, length, "\xc2\xa0", 2))
            return "; replace the no-break space in this line or the one before";
        at += length + (newline != NULL);
    }
    return "";
}

static kl_code next(reader *r) {
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event)) return KL_OK;
    const yaml_parser_t *p = &r->parser;
    if (p->error == YAML_MEMORY_ERROR) return kl_fail_memory(r->err);
    size_t line = p->problem_mark.line;
    if (p->error == YAML_READER_ERROR) /* This kind of error has only an offset, and no line. */
        for (size_t i = line = 0; i < KL_MIN(p->problem_offset, r->text.size); i++)
            line += r->text.data[i] == '\n';
    return kl_fail(r->err, KL_EINVAL, 0, "%s:%zu: this is not YAML: %s%s%s%s", r->name, line + 1, p->problem,
                   p->context ? " " : "", p->context ? p->context : "", hint_for(r, line));
}

static kl_code admit(reader *r, size_t depth, size_t scalar_bytes) {
    r->scalar_bytes += scalar_bytes;
    if (depth <= KL_YAML_MAX_DEPTH && ++r->values <= KL_YAML_MAX_VALUES &&
        r->scalar_bytes <= KL_YAML_MAX_BYTES)
        return KL_OK;
    char problem[160];
    snprintf(problem, sizeof problem,
             "over the limit of %d levels of nesting, %d values or %d MiB, with aliases expanded",
             KL_YAML_MAX_DEPTH, KL_YAML_MAX_VALUES, KL_YAML_MAX_BYTES >> 20);
    return refuse(r, problem);
}

static kl_code admit_copy(reader *r, json_t *value, size_t depth) {
    const char *key;
    json_t *inner;
    if (admit(r, depth, json_string_length(value))) return r->err->code;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (admit_copy(r, json_array_get(value, i), depth + 1)) return r->err->code;
    json_object_foreach(value, key, inner) {
        if (admit(r, depth, strlen(key)) || admit_copy(r, inner, depth + 1)) return r->err->code;
    }
    return KL_OK;
}

/* These leave in *out what the caller must release, also when they fail, and stop at their last event. */
static kl_code read_value(reader *r, size_t depth, json_t **out);

static kl_code read_alias(reader *r, size_t depth, json_t **out) {
    json_t *value = json_object_get(r->anchors, (const char *)r->event.data.alias.anchor);
    if (!value) return refuse(r, "this alias names no anchor that is complete before it");
    if (admit_copy(r, value, depth)) return r->err->code;
    *out = json_deep_copy(value);
    return KL_OK;
}

static kl_code check_scalar(reader *r, size_t depth) {
    size_t length = r->event.data.scalar.length;
    if (strlen((const char *)r->event.data.scalar.value) != length) return refuse(r, "text holds a NUL");
    return admit(r, depth, length);
}

static kl_code read_scalar(reader *r, size_t depth, json_t **out) {
    const char *text = (const char *)r->event.data.scalar.value;
    const char *tag = (const char *)r->event.data.scalar.tag;
    if (check_scalar(r, depth)) return r->err->code;
    if (tag && strcmp(tag, YAML_STR_TAG) != 0) return refuse(r, "a tag other than !!str: remove it");
    if (!tag && r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE) *out = meaning_of(text);
    if (!*out) *out = json_string(text);
    return KL_OK;
}

static kl_code read_sequence(reader *r, size_t depth, json_t **out) {
    *out = json_array();
    if (admit(r, depth, 0)) return r->err->code;
    while (!next(r)) {
        if (r->event.type == YAML_SEQUENCE_END_EVENT) return KL_OK;
        json_t *item = NULL;
        kl_code rc = read_value(r, depth + 1, &item);
        if (json_array_append_new(*out, item) && !rc) rc = kl_fail_memory(r->err);
        if (rc) return rc;
    }
    return r->err->code;
}

/* The value of a << without quotes goes to `merges`. */
static kl_code read_pair(reader *r, size_t depth, json_t *mapping, json_t *merges) {
    if (r->event.type != YAML_SCALAR_EVENT) return refuse(r, "a key must be text");
    if (check_scalar(r, depth)) return r->err->code;
    const char *text = (const char *)r->event.data.scalar.value;
    if (!strcmp(text, "<<") && r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE) mapping = merges;
    if (json_object_get(mapping, text))
        return kl_fail(r->err, KL_EINVAL, 0, "%s:%zu: the key '%.80s' appears twice", r->name,
                       r->event.start_mark.line + 1, text);
    char *key = strdup(text);
    json_t *value = NULL;
    kl_code rc = next(r);
    if (!rc) rc = read_value(r, depth + 1, &value);
    if (json_object_set_new(mapping, key, value) && !rc) rc = kl_fail_memory(r->err);
    free(key);
    return rc;
}

/* The mapping's own keys win, and then those of the earlier sources. */
static kl_code merge(reader *r, json_t *mapping, json_t *sources) {
    if (!sources) return KL_OK;
    bool merged = json_is_array(sources) || !json_object_update_missing(mapping, sources);
    for (size_t i = 0; merged && i < json_array_size(sources); i++)
        merged = !json_object_update_missing(mapping, json_array_get(sources, i));
    return merged ? KL_OK : refuse(r, "in the mapping that ends here, << must name mappings");
}

static kl_code read_mapping(reader *r, size_t depth, json_t **out) {
    *out = json_object();
    json_t *merges = json_object();
    kl_code rc = admit(r, depth, 0);
    while (!rc && !(rc = next(r)) && r->event.type != YAML_MAPPING_END_EVENT)
        rc = read_pair(r, depth, *out, merges);
    if (!rc) rc = merge(r, *out, json_object_get(merges, "<<"));
    json_decref(merges);
    return rc;
}

static json_t *anchor_of(const yaml_event_t *event) {
    switch (event->type) {
    case YAML_SCALAR_EVENT: return json_string((const char *)event->data.scalar.anchor);
    case YAML_SEQUENCE_START_EVENT: return json_string((const char *)event->data.sequence_start.anchor);
    case YAML_MAPPING_START_EVENT: return json_string((const char *)event->data.mapping_start.anchor);
    default: return NULL;
    }
}

static kl_code read_value(reader *r, size_t depth, json_t **out) {
    json_t *anchor = anchor_of(&r->event);
    kl_code rc;
    switch (r->event.type) {
    case YAML_ALIAS_EVENT: rc = read_alias(r, depth, out); break;
    case YAML_SCALAR_EVENT: rc = read_scalar(r, depth, out); break;
    case YAML_SEQUENCE_START_EVENT: rc = read_sequence(r, depth, out); break;
    default: rc = read_mapping(r, depth, out);
    }
    if (!rc && (!*out || (anchor && json_object_set(r->anchors, json_string_value(anchor), *out))))
        rc = kl_fail_memory(r->err);
    json_decref(anchor);
    return rc;
}

static kl_code read_documents(reader *r, json_t *documents) {
    while (!next(r)) {
        if (r->event.type == YAML_STREAM_END_EVENT) return KL_OK;
        if (r->event.type != YAML_DOCUMENT_START_EVENT) continue;
        json_t *document = NULL;
        json_object_clear(r->anchors);
        kl_code rc = next(r);
        if (!rc) rc = read_value(r, 1, &document);
        if (!rc && !json_is_null(document) && json_array_append(documents, document))
            rc = kl_fail_memory(r->err);
        json_decref(document);
        if (rc) return rc;
    }
    return r->err->code;
}

/* libyaml refuses some JSON, such as a character that is escaped as a surrogate pair. */
static kl_code retry_as_json(reader *r, json_t *documents) {
    json_t *document = json_loadb((const char *)r->text.data, r->text.size, JSON_REJECT_DUPLICATES, NULL);
    if (!document) return r->err->code;
    r->values = r->scalar_bytes = 0;
    kl_code rc = admit_copy(r, document, 1);
    if (!rc && json_array_append(documents, document)) rc = kl_fail_memory(r->err);
    json_decref(document);
    return rc;
}

kl_code kl_yaml_parse(kl_span text, const char *name, json_t **documents, kl_error *err) {
    *documents = NULL;
    if (text.size > KL_YAML_MAX_BYTES)
        return kl_fail(err, KL_EINVAL, 0, "%s is over the limit of %d MiB", name, KL_YAML_MAX_BYTES >> 20);
    reader r = {.text = text, .name = name, .err = err};
    if (!yaml_parser_initialize(&r.parser)) return kl_fail_memory(err);
    yaml_parser_set_input_string(&r.parser, text.size ? text.data : (const uint8_t *)"", text.size);
    r.anchors = json_object();
    json_t *found = json_array();
    kl_code rc = read_documents(&r, found);
    if (rc && r.parser.error && !json_array_size(found)) rc = retry_as_json(&r, found);
    if (!rc) *documents = json_incref(found);
    json_decref(found);
    json_decref(r.anchors);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return rc;
}

kl_code kl_yaml_read(const char *path, json_t **documents, kl_error *err) {
    *documents = NULL;
    if (kl_path_check(path, err)) return err->code;
    bool piped = !strcmp(path, "-");
    FILE *file = piped ? stdin : fopen(path, "re");
    if (!file) return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "open %s", path);
    kl_buf text = {0};
    kl_fs_read_stream(file, KL_YAML_MAX_BYTES, &text);
    kl_code rc = text.failed ? kl_fail_memory(err) : KL_OK;
    if (ferror(file)) rc = kl_fail(err, KL_EIO, errno, "read %s", path);
    if (!rc) rc = kl_yaml_parse(kl_span_of(&text), piped ? "standard input" : path, documents, err);
    kl_buf_free(&text);
    if (!piped) fclose(file);
    return rc;
}

static bool emit_scalar(yaml_emitter_t *emitter, const char *text, yaml_scalar_style_t style) {
    yaml_event_t event;
    return text &&
           yaml_scalar_event_initialize(&event, NULL, NULL, (yaml_char_t *)text, -1, true, true, style) &&
           yaml_emitter_emit(emitter, &event);
}

/* Quotes whatever some reader might take for a number, a date, a boolean or a merge. */
static bool emit_text(yaml_emitter_t *emitter, const char *text) {
    /* NEL is the one control character that libyaml writes raw in the other styles. */
    if (strstr(text, "\xc2\x85")) return emit_scalar(emitter, text, YAML_DOUBLE_QUOTED_SCALAR_STYLE);
    if (strchr(text, '\n')) return emit_scalar(emitter, text, YAML_LITERAL_SCALAR_STYLE);
    const char *unsigned_text = text + (*text == '+' || *text == '-');
    bool doubtful = strchr(".0123456789", *unsigned_text) || is_among(text, " y Y n N << = ");
    json_t *meaning = meaning_of(text);
    doubtful |= meaning != NULL;
    json_decref(meaning);
    return emit_scalar(emitter, text, doubtful ? YAML_DOUBLE_QUOTED_SCALAR_STYLE : YAML_ANY_SCALAR_STYLE);
}

static bool emit_value(yaml_emitter_t *emitter, const json_t *value) {
    yaml_event_t event;
    bool ok;
    if (json_is_string(value)) return emit_text(emitter, json_string_value(value));
    if (json_is_array(value)) {
        ok = yaml_sequence_start_event_initialize(&event, NULL, NULL, true, YAML_BLOCK_SEQUENCE_STYLE) &&
             yaml_emitter_emit(emitter, &event);
        for (size_t i = 0; ok && i < json_array_size(value); i++)
            ok = emit_value(emitter, json_array_get(value, i));
        return ok && yaml_sequence_end_event_initialize(&event) && yaml_emitter_emit(emitter, &event);
    }
    if (json_is_object(value)) {
        const char *key;
        json_t *inner;
        ok = yaml_mapping_start_event_initialize(&event, NULL, NULL, true, YAML_BLOCK_MAPPING_STYLE) &&
             yaml_emitter_emit(emitter, &event);
        json_object_foreach((json_t *)value, key, inner) {
            ok = ok && emit_text(emitter, key) && emit_value(emitter, inner);
        }
        return ok && yaml_mapping_end_event_initialize(&event) && yaml_emitter_emit(emitter, &event);
    }
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    ok = emit_scalar(emitter, text, YAML_PLAIN_SCALAR_STYLE);
    free(text);
    return ok;
}

static int append(void *out, unsigned char *bytes, size_t n) {
    kl_write_bytes(out, bytes, n);
    return !((kl_buf *)out)->failed;
}

kl_code kl_yaml_write(const json_t *document, kl_buf *out, kl_error *err) {
    yaml_emitter_t emitter;
    yaml_event_t event;
    if (!yaml_emitter_initialize(&emitter)) return kl_fail_memory(err);
    yaml_emitter_set_output(&emitter, append, out);
    yaml_emitter_set_unicode(&emitter, true);
    yaml_emitter_set_width(&emitter, -1);
    bool ok = yaml_stream_start_event_initialize(&event, YAML_UTF8_ENCODING) &&
              yaml_emitter_emit(&emitter, &event) &&
              yaml_document_start_event_initialize(&event, NULL, NULL, NULL, false) &&
              yaml_emitter_emit(&emitter, &event) && emit_value(&emitter, document) &&
              yaml_document_end_event_initialize(&event, true) && yaml_emitter_emit(&emitter, &event);
    yaml_emitter_delete(&emitter);
    kl_buf_printf(out, "%s", "");
    return ok && !out->failed ? KL_OK : kl_fail_memory(err);
}
