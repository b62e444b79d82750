#include "data/dataset/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/system_info.h"
#include "data/dataset/pinned_data.h"
#include "data/formats/copy_permissions.h"

#define STAGING_PREFIX ".kilter-staging-"

enum { TICK_US = 12000 }; /* File times are this coarse. */

/* ---- Names ---- */

kl_path kl_cache_name(const char *prefix, uint64_t id) { return kl_path_of("%s%016" PRIx64, prefix, id); }

static kl_path path_in(const char *folder, const char *prefix, uint64_t id) {
    return kl_path_of("%s/%s", folder, kl_cache_name(prefix, id).text);
}

static uint64_t hash_text(const char *text, uint64_t seed) {
    return kl_hash(text, text ? strlen(text) : 0, kl_mix(seed + KL_GOLDEN));
}

/* Hashes everything, apart from the files, that decides what the records are. */
static uint64_t hash_settings(const kl_cache_request *request, const char *label) {
    const kl_data_options *o = request->options;
    const char *texts[] = {KILTER_VERSION, label,     o->ignore,   o->categorical,   o->format, o->separator,
                           o->decimal,     o->header, o->encoding, o->numeric,       o->time,   o->list,
                           o->text,        o->weight, o->positive, o->parent_columns};
    uint64_t hash = kl_derive(KL_CACHE_MAGIC + o->find_kinds, o->skip_bad);
    hash = kl_derive(hash, o->first_file_columns);
    for (size_t i = 0; i < KL_COUNT(texts); i++) hash = hash_text(texts[i], hash);
    return request->training ? kl_derive(kl_derive(hash, request->training->content), request->labels) : hash;
}

uint64_t kl_cache_key(const kl_cache_request *request) {
    const kl_data_options *o = request->options;
    kl_path here;
    if (!getcwd(here.text, sizeof here.text)) *here.text = '\0';
    uint64_t key = hash_settings(request, o->label);
    for (size_t i = 0; i < o->path_count; i++)
        key =
            hash_text(o->paths[i],
                      *o->paths[i] == '/' || kl_is_bucket_url(o->paths[i]) ? key : hash_text(here.text, key));
    return key;
}

kl_code kl_cache_stamp(const kl_cache_request *request, const kl_input *input, uint64_t *stamp,
                       uint64_t *changed_us, kl_error *err) {
    *stamp = hash_settings(request, input->settings.label);
    return kl_input_stamp(input, stamp, changed_us, err);
}

bool kl_cache_is_current(const kl_cache_request *request, const kl_input *input, const kl_cache *cache) {
    uint64_t stamp;
    kl_error ignored;
    return !kl_cache_stamp(request, input, &stamp, &(uint64_t){0}, &ignored) && stamp == cache->stamp;
}

const kl_columns *kl_cache_given_columns(const kl_cache_request *request) {
    return request->training ? &request->training->index_build.columns : NULL;
}

kl_code kl_cache_check_built(const kl_cache_request *request, const kl_input *input, const kl_cache *built,
                             const kl_cache *damaged, kl_error *err) {
    if (kl_input_check_unchanged(input, hash_settings(request, input->settings.label), built->stamp, err))
        return err->code;
    if (!damaged || built->content == damaged->content) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s%s has changed since it was first read", input->files.at[0],
                   input->files.count > 1 ? " or another file" : "");
}

kl_code kl_cache_fail_lost(const kl_cache *cache, kl_error *err) {
    return kl_fail(
        err, KL_EDATA, 0,
        "the cache %s is damaged or gone, and cannot be made again (%s): put back the data that the "
        "job began with, and run it again",
        cache->path.text, err->text);
}

/* ---- The folder ---- */

/* Whoever writes in a folder holds its lock. Where there are no locks, each process builds for itself. */
typedef struct {
    int fd;
    bool held;
} folder_lock;

static kl_code lock_folder(const char *folder, const kl_log *log, folder_lock *lock, kl_error *err) {
    *lock = (folder_lock){.fd = -1};
    if (!folder) return KL_OK;
    if (kl_fs_make_folders(folder, err)) return err->code;
    kl_path path = kl_path_of("%s/.kilter-lock", folder);
    lock->fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock->fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path.text);
    lock->held = !flock(lock->fd, LOCK_EX | LOCK_NB);
    if (lock->held || errno != EWOULDBLOCK) return KL_OK;
    kl_logf(log, "waiting for another process that is indexing the data in %s", folder);
    do lock->held = !flock(lock->fd, LOCK_EX);
    while (!lock->held && errno == EINTR);
    return KL_OK;
}

static void unlock_folder(folder_lock lock) {
    if (lock.fd < 0) return;
    /* A child that was forked meanwhile shares the lock, so closing alone would not release it. */
    flock(lock.fd, LOCK_UN);
    close(lock.fd);
}

static bool starts(const char *name, const char *prefix) { return kl_text_starts(kl_text_of(name), prefix); }

/* Removes the records that no process has open, except the newest, which a job may be about to open again. */
static void remove_unused_records(const char *folder, const kl_strings *names) {
    kl_path kept = {""};
    time_t kept_time = 0;
    for (size_t i = 0; i < names->count; i++) {
        kl_path path = kl_path_of("%s/%s", folder, names->at[i]);
        int fd = starts(names->at[i], KL_RECORDS_PREFIX) ? open(path.text, O_RDWR | O_CLOEXEC) : -1;
        if (fd < 0) continue;
        struct stat status;
        if (!flock(fd, LOCK_EX | LOCK_NB) && !fstat(fd, &status)) {
            bool newest = kl_cache_has_magic(fd) && status.st_mtime >= kept_time;
            unlink(newest ? kept.text : path.text);
            if (newest) kept = path, kept_time = status.st_mtime;
        }
        close(fd);
    }
}

/* Finds the content hash of the records that a note or a pin leads to. */
static kl_code read_content(const char *note, uint64_t *content, kl_error *err) {
    kl_cache cache = {.fd = -1};
    kl_input input = {0};
    kl_code rc = kl_cache_load_note(note, &cache, &input, err);
    *content = cache.content;
    kl_input_free(&input);
    kl_cache_close(&cache);
    return rc;
}

static bool is_dangling(const char *folder, const char *note) {
    uint64_t content;
    kl_code rc = read_content(note, &content, &(kl_error){0});
    return rc ? rc == KL_ENOTFOUND : access(path_in(folder, KL_RECORDS_PREFIX, content).text, F_OK);
}

/* Removes what nobody needs; the caller holds the lock. A running job's folder keeps all its records, since
 * there may be a moment at which no worker has them open. */
static void collect_garbage(const char *folder) {
    kl_strings names = {0};
    kl_error ignored;
    kl_fs_list(folder, &names, &ignored);
    bool pinned = false;
    for (size_t i = 0; i < names.count; i++) pinned |= starts(names.at[i], KL_PIN_PREFIX);
    if (!pinned) remove_unused_records(folder, &names);
    for (size_t i = 0; i < names.count; i++) {
        kl_path path = kl_path_of("%s/%s", folder, names.at[i]);
        if (starts(names.at[i], STAGING_PREFIX) ||
            (starts(names.at[i], KL_NOTE_PREFIX) && is_dangling(folder, path.text)))
            kl_fs_remove_tree(path.text, &ignored);
    }
    kl_strings_free(&names);
}

/* ---- Writing ---- */

/* A private folder in which a file is made and given its permissions, before it is moved into the cache. */
typedef struct {
    kl_path folder, file;
    kl_permissions permissions;
} staging;

static kl_code open_staging(const char *parent, const kl_input *input, staging *out, kl_error *err) {
    out->folder = kl_path_of("%s.tmp", path_in(parent, STAGING_PREFIX, kl_random_id()).text);
    out->file = kl_path_of("%s/file", out->folder.text);
    out->permissions = KL_UNRESTRICTED;
    kl_input_narrow(input, parent, &out->permissions);
    return kl_private_folder_make(out->folder.text, err);
}

static void close_staging(const staging *s) {
    kl_error ignored; /* The next builder removes what is left. */
    kl_fs_remove_tree(s->folder.text, &ignored);
}

static kl_code publish_note(const staging *s, const kl_cache *cache, const kl_input *input, const char *path,
                            kl_error *err) {
    if (kl_cache_write_note(s->file.text, cache, input, err) ||
        kl_permissions_apply(s->permissions, s->file.text, err))
        return err->code;
    return kl_fs_rename(s->file.text, path, err);
}

static bool is_no_more_open(const char *path, const char *than) {
    struct stat a, b;
    return !stat(path, &a) && !stat(than, &b) && !(a.st_mode & ~b.st_mode & (S_IRWXG | S_IRWXO)) &&
           (a.st_gid == b.st_gid || !(a.st_mode & S_IRWXG) || (b.st_mode & S_IROTH));
}

/* An existing file of the same records is kept unless `replace` is set, because on a network file system
 * other hosts cannot go on reading a file that has been replaced. */
static kl_code publish_records(const staging *s, bool replace, kl_cache *cache, kl_error *err) {
    if (kl_permissions_apply(s->permissions, s->file.text, err)) return err->code;
    if (!replace && is_no_more_open(cache->path.text, s->file.text) && kl_cache_load_records(cache))
        return KL_OK;
    if (kl_fs_rename(s->file.text, cache->path.text, err)) return err->code;
    if (kl_cache_load_records(cache)) return KL_OK;
    return kl_fail(err, KL_EIO, 0, "%s cannot be read back after writing", cache->path.text);
}

/* Parses the files into a closed cache. If it is to replace `damaged`, they must hold the same records. */
static kl_code build(const kl_cache_request *request, const kl_input *input, const kl_cache *damaged,
                     kl_cache *cache, kl_error *err) {
    uint64_t changed_us = 0;
    if (kl_cache_stamp(request, input, &cache->stamp, &changed_us, err)) return err->code;
    /* Wait until the clock that stamps files has ticked since the last change. Otherwise a further change
     * during parsing could leave the stamp as it is. */
    uint64_t age_us = kl_wall_us() - changed_us;
    if (request->folder && age_us < TICK_US) kl_sleep_ms((TICK_US - age_us) / 1000 + 1);

    const char *folder = request->folder, *temporary = kl_environment("TMPDIR");
    const kl_columns *columns = kl_cache_given_columns(request);
    staging s;
    if (open_staging(folder ? folder : temporary ? temporary : "/tmp", input, &s, err)) return err->code;
    kl_code rc =
        kl_cache_write_records(s.file.text, input, request->options, columns, request->labels, cache, err);
    if (!rc) rc = kl_cache_check_built(request, input, cache, damaged, err);
    cache->path = path_in(folder ? folder : s.folder.text, KL_RECORDS_PREFIX, cache->content);
    if (!rc) rc = publish_records(&s, damaged, cache, err);
    if (!rc && folder)
        rc = publish_note(&s, cache, input, path_in(folder, KL_NOTE_PREFIX, cache->stamp).text, err);
    close_staging(&s);
    return rc;
}

static kl_code write_pin(const kl_cache *cache, const kl_input *input, const char *pin, kl_error *err) {
    uint64_t content;
    if (!read_content(pin, &content, err) && content == cache->content) return KL_OK;

    kl_path folder = kl_path_of("%.*s", (int)(strrchr(pin, '/') - pin), pin);
    folder_lock lock;
    staging s;
    kl_code rc = lock_folder(folder.text, NULL, &lock, err);
    if (!rc && !(rc = open_staging(folder.text, input, &s, err))) {
        rc = publish_note(&s, cache, input, pin, err);
        close_staging(&s);
    }
    unlock_folder(lock);
    return rc;
}

/* ---- Opening ---- */

/* Opens the records of these very files if they have been parsed before. Otherwise it returns false, with the
 * cache closed. */
static bool find(const char *folder, uint64_t stamp, kl_cache *cache) {
    kl_input files = {0};
    kl_error absent;
    bool found =
        folder && !kl_cache_load_note(path_in(folder, KL_NOTE_PREFIX, stamp).text, cache, &files, &absent);
    if (found) cache->path = path_in(folder, KL_RECORDS_PREFIX, cache->content);
    found = found && kl_cache_load_records(cache);
    kl_input_free(&files);
    if (!found) kl_cache_close(cache);
    return found;
}

static kl_code open_cache(const kl_cache_request *request, const kl_input *input, kl_cache *out,
                          kl_error *err) {
    *out = (kl_cache){.fd = -1};
    uint64_t stamp;
    if (kl_cache_stamp(request, input, &stamp, &(uint64_t){0}, err)) return err->code;
    if (find(request->folder, stamp, out)) return KL_OK;
    folder_lock lock;
    kl_code rc = lock_folder(request->folder, &request->options->log, &lock, err);
    if (!rc && !find(request->folder, stamp, out)) {
        if (lock.held) collect_garbage(request->folder);
        rc = build(request, input, NULL, out, err);
    }
    unlock_folder(lock);
    return rc;
}

/* Opens the file that now has the damaged one's name, if another process has put one there. */
static bool find_replacement(const kl_cache *damaged, kl_cache *out) {
    *out = (kl_cache){.fd = -1, .path = damaged->path, .content = damaged->content};
    struct stat ours, theirs;
    if (kl_cache_load_records(out) &&
        (fstat(damaged->fd, &ours) || (!fstat(out->fd, &theirs) && ours.st_ino != theirs.st_ino)))
        return true;
    kl_cache_close(out);
    return false;
}

static kl_code repair(const kl_cache_request *request, const kl_input *input, kl_cache *cache,
                      kl_error *err) {
    kl_cache fresh = {.fd = -1};
    folder_lock lock;
    kl_code rc = lock_folder(request->folder, &request->options->log, &lock, err);
    if (!rc && !find_replacement(cache, &fresh)) rc = build(request, input, cache, &fresh, err);
    unlock_folder(lock);
    if (!rc) KL_SWAP(cache->fd, fresh.fd);
    kl_cache_close(&fresh);
    return rc ? kl_cache_fail_lost(cache, err) : KL_OK;
}

static kl_code open_noted(const kl_cache_request *request, const kl_input *input, kl_cache *out,
                          kl_error *err) {
    out->path = path_in(request->folder, KL_RECORDS_PREFIX, out->content);
    if (kl_cache_load_records(out)) return KL_OK;
    kl_cache lost = {.fd = -1, .path = out->path, .content = out->content};
    kl_code rc = repair(request, input, &lost, err);
    if (!rc && !kl_cache_load_records(out))
        rc = kl_fail(err, KL_EIO, 0, "%s cannot be read back after writing", out->path.text);
    kl_cache_close(&lost);
    return rc;
}

const kl_cache_backend kl_folder_cache = {open_cache, open_noted, repair, write_pin, kl_cache_load_note};
