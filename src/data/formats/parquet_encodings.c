#include "data/formats/parquet_encodings.h"

#include "data/formats/thrift.h"

kl_parquet_runs kl_parquet_runs_of(kl_text bytes, uint32_t width) {
    kl_parquet_runs runs = {.reader = kl_text_reader(bytes), .width = width};
    runs.reader.failed = width > 32;
    /* Values of no bits need no bytes either. */
    if (!width) runs.left = UINT64_MAX;
    return runs;
}

uint32_t kl_parquet_level_width(uint32_t most) { return most ? 32 - (uint32_t)__builtin_clz(most) : 0; }

kl_parquet_runs kl_parquet_take_levels(kl_reader *page, uint64_t encoding, uint32_t most, uint64_t count) {
    uint32_t width = kl_parquet_level_width(most);
    if (!width) return kl_parquet_runs_of(kl_text_of(""), 0);
    if (encoding == KL_PARQUET_RLE) return kl_parquet_runs_of(kl_read_text(page, kl_read_u32(page)), width);
    page->failed |= encoding != KL_PARQUET_BIT_PACKED || count > INT32_MAX;
    const uint8_t *packed = kl_read_bytes(page, (count * width + 7) / 8);
    return (kl_parquet_runs){
        .left = packed ? count : 0, .packed = packed, .width = width, .high_bit_first = true};
}

static void start_run(kl_parquet_runs *runs) {
    kl_reader *reader = &runs->reader;
    uint64_t head = kl_pb_read_varint(reader), count = KL_MIN(head >> 1, UINT32_MAX);
    runs->packed = NULL;
    runs->bit = 0;
    if (head & 1) {
        /* The count is of groups of eight, and some writers do not fill up the last. */
        size_t size = KL_MIN(count * runs->width, reader->left);
        runs->packed = kl_read_bytes(reader, size);
        count = size * 8 / runs->width;
    } else {
        runs->value = (uint32_t)kl_read_uint(reader, (runs->width + 7) / 8, false);
    }
    runs->left = reader->failed ? 0 : count;
}

uint32_t kl_parquet_runs_next_slowly(kl_parquet_runs *runs) {
    while (!runs->left && !runs->reader.failed) start_run(runs);
    if (runs->reader.failed) return 0;
    if (!runs->high_bit_first) return kl_parquet_runs_next(runs);
    uint32_t value = 0;
    for (uint32_t i = 0; i < runs->width; i++, runs->bit++)
        value = value << 1 | (runs->packed[runs->bit / 8] >> (7 - runs->bit % 8) & 1);
    runs->left--;
    return value;
}

void kl_parquet_runs_read(kl_parquet_runs *runs, uint32_t *out, size_t count) {
    for (const uint32_t *end = out + count; out < end;) {
        *out++ = kl_parquet_runs_next_slowly(runs);
        if (runs->high_bit_first) continue;
        /* The rest of the run is read with its state in registers. */
        size_t more = KL_MIN((size_t)(end - out), runs->left);
        const uint8_t *packed = runs->packed;
        uint64_t bit = runs->bit, width = runs->width, mask = (1ULL << width % 64) - 1;
        for (size_t i = 0, value = runs->value; !packed && i < more; i++) out[i] = (uint32_t)value;
        for (size_t i = 0; packed && i < more; i++, bit += width) {
            uint64_t word;
            memcpy(&word, packed + bit / 8, sizeof word);
            out[i] = (uint32_t)(word >> bit % 8 & mask);
        }
        runs->bit = bit;
        runs->left -= more;
        out += more;
    }
}

static kl_parquet_deltas deltas_of(kl_reader reader) {
    kl_parquet_deltas d = {0};
    uint64_t block_values = kl_pb_read_varint(&reader);
    d.miniblocks = kl_pb_read_varint(&reader);
    d.left = kl_pb_read_varint(&reader);
    d.value = (uint64_t)kl_read_zigzag(&reader);
    d.miniblock_values = d.miniblocks ? block_values / d.miniblocks : 0;
    reader.failed |= !d.miniblock_values || d.miniblock_values % 8 || block_values > INT32_MAX;
    d.reader = reader;
    return d;
}

static void start_miniblock(kl_parquet_deltas *d) {
    if (!d->miniblocks_left) {
        d->least_delta = (uint64_t)kl_read_zigzag(&d->reader);
        d->widths = kl_read_bytes(&d->reader, d->miniblocks_left = d->miniblocks);
    }
    if (d->reader.failed) return;
    d->miniblocks_left--;
    d->width = *d->widths++;
    d->values_left = KL_MIN(d->miniblock_values, d->left);
    d->bit = 0;
    size_t size = KL_MIN(d->miniblock_values / 8 * d->width, d->reader.left);
    d->reader.failed |= d->width > 64 || size * 8 < d->values_left * d->width;
    d->packed = kl_read_bytes(&d->reader, size);
}

/* The sums wrap around, as the writer's differences did. */
static uint64_t next_delta_value(kl_parquet_deltas *d) {
    d->reader.failed |= !d->left;
    if (d->started && !d->values_left) start_miniblock(d);
    if (d->reader.failed) return 0;
    d->left--;
    if (!d->started) {
        d->started = true;
        return d->value;
    }
    unsigned __int128 bits;
    memcpy(&bits, d->packed + d->bit / 8, sizeof bits);
    uint64_t delta = (uint64_t)(bits >> d->bit % 8 & (((unsigned __int128)1 << d->width) - 1));
    d->bit += d->width;
    d->values_left--;
    return d->value += d->least_delta + delta;
}

/* Moves the reader past a sequence of deltas, and returns that sequence. */
static kl_parquet_deltas take_deltas(kl_reader *reader) {
    kl_parquet_deltas first = deltas_of(*reader), d = first;
    for (d.left -= d.left > 0; d.left && !d.reader.failed; d.left -= d.values_left) start_miniblock(&d);
    *reader = d.reader;
    return first;
}

bool kl_parquet_values_start(kl_parquet_values *v, kl_parquet_type type, uint64_t encoding, kl_text bytes) {
    *v = (kl_parquet_values){
        .type = type, .encoding = encoding, .reader = kl_text_reader(bytes), .value = v->value};
    v->value.size = 0;
    switch (encoding) {
    case KL_PARQUET_PLAIN:
        v->runs = (kl_parquet_runs){.left = 8 * bytes.size, .packed = v->reader.at, .width = 1};
        return true;
    case KL_PARQUET_PLAIN_DICTIONARY:
    case KL_PARQUET_RLE_DICTIONARY:
        /* A page of nulls may have no bytes here. */
        v->runs = bytes.size
                      ? kl_parquet_runs_of((kl_text){bytes.at + 1, bytes.size - 1}, (uint8_t)bytes.at[0])
                      : kl_parquet_runs_of(bytes, 1);
        return true;
    case KL_PARQUET_RLE:
        v->runs = kl_parquet_take_levels(&v->reader, KL_PARQUET_RLE, 1, 0);
        return type.physical == KL_PARQUET_BOOLEAN;
    case KL_PARQUET_DELTA_BINARY_PACKED:
        v->numbers = deltas_of(v->reader);
        return type.physical == KL_PARQUET_INT32 || type.physical == KL_PARQUET_INT64;
    case KL_PARQUET_DELTA_BYTE_ARRAY:
    case KL_PARQUET_DELTA_LENGTH_BYTE_ARRAY:
        if (encoding == KL_PARQUET_DELTA_BYTE_ARRAY) v->prefixes = take_deltas(&v->reader);
        v->numbers = take_deltas(&v->reader);
        return type.physical >= KL_PARQUET_BYTES;
    case KL_PARQUET_BYTE_STREAM_SPLIT:
        v->split_count = type.width ? bytes.size / type.width : 0;
        return type.width && bytes.size % type.width == 0;
    default: return false;
    }
}

static bool next_split(kl_parquet_values *v, kl_text *out) {
    v->value.size = 0;
    uint8_t *bytes = v->split_at < v->split_count ? kl_buf_extend(&v->value, v->type.width) : NULL;
    if (!bytes) return false;
    for (size_t i = 0; i < v->type.width; i++) bytes[i] = v->reader.at[i * v->split_count + v->split_at];
    v->split_at++;
    *out = (kl_text){(const char *)bytes, v->type.width};
    return true;
}

static bool next_delta_bytes(kl_parquet_values *v, kl_text *out) {
    *out = kl_read_text(&v->reader, (uint32_t)next_delta_value(&v->numbers));
    if (v->encoding == KL_PARQUET_DELTA_BYTE_ARRAY) {
        uint32_t shared = (uint32_t)next_delta_value(&v->prefixes);
        if (shared > v->value.size) return false;
        v->value.size = shared;
        kl_write_bytes(&v->value, out->at, out->size);
        if (v->value.size) *out = (kl_text){(const char *)v->value.data, v->value.size};
    }
    return !v->reader.failed && !v->numbers.reader.failed && !v->prefixes.reader.failed && !v->value.failed &&
           (!v->type.width || out->size == v->type.width);
}

bool kl_parquet_values_next(kl_parquet_values *v, kl_text *out) {
    if (v->type.physical == KL_PARQUET_BOOLEAN) {
        v->number = kl_parquet_runs_next(&v->runs);
        *out = (kl_text){(const char *)&v->number, 1};
        return !v->runs.reader.failed;
    }
    switch (v->encoding) {
    case KL_PARQUET_PLAIN:
        *out = kl_read_text(&v->reader, v->type.width ? v->type.width : kl_read_u32(&v->reader));
        return !v->reader.failed;
    case KL_PARQUET_DELTA_BINARY_PACKED:
        v->number = next_delta_value(&v->numbers);
        *out = (kl_text){(const char *)&v->number, v->type.width};
        return !v->numbers.reader.failed;
    case KL_PARQUET_BYTE_STREAM_SPLIT: return next_split(v, out);
    default: return next_delta_bytes(v, out);
    }
}
