#include "data/formats/tf_example.h"

#include "base/protobuf.h"
#include "data/formats/binary_records.h"

enum { BYTES_LIST = 1, FLOAT_LIST = 2, INT64_LIST = 3 };

static kl_text text_of(kl_pb_field field) {
    return (kl_text){(const char *)field.bytes.data, field.bytes.size};
}

static bool add_values(uint64_t list, kl_pb_field value, kl_row *row) {
    uint32_t column = (uint32_t)row->names.count - 1;
    if (value.type != KL_PB_DELIMITED && value.type != (list == FLOAT_LIST   ? KL_PB_FIXED_32
                                                        : list == INT64_LIST ? KL_PB_VARINT
                                                                             : KL_PB_DELIMITED))
        return false;
    if (list == BYTES_LIST)
        return kl_row_add(row, (kl_cell){.text = text_of(value), .column = column, .kind = KL_CELL_STRING});
    for (kl_reader reader = kl_text_reader(text_of(value)); reader.left;) {
        kl_cell cell = {.column = column, .kind = KL_CELL_INTEGER};
        if (list == FLOAT_LIST)
            cell = kl_read_cell(&reader, 'f', 4, false, column);
        else
            cell.integer = (int64_t)kl_pb_read_varint(&reader);
        if (reader.failed || !kl_row_add(row, cell)) return false;
    }
    return true;
}

static bool parse_feature(kl_text bytes, kl_row *row) {
    kl_reader feature = kl_text_reader(bytes);
    for (kl_pb_field list; kl_pb_next_field(&feature, &list);) {
        if (list.number > INT64_LIST) continue;
        if (list.type != KL_PB_DELIMITED) return false;
        kl_reader values = kl_text_reader(text_of(list));
        for (kl_pb_field value; kl_pb_next_field(&values, &value);)
            if (value.number == 1 && !add_values(list.number, value, row)) return false;
        if (values.failed) return false;
    }
    return !feature.failed;
}

static bool parse_entry(kl_text bytes, kl_row *row) {
    kl_reader entry = kl_text_reader(bytes);
    kl_text parts[2] = {{"", 0}, {"", 0}}; /* These are the name and the feature. */
    for (kl_pb_field part; kl_pb_next_field(&entry, &part);) {
        if (part.number > 2) continue;
        if (part.type != KL_PB_DELIMITED) return false;
        parts[part.number - 1] = text_of(part);
    }
    return !entry.failed && kl_row_add_name(row, parts[0]) && parse_feature(parts[1], row);
}

static bool parse_features(kl_text bytes, kl_row *row) {
    kl_reader features = kl_text_reader(bytes);
    for (kl_pb_field entry; kl_pb_next_field(&features, &entry);)
        if (entry.number == 1 && (entry.type != KL_PB_DELIMITED || !parse_entry(text_of(entry), row)))
            return false;
    return !features.failed;
}

bool kl_example_parse(kl_text bytes, kl_row *row) {
    kl_reader example = kl_text_reader(bytes);
    for (kl_pb_field part; kl_pb_next_field(&example, &part);) {
        if (part.number == 2)
            return kl_row_reject(row, "it is a tf.train.SequenceExample, which is not read");
        if (part.number == 1 && (part.type != KL_PB_DELIMITED || !parse_features(text_of(part), row)))
            example.failed = true;
    }
    return !example.failed || kl_row_reject(row, "it is not a valid tf.train.Example");
}
