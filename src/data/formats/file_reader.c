#include "data/formats/file_reader.h"

#include <stdlib.h>
#include <strings.h>
#include <zlib.h>

#include "data/formats/added_columns.h"
#include "data/formats/format_list.h"
#include "data/formats/unsupported.h"

enum { HEAD_BYTES = 64 << 10 };
/* How long a prompt reader waits on a pipe: for more lines to find the layout by, and then for more records.
 */
enum { OPENING_PATIENCE_MS = 100, PATIENCE_MS = 2 };

#define DECLARE(joint, name, reader, ...) extern const kl_format reader;
#define ENTRY(joint, name, reader, ...) {name, {.format = &(reader), __VA_ARGS__}},
KL_FORMATS(DECLARE, )

static const struct {
    const char *name;
    kl_read_settings settings;
} formats[] = {KL_FORMATS(ENTRY, )};

kl_code kl_format_by_name(const char *name, kl_read_settings *out, kl_error *err) {
    for (size_t i = 0; i < KL_COUNT(formats); i++) {
        if (strcasecmp(name, formats[i].name) != 0) continue;
        *out = formats[i].settings;
        return KL_OK;
    }
    return kl_fail(err, KL_EINVAL, 0, "--format: '%s' is not one of " KL_FORMAT_NAMES(" and "), name);
}

const kl_format *kl_format_detect(kl_text head, bool binary) {
    for (size_t i = KL_COUNT(formats); i--;) {
        const kl_format *format = formats[i].settings.format;
        if (format->binary == binary && (!format->matches || format->matches(head))) return format;
    }
    return NULL;
}

/* TensorFlow can write a file as one zlib stream. Its two-byte signature is too weak alone, so what it
 * unpacks to must also start as a binary format does. */
static bool is_zlib(kl_text head) {
    char start[KL_MAGIC_BYTES];
    uLongf size = sizeof start;
    if (!head.size || (head.at[0] & 0x8f) != Z_DEFLATED) return false;
    uncompress((Bytef *)start, &size, (const Bytef *)head.at, head.size);
    return size == sizeof start && kl_format_detect((kl_text){start, size}, true);
}

static kl_code decode_text(kl_source *s, kl_text *head, kl_error *err) {
    const char *encoding = s->settings->encoding;
    if (encoding) {
        kl_buf_printf(&s->how, "%s ", encoding);
        if (kl_stream_decode(s->stream, encoding, err) || kl_stream_peek(s->stream, HEAD_BYTES, head, err))
            return err->code;
    } else if (kl_text_starts(*head, "\xff\xfe") || kl_text_starts(*head, "\xfe\xff")) {
        return kl_fail(err, KL_EDATA, 0, "%s is not UTF-8; name its encoding, as in --encoding UTF-16",
                       s->path);
    }
    if (!kl_text_starts(*head, KL_BYTE_ORDER_MARK)) return KL_OK;
    kl_stream_skip(s->stream, 3);
    return kl_stream_peek(s->stream, HEAD_BYTES, head, err);
}

static kl_code find_format(kl_source *s, kl_error *err) {
    kl_text head;
    kl_stream_allow_pauses(s->stream, s->settings->prompt ? OPENING_PATIENCE_MS : 0);
    if (kl_stream_peek(s->stream, HEAD_BYTES, &head, err)) return err->code;
    if (!kl_stream_compression(s->stream) && is_zlib(head) &&
        (kl_stream_inflate(s->stream, err) || kl_stream_peek(s->stream, HEAD_BYTES, &head, err)))
        return err->code;
    if (kl_stream_compression(s->stream)) kl_buf_printf(&s->how, "%s ", kl_stream_compression(s->stream));
    s->format = s->settings->format ? s->settings->format : kl_format_detect(head, true);
    s->empty = !head.size;
    if (s->format && s->format->binary) {
        kl_stream_allow_pauses(s->stream, 0);
        if (s->settings->encoding)
            kl_source_remark(s, "--encoding does not apply to it, as it is not a text file");
        return KL_OK;
    }
    if (decode_text(s, &head, err)) return err->code;
    if (s->format) return KL_OK;
    s->format = kl_format_detect(head, false);
    return s->format->matches ? KL_OK : kl_refuse_unsupported(s->path, head, err);
}

kl_code kl_source_open(const char *path, const char *label_path, const kl_read_settings *settings,
                       kl_source **out, kl_error *err) {
    return kl_source_adopt(path, NULL, label_path, settings, out, err);
}

kl_code kl_source_adopt(const char *path, kl_bucket_reader *reader, const char *label_path,
                        const kl_read_settings *settings, kl_source **out, kl_error *err) {
    *out = NULL;
    kl_source *s = calloc(1, sizeof *s);
    if (!s) {
        kl_bucket_reader_close(reader);
        return kl_fail_memory(err);
    }
    *s = (kl_source){.path = path, .label_path = label_path, .settings = settings, .label = -1};
    kl_code rc = kl_stream_adopt(path, reader, &s->stream, err);
    if (!rc) rc = find_format(s, err);
    if (!rc && !(s->state = calloc(1, KL_MAX(s->format->state_bytes, 1)))) rc = kl_fail_memory(err);
    if (!rc && !s->empty) rc = s->format->open(s, err);
    if (!rc && settings->prompt && !s->format->binary) kl_stream_allow_pauses(s->stream, PATIENCE_MS);
    if (!rc && (s->how.failed || s->remark.failed)) rc = kl_fail_memory(err);
    if (rc)
        kl_source_close(s);
    else
        *out = s;
    return rc;
}

static void stop_reading(kl_source *s) {
    if (s->stream && s->state && s->format->release) s->format->release(s);
    kl_stream_close(s->stream);
    s->stream = NULL;
}

void kl_source_close(kl_source *s) {
    if (!s) return;
    stop_reading(s);
    kl_strings_free(&s->names);
    kl_buf_free(&s->how);
    kl_buf_free(&s->remark);
    kl_added_columns_free(s);
    free(s->state);
    free(s->binding);
    free(s->kept);
    free(s);
}

kl_code kl_source_cut(kl_source *s, kl_input_block *block, kl_error *err) {
    *block = (kl_input_block){.source = s, .bytes = block->bytes, .last = s->empty};
    block->bytes.size = 0;
    if (!s->empty && s->format->cut(s, block, err)) return err->code;
    uint8_t *padding = kl_buf_extend(&block->bytes, KL_BLOCK_PADDING);
    if (!padding) return kl_fail_memory(err);
    memset(padding, '\n', KL_BLOCK_PADDING);
    block->bytes.size -= KL_BLOCK_PADDING;
    if (block->last) stop_reading(s);
    return KL_OK;
}

static void check_utf8(kl_row *row) {
    for (size_t i = 0; i < row->cells.count; i++) {
        const kl_cell *cell = &row->cells.at[i];
        if (cell->kind == KL_CELL_TEXT && !kl_text_is_utf8(cell->text))
            kl_row_reject(row, KL_NOT_UTF8, kl_excerpt_of(cell->text).text);
    }
}

bool kl_block_parse(kl_input_block *block, kl_row *row) {
    const kl_source *source = block->source;
    row->cells.count = row->names.count = 0;
    row->label_name = row->bytes = (kl_text){0};
    row->lost = 0;
    if (block->at >= block->bytes.size) return false;
    if (!block->at && !source->format->binary)
        block->not_utf8 = !kl_text_is_utf8((kl_text){(const char *)block->bytes.data, block->bytes.size});
    if (!source->format->parse(source, block, row)) return false;
    if (block->not_utf8) check_utf8(row);
    if (source->added.count && !row->lost) kl_added_columns_fill(source, row);
    return true;
}
