#include "pserver/decompress_gradients.h"

#include <string.h>

#include "kernels/bfloat16.h"

/* A part of a body has some bytes that are never compressed, and then the values that are. */
typedef struct {
    uint64_t plain_bytes, values;
} part_shape;

static part_shape shape_of(const kl_spec *spec, kl_section section) {
    const kl_partition *partition = &spec->partitions.at[section.partition];
    if (partition->is_table)
        return (part_shape){section.rows * (sizeof(uint64_t) + sizeof(uint32_t)),
                            (uint64_t)section.rows * spec->tables.at[partition->owner].declared.width};
    return kl_spec_packs(spec, partition) ? (part_shape){0, partition->size_bytes / sizeof(float)}
                                          : (part_shape){partition->size_bytes, 0};
}

static uint64_t padded_bytes(part_shape shape, size_t value_bytes) {
    uint64_t size = shape.plain_bytes + shape.values * value_bytes;
    return size + kl_padding(size);
}

/* Computes the size of the decompressed body. Returns false unless the sections describe exactly
 * `packed_bytes`. */
static bool measure(const kl_spec *spec, kl_span sections, uint64_t packed_bytes, uint64_t *size_bytes) {
    kl_reader in = kl_reader_of(sections);
    *size_bytes = 0;
    for (kl_section section; kl_section_read(&in, &section);) {
        if (section.partition >= spec->partitions.count) return false;
        part_shape shape = shape_of(spec, section);
        if (padded_bytes(shape, sizeof(uint16_t)) > packed_bytes) return false;
        packed_bytes -= padded_bytes(shape, sizeof(uint16_t));
        *size_bytes += padded_bytes(shape, sizeof(float));
    }
    return !in.failed && !packed_bytes;
}

static bool unpack(const kl_spec *spec, kl_span sections, kl_body_reader from, uint8_t *to) {
    kl_reader in = kl_reader_of(sections);
    for (kl_section section; !from.piece.failed && kl_section_read(&in, &section);) {
        part_shape shape = shape_of(spec, section);
        size_t key_bytes = KL_MIN(section.rows * sizeof(uint64_t), shape.plain_bytes),
               packed_bytes = shape.values * sizeof(uint16_t);
        const void *keys = kl_body_take(&from, key_bytes),
                   *plain = kl_body_take(&from, shape.plain_bytes - key_bytes),
                   *packed = kl_body_take(&from, packed_bytes);
        kl_body_take(&from, kl_padding(shape.plain_bytes + packed_bytes));
        if (keys) memcpy(to, keys, key_bytes);
        if (plain) memcpy(to + key_bytes, plain, shape.plain_bytes - key_bytes);
        if (packed) kl_bfloat_unpack((float *)(to + shape.plain_bytes), packed, shape.values);
        to += padded_bytes(shape, sizeof(float));
    }
    return !from.piece.failed;
}

bool kl_decompress_push(kl_staging *stage, const kl_spec *spec, const kl_message *push, kl_pieces *body) {
    uint64_t size_bytes;
    if (!spec->job.compression || push->request.lease.work != KL_TRAIN || !body->count) return true;
    if (!measure(spec, push->request.sections, kl_pieces_size(body), &size_bytes)) return false;
    kl_blob *floats = kl_staging_allocate(stage, size_bytes);
    if (!floats || !unpack(spec, push->request.sections, (kl_body_reader){.body = body}, floats->data)) {
        kl_blob_release(floats);
        return false;
    }
    kl_blob_release(body->at[0].owner);
    body->at[0] = (kl_piece){floats->data, size_bytes, floats};
    body->count = 1;
    return true;
}
