"""Writes small Parquet files byte by byte, so that a test can make them say what no real writer would."""

import gzip
import struct

from data_files import varint

BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTES, FIXED = range(8)
REQUIRED, OPTIONAL, REPEATED = range(3)
PLAIN, RLE, BIT_PACKED, DELTA, DELTA_LENGTH, DELTA_BYTES, DICTIONARY, SPLIT = 0, *range(3, 10)
NONE, SNAPPY, GZIP, HADOOP_LZ4, ZSTD, LZ4 = 0, 1, 2, 5, 6, 7


def thrift(value):
    """Gives the type and the bytes of a value. A dict is a struct, by its fields' numbers."""
    if isinstance(value, bool):
        return 2 - value, b""
    if isinstance(value, int):
        return 5, varint(value << 1 ^ value >> 63)
    if isinstance(value, bytes):
        return 8, varint(len(value)) + value
    if isinstance(value, list):
        return 9, b"\xfc" + varint(len(value)) + b"".join(thrift(item)[1] for item in value)
    out, last = b"", 0
    for number, (kind, content) in sorted((number, thrift(item)) for number, item in value.items()):
        out, last = out + bytes([number - last << 4 | kind]) + content, number
    return 12, out + b"\0"


def pack(codec, content):
    """Every codec can store bytes as they are. The content must have under 256 of them."""
    size = len(content)
    lz4 = (bytes([size << 4]) if size < 15 else bytes([0xF0, size - 15])) + content
    return {
        NONE: content,
        SNAPPY: varint(size) + bytes([60 << 2, size - 1]) + content,
        GZIP: gzip.compress(content),
        HADOOP_LZ4: struct.pack(">II", size, len(lz4)) + lz4,
        ZSTD: b"\x28\xb5\x2f\xfd\x00\x00" + struct.pack("<I", size << 3 | 1)[:3] + content,
        LZ4: lz4,
    }[codec]


def run(count, value):
    return varint(count << 1) + bytes([value])


def sized(content):
    return struct.pack("<I", len(content)) + content


def deltas(count, first, step):
    return b"\x80\1\4" + varint(count) + varint(first << 1) + varint(step << 1) + bytes(4)


def page(count, content, encoding=PLAIN, codec=NONE, levels=RLE, claims=None):
    packed = pack(codec, content) if codec else content
    head = {1: 0, 2: len(content), 3: len(packed), 5: {1: count, 2: encoding, 3: levels, 4: levels}}
    return thrift(head | (claims or {}))[1] + packed


def dictionary(count, content):
    return thrift({1: 2, 2: len(content), 3: len(content), 7: {1: count, 2: PLAIN}})[1] + content


def file(rows, pages, kind=INT32, repetition=REQUIRED, codec=NONE, *, schema=None, chunk=None, copies=1):
    """The file has one column, or `copies` of it."""
    elements = [{1: kind, 3: repetition, 4: b"c%d" % i} | (schema or {}) for i in range(copies)]
    chunks = [
        {3: {4: codec, 5: rows, 7: len(pages), 9: 4 + i * len(pages)} | (chunk or {})} for i in range(copies)
    ]
    return wrap(pages * copies, {2: [{4: b"", 5: copies}, *elements], 3: rows, 4: [{1: chunks, 3: rows}]})


def wrap(body, footer):
    content = footer if isinstance(footer, bytes) else thrift(footer)[1]
    return b"PAR1" + body + content + struct.pack("<I", len(content)) + b"PAR1"


def small_files():
    """One for each encoding, codec and kind of conversion."""
    numbers, lengths = struct.pack("<3i", 1, -2, 3), deltas(3, 1, 0)
    lists = sized(b"\3\2") + sized(run(3, 1)) + numbers
    v2 = thrift({1: 3, 2: 14, 3: 14, 8: {1: 3, 4: PLAIN, 5: 2, 6: 0, 7: False}})[1] + run(3, 1) + numbers
    return [
        *(
            file(3, page(3, numbers, codec=codec), codec=codec)
            for codec in (NONE, SNAPPY, GZIP, HADOOP_LZ4, ZSTD, LZ4)
        ),
        *(file(3, page(3, numbers), schema={6: converted, 7: 2}) for converted in (5, 6, 7, 13)),
        file(1, page(1, numbers), INT96),
        file(1, page(1, numbers[:8]), INT64, schema={10: {8: {1: True, 2: {3: {}}}}}),
        file(6, page(6, numbers), FIXED, schema={2: 2, 10: {15: {}}}),
        file(1, page(1, sized(numbers)), BYTES, schema={10: {5: {1: 2, 2: 30}}}),
        file(3, page(3, numbers, SPLIT), FLOAT, copies=2),
        file(3, page(3, sized(run(3, 1)), RLE), BOOLEAN),
        file(3, page(3, deltas(3, 5, 2), DELTA), INT64),
        file(3, page(3, lengths + b"abc", DELTA_LENGTH), BYTES),
        file(3, page(3, deltas(3, 0, 1) + lengths + b"abc", DELTA_BYTES), BYTES),
        file(3, dictionary(2, sized(b"a") + sized(b"b")) + page(3, b"\1\3\5", DICTIONARY), BYTES),
        file(4, page(4, b"\xb0" + numbers, levels=BIT_PACKED), repetition=OPTIONAL),
        file(2, page(3, lists), repetition=REPEATED, chunk={5: 3}),
        file(3, v2, repetition=OPTIONAL),
    ]
