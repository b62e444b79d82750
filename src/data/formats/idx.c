/* idx.c: MNIST's format. A file has two zero bytes, a type, a rank, big-endian sizes, and then the values.
 * Labels are in a second file. Each frame of a block holds an image followed by its label. */
#include "data/formats/binary_records.h"

enum { IMAGE, LABEL };
enum { UNSIGNED_BYTE = 0x08, FLOAT = 0x0d, DOUBLE = 0x0e };

/* Returns the bytes in a value, or 0 if `type` is not one of IDX's. */
static size_t size_of(uint8_t type) {
    static const uint8_t sizes[] = {1, 1, 0, 2, 4, 4, 8};
    return type >= UNSIGNED_BYTE && type <= DOUBLE ? sizes[type - UNSIGNED_BYTE] : 0;
}

static bool is_idx(kl_text head) {
    return head.size >= 4 && !head.at[0] && !head.at[1] && size_of((uint8_t)head.at[2]) && head.at[3] >= 1 &&
           head.at[3] <= 8;
}

typedef struct {
    uint8_t type;
    uint64_t count, width;
} shape;

typedef struct {
    shape images, labels; /* Without a label file, `labels` is zeroed. */
    uint64_t left;        /* The records that have not been cut yet. */
    kl_stream *label_stream;
    kl_buf record; /* An image and its label are joined here. */
} idx_state;

static kl_code read_shape(kl_stream *stream, const char *path, shape *out, kl_error *err) {
    kl_text head;
    if (kl_stream_peek(stream, 4 + 8 * 4, &head, err)) return kl_error_code(err);
    if (!is_idx(head)) return kl_fail(err, KL_EDATA, 0, "%s is not an IDX file", path);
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
    idx_state *idx = s->state;
    if (kl_stream_open(s->label_path, &idx->label_stream, err) ||
        read_shape(idx->label_stream, s->label_path, &idx->labels, err))
        return kl_error_code(err);
    if (idx->labels.width != 1)
        return kl_fail(err, KL_EDATA, 0, "%s holds images, not labels: give the images as the data",
                       s->label_path);
    if (idx->labels.count != idx->left)
        return kl_fail(err, KL_EDATA, 0, "%s has %llu images, but %s has %llu labels", s->path,
                       (unsigned long long)idx->left, s->label_path, (unsigned long long)idx->labels.count);
    s->label_classes = idx->labels.type < FLOAT;
    return kl_strings_add(&s->names, "label") ? KL_OK : kl_fail_memory(err);
}

static kl_code open_idx(kl_source *s, kl_error *err) {
    idx_state *idx = s->state;
    if (read_shape(s->stream, s->path, &idx->images, err)) return kl_error_code(err);
    idx->left = idx->images.count;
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
    idx_state *idx = s->state;
    size_t image_bytes = idx->images.width * size_of(idx->images.type),
           label_bytes = size_of(idx->labels.type);
    uint64_t offset = kl_stream_offset(s->stream);
    kl_text image, label = {"", 0};
    if (kl_stream_peek(s->stream, image_bytes, &image, err) ||
        (label_bytes && kl_stream_peek(idx->label_stream, label_bytes, &label, err)))
        return kl_error_code(err);
    if (image.size < image_bytes || label.size < label_bytes) {
        kl_frame_add_damage(block, offset, (uint32_t)idx->left,
                            image.size < image_bytes ? "the file is cut short"
                                                     : "the label file is cut short");
        block->last = true;
        return KL_OK;
    }
    kl_buf *joined = &idx->record;
    joined->size = 0;
    kl_write_bytes(joined, image.at, image.size);
    kl_write_bytes(joined, label.at, label.size);
    if (joined->failed) return kl_fail_memory(err);
    kl_frame_add(block, offset, (kl_text){(const char *)joined->data, joined->size});
    kl_stream_skip(s->stream, image_bytes);
    if (label_bytes) kl_stream_skip(idx->label_stream, label_bytes);
    idx->left--;
    return KL_OK;
}

static kl_code cut_idx(kl_source *s, kl_input_block *block, kl_error *err) {
    const idx_state *idx = s->state;
    for (size_t frames = 0; idx->left && kl_frame_fits(block, frames); frames++)
        if (cut_record(s, block, err)) return kl_error_code(err);
    if (idx->left) return KL_OK;
    block->last = true;
    if (expect_end(s->stream, s->path, err)) return kl_error_code(err);
    return idx->label_stream ? expect_end(idx->label_stream, s->label_path, err) : KL_OK;
}

static bool add_value(kl_reader *reader, uint8_t type, uint32_t column, kl_row *row) {
    const char *kind = type >= FLOAT ? "f" : type == UNSIGNED_BYTE ? "u" : "i";
    return kl_row_add(row, kl_read_cell(reader, *kind, size_of(type), true, column));
}

static bool parse_idx(const kl_source *s, kl_input_block *block, kl_row *row) {
    const idx_state *idx = s->state;
    if (!kl_frame_take(block, row)) return true;
    kl_reader reader = kl_text_reader(row->bytes);
    if (idx->images.type == UNSIGNED_BYTE) {
        kl_row_add(row, (kl_cell){.text = kl_read_text(&reader, idx->images.width),
                                  .column = IMAGE,
                                  .kind = KL_CELL_PIXELS});
    } else {
        for (uint32_t i = 0; i < idx->images.width && !row->lost; i++)
            add_value(&reader, idx->images.type, IMAGE, row);
    }
    if (idx->labels.type) add_value(&reader, idx->labels.type, LABEL, row);
    return true;
}

static void release_idx(kl_source *s) {
    idx_state *idx = s->state;
    kl_stream_close(idx->label_stream);
    kl_buf_free(&idx->record);
}

const kl_format kl_format_idx = {.name = "idx",
                                 .binary = true,
                                 .separate_labels = true,
                                 .state_bytes = sizeof(idx_state),
                                 .matches = is_idx,
                                 .open = open_idx,
                                 .cut = cut_idx,
                                 .parse = parse_idx,
                                 .release = release_idx};
