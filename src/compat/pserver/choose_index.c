#include "compat/pserver/choose_index.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/process.h"
#include "compat/etcd/registry.h"

/* A launcher that restarts a server leaves its file unlocked for a moment. */
enum { RESTART_MS = 3000, NO_INDEX = KL_MAX_REGISTERED };

/* These are the reasons to claim an index, with the best first. */
typedef enum {
    SAME_ADDRESS,  /* etcd lists it under this server's address, so its holder is dead. */
    OWN_RECORD,    /* The folder's record has it under this server's address. */
    HOLDER_GONE,   /* It has a checkpoint, and no server. */
    AWAITED,       /* It has no server, but one may be restarting, so nothing is claimed yet. */
    UNUSED,        /* It has no checkpoint in this folder. */
    HOLDER_SILENT, /* Its server is alive, but has let its lease end. */
    TAKEN,
} availability;

typedef struct {
    availability availability;
    uint32_t index;
    kl_revision revision; /* This is the revision of its key in etcd. */
    bool is_vacant;       /* Its server has gone, though the lease may not have ended yet. */
    bool is_unlisted;     /* It is held by a server that this etcd has never known. */
} candidate;

struct kl_index_search {
    kl_pserver_checkpoints *checkpoints;
    uint32_t own;
    int lock_fd;
    uint64_t unlocked_since_ms[KL_MAX_REGISTERED];
};

static bool is_locked(const kl_pserver_checkpoints *c, uint32_t index) {
    struct flock probe = {.l_type = F_WRLCK};
    int fd = open(kl_pserver_checkpoints_path(c, index, "lock").text, O_RDONLY | O_CLOEXEC);
    bool locked = fd >= 0 && !fcntl(fd, F_OFD_GETLK, &probe) && probe.l_type != F_UNLCK;
    if (fd >= 0) close(fd);
    return locked;
}

/* The file lock is a shared one, so that a frozen server cannot keep it from its successor. It only guides
 * the choice of an index, which etcd decides, so a server can do without it. */
static void lock_file(kl_index_search *s, uint32_t index) {
    kl_path path = kl_pserver_checkpoints_path(s->checkpoints, index, "lock");
    if (s->lock_fd >= 0) close(s->lock_fd);
    s->lock_fd = open(path.text, O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
    if (s->lock_fd >= 0 && !fcntl(s->lock_fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK})) return;
    kl_error err;
    kl_error_set(&err, KL_EIO, errno, "lock %s", path.text);
    kl_logf(&s->checkpoints->warning, "another server may take index %u if etcd is lost: %s", index,
            err.text);
}

kl_code kl_index_search_open(kl_pserver_checkpoints *checkpoints, uint32_t count, kl_index_search **out,
                             kl_error *err) {
    kl_index_search *s = *out = calloc(1, sizeof *s);
    if (!s) return kl_fail_memory(err);
    s->checkpoints = checkpoints;
    s->own = NO_INDEX;
    s->lock_fd = -1;
    for (uint32_t i = 0; i < count && s->own == NO_INDEX; i++) {
        json_t *record;
        kl_error reported_by_restore;
        kl_pserver_checkpoints_read_record(checkpoints, i, &record, &reported_by_restore);
        if (!strcmp(kl_json_get_text(record, "address"), checkpoints->address) && !is_locked(checkpoints, i))
            s->own = i;
        json_decref(record);
    }
    if (s->own != NO_INDEX) lock_file(s, s->own);
    return KL_OK;
}

void kl_index_search_close(kl_index_search *search) {
    if (search && search->lock_fd >= 0) close(search->lock_fd);
    free(search);
}

static kl_code assess(kl_index_search *s, uint32_t index, uint64_t now_ms, candidate *out, kl_error *err) {
    const kl_pserver_checkpoints *c = s->checkpoints;
    char holder[KL_ADDRESS_BYTES] = "";
    bool recorded = !access(kl_pserver_checkpoints_path(c, index, "json").text, F_OK), known = false;
    *out = (candidate){.availability = TAKEN, .index = index};
    if (kl_registry_read(c->store, index, holder, &out->revision, err) ||
        (recorded && kl_pserver_checkpoints_is_known(c, index, &known, err)))
        return err->code;
    bool locked = recorded && is_locked(c, index);
    uint64_t *since_ms = &s->unlocked_since_ms[index];
    if (locked || !*since_ms) *since_ms = now_ms;
    out->is_vacant = recorded && !locked;
    out->is_unlisted = locked && !known && !*holder;
    if (!strcmp(holder, c->address))
        out->availability = SAME_ADDRESS;
    else if (index == s->own &&
             (!*holder || !known)) /* A holder that etcd knows no checkpoint of is empty. */
        out->availability = OWN_RECORD;
    else if (*holder || out->is_unlisted)
        out->availability = TAKEN;
    else if (out->is_vacant)
        out->availability = known || now_ms - *since_ms >= RESTART_MS ? HOLDER_GONE : AWAITED;
    else
        out->availability = locked ? HOLDER_SILENT : UNUSED;
    return KL_OK;
}

static kl_code stand_by(const kl_pserver_checkpoints *c, const candidate *best, bool any_unlisted,
                        kl_error *err) {
    if (best->availability == AWAITED)
        return kl_fail(err, KL_EAGAIN, 0, "etcd has lost pserver %u: waiting a moment for it to come back",
                       best->index);
    if (any_unlisted)
        return kl_fail(
            err, KL_EAGAIN, 0,
            "standing by: a pserver that this etcd does not list is running in %s; if it is another "
            "job's, change -checkpoint-path",
            c->folder.text);
    return kl_fail(err, KL_EAGAIN, 0, "standing by: every index below %u is held", c->server_count);
}

kl_code kl_index_search_try(kl_index_search *s, kl_lease_lock *lock, kl_error *err) {
    kl_pserver_checkpoints *c = s->checkpoints;
    candidate best = {.availability = TAKEN};
    bool any_vacant = false, any_unlisted = false;
    uint64_t now_ms = kl_now_ms(); /* One time for all, so that of equal indices the lowest is chosen. */
    for (uint32_t i = 0; i < c->server_count; i++) {
        candidate next;
        if (assess(s, i, now_ms, &next, err)) return err->code;
        if (next.availability < best.availability) best = next;
        any_vacant |= next.is_vacant;
        any_unlisted |= next.is_unlisted;
        if (i == s->own &&
            next.availability == TAKEN) { /* It has a successor, so this server is a newcomer. */
            kl_close_fd(&s->lock_fd);
            s->own = NO_INDEX;
        }
    }
    /* A live but silent server is not displaced while a dead server's index is about to become free. */
    if (best.availability == TAKEN || best.availability == AWAITED ||
        (best.availability == HOLDER_SILENT && any_vacant))
        return stand_by(c, &best, any_unlisted, err);
    kl_code rc = kl_registry_lock(lock, best.index, c->address, best.revision, err);
    if (rc == KL_ECONFLICT)
        return kl_fail(err, KL_EAGAIN, 0, "another pserver was quicker to claim an index");
    if (rc) return rc;
    c->index = best.index;
    if (best.index != s->own) lock_file(s, best.index);
    return KL_OK;
}
