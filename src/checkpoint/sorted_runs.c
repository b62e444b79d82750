/* A run is a sequence of pieces, each of which is read with one request:
 *
 *     keys | u64 their hash | rows | u64 their hash */
#include "checkpoint/sorted_runs.h"

#include <stdlib.h>
#include <string.h>

#include "base/future.h"
#include "base/thread_pool.h"
#include "params/key_sort.h"

/* All that it holds is removed, so it has a name that no folder of the user's has. */
#define RUNS_FOLDER ".kilter-sorting"

/* A merge holds two pieces of every run. */
enum { PIECE_BYTES = 384 << 10, HELD_BYTES = 16 << 20, HASH_BYTES = 8, LOOK_AHEAD = 16 };

static size_t row_bytes(const kl_sorted_table *table) { return table->width * sizeof(float); }
static size_t entry_bytes(const kl_sorted_table *table) { return sizeof(uint64_t) + row_bytes(table); }
static size_t piece_rows(const kl_sorted_table *table) { return KL_MAX(PIECE_BYTES / entry_bytes(table), 1); }

static kl_path key_of(const kl_sorted_table *table, uint32_t shard) {
    return kl_path_of(RUNS_FOLDER "/%s-%u-%u", table->store->name, table->table, shard);
}

static void write_column(kl_buf *out, const void *items, size_t size, const uint64_t *places, size_t count) {
    const uint8_t *from = items;
    uint8_t *to = kl_buf_extend(out, count * size);
    if (!to) return;
    for (size_t i = 0; i < count; i++) {
        if (i + LOOK_AHEAD < count) __builtin_prefetch(from + places[i + LOOK_AHEAD] * size);
        memcpy(to + i * size, from + places[i] * size, size);
    }
    kl_write_u64(out, kl_hash(to, count * size, 0));
}

kl_code kl_sorted_table_add(kl_sorted_table *table, uint32_t shard, const uint64_t *keys, const float *rows,
                            size_t count, kl_error *err) {
    kl_sorted_run *run = &table->runs[shard];
    if (!(run->count = count)) return KL_OK;
    kl_sorter order = {0};
    kl_upload *upload = NULL;
    kl_code rc = kl_sort(&order, keys, count, err);
    size_t bytes = count * entry_bytes(table);
    if (!rc && atomic_fetch_add(&table->store->bytes, bytes) + bytes > HELD_BYTES)
        rc = kl_storage_begin_put(table->store->storage, key_of(table, shard).text, &upload, err);
    for (size_t at = 0; !rc && at < count; at += piece_rows(table)) {
        size_t n = KL_MIN(count - at, piece_rows(table));
        write_column(&run->held, keys, sizeof *keys, order.places.at + at, n);
        write_column(&run->held, rows, row_bytes(table), order.places.at + at, n);
        if (run->held.failed) rc = kl_fail_memory(err);
        if (rc || !upload) continue;
        rc = kl_upload_write(upload, run->held.data, run->held.size, err);
        run->held.size = 0;
    }
    if (!rc && upload) rc = kl_upload_commit(upload, KL_PUT_REPORT, err);
    if (upload) kl_buf_free(&run->held);
    kl_upload_end(upload);
    kl_sorter_free(&order);
    return rc;
}

uint64_t kl_sorted_table_count(const kl_sorted_table *table) {
    uint64_t count = 0;
    for (size_t s = 0; s < KL_SHARDS; s++) count += table->runs[s].count;
    return count;
}

/* A place in one run. The next piece is fetched while the current one is merged. */
typedef struct {
    const kl_sorted_table *table;
    uint32_t shard;
    bool wants_rows;
    const uint8_t *key, *row;
    size_t left;    /* The entries of the current piece that have not been merged. */
    uint64_t taken; /* The entries of the current and earlier pieces. */
    kl_buf current, next;
    kl_future fetch;
} run_cursor;

static size_t next_count(const run_cursor *c) {
    return KL_MIN(c->table->runs[c->shard].count - c->taken, piece_rows(c->table));
}

static uint64_t next_offset(const run_cursor *c) {
    return c->taken * entry_bytes(c->table) + c->taken / piece_rows(c->table) * 2 * HASH_BYTES;
}

static bool is_sound(const uint8_t *column, size_t size) {
    uint64_t hash = kl_hash(column, size, 0);
    return !memcmp(column + size, &hash, HASH_BYTES);
}

static kl_code fetch_next(void *context, kl_error *err) {
    run_cursor *c = context;
    kl_storage *storage = c->table->store->storage;
    kl_path key = key_of(c->table, c->shard);
    size_t keys = next_count(c) * sizeof(uint64_t), rows = next_count(c) * row_bytes(c->table);
    size_t size = keys + HASH_BYTES + (c->wants_rows ? rows + HASH_BYTES : 0);
    c->next.size = 0;
    if (kl_storage_get_range(storage, key.text, next_offset(c), size, &c->next, &(uint64_t){0}, err))
        return err->code;
    if (c->next.size == size && is_sound(c->next.data, keys) &&
        (!c->wants_rows || is_sound(c->next.data + keys + HASH_BYTES, rows)))
        return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "%s fails its checksum", kl_storage_name(storage, key.text).text);
}

static void start_fetch(run_cursor *c) {
    if (next_count(c) && !c->table->runs[c->shard].held.size) kl_future_start(&c->fetch, fetch_next, c);
}

/* Moves to the next piece. At the end of the run, nothing is left. */
static kl_code refill(run_cursor *c, kl_error *err) {
    const kl_buf *held = &c->table->runs[c->shard].held;
    if (!(c->left = next_count(c))) return KL_OK;
    if (kl_future_wait(&c->fetch, err)) {
        /* To the caller, those two codes mean a damaged checkpoint. */
        if (err->code != KL_ENOTFOUND && err->code != KL_ECORRUPT) return err->code;
        c->table->store->lost = true;
        return err->code = KL_EIO;
    }
    KL_SWAP(c->current, c->next);
    c->key = held->size ? held->data + next_offset(c) : c->current.data;
    c->row = c->key + c->left * sizeof(uint64_t) + HASH_BYTES;
    c->taken += c->left;
    start_fetch(c);
    return KL_OK;
}

typedef struct {
    uint64_t key;
    run_cursor *from;
} heap_entry;

static heap_entry entry_of(run_cursor *c) {
    heap_entry entry = {.from = c};
    memcpy(&entry.key, c->key, sizeof entry.key);
    return entry;
}

static void sift_down(heap_entry *heap, size_t count, size_t at) {
    heap_entry moving = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1].key < heap[child].key;
        if (moving.key <= heap[child].key) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

static kl_code merge(run_cursor *cursors, kl_merge_output *output, void *context, kl_error *err) {
    heap_entry heap[KL_SHARDS];
    size_t count = 0, size = row_bytes(cursors->table);
    for (run_cursor *c = cursors; c < cursors + KL_SHARDS; c++) {
        if (refill(c, err)) return err->code;
        if (c->left) heap[count++] = entry_of(c);
    }
    for (size_t at = count / 2; at--;) sift_down(heap, count, at);
    while (count) {
        run_cursor *c = heap->from;
        if (c->wants_rows ? output(context, c->row, size, err)
                          : output(context, c->key, sizeof heap->key, err))
            return err->code;
        c->key += sizeof heap->key;
        if (c->wants_rows) c->row += size;
        if (!--c->left && refill(c, err)) return err->code;
        *heap = c->left ? entry_of(c) : heap[--count];
        sift_down(heap, count, 0);
    }
    return KL_OK;
}

kl_code kl_sorted_table_merge(const kl_sorted_table *table, bool rows, kl_merge_output *output, void *context,
                              kl_error *err) {
    run_cursor *cursors = calloc(KL_SHARDS, sizeof *cursors);
    if (!cursors) return kl_fail_memory(err);
    for (uint32_t s = 0; s < KL_SHARDS; s++) {
        cursors[s] = (run_cursor){.table = table, .shard = s, .wants_rows = rows};
        start_fetch(&cursors[s]);
    }
    kl_code rc = merge(cursors, output, context, err);
    for (run_cursor *c = cursors; c < cursors + KL_SHARDS; c++) {
        kl_future_wait(&c->fetch, NULL);
        kl_buf_free(&c->current);
        kl_buf_free(&c->next);
    }
    free(cursors);
    return rc;
}

void kl_sorted_table_free(kl_sorted_table *table) {
    for (size_t s = 0; s < KL_SHARDS; s++) kl_buf_free(&table->runs[s].held);
}

typedef struct {
    kl_storage *storage;
    kl_strings names;
} stored_runs;

static kl_code remove_run(void *context, uint32_t item, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    const stored_runs *runs = context;
    return kl_storage_remove(runs->storage, kl_path_of(RUNS_FOLDER "/%s", runs->names.at[item]).text, err);
}

void kl_run_store_clear(kl_run_store *store) {
    if (store->bytes <= HELD_BYTES) return;
    stored_runs runs = {.storage = store->storage};
    kl_error ignored; /* What is left only takes up room. */
    kl_thread_pool *pool = kl_thread_pool_new(KL_MAX_THREADS);
    if (!kl_storage_list(store->storage, RUNS_FOLDER, &runs.names, &ignored) &&
        !kl_thread_pool_try(pool, (uint32_t)runs.names.count, UINT32_MAX, remove_run, &runs, &ignored))
        kl_storage_remove(store->storage, RUNS_FOLDER, &ignored);
    kl_thread_pool_free(pool);
    kl_strings_free(&runs.names);
}
