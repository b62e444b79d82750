/* pickle_load.c: pickle's stack machine. Failure is sticky: after it, every operation yields None, so the
 * opcodes need no checks of their own. */
#include "data/formats/pickle_load.h"

#include <stdlib.h>

enum { MOST_NODES = 1 << 22 };
#define MARK UINT32_MAX

enum { RECONSTRUCT, SCALAR, FROM_BUFFER, NDARRAY, DTYPE, ENCODE, BYTES };

typedef struct {
    kl_reader in;
    kl_row *row;
    kl_id_map memo;
} machine;

static kl_pickle_node *at(const machine *m, uint32_t place) { return kl_node_at(m->row, place); }

static uint32_t fail(machine *m) {
    m->in.failed = true;
    return 0;
}

static uint32_t make(machine *m, kl_pickle_node node) {
    size_t place = m->row->nodes.size / sizeof node;
    if (place == MOST_NODES)
        kl_row_reject(m->row, "the pickle has more than the limit of %d parts", MOST_NODES);
    if (place < MOST_NODES) kl_write_bytes(&m->row->nodes, &node, sizeof node);
    return place == MOST_NODES || m->row->nodes.failed ? fail(m) : (uint32_t)place;
}

static uint32_t *stack(const machine *m) { return (uint32_t *)m->row->stack.data; }
static size_t depth(const machine *m) { return m->row->stack.size / 4; }

static void push(machine *m, uint32_t place) {
    kl_write_u32(&m->row->stack, place);
    if (m->row->stack.failed || depth(m) > MOST_NODES) fail(m);
}

static uint32_t top(machine *m) {
    return depth(m) && stack(m)[depth(m) - 1] != MARK ? stack(m)[depth(m) - 1] : fail(m);
}

static uint32_t pop(machine *m) {
    uint32_t place = top(m);
    if (!m->in.failed) m->row->stack.size -= 4;
    return place;
}

static void push_cell(machine *m, kl_cell cell) {
    push(m, make(m, (kl_pickle_node){KL_NODE_CELL, .cell = cell}));
}
static void push_text(machine *m, kl_text text, kl_cell_kind kind) {
    push_cell(m, (kl_cell){.text = text, .kind = kind});
}
static void push_integer(machine *m, int64_t value) {
    push_cell(m, (kl_cell){.integer = value, .kind = KL_CELL_INTEGER});
}

static void push_counted(machine *m, size_t length_bytes) {
    push_text(m, kl_read_text(&m->in, kl_read_uint(&m->in, length_bytes, false)), KL_CELL_STRING);
}

static kl_text read_line(machine *m) {
    const uint8_t *end = m->in.left ? memchr(m->in.at, '\n', m->in.left) : NULL;
    kl_text line = kl_read_text(&m->in, end ? (size_t)(end - m->in.at) : SIZE_MAX);
    kl_read_u8(&m->in);
    return line;
}

/* A number that is written out keeps its spelling, as in a table. */
static void push_digits(machine *m, uint8_t opcode) {
    kl_text line = read_line(m);
    if (opcode == 'L' && line.size && line.at[line.size - 1] == 'L') line.size--;
    if (opcode == 'I' && (kl_text_is(line, "00") || kl_text_is(line, "01")))
        push_integer(m, line.at[1] - '0');
    else
        push_text(m, line, KL_CELL_TEXT);
}

/* Protocols 0 to 2 escape their strings. These are decoded into row->scratch, which must not grow meanwhile,
 * because earlier cells point into it. */
static bool has_room(const kl_row *row, size_t n) { return row->scratch.capacity - row->scratch.size >= n; }

static kl_text since(const kl_row *row, size_t start) {
    return (kl_text){(const char *)row->scratch.data + start, row->scratch.size - start};
}

static uint32_t read_hex(kl_reader *reader, int digits) {
    uint32_t value = 0;
    while (digits--) {
        uint8_t c = kl_read_u8(reader), letter = c | 0x20;
        if ((c < '0' || c > '9') && (letter < 'a' || letter > 'f')) reader->failed = true;
        value = value << 4 | ((c <= '9' ? c : letter + 9U) & 15);
    }
    return value;
}

/* Decodes Python 2's repr of a string. */
static bool unquote(kl_text quoted, kl_row *row, kl_text *out) {
    if (quoted.size < 2 || quoted.at[0] != quoted.at[quoted.size - 1] || !has_room(row, quoted.size))
        return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader((kl_text){quoted.at + 1, quoted.size - 2});
    while (reader.left && !reader.failed) {
        uint8_t c = kl_read_u8(&reader);
        if (c == '\\') {
            c = kl_read_u8(&reader);
            c = c == 'x'   ? (uint8_t)read_hex(&reader, 2)
                : c == 'n' ? '\n'
                : c == 'r' ? '\r'
                : c == 't' ? '\t'
                           : c;
        }
        kl_write_u8(&row->scratch, c);
    }
    *out = since(row, start);
    return !reader.failed;
}

/* Decodes raw-unicode-escape. */
static bool unescape(kl_text escaped, kl_row *row, kl_text *out) {
    if (!has_room(row, 2 * escaped.size)) return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader(escaped);
    while (reader.left && !reader.failed) {
        uint32_t c = kl_read_u8(&reader);
        if (c == '\\' && reader.left && (*reader.at | 0x20) == 'u')
            c = read_hex(&reader, kl_read_u8(&reader) == 'u' ? 4 : 8);
        if (!reader.failed) kl_write_utf8(&row->scratch, c);
    }
    *out = since(row, start);
    return !reader.failed;
}

/* Converts UTF-8 to Latin-1, which is how these protocols hold bytes. */
static bool to_latin1(kl_text utf8, kl_row *row, kl_text *out) {
    if (!has_room(row, utf8.size)) return false;
    size_t start = row->scratch.size;
    kl_reader reader = kl_text_reader(utf8);
    while (reader.left && !reader.failed) {
        uint8_t c = kl_read_u8(&reader);
        kl_write_u8(&row->scratch, c < 0x80 ? c : (uint8_t)(c << 6 | (kl_read_u8(&reader) & 0x3f)));
    }
    *out = since(row, start);
    return !reader.failed;
}

static void push_decoded(machine *m, bool (*decode)(kl_text, kl_row *, kl_text *), kl_text text) {
    if (!decode(text, m->row, &text)) fail(m);
    push_text(m, text, KL_CELL_STRING);
}

/* Python writes a large unsigned 64-bit value, such as a hash, with a ninth byte of zero. Its 64 bits are
 * kept. */
static void push_long(machine *m) {
    uint8_t size = kl_read_u8(&m->in);
    push_cell(m, kl_read_cell(&m->in, 'i', KL_MIN(size, 8), false, 0));
    if (size > 9 || (size == 9 && kl_read_u8(&m->in)))
        kl_row_reject(m->row, "the pickle has an integer of over 64 bits");
}

/* Counts the items above the last mark. */
static size_t marked(machine *m) {
    for (size_t count = 0; count < depth(m); count++)
        if (stack(m)[depth(m) - 1 - count] == MARK) return count;
    return fail(m);
}

/* Moves the top `count` items into a container, and drops the mark below them if there is one. */
static void fill(machine *m, uint32_t container, size_t count, bool mark) {
    kl_pickle_node_type type = at(m, container)->type;
    if (count + mark > depth(m) || type < KL_NODE_LIST || type > KL_NODE_DICT ||
        (type == KL_NODE_DICT && count % 2))
        fail(m);
    for (size_t i = depth(m) - count; !m->in.failed && i < depth(m); i++) {
        uint32_t link =
            stack(m)[i] == MARK ? fail(m) : make(m, (kl_pickle_node){KL_NODE_LINK, .link = {stack(m)[i], 0}});
        if (!link) return;
        kl_pickle_node *node = at(m, container);
        *(node->items.count++ ? &at(m, node->items.last)->link.next : &node->items.first) = link;
        node->items.last = link;
    }
    if (!m->in.failed) m->row->stack.size -= 4 * (count + mark);
}

static void collect(machine *m, kl_pickle_node_type type, size_t count, bool mark) {
    uint32_t container = make(m, (kl_pickle_node){type, .items = {0, 0, 0}});
    fill(m, container, count, mark);
    push(m, container);
}

static void extend(machine *m, size_t count, bool mark) {
    uint32_t container = depth(m) > count + mark ? stack(m)[depth(m) - count - mark - 1] : MARK;
    fill(m, container == MARK ? 0 : container, count, mark);
}

/* Returns a copy of a tuple's item, or None if there is no such item. */
static kl_pickle_node item_of(const machine *m, uint32_t tuple, uint32_t index) {
    if (at(m, tuple)->type != KL_NODE_TUPLE || index >= at(m, tuple)->items.count) return *at(m, 0);
    uint32_t link = at(m, tuple)->items.first;
    while (index--) link = at(m, link)->link.next;
    return *at(m, at(m, link)->link.value);
}

static kl_text string_of(machine *m, kl_pickle_node node) {
    if (node.type == KL_NODE_CELL && node.cell.kind == KL_CELL_STRING) return node.cell.text;
    fail(m);
    return kl_text_of("");
}

static void push_function(machine *m, kl_text module, kl_text name) {
    static const struct {
        const char *module, *name;
        uint32_t function;
    } known[] = {
        {"numpy.core.multiarray", "_reconstruct", RECONSTRUCT},
        {"numpy._core.multiarray", "_reconstruct", RECONSTRUCT},
        {"numpy.core.multiarray", "scalar", SCALAR},
        {"numpy._core.multiarray", "scalar", SCALAR},
        {"numpy.core.numeric", "_frombuffer", FROM_BUFFER},
        {"numpy._core.numeric", "_frombuffer", FROM_BUFFER},
        {"numpy", "ndarray", NDARRAY},
        {"numpy", "dtype", DTYPE},
        {"_codecs", "encode", ENCODE},
        {"__builtin__", "bytes", BYTES},
    };
    for (size_t i = 0; i < KL_COUNT(known); i++) {
        if (!kl_text_is(module, known[i].module) || !kl_text_is(name, known[i].name)) continue;
        push(m, make(m, (kl_pickle_node){KL_NODE_FUNCTION, .function = known[i].function}));
        return;
    }
    if (!m->in.failed)
        kl_row_reject(m->row, "the pickle calls %s.%s, and Kilter runs no code from data",
                      kl_excerpt_of(module).text, kl_excerpt_of(name).text);
}

static kl_pickle_node dtype_of(machine *m, kl_text name) {
    static const char *const known[] = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"};
    for (size_t i = 0; i < KL_COUNT(known); i++)
        if (kl_text_is(name, known[i]))
            return (kl_pickle_node){KL_NODE_DTYPE,
                                    .array = {.kind = (char)(name.at[0] == 'b' ? 'i' : name.at[0]),
                                              .size = (uint8_t)(name.at[1] - '0')}};
    if (!m->in.failed) kl_row_reject(m->row, "NumPy's type '%s' is not read", kl_excerpt_of(name).text);
    return *at(m, 0);
}

static kl_pickle_node array_of(machine *m, kl_pickle_node dtype, kl_pickle_node data, bool fortran) {
    kl_text bytes = string_of(m, data);
    if (dtype.type != KL_NODE_DTYPE || bytes.size % dtype.array.size) return *at(m, fail(m));
    if (fortran) kl_row_reject(m->row, "an array is in Fortran order; write it with numpy.ascontiguousarray");
    dtype.type = KL_NODE_ARRAY;
    dtype.array.bytes = bytes;
    return dtype;
}

static kl_pickle_node scalar_of(machine *m, kl_pickle_node array) {
    if (m->in.failed) return array;
    kl_reader reader = kl_text_reader(array.array.bytes);
    kl_cell cell = kl_read_cell(&reader, array.array.kind, array.array.size, array.array.big_endian, 0);
    return reader.failed ? *at(m, fail(m)) : (kl_pickle_node){KL_NODE_CELL, .cell = cell};
}

static void reduce(machine *m) {
    uint32_t arguments = pop(m);
    kl_pickle_node callee = *at(m, pop(m)), first = item_of(m, arguments, 0),
                   second = item_of(m, arguments, 1);
    switch (callee.type == KL_NODE_FUNCTION ? callee.function : NDARRAY) {
    case RECONSTRUCT: push(m, make(m, (kl_pickle_node){KL_NODE_ARRAY, .array = {.kind = 0}})); break;
    case SCALAR: push(m, make(m, scalar_of(m, array_of(m, first, second, false)))); break;
    case FROM_BUFFER:
        push(m, make(m, array_of(m, second, first, kl_text_is(string_of(m, item_of(m, arguments, 3)), "F"))));
        break;
    case DTYPE: push(m, make(m, dtype_of(m, string_of(m, first)))); break;
    case ENCODE: push_decoded(m, to_latin1, string_of(m, first)); break;
    case BYTES: push_text(m, kl_text_of(""), KL_CELL_STRING); break;
    default: fail(m);
    }
}

/* A dtype's state is (version, byte order, ...), and an array's is (version, shape, dtype, Fortran, bytes).
 */
static void build(machine *m) {
    uint32_t state = pop(m);
    kl_pickle_node *target = at(m, top(m)), fortran = item_of(m, state, 3);
    if (target->type == KL_NODE_DTYPE)
        target->array.big_endian = kl_text_is(string_of(m, item_of(m, state, 1)), ">");
    else if (target->type == KL_NODE_ARRAY && fortran.type == KL_NODE_CELL)
        *target = array_of(m, item_of(m, state, 2), item_of(m, state, 4),
                           fortran.cell.kind == KL_CELL_INTEGER && fortran.cell.integer);
    else
        fail(m);
}

static uint64_t read_memo_id(machine *m, uint8_t opcode) {
    uint64_t id = m->memo.count;
    if (opcode == 'p' || opcode == 'g') return kl_number_read_u64(read_line(m), &id) ? id : fail(m);
    return opcode == 0x94 ? id : kl_read_uint(&m->in, opcode == 'q' || opcode == 'h' ? 1 : 4, false);
}

static void memo_put(machine *m, uint8_t opcode) {
    uint64_t id = read_memo_id(m, opcode);
    if (m->memo.count == MOST_NODES) fail(m);
    if (!m->in.failed && !kl_id_map_add(&m->memo, kl_mix(id), top(m))) m->row->failed = m->in.failed = true;
}

static void memo_get(machine *m, uint8_t opcode) {
    int32_t place = kl_id_map_find(&m->memo, kl_mix(read_memo_id(m, opcode)));
    push(m, place < 0 ? fail(m) : (uint32_t)place);
}

static void step(machine *m, uint8_t opcode) {
    kl_text text;
    switch (opcode) {
    case 0x80: kl_read_u8(&m->in); break;  /* PROTO */
    case 0x95: kl_read_u64(&m->in); break; /* FRAME */
    case '(': push(m, MARK); break;
    case 'N': push(m, 0); break;
    case 0x88:
    case 0x89: push_integer(m, opcode == 0x88); break;
    case 'K': push_cell(m, kl_read_cell(&m->in, 'u', 1, false, 0)); break;
    case 'M': push_cell(m, kl_read_cell(&m->in, 'u', 2, false, 0)); break;
    case 'J': push_cell(m, kl_read_cell(&m->in, 'i', 4, false, 0)); break;
    case 'G': push_cell(m, kl_read_cell(&m->in, 'f', 8, true, 0)); break;
    case 0x8a: push_long(m); break;
    case 'I':
    case 'L':
    case 'F': push_digits(m, opcode); break;
    case 'S': push_decoded(m, unquote, read_line(m)); break;
    case 'V': push_decoded(m, unescape, read_line(m)); break;
    case 'U':
    case 'C':
    case 0x8c: push_counted(m, 1); break;
    case 'T':
    case 'B':
    case 'X': push_counted(m, 4); break;
    case 0x8d:
    case 0x8e:
    case 0x96: push_counted(m, 8); break;
    case ']': collect(m, KL_NODE_LIST, 0, false); break;
    case ')': collect(m, KL_NODE_TUPLE, 0, false); break;
    case '}': collect(m, KL_NODE_DICT, 0, false); break;
    case 'l': collect(m, KL_NODE_LIST, marked(m), true); break;
    case 't': collect(m, KL_NODE_TUPLE, marked(m), true); break;
    case 'd': collect(m, KL_NODE_DICT, marked(m), true); break;
    case 0x85:
    case 0x86:
    case 0x87: collect(m, KL_NODE_TUPLE, opcode - 0x84U, false); break;
    case 'a': extend(m, 1, false); break;
    case 's': extend(m, 2, false); break;
    case 'e':
    case 'u': extend(m, marked(m), true); break;
    case 'p':
    case 'q':
    case 'r':
    case 0x94: memo_put(m, opcode); break;
    case 'g':
    case 'h':
    case 'j': memo_get(m, opcode); break;
    case 'c':
        text = read_line(m);
        push_function(m, text, read_line(m));
        break;
    case 0x93:
        text = string_of(m, *at(m, pop(m)));
        push_function(m, string_of(m, *at(m, pop(m))), text);
        break;
    case 'R': reduce(m); break;
    case 'b': build(m); break;
    default: fail(m);
    }
}

bool kl_pickle_load(kl_text bytes, kl_row *row, uint32_t *root) {
    machine m = {.in = kl_text_reader(bytes), .row = row};
    row->nodes.size = row->stack.size = row->scratch.size = 0;
    /* Reserve the most that decoding can need: a byte may be unescaped to two, and those converted to one
     * more. */
    kl_buf_extend(&row->scratch, 3 * bytes.size);
    row->scratch.size = 0;
    make(&m, (kl_pickle_node){.type = KL_NODE_NONE});
    if (row->scratch.failed) fail(&m);
    for (uint8_t opcode; (opcode = kl_read_u8(&m.in)) != '.' && !m.in.failed && !row->lost;) step(&m, opcode);
    *root = pop(&m);
    free(m.memo.slots);
    row->failed |= row->scratch.failed || row->nodes.failed || row->stack.failed;
    if (m.in.failed || m.in.left || depth(&m)) return kl_row_reject(row, "it is not a pickle of plain data");
    return !row->lost;
}
