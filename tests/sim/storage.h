/* storage.h: an object store in memory. It has no rename, append, lock or mmap. It can lose requests and
 * replies, fill up, lose power, and stop in the middle of a process's work. The world delays its replies. */
#ifndef KL_SIM_STORAGE_H
#define KL_SIM_STORAGE_H

#include "base/hash.h"
#include "storage/storage.h"

typedef struct {
    char *key;
    kl_buf bytes;
    bool is_durable;
} sim_object;

typedef struct {
    kl_storage storage; /* This is first, so that the interface is its store. */
    KL_LIST(sim_object *) objects;
    bool checkpoints_full;
    int64_t
        writes_left; /* After this many, every write fails as if the writer had died. Negative is no limit. */
    uint32_t loss_odds; /* One call in this many loses its request or its reply. With 0, none does. */
    kl_rng rng;
    uint64_t
        lost_replies; /* These are the changes that took effect while their callers were told otherwise. */
} sim_storage;

void sim_storage_init(sim_storage *store, const char *url);
void sim_storage_free(sim_storage *store);
sim_object *sim_storage_find(const sim_storage *store, const char *key);
/* Drops every object that was put as a report. */
void sim_storage_lose_power(sim_storage *store);

/* The simulator has no use for a failed allocation. */
void *sim_allocate(size_t size_bytes);
#define sim_push(list, ...) ((void)(kl_list_push(list, __VA_ARGS__) || (__builtin_trap(), false)))

#endif
