#include "net/io.h"

bool kl_pieces_add(kl_pieces *pieces, void *data, size_t size, kl_blob *owner) {
    if (!size) return true;
    if (pieces->count) {
        kl_piece *last = &pieces->at[pieces->count - 1];
        if (last->owner == owner && (char *)last->data + last->size == data) {
            last->size += size;
            return true;
        }
    }
    return kl_list_push(pieces, (kl_piece){data, size, owner});
}

uint64_t kl_pieces_size(const kl_pieces *pieces) {
    uint64_t size = 0;
    for (size_t i = 0; pieces && i < pieces->count; i++) size += pieces->at[i].size;
    return size;
}
