#include "data/formats/pickle.h"

#include "data/formats/pickle_load.h"

enum { DEEPEST = 16, MOST_GROWTH = 16, NAME_BYTES = 8 };

typedef struct {
    kl_row *row;
    size_t budget; /* It limits the work, since shared references let a small pickle expand exponentially. */
} walker;

static uint32_t last_column(const kl_row *row) { return (uint32_t)row->names.count - 1; }

static bool spend(walker *w, size_t work) {
    if (work > w->budget)
        return kl_row_reject(w->row, "the pickle repeats its parts beyond the limit of %d times its size",
                             MOST_GROWTH);
    w->budget -= work;
    return true;
}

static size_t work_of(const kl_pickle_node *node) {
    if (node->type == KL_NODE_ARRAY) return 1 + node->array.bytes.size;
    return node->type == KL_NODE_CELL && node->cell.kind <= KL_CELL_STRING ? 1 + node->cell.text.size / 16
                                                                           : 1;
}

static bool add_array(kl_row *row, const kl_pickle_node *node) {
    if (node->array.kind == 'u' && node->array.size == 1 && node->array.bytes.size > 1)
        return kl_row_add(
            row, (kl_cell){.text = node->array.bytes, .column = last_column(row), .kind = KL_CELL_PIXELS});
    for (kl_reader reader = kl_text_reader(node->array.bytes); reader.left;)
        if (!kl_row_add(row, kl_read_cell(&reader, node->array.kind, node->array.size, node->array.big_endian,
                                          last_column(row))))
            return false;
    return true;
}

static bool read_pair(const kl_row *row, const kl_pickle_node *node, kl_cell *out) {
    if (node->type != KL_NODE_TUPLE || node->items.count != 2) return false;
    const kl_pickle_node *key = kl_node_at(row, kl_node_at(row, node->items.first)->link.value);
    const kl_pickle_node *value = kl_node_at(row, kl_node_at(row, node->items.last)->link.value);
    if (key->type != KL_NODE_CELL || value->type != KL_NODE_CELL) return false;
    *out = (kl_cell){.column = last_column(row), .kind = KL_CELL_PAIR};
    if (key->cell.kind == KL_CELL_INTEGER)
        out->pair.key = (uint64_t)key->cell.integer;
    else if (key->cell.kind != KL_CELL_TEXT || !kl_number_read_u64(key->cell.text, &out->pair.key))
        return false;
    if (value->cell.kind == KL_CELL_TEXT)
        return kl_number_read(value->cell.text, KL_MARK_POINT, &out->pair.value) == KL_NUMBER;
    out->pair.value = value->cell.kind == KL_CELL_REAL ? value->cell.real : (double)value->cell.integer;
    return value->cell.kind != KL_CELL_STRING;
}

static bool add_value(walker *w, uint32_t place, int depth) {
    kl_row *row = w->row;
    const kl_pickle_node *node = kl_node_at(row, place);
    kl_cell cell = {.text = {"", 0}, .kind = KL_CELL_TEXT};
    if (depth > DEEPEST) return kl_row_reject(row, "the pickle's lists are over %d deep", DEEPEST);
    if (!spend(w, work_of(node))) return false;
    if (node->type == KL_NODE_NONE && !depth) return true;
    if (node->type == KL_NODE_CELL) cell = node->cell;
    cell.column = last_column(row);
    if (node->type <= KL_NODE_CELL || (depth && read_pair(row, node, &cell))) return kl_row_add(row, cell);
    if (node->type == KL_NODE_ARRAY && node->array.kind) return add_array(row, node);
    if (node->type != KL_NODE_LIST && node->type != KL_NODE_TUPLE)
        return kl_row_reject(row, "a column of the pickle holds neither numbers nor strings");
    for (uint32_t link = node->items.first; link; link = kl_node_at(row, link)->link.next)
        if (!add_value(w, kl_node_at(row, link)->link.value, depth + 1)) return false;
    return true;
}

static const kl_text *string_at(const kl_row *row, uint32_t place) {
    const kl_pickle_node *node = kl_node_at(row, place);
    return node->type == KL_NODE_CELL && node->cell.kind == KL_CELL_STRING ? &node->cell.text : NULL;
}

static bool add_dict(walker *w, const kl_pickle_node *dict) {
    kl_row *row = w->row;
    for (uint32_t link = dict->items.first; link;) {
        const kl_pickle_node *key = kl_node_at(row, link), *value = kl_node_at(row, key->link.next);
        const kl_text *name = string_at(row, key->link.value), *label = string_at(row, value->link.value);
        link = value->link.next;
        if (!name) return kl_row_reject(row, "the keys of the pickled dict are not strings");
        if (label && kl_text_is(*name, KL_LABEL_KEY))
            row->label_name = *label;
        else if (!spend(w, name->size) || !kl_row_add_name(row, *name) || !add_value(w, value->link.value, 0))
            return false;
    }
    return true;
}

/* A tuple's columns are named by their indices. The loader no longer needs row->stack, so the names are
 * stored there. */
static bool add_tuple(walker *w, const kl_pickle_node *tuple) {
    kl_row *row = w->row;
    char *names = (char *)kl_buf_extend(&row->stack,
                                        (size_t)KL_MIN(tuple->items.count, KL_MAX_COLUMNS + 1) * NAME_BYTES);
    if (!names) return kl_row_fail_memory(row);
    for (uint32_t link = tuple->items.first; link; link = kl_node_at(row, link)->link.next) {
        char *end = names += NAME_BYTES, *start = end;
        for (size_t number = row->names.count; number || start == end; number /= 10)
            *--start = (char)('0' + number % 10);
        if (!kl_row_add_name(row, (kl_text){start, (size_t)(end - start)}) ||
            !add_value(w, kl_node_at(row, link)->link.value, 0))
            return false;
    }
    return true;
}

bool kl_pickle_parse(kl_text bytes, kl_row *row) {
    uint32_t root;
    if (!kl_pickle_load(bytes, row, &root)) return false;
    walker w = {row, MOST_GROWTH * bytes.size};
    const kl_pickle_node *node = kl_node_at(row, root);
    if (node->type == KL_NODE_DICT) return add_dict(&w, node);
    if (node->type == KL_NODE_LIST || node->type == KL_NODE_TUPLE) return add_tuple(&w, node);
    return kl_row_add_name(row, kl_text_of("0")) && add_value(&w, root, 0);
}
