#include "compat/queue/queue_store.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "base/hash.h"
#include "base/json.h"
#include "compat/etcd/lease_lock.h"
#include "compat/etcd/resume_pass.h"
#include "compat/etcd/secret.h"
#include "compat/protocol/queue_messages.h"
#include "job/partition_map.h"
#include "proto/master_query.h"
#include "store/etcd_gateway.h"

#define LOCK_KEY "master/lock"
#define STATE_KEY KL_QUEUE_STATE_KEY
#define PIECE_KEY "master/data/%" PRIu64

enum { FORMAT = 1, PIECE_BYTES = 128 << 10, PROBE_MS = 200, WATCH_MS = 100, WRITE_TRIES = 3 };

struct kl_queue_store {
    kl_store *store;
    kl_lease_lock *lock;
    uint64_t id;
    char address[KL_ADDRESS_BYTES];
    kl_revision state_revision;
    kl_buf value;         /* This is the last value that was read. */
    kl_buf packed;        /* This is the compressed list of chunks, which is stored in pieces. */
    json_t *dataset_info; /* This describes the data set, and is NULL until there is one. */
    char *state;          /* This is the newest state, which may not have reached etcd yet. */
    uint32_t resume_pass;
    bool began_empty, locked, pieces_stored, address_stored;
};

kl_code kl_queue_store_open(const char *endpoints, uint32_t ttl_ms, uint64_t id, const char *address,
                            const kl_log *log, kl_queue_store **out, kl_error *err) {
    kl_queue_store *self = *out = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    self->id = id;
    snprintf(self->address, sizeof self->address, "%s", address);
    if (!kl_store_open_endpoints(endpoints, &self->store, err) &&
        !kl_lease_lock_open(endpoints, ttl_ms, log, &self->lock, err))
        return KL_OK;
    kl_queue_store_close(self);
    *out = NULL;
    return kl_wrap(err, "-endpoints");
}

void kl_queue_store_close(kl_queue_store *self) {
    if (!self) return;
    kl_lease_lock_close(self->lock);
    kl_store_close(self->store);
    kl_buf_free(&self->value);
    kl_buf_free(&self->packed);
    json_decref(self->dataset_info);
    free(self->state);
    free(self);
}

/* *out is NULL if the key is absent. */
static kl_code read_state(kl_queue_store *self, json_t **out, kl_error *err) {
    if (kl_store_get_json(self->store, STATE_KEY, out, &self->state_revision, err)) return err->code;
    if (!self->state_revision) return KL_OK;
    if (kl_json_get_integer(*out, "format") == FORMAT) return KL_OK;
    json_decref(*out);
    *out = NULL;
    return kl_fail(err, KL_ECORRUPT, 0,
                   "etcd's key /" STATE_KEY
                   " was written by Paddle's master or a later Kilter: delete it, or "
                   "end -endpoints with /A-NEW-NAME");
}

static kl_code check_lock(const kl_queue_store *self, kl_error *err) {
    return kl_lease_lock_is_lost(self->lock) ? kl_fail(err, KL_ECONFLICT, 0, "another master has taken over")
                                             : KL_OK;
}

/* Writes a key under the lock's guard. The lock alone decides who may write, so a wrong *revision is
 * corrected and the write repeated. If a key that was written before is absent, etcd has lost its data. */
static kl_code put(kl_queue_store *self, const char *key, const char *value, kl_revision *revision,
                   kl_error *err) {
    for (int i = 0; i < WRITE_TRIES; i++) {
        kl_guard guard = kl_lease_lock_guard(self->lock);
        kl_revision guess = *revision;
        kl_code rc = kl_store_swap(self->store, &guard, key, value, 0, revision, err);
        if (rc != KL_ECONFLICT) return rc;
        if (check_lock(self, err)) return err->code;
        kl_revision found;
        if (kl_store_get(self->store, key, &self->value, &found, err)) return err->code;
        *revision = found;
        if (guess && !found) {
            self->pieces_stored = self->address_stored = false;
            return kl_fail(err, KL_EUNAVAILABLE, 0,
                           "etcd has lost the queue's state, which is written again");
        }
    }
    return kl_fail(err, KL_EUNAVAILABLE, 0, "the lock in etcd is in doubt");
}

static kl_code put_pieces(kl_queue_store *self, kl_error *err) {
    kl_code rc = KL_OK;
    for (uint64_t i = 0; !rc && i * PIECE_BYTES < self->packed.size; i++) {
        json_t *text = kl_gateway_bytes(self->packed.data + i * PIECE_BYTES,
                                        KL_MIN(self->packed.size - i * PIECE_BYTES, PIECE_BYTES));
        rc = text ? put(self, kl_path_of(PIECE_KEY, i).text, json_string_value(text), &(kl_revision){0}, err)
                  : kl_fail_memory(err);
        json_decref(text);
    }
    return rc;
}

/* Writes the pieces, then the state, then the address, so that each key refers only to what is already
 * there. */
static kl_code flush(kl_queue_store *self, kl_error *err) {
    if (!self->pieces_stored && put_pieces(self, err)) return err->code;
    self->pieces_stored = true;
    if (put(self, STATE_KEY, self->state, &self->state_revision, err)) return err->code;
    if (!self->address_stored && put(self, KL_QUEUE_ADDRESS_KEY, self->address, &(kl_revision){0}, err))
        return err->code;
    self->address_stored = true;
    return KL_OK;
}

static kl_code pack(kl_queue_store *self, const kl_queue_dataset *dataset, kl_error *err) {
    kl_buf plain = {0};
    kl_recordio_index_encode(&dataset->chunks, 0, dataset->chunks.list.count, &plain);
    size_t room = ZSTD_compressBound(plain.size), plain_size = plain.size;
    uint8_t *to = plain.failed ? NULL : kl_buf_extend(&self->packed, room);
    size_t size = to ? ZSTD_compress(to, room, plain.data, plain.size, ZSTD_CLEVEL_DEFAULT) : 0;
    kl_buf_free(&plain);
    if (!to || ZSTD_isError(size)) return kl_fail_memory(err);
    self->packed.size = size;
    self->pieces_stored = false;
    self->dataset_info =
        json_pack("{sI sI so sI so}", "bytes", (json_int_t)plain_size, "packed", (json_int_t)size, "hash",
                  kl_json_id(kl_hash(to, size, 0)), "chunks_per_task", (json_int_t)dataset->chunks_per_task,
                  "patterns", kl_json_id(dataset->patterns_hash));
    return self->dataset_info ? KL_OK : kl_fail_memory(err);
}

static kl_code set_state(kl_queue_store *self, json_t *tasks, kl_error *err) {
    json_t *state = json_pack("{si so sO* sO}", "format", FORMAT, "master", kl_json_id(self->id), "data",
                              self->dataset_info, "progress", tasks);
    free(self->state);
    self->state = json_dumps(state, JSON_COMPACT);
    json_decref(state);
    return self->state ? KL_OK : kl_fail_memory(err);
}

kl_code kl_queue_store_save(kl_queue_store *self, const kl_queue_dataset *dataset, json_t *tasks,
                            kl_error *err) {
    if (dataset && !self->dataset_info && pack(self, dataset, err)) return err->code;
    return set_state(self, tasks, err) ? err->code : flush(self, err);
}

/* The pservers may reach a new etcd before the master or after it. */
static kl_code read_resume_pass(kl_queue_store *self, kl_error *err) {
    kl_code rc = self->began_empty ? kl_resume_read(self->store, &self->resume_pass, err) : KL_OK;
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

uint32_t kl_queue_store_resume_pass(const kl_queue_store *self) { return self->resume_pass; }

kl_code kl_queue_store_check(kl_queue_store *self, kl_error *err) {
    if (check_lock(self, err) || read_resume_pass(self, err)) return err->code;
    kl_code rc =
        self->address_stored ? kl_store_watch(self->store, STATE_KEY, self->state_revision, 0, err) : KL_OK;
    return !rc ? flush(self, err) : rc == KL_EAGAIN ? KL_OK : rc;
}

static kl_code fail_damaged(kl_error *err) {
    return kl_fail(
        err, KL_ECORRUPT, 0,
        "the task queue's state in etcd is damaged: delete the keys under /master/ to start afresh");
}

static kl_code get_pieces(kl_queue_store *self, kl_error *err) {
    self->packed.size = 0;
    for (uint64_t i = 0; self->packed.size < (uint64_t)kl_json_get_integer(self->dataset_info, "packed");
         i++) {
        if (kl_store_get(self->store, kl_path_of(PIECE_KEY, i).text, &self->value, &(kl_revision){0}, err))
            return err->code;
        json_t *piece = json_pack("{ss}", "bytes", (char *)self->value.data);
        bool read = piece && self->value.size && kl_gateway_read_bytes(piece, "bytes", &self->packed);
        json_decref(piece);
        if (!read) return fail_damaged(err);
    }
    bool whole =
        kl_hash(self->packed.data, self->packed.size, 0) == kl_json_get_id(self->dataset_info, "hash");
    return whole ? KL_OK : fail_damaged(err);
}

static kl_code unpack(kl_queue_store *self, uint64_t task_count, kl_queue_dataset *dataset, kl_error *err) {
    size_t size = (size_t)kl_json_get_integer(self->dataset_info, "bytes");
    if (size != ZSTD_getFrameContentSize(self->packed.data, self->packed.size)) return fail_damaged(err);
    uint8_t *plain = malloc(size);
    if (!plain) return kl_fail_memory(err);
    bool read = ZSTD_decompress(plain, size, self->packed.data, self->packed.size) == size &&
                kl_recordio_index_decode(&(kl_reader){.at = plain, .left = size}, &dataset->chunks);
    free(plain);
    uint64_t per_task = dataset->chunks_per_task =
        (uint64_t)kl_json_get_integer(self->dataset_info, "chunks_per_task");
    dataset->patterns_hash = kl_json_get_id(self->dataset_info, "patterns");
    read = read && per_task && (dataset->chunks.list.count + per_task - 1) / per_task == task_count;
    return read ? KL_OK : fail_damaged(err);
}

static kl_code load(kl_queue_store *self, kl_queue_dataset *dataset, kl_tasks *tasks, kl_error *err) {
    json_t *state;
    if (read_state(self, &state, err)) return err->code;
    json_decref(self->dataset_info);
    self->dataset_info = json_incref(json_object_get(state, "data"));
    bool read = !state || kl_tasks_from_json(json_object_get(state, "progress"), tasks);
    json_decref(state);
    if (!read || !self->dataset_info != !tasks->count) return fail_damaged(err);
    if (self->dataset_info && (get_pieces(self, err) || unpack(self, tasks->count, dataset, err)))
        return err->code;
    self->began_empty = !self->dataset_info;
    if (read_resume_pass(self, err)) return err->code;
    self->pieces_stored = true;
    self->address_stored = false;
    json_t *progress = kl_tasks_to_json(tasks);
    kl_code rc = kl_queue_store_save(self, NULL, progress, err);
    json_decref(progress);
    return rc;
}

/* Safety comes from the guarded writes, so a holder that is certainly dead is not waited for. */
static bool is_gone(const kl_queue_store *self, uint64_t id, const char *address) {
    if (id == self->id || !strcmp(address, self->address)) return true;
    json_t *status;
    kl_access access;
    kl_error ignored;
    if (kl_shared_secret_look_up(self->store, &access, &ignored)) return false;
    kl_code rc = kl_ask(&access, address, id, &(kl_message){.type = KL_QUERY}, PROBE_MS, &status, &ignored);
    json_decref(status);
    return rc == KL_ENOTFOUND;
}

/* The lock's value is "ID ADDRESS". */
static kl_code take_lock(kl_queue_store *self, kl_error *err) {
    kl_revision revision;
    if (kl_store_get(self->store, LOCK_KEY, &self->value, &revision, err)) return err->code;
    char *address;
    uint64_t id = strtoull((char *)self->value.data, &address, 16);
    address += *address == ' ';
    if (revision && !is_gone(self, id, address)) {
        kl_store_watch(self->store, LOCK_KEY, revision, WATCH_MS, err);
        return kl_fail(err, KL_EAGAIN, 0, "standing by: the master at %s leads", address);
    }
    kl_path value = kl_path_of("%016" PRIx64 " %s", self->id, self->address);
    kl_code rc = kl_lease_lock_try(self->lock, LOCK_KEY, value.text, revision, err);
    return rc == KL_ECONFLICT ? kl_fail(err, KL_EAGAIN, 0, "standing by: another master was quicker") : rc;
}

kl_code kl_queue_store_lead(kl_queue_store *self, kl_queue_dataset *dataset, kl_tasks *tasks, kl_error *err) {
    if (!self->locked && take_lock(self, err)) return err->code;
    self->locked = true;
    return load(self, dataset, tasks, err);
}
