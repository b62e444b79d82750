/* sqlite.c: the embedded store, a file in the job's folder. Leases are timed by this machine's monotonic
 * clock, which nobody can set and which stops while the machine sleeps. A reboot ends every lease. */
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "store/backend.h"
#include "store/sqlite_file.h"

enum {
    WRITE_TRIES = 60,
    MAX_BACKOFF_MS = 8,
    POLL_MS = 10, /* Without inotify, a watch reads the file this often. */
    /* With inotify, it still reads this often, because some file systems report no events. This is just over
     * the time between the master's renewals, each of which causes a read anyway. */
    RECHECK_MS = 1100,
};

static const char schema[] = "CREATE TABLE IF NOT EXISTS entries (revision INTEGER PRIMARY KEY AUTOINCREMENT,"
                             "  key TEXT NOT NULL UNIQUE, value TEXT NOT NULL, lease INTEGER NOT NULL);"
                             "CREATE TABLE IF NOT EXISTS leases (id INTEGER PRIMARY KEY,"
                             "  boot TEXT NOT NULL, ttl_ms INTEGER NOT NULL, renewed_ms INTEGER NOT NULL);";

static const char expiry[] = "DELETE FROM leases WHERE boot != :boot OR"
                             "  :now_ms NOT BETWEEN renewed_ms AND renewed_ms + ttl_ms - 1;"
                             "DELETE FROM entries WHERE lease != 0 AND lease NOT IN (SELECT id FROM leases);";

typedef struct {
    kl_path folder;
    kl_path
        boot; /* If the system does not tell this id, a lease from before a reboot lasts its TTL at most. */
    int inotify_fd; /* This is -1 until a watch needs it. */
} embedded;

typedef struct call call;
struct call {
    kl_code (*work)(call *, kl_error *);
    const char *sql; /* This is for change_lease. */
    /* SQL statements refer to these as named parameters. */
    const char *key, *value, *boot;
    uint64_t lease, ttl_ms, now_ms;
    kl_revision expected;
    const kl_guard *guard;
    /* These hold the last statement's row: `number` is its first column, and its second is appended to `text`
     * unless that is NULL. */
    uint64_t number;
    kl_buf *text;
    sqlite3 *db;
};

static void bind_parameters(sqlite3_stmt *statement, const call *c) {
    const struct {
        const char *name, *text;
        uint64_t number;
    } parameters[] = {{":key", c->key, 0},        {":value", c->value, 0},      {":boot", c->boot, 0},
                      {":lease", NULL, c->lease}, {":ttl_ms", NULL, c->ttl_ms}, {":now_ms", NULL, c->now_ms}};
    for (size_t i = 0; i < KL_COUNT(parameters); i++) {
        int at = sqlite3_bind_parameter_index(statement, parameters[i].name);
        if (at && parameters[i].text)
            sqlite3_bind_text(statement, at, parameters[i].text, -1, SQLITE_STATIC);
        else if (at)
            sqlite3_bind_int64(statement, at, (sqlite3_int64)parameters[i].number);
    }
}

/* Runs SQL statements, each of which returns at most one row. */
static kl_code run(call *c, const char *sql, kl_error *err) {
    while (*sql) {
        sqlite3_stmt *statement;
        if (sqlite3_prepare_v2(c->db, sql, -1, &statement, &sql)) return kl_sqlite_fail(c->db, err);
        bind_parameters(statement, c);
        bool row = sqlite3_step(statement) == SQLITE_ROW;
        c->number = row ? (uint64_t)sqlite3_column_int64(statement, 0) : 0;
        if (row && c->text && sqlite3_column_count(statement) > 1) {
            const void *bytes = sqlite3_column_blob(statement, 1);
            kl_write_bytes(c->text, bytes, (size_t)sqlite3_column_bytes(statement, 1));
        }
        if (sqlite3_finalize(statement)) return kl_sqlite_fail(c->db, err);
    }
    return KL_OK;
}

/* The time is read after the file, so that no renewal in it lies in the future. */
static kl_code visit(sqlite3 *db, void *context, kl_error *err) {
    call *c = context;
    c->db = db;
    c->now_ms = kl_now_ms();
    return run(c, schema, err) || run(c, expiry, err) ? err->code : c->work(c, err);
}

static kl_code read_store(kl_store *store, call *c, kl_error *err) {
    const embedded *self = store->state;
    c->boot = self->boot.text;
    return kl_sqlite_file_read(self->folder.text, visit, c, err);
}

static kl_code write_store(kl_store *store, call *c, kl_error *err) {
    const embedded *self = store->state;
    c->boot = self->boot.text;
    /* The limit counts tries, not time, because this process may itself have been frozen for long. */
    for (int i = 0; i < WRITE_TRIES; i++) {
        kl_code rc = kl_sqlite_file_change(self->folder.text, visit, c, err);
        if (rc != KL_EAGAIN) return rc;
        if (kl_store_wait(store, -1, kl_random_id() % MAX_BACKOFF_MS, err)) return err->code;
    }
    return err->code = KL_EUNAVAILABLE;
}

static kl_code make_folder(kl_store *store, kl_error *err) {
    return kl_fs_make_folders(((const embedded *)store->state)->folder.text, err);
}

static kl_code find_entry(call *c, kl_error *err) {
    return run(c, "SELECT revision, value FROM entries WHERE key = :key", err);
}

static kl_code find_lease(call *c, kl_error *err) {
    if (run(c, "SELECT 1 FROM leases WHERE id = :lease", err)) return err->code;
    return c->number ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "the lease has ended");
}

static kl_code sqlite_get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision,
                          kl_error *err) {
    call c = {.work = find_entry, .key = key, .text = value};
    if (read_store(store, &c, err)) return err->code;
    *revision = c.number;
    return KL_OK;
}

static kl_code check_guard(const call *c, kl_error *err) {
    call lookup = {.key = c->guard->key, .db = c->db};
    if (find_entry(&lookup, err)) return err->code;
    if (lookup.number == c->guard->revision) return KL_OK;
    return kl_fail(err, KL_ECONFLICT, 0, "'%s' has changed in the store", lookup.key);
}

static kl_code swap_entry(call *c, kl_error *err) {
    if ((c->guard && check_guard(c, err)) || find_entry(c, err)) return err->code;
    if (c->number != c->expected)
        return kl_fail(err, KL_ECONFLICT, 0, "'%s' has changed in the store", c->key);
    if (c->lease && find_lease(c, err)) return err->code;
    return run(c, "REPLACE INTO entries VALUES (NULL, :key, :value, :lease); SELECT last_insert_rowid()",
               err);
}

static kl_code sqlite_swap(kl_store *store, const kl_guard *guard, const char *key, const char *value,
                           uint64_t lease, kl_revision *revision, kl_error *err) {
    call c = {.work = swap_entry,
              .key = key,
              .value = value,
              .lease = lease,
              .expected = *revision,
              .guard = guard};
    if (make_folder(store, err) || write_store(store, &c, err)) return err->code;
    *revision = c.number;
    return KL_OK;
}

/* Runs the call's SQL. Only a grant has a TTL, and any other call needs a lease that has not ended. */
static kl_code change_lease(call *c, kl_error *err) {
    return !c->ttl_ms && find_lease(c, err) ? err->code : run(c, c->sql, err);
}

static kl_code sqlite_grant(kl_store *store, uint32_t ttl_ms, uint64_t *lease, kl_error *err) {
    call c = {change_lease, "INSERT INTO leases VALUES (:lease, :boot, :ttl_ms, :now_ms)",
              .lease = kl_random_id(), .ttl_ms = ttl_ms};
    if (make_folder(store, err) || write_store(store, &c, err)) return err->code;
    *lease = c.lease;
    return KL_OK;
}

static kl_code sqlite_renew(kl_store *store, uint64_t lease, kl_error *err) {
    const char *sql = "UPDATE leases SET renewed_ms = :now_ms WHERE id = :lease";
    return write_store(store, &(call){change_lease, sql, .lease = lease}, err);
}

static kl_code sqlite_revoke(kl_store *store, uint64_t lease, kl_error *err) {
    const char *sql = "DELETE FROM leases WHERE id = :lease; DELETE FROM entries WHERE lease = :lease";
    return write_store(store, &(call){change_lease, sql, .lease = lease}, err);
}

/* Returns KL_EAGAIN if the key has not changed. `number` is then the time at which its lease ends, or 0. */
static kl_code notice_change(call *c, kl_error *err) {
    if (find_entry(c, err)) return err->code;
    if (c->number != c->expected) return KL_OK;
    if (run(c, "SELECT renewed_ms + ttl_ms FROM entries JOIN leases ON id = lease WHERE key = :key", err))
        return err->code;
    return kl_fail(err, KL_EAGAIN, 0, "'%s' has not changed", c->key);
}

static kl_code await_write(kl_store *store, int inotify_fd, uint64_t until_ms, kl_error *err) {
    for (uint64_t now_ms; (now_ms = kl_now_ms()) < until_ms;) {
        if (kl_store_wait(store, inotify_fd, until_ms - now_ms, err)) return err->code;
        if (inotify_fd >= 0 && kl_fs_was_touched(inotify_fd, KL_SQLITE_FILE_NAME, true)) break;
    }
    return KL_OK;
}

/* Returns an inotify watch on the folder, or -1 if the folder does not exist yet or the user has run out of
 * watches. */
static int subscribe(embedded *self) {
    if (self->inotify_fd < 0) self->inotify_fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (self->inotify_fd < 0) return -1;
    kl_fs_was_touched(self->inotify_fd, KL_SQLITE_FILE_NAME, true);
    return inotify_add_watch(self->inotify_fd, self->folder.text, IN_MOVED_TO | IN_DELETE);
}

static kl_code sqlite_watch(kl_store *store, const char *key, kl_revision revision, uint64_t deadline_ms,
                            kl_error *err) {
    embedded *self = store->state;
    int subscription = -1;
    kl_code rc;
    do {
        if (subscription < 0)
            subscription = subscribe(self); /* Subscribe before reading, so that no write is missed. */
        call c = {.work = notice_change, .key = key, .expected = revision};
        rc = read_store(store, &c, err);
        if (rc != KL_EAGAIN || c.now_ms >= deadline_ms) break;
        uint64_t until_ms = KL_MIN(deadline_ms, c.now_ms + (subscription < 0 ? POLL_MS : RECHECK_MS));
        if (c.number) until_ms = KL_MIN(until_ms, c.number);
        rc = await_write(store, subscription < 0 ? -1 : self->inotify_fd, until_ms, err);
    } while (!rc);
    if (subscription >= 0) inotify_rm_watch(self->inotify_fd, subscription);
    return rc;
}

static void sqlite_close(kl_store *store) {
    embedded *self = store->state;
    if (self->inotify_fd >= 0) close(self->inotify_fd);
    free(self);
}

kl_code kl_sqlite_attach(kl_store *store, const char *folder, kl_error *err) {
    static const kl_backend backend = {sqlite_get,   sqlite_swap,   sqlite_watch, sqlite_grant,
                                       sqlite_renew, sqlite_revoke, sqlite_close};
    if (!folder || !*folder) return kl_fail(err, KL_EINVAL, 0, "the embedded store needs the job's folder");
    embedded *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    self->folder = kl_path_of("%s", folder);
    self->inotify_fd = -1;
    self->boot = kl_fs_find_line("/proc/sys/kernel/random/boot_id", "");
    store->backend = &backend;
    store->state = self;
    return KL_OK;
}
