/* thrift.h: reading Thrift's compact protocol, in which Parquet's metadata is written. A value of another
 * type than the caller asks for fails the reader. */
#ifndef KL_DATA_FORMATS_THRIFT_H
#define KL_DATA_FORMATS_THRIFT_H

#include "base/protobuf.h"
#include "data/formats/binary_records.h"

typedef struct {
    int32_t id;
    uint8_t type;
} kl_thrift_field;

static inline int64_t kl_read_zigzag(kl_reader *reader) {
    uint64_t value = kl_pb_read_varint(reader);
    return (int64_t)(value >> 1 ^ -(value & 1));
}

/* Moves to the next field of a struct; *field starts zeroed. Returns false at the struct's end, or once the
 * reader has failed. The caller then reads or skips the value. */
bool kl_thrift_next(kl_reader *reader, kl_thrift_field *field);
void kl_thrift_skip(kl_reader *reader, kl_thrift_field field);

bool kl_thrift_bool(kl_reader *reader, kl_thrift_field field);
/* Every integer that we read is a count, a size, an offset or a code, so a negative one is a failure. */
uint64_t kl_thrift_count(kl_reader *reader, kl_thrift_field field);
kl_text kl_thrift_text(kl_reader *reader, kl_thrift_field field);
/* Returns the length of a list of structs, which is at most the number of bytes left. */
size_t kl_thrift_structs(kl_reader *reader, kl_thrift_field field);
/* Checks that the field is a struct, and returns the state with which kl_thrift_next reads it. */
kl_thrift_field kl_thrift_enter(kl_reader *reader, kl_thrift_field field);

#endif
