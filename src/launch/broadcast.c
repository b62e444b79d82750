/* A request is a verb (u8), the members' digest (u64) and a number (u64). A reply is an outcome (u8), and
 * then what was asked for. */
#include "launch/broadcast.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/hash.h"
#include "base/process.h"
#include "launch/broadcast_connection.h"
#include "net/address_probe.h"

enum { PIECE_BYTES = 1 << 20, ASK_MS = 2000, PIECE_MS = 60000 };

typedef enum {
    DESCRIBE, /* The reply is the file's size (u64), CRC-32C (u32) and mode (u32). */
    READ,     /* The reply is up to PIECE_BYTES of the file, from the offset in the number. */
    CONFIRM,  /* The member with that number has the file. */
} verb;

enum { GRANTED, UNPUBLISHED, OTHER_MEMBERS };

typedef struct {
    uint64_t size;
    uint32_t crc, mode;
} fingerprint;

struct kl_broadcast {
    const char *path;
    const kl_log *log;
    kl_address_text address; /* The chief is reached here. */
    _Atomic uint64_t digest;
    size_t member, member_count; /* Members are numbered with the workers first, and then the servers. */
    kl_broadcast_connection *link;
    int cancel_fd;

    int inotify_fd;
    kl_file *file; /* This and `print` do not change once `published` is set. */
    fingerprint print;
    atomic_bool published, *delivered;
};

/* The caller closes *file, also after a failure. */
static kl_code measure(kl_broadcast *broadcast, kl_file **file, fingerprint *out, kl_error *err) {
    uint8_t bytes[1 << 16];
    *out = (fingerprint){0};
    kl_code rc = kl_file_open(broadcast->path, KL_FILE_READ, file, &out->size, err);
    struct stat status = {0};
    if (!rc && stat(broadcast->path, &status)) rc = kl_fail(err, KL_EIO, errno, "open %s", broadcast->path);
    out->mode = status.st_mode & ACCESSPERMS;
    for (uint64_t at = 0; !rc && at < out->size; at += sizeof bytes) {
        size_t n = KL_MIN(sizeof bytes, out->size - at);
        rc = kl_file_read(*file, at, bytes, n, err);
        if (!rc) out->crc = kl_crc32c(out->crc, bytes, n);
    }
    return rc;
}

/* ---- The chief ---- */

static void read_piece(kl_broadcast *broadcast, uint64_t offset, kl_buf *out) {
    size_t n = offset < broadcast->print.size ? KL_MIN(PIECE_BYTES, broadcast->print.size - offset) : 0;
    uint8_t *bytes = n ? kl_buf_extend(out, n) : NULL;
    /* An empty piece tells the member that the file has changed. */
    if (bytes && kl_file_read(broadcast->file, offset, bytes, n, &(kl_error){0})) out->size -= n;
}

static void answer(void *context, kl_reader request, kl_buf *reply) {
    kl_broadcast *broadcast = context;
    uint8_t asked = kl_read_u8(&request);
    uint64_t digest = kl_read_u64(&request), number = kl_read_u64(&request);
    uint8_t outcome = request.failed || digest != broadcast->digest ? OTHER_MEMBERS
                      : broadcast->published                        ? GRANTED
                                                                    : UNPUBLISHED;
    kl_write_u8(reply, outcome);
    if (outcome != GRANTED) return;
    if (asked == DESCRIBE) {
        kl_write_u64(reply, broadcast->print.size);
        kl_write_u32(reply, broadcast->print.crc);
        kl_write_u32(reply, broadcast->print.mode);
    } else if (asked == READ) {
        read_piece(broadcast, number, reply);
    } else if (asked == CONFIRM && number < broadcast->member_count) {
        broadcast->delivered[number] = true;
    }
}

static kl_code become_chief(kl_broadcast *broadcast, const char *folder, kl_error *err) {
    broadcast->delivered = calloc(broadcast->member_count, sizeof *broadcast->delivered);
    if (!broadcast->delivered) return kl_fail_memory(err);
    broadcast->inotify_fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (broadcast->inotify_fd < 0 ||
        inotify_add_watch(broadcast->inotify_fd, folder, IN_CLOSE_WRITE | IN_MOVED_TO) < 0)
        return kl_fail(err, KL_EIO, errno, "watch %s", folder);
    return KL_OK;
}

int kl_broadcast_fd(const kl_broadcast *broadcast) { return broadcast->inotify_fd; }

kl_code kl_broadcast_publish(kl_broadcast *broadcast, kl_error *err) {
    if (broadcast->published) return KL_OK;
    kl_close_fd(&broadcast->inotify_fd);
    if (measure(broadcast, &broadcast->file, &broadcast->print, err)) return kl_wrap(err, "--handoff");
    broadcast->published = true;
    kl_logf(broadcast->log, "published %s, of %" PRIu64 " bytes", broadcast->path, broadcast->print.size);
    return KL_OK;
}

kl_code kl_broadcast_notice(kl_broadcast *broadcast, kl_error *err) {
    const char *slash = strrchr(broadcast->path, '/'), *name = slash ? slash + 1 : broadcast->path;
    bool written = broadcast->inotify_fd >= 0 && kl_fs_was_touched(broadcast->inotify_fd, name, false);
    return written ? kl_broadcast_publish(broadcast, err) : KL_OK;
}

kl_code kl_broadcast_check_delivered(const kl_broadcast *broadcast, kl_error *err) {
    if (!broadcast->published)
        return kl_fail(err, KL_ENOTFOUND, 0,
                       "the command ended without writing %s; to publish a file that is there already, give "
                       "--prepare true",
                       broadcast->path);
    size_t lacking = 0;
    for (size_t i = 1; i < broadcast->member_count; i++) lacking += !broadcast->delivered[i];
    if (!lacking) return KL_OK;
    return kl_fail(err, KL_EAGAIN, 0, "%zu of the members have yet to fetch %s", lacking, broadcast->path);
}

/* ---- The others ---- */

static kl_code ask(kl_broadcast *broadcast, verb asked, uint64_t number, kl_reader *body, kl_error *err) {
    kl_buf request = {0};
    kl_write_u8(&request, (uint8_t)asked);
    kl_write_u64(&request, broadcast->digest);
    kl_write_u64(&request, number);
    kl_code rc = request.failed ? kl_fail_memory(err)
                                : kl_broadcast_connection_ask(broadcast->link, kl_span_of(&request),
                                                              asked == READ ? PIECE_MS : ASK_MS,
                                                              broadcast->cancel_fd, body, err);
    kl_buf_free(&request);
    if (rc) return rc;
    uint8_t outcome = kl_read_u8(body);
    if (outcome == GRANTED) return KL_OK;
    return kl_fail(err, KL_EAGAIN, 0, "the chief, at %s, %s %s", broadcast->address.text,
                   outcome == OTHER_MEMBERS ? "has other members, and keeps back" : "has not published",
                   broadcast->path);
}

static kl_code copy_into(kl_broadcast *broadcast, FILE *file, fingerprint wanted, kl_error *err) {
    fingerprint got = {0};
    for (kl_reader piece = {.left = 1}; piece.left && got.size < wanted.size; got.size += piece.left) {
        if (ask(broadcast, READ, got.size, &piece, err)) return err->code;
        if (fwrite(piece.at, 1, piece.left, file) != piece.left)
            return kl_fail(err, KL_EIO, errno, "write %s", broadcast->path);
        got.crc = kl_crc32c(got.crc, piece.at, piece.left);
    }
    if (got.size != wanted.size || got.crc != wanted.crc)
        return kl_fail(err, KL_ECORRUPT, 0, "the chief changed %s after it was published: write it only once",
                       broadcast->path);
    return fchmod(fileno(file), wanted.mode)
               ? kl_fail(err, KL_EIO, errno, "set the mode of %s", broadcast->path)
               : KL_OK;
}

/* The temporary file is its owner's alone from the start, since whoever has opened a file can go on reading
 * it whatever its mode becomes. */
static kl_code download(kl_broadcast *broadcast, fingerprint wanted, kl_error *err) {
    kl_path temporary = kl_path_of("%s.XXXXXX", broadcast->path);
    int fd = mkostemp(temporary.text, O_CLOEXEC);
    if (fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", broadcast->path);
    FILE *file = fdopen(fd, "w");
    kl_code rc = file ? copy_into(broadcast, file, wanted, err) : kl_fail_memory(err);
    if ((file ? fclose(file) : close(fd)) && !rc)
        rc = kl_fail(err, KL_EIO, errno, "write %s", broadcast->path);
    if (!rc) rc = kl_fs_rename(temporary.text, broadcast->path, err);
    if (rc) unlink(temporary.text);
    return rc;
}

/* On a shared volume the chief's own file is already here, and need not be fetched. */
static bool is_here_already(kl_broadcast *broadcast, fingerprint wanted) {
    kl_file *file = NULL;
    fingerprint found;
    bool same = !measure(broadcast, &file, &found, &(kl_error){0}) && found.size == wanted.size &&
                found.crc == wanted.crc && found.mode == wanted.mode;
    kl_file_close(file);
    return same;
}

kl_code kl_broadcast_fetch(kl_broadcast *broadcast, kl_error *err) {
    kl_reader body;
    if (ask(broadcast, DESCRIBE, 0, &body, err)) return err->code;
    fingerprint wanted = {.size = kl_read_u64(&body)};
    wanted.crc = kl_read_u32(&body);
    wanted.mode = kl_read_u32(&body) & ACCESSPERMS;
    if (body.failed || body.left)
        return kl_fail(err, KL_EINVAL, 0, "the chief, at %s, runs another version of Kilter",
                       broadcast->address.text);
    if (!is_here_already(broadcast, wanted) && download(broadcast, wanted, err)) return err->code;
    /* If no answer comes, we were probably the last member, and the chief has already ended. */
    for (int tries = 3; tries-- && ask(broadcast, CONFIRM, broadcast->member, &body, err);) continue;
    kl_logf(broadcast->log, "fetched %s, of %" PRIu64 " bytes", broadcast->path, wanted.size);
    return KL_OK;
}

/* ---- Both ---- */

void kl_broadcast_set_members(kl_broadcast *broadcast, const kl_membership *members) {
    broadcast->digest = kl_membership_digest(members);
}

static bool is_on_one_machine(const kl_membership *members) {
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        for (size_t i = 0; i < members->task_types[task_type].count; i++)
            if (!kl_is_this_machine(&members->task_types[task_type].at[i])) return false;
    return true;
}

static kl_code find_secret(const kl_membership *members, kl_access *out, kl_error *err) {
    if (kl_access_from_environment(out, err)) return err->code;
    if (out->has_secret) return KL_OK;
    if (is_on_one_machine(members)) return kl_access_of_user(out, err);
    return kl_fail(
        err, KL_EINVAL, 0,
        "members on several machines need a secret: make a file with `openssl rand -hex 32`, and name "
        "it in KILTER_SECRET_FILE for each of them");
}

kl_code kl_broadcast_open(const char *path, const kl_membership *members, int port, int cancel_fd,
                          const kl_log *log, kl_broadcast **out, kl_error *err) {
    kl_broadcast *broadcast = *out = calloc(1, sizeof *broadcast);
    if (!broadcast) return kl_fail_memory(err);
    size_t workers = members->task_types[KL_TASK_TYPE_WORKERS].count;
    *broadcast = (kl_broadcast){.path = path,
                                .log = log,
                                .member = (size_t)members->rank +
                                          (members->task_type == KL_TASK_TYPE_WORKERS ? 0 : workers),
                                .member_count = workers + members->task_types[KL_TASK_TYPE_SERVERS].count,
                                .cancel_fd = cancel_fd,
                                .inotify_fd = -1};
    kl_broadcast_set_members(broadcast, members);
    kl_address chief = members->task_types[KL_TASK_TYPE_WORKERS].at[0];
    chief.port = port;
    broadcast->address = kl_address_format(&chief);
    if (!broadcast->member) chief = kl_listening_address(&chief);
    kl_path copy = kl_path_of("%s", path);
    const char *folder = dirname(copy.text);
    kl_access access;
    if (!find_secret(members, &access, err) && !kl_fs_make_folders(folder, err) &&
        (broadcast->member || !become_chief(broadcast, folder, err)) &&
        !kl_broadcast_connection_open(&chief, &access, broadcast->member ? NULL : answer, broadcast, log,
                                      &broadcast->link, err))
        return KL_OK;
    kl_broadcast_close(broadcast);
    *out = NULL;
    return kl_wrap(err, "--handoff");
}

void kl_broadcast_close(kl_broadcast *broadcast) {
    if (!broadcast) return;
    kl_broadcast_connection_close(broadcast->link);
    if (broadcast->inotify_fd >= 0) close(broadcast->inotify_fd);
    kl_file_close(broadcast->file);
    free(broadcast->delivered);
    free(broadcast);
}
