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
    KL_NODE_DICT, /* its items are keys and values in turn */
    KL_NODE_LINK, /* one item of those three */
    KL_NODE_FUNCTION,
    KL_NODE_DTYPE,
    KL_NODE_ARRAY,
} kl_pickle_node_type;

/* Nodes name each other by their places in row->nodes; the node at 0 is None. They may form loops. */
typedef struct {
    kl_pickle_node_type type;
    union {
        kl_cell cell;
        struct {
            uint32_t first, last, count; /* links */
        } items;
        struct {
            uint32_t value, next; /* 0: none */
        } link;
        uint32_t function;
        struct {
            kl_text bytes;
            char kind; /* 'f', 'i' or 'u'; 0 until it is known */
            uint8_t size;
            bool big_endian;
        } array; /* or dtype */
    };
} kl_pickle_node;

static inline kl_pickle_node *kl_node_at(const kl_row *row, uint32_t place) {
    return (kl_pickle_node *)row->nodes.data + place;
}

/* Builds the graph in the row's buffers, or rejects the row and gives false. */
bool kl_pickle_load(kl_text bytes, kl_row *row, uint32_t *root);

#endif
