#include "data/formats/thrift.h"

enum { STOP, YES, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID };
enum { DEEPEST = 32, LONG_LIST = 15 };

static bool expect(kl_reader *reader, bool holds) { return !(reader->failed |= !holds); }

bool kl_thrift_next(kl_reader *reader, kl_thrift_field *field) {
    uint8_t head = kl_read_u8(reader);
    field->type = head & 15;
    if (field->type == STOP) return false;
    field->id = (int16_t)(head >> 4 ? field->id + (head >> 4) : kl_read_zigzag(reader));
    return !reader->failed;
}

static size_t read_list_head(kl_reader *reader, uint8_t *type) {
    uint8_t head = kl_read_u8(reader);
    uint64_t count = head >> 4 == LONG_LIST ? kl_pb_read_varint(reader) : head >> 4;
    *type = head & 15;
    return expect(reader, count <= reader->left) ? count : 0;
}

/* A field has its boolean in its type, while an item of a collection has it in a byte. */
static void skip(kl_reader *reader, uint8_t type, bool item, int depth) {
    if (!expect(reader, depth < DEEPEST && type != STOP && type <= UUID)) return;
    if (type <= BYTE) {
        kl_read_bytes(reader, item || type == BYTE);
    } else if (type <= I64) {
        kl_pb_read_varint(reader);
    } else if (type == DOUBLE || type == UUID || type == BINARY) {
        kl_read_bytes(reader, type == DOUBLE ? 8 : type == UUID ? 16 : kl_pb_read_varint(reader));
    } else if (type == STRUCT) {
        for (kl_thrift_field field = {0}; kl_thrift_next(reader, &field);)
            skip(reader, field.type, false, depth + 1);
    } else if (type == MAP) {
        uint64_t count = kl_pb_read_varint(reader);
        for (uint8_t types = count ? kl_read_u8(reader) : 0; count-- && !reader->failed;) {
            skip(reader, types >> 4, true, depth + 1);
            skip(reader, types & 15, true, depth + 1);
        }
    } else {
        for (size_t count = read_list_head(reader, &type); count-- && !reader->failed;)
            skip(reader, type, true, depth + 1);
    }
}

void kl_thrift_skip(kl_reader *reader, kl_thrift_field field) { skip(reader, field.type, false, 0); }

bool kl_thrift_bool(kl_reader *reader, kl_thrift_field field) {
    return expect(reader, field.type == YES || field.type == NO) && field.type == YES;
}

uint64_t kl_thrift_count(kl_reader *reader, kl_thrift_field field) {
    int64_t value = kl_read_zigzag(reader);
    return expect(reader, field.type >= I16 && field.type <= I64 && value >= 0) ? (uint64_t)value : 0;
}

kl_text kl_thrift_text(kl_reader *reader, kl_thrift_field field) {
    expect(reader, field.type == BINARY);
    return kl_read_text(reader, kl_pb_read_varint(reader));
}

size_t kl_thrift_structs(kl_reader *reader, kl_thrift_field field) {
    uint8_t type;
    size_t count = read_list_head(reader, &type);
    return expect(reader, field.type == LIST && (type == STRUCT || !count)) ? count : 0;
}

kl_thrift_field kl_thrift_enter(kl_reader *reader, kl_thrift_field field) {
    expect(reader, field.type == STRUCT);
    return (kl_thrift_field){0};
}
