/* storage.h: where a job keeps what outlives its processes, in the shape of an object store.
 *
 * An object has a key such as "checkpoints/NAME/manifest.json". It appears whole or not at all, and cannot be
 * renamed, appended to, locked or mapped. Calls block, and any thread may make them. Errors name the object,
 * and a missing one is KL_ENOTFOUND. */
#ifndef KL_STORAGE_STORAGE_H
#define KL_STORAGE_STORAGE_H

#include <jansson.h>
#include <stdatomic.h>

#include "base/fs.h"

typedef enum {
    KL_PUT_REPORT,   /* The object may be lost with the machine's power, which makes the put cheap. */
    KL_PUT_DURABLE,  /* The object survives a loss of power. */
    KL_PUT_IF_ABSENT /* The same, but an existing object stays, and the put gives KL_ECONFLICT. That object
                        may be the caller's own if a reply was lost, so read it to learn who won. */
} kl_put_mode;

typedef struct kl_storage kl_storage;

typedef struct {
    char *key;
    uint64_t size_bytes;
    uint64_t version; /* It changes when the object's bytes do. */
} kl_object;

typedef struct {
    kl_object *at;
    size_t count;
} kl_objects;

/* A put that is under way. One thread at a time may use it. A back end puts its own state after this. */
typedef struct {
    kl_storage *storage;
} kl_upload;

/* What a kind of storage provides. KL_EUNAVAILABLE means that the request or its reply was lost: the call is
 * then repeated, and must do no harm if it had taken effect. */
typedef struct {
    /* It is a service: a request takes time and costs money, and its URL is no path. Such a back end repeats
     * its own requests, with pauses, so KL_EUNAVAILABLE from it is final. */
    bool is_remote;
    kl_code (*get)(kl_storage *, const char *key, uint64_t offset, size_t most_bytes, kl_buf *out,
                   uint64_t *size_bytes, kl_error *);
    kl_code (*list)(kl_storage *, const char *prefix, kl_strings *names, kl_error *);
    kl_code (*remove)(kl_storage *, const char *key, kl_error *);
    kl_code (*begin_put)(kl_storage *, const char *key, kl_upload **out, kl_error *);
    kl_code (*write)(kl_upload *, const void *bytes, size_t n, kl_error *);
    kl_code (*commit)(kl_upload *, kl_put_mode, kl_error *);
    void (*end_put)(kl_upload *);
    /* Only remote storage has the rest. */
    kl_code (*get_versioned)(kl_storage *, const char *key, uint64_t offset, size_t most_bytes, kl_buf *out,
                             uint64_t *size_bytes, uint64_t *version, kl_error *);
    kl_code (*walk)(kl_storage *, const char *start, kl_objects *out, kl_error *);
    kl_code (*abort_uploads)(kl_storage *, kl_error *);
} kl_storage_backend;

/* It owns nothing, so it may be copied and needs no closing. It must outlive its uploads. */
struct kl_storage {
    const kl_storage_backend *backend;
    kl_path url;
    /* If this is set, it is asked before every change, and its error stops the change. */
    kl_code (*check_owner)(kl_storage *, kl_error *);
    uint64_t owner;
    /* The rest concerns only remote storage. By default a call waits out an outage of some minutes. */
    bool is_impatient;         /* A call gives up within seconds, for a caller that will try again anyway. */
    bool is_anonymous;         /* Requests carry no credentials. */
    const atomic_bool *cancel; /* Once this is set, calls fail at once. It may be NULL. */
};

/* `url` is the path of a folder, or s3://BUCKET/PREFIX; any other scheme is KL_EINVAL. Nothing is read or
 * made yet. */
kl_code kl_storage_open(kl_storage *storage, const char *url, kl_error *err);
/* Opens the folder of the object at s3://BUCKET/PATH, and gives its key there. */
kl_code kl_storage_open_object(kl_storage *storage, const char *url, kl_path *key, kl_error *err);
static inline bool kl_storage_is_remote(const kl_storage *storage) {
    return storage->backend && storage->backend->is_remote;
}
/* Gives a copy whose calls give up within seconds, and at once when `cancel`, which may be NULL, is set. */
kl_storage kl_storage_impatient(const kl_storage *storage, const atomic_bool *cancel);
/* The name of an object in messages. */
kl_path kl_storage_name(const kl_storage *storage, const char *key);

/* Appends the object's bytes from `offset` on to `out`: `most_bytes`, or fewer at its end. *size_bytes gets
 * the size of the whole object. */
kl_code kl_storage_get_range(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                             kl_buf *out, uint64_t *size_bytes, kl_error *err);
/* The same, with the version of the object that the bytes are from. In a folder that is always 0, and it may
 * be for an empty object. */
kl_code kl_storage_get_versioned(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                                 kl_buf *out, uint64_t *size_bytes, uint64_t *version, kl_error *err);
kl_code kl_storage_stat(kl_storage *storage, const char *key, uint64_t *size_bytes, kl_error *err);
/* Appends the whole object to `out`. KL_ECORRUPT if it has more than limit_bytes. */
kl_code kl_storage_get(kl_storage *storage, const char *key, size_t limit_bytes, kl_buf *out, kl_error *err);
/* The caller owns *out, which is NULL on failure. KL_ECORRUPT unless the object is a JSON object. */
kl_code kl_storage_get_json(kl_storage *storage, const char *key, json_t **out, kl_error *err);

/* Fills the empty `names` with the distinct next parts of the keys below `prefix`, sorted. The prefix has no
 * final slash, and "" is the top. The caller frees the names, also after a failure. */
kl_code kl_storage_list(kl_storage *storage, const char *prefix, kl_strings *names, kl_error *err);
/* For remote storage only: fills the empty `out` with every object whose key starts with `start`, which may
 * end anywhere in a name. They are sorted by key. The caller frees them, also after a failure. */
kl_code kl_storage_walk(kl_storage *storage, const char *start, kl_objects *out, kl_error *err);
void kl_objects_free(kl_objects *objects);
/* Removes an object, or what is left of a prefix whose objects are gone. It may be absent already. */
kl_code kl_storage_remove(kl_storage *storage, const char *key, kl_error *err);

/* The caller ends *out, which is NULL on failure, with kl_upload_end. */
kl_code kl_storage_begin_put(kl_storage *storage, const char *key, kl_upload **out, kl_error *err);
kl_code kl_upload_write(kl_upload *upload, const void *bytes, size_t n, kl_error *err);
/* Makes the object appear. */
kl_code kl_upload_commit(kl_upload *upload, kl_put_mode mode, kl_error *err);
/* Frees the upload, and drops its bytes unless it was committed. Accepts NULL. */
void kl_upload_end(kl_upload *upload);

/* Drops what unfinished uploads to remote storage have left. One that is still under way then fails. */
kl_code kl_storage_abort_uploads(kl_storage *storage, kl_error *err);

kl_code kl_storage_put(kl_storage *storage, const char *key, const void *bytes, size_t n, kl_put_mode mode,
                       kl_error *err);
kl_code kl_storage_put_json(kl_storage *storage, const char *key, const json_t *json, kl_put_mode mode,
                            kl_error *err);

#endif
