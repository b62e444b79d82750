/* idx.c: MNIST's format: two zeros, a type, a rank, big-endian sizes, then the values. Labels are a second
 * file. A frame holds an image and then its label. */
#include "data/formats/binary_records.h"

enum { IMAGE, LABEL };
enum { UNSIGNED_BYTE = 0x08, FLOAT = 0x0d, DOUBLE = 0x0e };

/* 0 for no type. */
static size_t size_of(uint8_t type) {
    static const uint8_t sizes[] = {1, 1, 0, 2, 4, 4, 8};
    return type >= UNSIGNED_BYTE && type <= DOUBLE ? sizes[type - UNSIGNED_BYTE] : 0;
}

bool kl_idx_matches(kl_text head) {
    return head.size >= 4 && !head.at[0] && !head.at[1] && size_of((uint8_t)head.at[2]) && head.at[3] >= 1 &&
           head.at[3] <= 8;
}

typedef struct {
    uint8_t type;
    uint64_t count, width;
} shape;

static kl_code read_shape(kl_stream *stream, const char *path, shape *out, kl_error *err) {
    kl_text head;
    if (kl_stream_peek(stream, 4 + 8 * 4, &head, err)) return kl_error_code(err);
    if (!kl_idx_matches(head)) return kl_fail(err, KL_EDATA, 0, "%s is not an IDX file", path);
    kl_reader reader = kl_text_reader(head);
    uint8_t rank = (uint8_t)kl_read_uint(&reader, 4, true);
    *out = (shape){(uint8_t)head.at[2], kl_read_uint(&reader, 4, true), 1};
    for (uint8_t i = 1; i < rank && out->width <= KL_MAX_DENSE; i++)
        out->width *= kl_read_uint(&reader, 4, true);
    if (reader.failed) return kl_fail(err, KL_EDATA, 0, "%s is cut short in its IDX header", path);
    if (!out->width || out->width > KL_MAX_DENSE)
        return kl_fail(err, KL_EDATA, 0,
                       "%s, offset 8: the header is damaged: an image must have 1 to %d values", path,
                       KL_MAX_DENSE);
    kl_stream_skip(stream, head.size - reader.left);
    return KL_OK;
}

static kl_code open_labels(kl_source *s, kl_error *err) {
    shape labels;
    if (kl_stream_open(s->label_path, &s->label_stream, err) ||
        read_shape(s->label_stream, s->label_path, &labels, err))
        return kl_error_code(err);
    if (labels.width != 1)
        return kl_fail(err, KL_EDATA, 0, "%s holds images, not labels: give the images as the data",
                       s->label_path);
    if (labels.count != s->idx.left)
        return kl_fail(err, KL_EDATA, 0, "%s has %llu images, but %s has %llu labels", s->path,
                       (unsigned long long)s->idx.left, s->label_path, (unsigned long long)labels.count);
    s->idx.label_type = labels.type;
    s->label_classes = labels.type < FLOAT;
    return kl_strings_add(&s->names, "label") ? KL_OK : kl_fail_memory(err);
}

static kl_code open_idx(kl_source *s, kl_error *err) {
    shape images;
    if (read_shape(s->stream, s->path, &images, err)) return kl_error_code(err);
    s->idx.type = images.type;
    s->idx.width = (uint32_t)images.width;
    s->idx.left = images.count;
    s->unlabelled = !s->label_path;
    kl_buf_printf(&s->how, "IDX");
    if (!kl_strings_add(&s->names, "image")) return kl_fail_memory(err);
    return s->label_path ? open_labels(s, err) : KL_OK;
}

static kl_code expect_end(kl_stream *stream, const char *path, kl_error *err) {
    kl_text rest;
    if (kl_stream_peek(stream, 1, &rest, err)) return kl_error_code(err);
    if (!rest.size) return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "%s, offset %llu: the file goes on after the records that its header counts", path,
                   (unsigned long long)kl_stream_offset(stream));
}

static kl_code cut_record(kl_source *s, kl_input_block *block, kl_error *err) {
    size_t image_bytes = s->idx.width * size_of(s->idx.type), label_bytes = size_of(s->idx.label_type);
    uint64_t offset = kl_stream_offset(s->stream);
    kl_text image, label = {"", 0};
    if (kl_stream_peek(s->stream, image_bytes, &image, err) ||
        (label_bytes && kl_stream_peek(s->label_stream, label_bytes, &label, err)))
        return kl_error_code(err);
    if (image.size < image_bytes || label.size < label_bytes) {
        kl_frame_add_damage(block, offset, (uint32_t)s->idx.left,
                            image.size < image_bytes ? "the file is cut short"
                                                     : "the label file is cut short");
        block->last = true;
        return KL_OK;
    }
    kl_buf *joined = &s->chunk.bytes;
    joined->size = 0;
    kl_write_bytes(joined, image.at, image.size);
    kl_write_bytes(joined, label.at, label.size);
    if (joined->failed) return kl_fail_memory(err);
    kl_frame_add(block, offset, (kl_text){(const char *)joined->data, joined->size});
    kl_stream_skip(s->stream, image_bytes);
    if (label_bytes) kl_stream_skip(s->label_stream, label_bytes);
    s->idx.left--;
    return KL_OK;
}

static kl_code cut_idx(kl_source *s, kl_input_block *block, kl_error *err) {
    for (size_t frames = 0; s->idx.left && kl_frame_fits(block, frames); frames++)
        if (cut_record(s, block, err)) return kl_error_code(err);
    if (s->idx.left) return KL_OK;
    block->last = true;
    if (expect_end(s->stream, s->path, err)) return kl_error_code(err);
    return s->label_stream ? expect_end(s->label_stream, s->label_path, err) : KL_OK;
}

static bool add_value(kl_reader *reader, uint8_t type, uint32_t column, kl_row *row) {
    const char *kind = type >= FLOAT ? "f" : type == UNSIGNED_BYTE ? "u" : "i";
    return kl_row_add(row, kl_read_cell(reader, *kind, size_of(type), true, column));
}

static bool parse_idx(const kl_source *s, kl_input_block *block, kl_row *row) {
    if (!kl_frame_take(block, row)) return true;
    kl_reader reader = kl_text_reader(row->bytes);
    if (s->idx.type == UNSIGNED_BYTE) {
        kl_row_add(
            row,
            (kl_cell){.text = kl_read_text(&reader, s->idx.width), .column = IMAGE, .kind = KL_CELL_PIXELS});
    } else {
        for (uint32_t i = 0; i < s->idx.width && !row->lost; i++) add_value(&reader, s->idx.type, IMAGE, row);
    }
    if (s->idx.label_type) add_value(&reader, s->idx.label_type, LABEL, row);
    return true;
}

const kl_format kl_format_idx = {"idx", true, open_idx, cut_idx, parse_idx};
