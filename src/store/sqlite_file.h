/* sqlite_file.h: a small SQLite database that many processes share, and that none of them can block.
 *
 * SQLite's own locks cannot be taken from a frozen process, and the store is needed most when the master has
 * frozen. So the file is never changed in place. A reader loads it into memory. A writer creates a temporary
 * file, deletes every other writer's temporary file, loads the database, and renames its own file over it. If
 * two writers overlap, one finds its file gone and starts again, so no write is based on an old state. Each
 * write copies the whole file. */
#ifndef KL_STORE_SQLITE_FILE_H
#define KL_STORE_SQLITE_FILE_H

#include <sqlite3.h>

#include "base/fs.h"

#define KL_SQLITE_FILE_NAME "store.db"

/* A visitor borrows the database for one call. An absent or empty file is an empty database. */
typedef kl_code kl_sqlite_visit(sqlite3 *db, void *context, kl_error *err);

/* Discards whatever `visit` changes. */
kl_code kl_sqlite_file_read(const char *folder, kl_sqlite_visit *visit, void *context, kl_error *err);
/* Keeps the changes if `visit` succeeds. Returns KL_EAGAIN, having written nothing, if another writer came
 * between, and KL_ENOTFOUND if there is no such folder. */
kl_code kl_sqlite_file_change(const char *folder, kl_sqlite_visit *visit, void *context, kl_error *err);

/* Sets `err` from the database's last error. */
kl_code kl_sqlite_fail(sqlite3 *db, kl_error *err);

#endif
