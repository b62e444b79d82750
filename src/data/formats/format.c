#include "data/formats/format.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEAD_BYTES = 64 << 10 };

/* Without a byte-order mark, UTF-16 shows by the zero beside each of its first letters. */
static bool is_bare_utf16(kl_text head, size_t zero_at) {
    size_t units = KL_MIN(head.size / 2, 32);
    for (size_t i = 0; i < units; i++) {
        char letter = head.at[2 * i + 1 - zero_at];
        if (head.at[2 * i + zero_at] || ((uint8_t)letter < ' ' && !(letter && strchr("\t\n\r", letter))))
            return false;
    }
    return units >= 2;
}

static kl_code decode_text(kl_source *s, kl_text *head, kl_error *err) {
    bool utf32 = head->size >= 4 && !memcmp(head->at, "\xff\xfe\0\0", 4);
    bool little = (kl_text_starts(*head, "\xff\xfe") && !utf32) || is_bare_utf16(*head, 1);
    bool big = kl_text_starts(*head, "\xfe\xff") || is_bare_utf16(*head, 0);
    if (little || big) {
        kl_stream_decode_utf16(s->stream, big);
        kl_buf_printf(&s->how, "UTF-16 ");
        if (kl_stream_peek(s->stream, HEAD_BYTES, head, err)) return err->code;
    }
    if (!kl_text_starts(*head, "\xef\xbb\xbf")) return KL_OK;
    kl_stream_skip(s->stream, 3);
    return kl_stream_peek(s->stream, HEAD_BYTES, head, err);
}

static kl_code find_format(kl_source *s, kl_error *err) {
    kl_text head;
    if (kl_stream_peek(s->stream, HEAD_BYTES, &head, err)) return err->code;
    if (kl_stream_compression(s->stream)) kl_buf_printf(&s->how, "%s ", kl_stream_compression(s->stream));
    s->format = s->settings->format;
    if (!s->format) {
        if (kl_recordio_matches(head))
            s->format = &kl_format_recordio;
        else if (kl_tfrecord_matches(head))
            s->format = &kl_format_tfrecord;
        else if (kl_idx_matches(head))
            s->format = &kl_format_idx;
    }
    s->empty = !head.size;
    if (s->format && s->format->binary) return KL_OK;
    if (decode_text(s, &head, err)) return err->code;
    if (s->format) return KL_OK;
    s->format = kl_libsvm_matches(head) ? &kl_format_libsvm : &kl_format_table;
    return kl_refuse_foreign(s->path, head, err);
}

kl_code kl_source_open(const char *path, const char *label_path, const kl_read_settings *settings,
                       kl_source **out, kl_error *err) {
    *out = NULL;
    kl_source *s = calloc(1, sizeof *s);
    if (!s) return kl_fail_memory(err);
    *s = (kl_source){.path = path, .label_path = label_path, .settings = settings, .label = -1};
    kl_code rc = kl_stream_open(path, &s->stream, err);
    if (!rc) rc = find_format(s, err);
    if (!rc && !s->empty) rc = s->format->open(s, err);
    if (!rc && (s->how.failed || s->remark.failed)) rc = kl_fail_memory(err);
    if (rc)
        kl_source_close(s);
    else
        *out = s;
    return rc;
}

static void stop_reading(kl_source *s) {
    kl_stream_close(s->stream);
    kl_stream_close(s->label_stream);
    s->stream = s->label_stream = NULL;
    kl_buf_free(&s->chunk.bytes);
}

void kl_source_close(kl_source *s) {
    if (!s) return;
    stop_reading(s);
    kl_strings_free(&s->names);
    kl_buf_free(&s->how);
    kl_buf_free(&s->remark);
    free(s->binding);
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

bool kl_block_parse(kl_input_block *block, kl_row *row) {
    row->cells.count = row->names.count = 0;
    row->label_name = row->bytes = (kl_text){0};
    row->lost = 0;
    return block->at < block->bytes.size && block->source->format->parse(block->source, block, row);
}

bool kl_row_reject(kl_row *row, const char *fmt, ...) {
    if (row->lost) return false;
    va_list args;
    va_start(args, fmt);
    vsnprintf(row->problem, sizeof row->problem, fmt, args);
    va_end(args);
    row->lost = 1;
    return false;
}

bool kl_row_grow(kl_row *row) {
    if (row->cells.count == KL_MAX_CELLS)
        return kl_row_reject(row, "the record has more than the limit of %d values", KL_MAX_CELLS);
    if (kl_list_reserve(&row->cells, row->cells.count + 1)) return true;
    row->failed = true;
    return kl_row_reject(row, "out of memory");
}

bool kl_row_add_name(kl_row *row, kl_text name) {
    if (row->names.count == KL_MAX_COLUMNS)
        return kl_row_reject(row, "the record has more than the limit of %d columns", KL_MAX_COLUMNS);
    if (kl_list_push(&row->names, name)) return true;
    row->failed = true;
    return kl_row_reject(row, "out of memory");
}

void kl_row_free(kl_row *row) {
    free(row->cells.at);
    free(row->names.at);
    kl_buf_free(&row->scratch);
    kl_buf_free(&row->nodes);
    kl_buf_free(&row->stack);
    *row = (kl_row){0};
}
