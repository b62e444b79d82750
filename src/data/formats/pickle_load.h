/* pickle_load.h: a Python pickle, of protocol 0 to 5, as a graph of plain values. Nothing in it is run or
 * imported: the few NumPy functions that rebuild arrays are known by name, and any other name is refused. */
#ifndef KL_DATA_FORMATS_PICKLE_LOAD_H
#define KL_DATA_FORMATS_PICKLE_LOAD_H

#include "data/formats/binary_records.h"

typedef enum {
    KL_NODE_NONE,
    KL_NODE_CELL,
    KL_NODE_LIST,
    KL_NODE_TUPLE,
    KL_NODE_DICT, /* Its items alternate between keys and values. */
    KL_NODE_LINK, /* It is one item of a list, tuple or dict. */
    KL_NODE_FUNCTION,
    KL_NODE_DTYPE,
    KL_NODE_ARRAY,
} kl_pickle_node_type;

/* Nodes refer to each other by their indices in row->nodes, and may form cycles. Node 0 is None. */
typedef struct {
    kl_pickle_node_type type;
    union {
        kl_cell cell;
        struct {
            uint32_t first, last, count; /* `first` and `last` are link nodes. */
        } items;
        struct {
            uint32_t value, next; /* `next` is 0 after the last item. */
        } link;
        uint32_t function;
        struct {
            kl_text bytes;
            char kind; /* It is 'f', 'i' or 'u', or 0 until it is known. */
            uint8_t size;
            bool big_endian;
        } array; /* A dtype node uses this too, without `bytes`. */
    };
} kl_pickle_node;

static inline kl_pickle_node *kl_node_at(const kl_row *row, uint32_t place) {
    return (kl_pickle_node *)row->nodes.data + place;
}

/* Builds the graph in the row's buffers, or rejects the row and gives false. */
bool kl_pickle_load(kl_text bytes, kl_row *row, uint32_t *root);

#endif
