#include "sim/disk.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"

void *sim_allocate(size_t size_bytes) {
    void *memory = calloc(1, size_bytes);
    if (!memory) abort();
    return memory;
}

static size_t length_of(const char *path) {
    size_t length = strlen(path);
    return length > 2 && !strcmp(path + length - 2, "/.") ? length - 2 : length;
}

static sim_entry *find(const sim_disk *disk, const char *path, size_t length) {
    for (size_t i = 0; i < disk->entries.count; i++)
        if (!strncmp(disk->entries.at[i]->path, path, length) && !disk->entries.at[i]->path[length])
            return disk->entries.at[i];
    return NULL;
}

sim_entry *sim_disk_find(const sim_disk *disk, const char *path) { return find(disk, path, length_of(path)); }

static bool has_parent(const sim_disk *disk, const char *path) {
    const char *slash = strrchr(path, '/');
    return !slash || find(disk, path, (size_t)(slash - path));
}

static bool is_in(const sim_entry *entry, const char *folder) {
    size_t length = length_of(folder);
    return !strncmp(entry->path, folder, length) && entry->path[length] == '/' &&
           !strchr(entry->path + length + 1, '/');
}

static void name_entry(sim_entry *entry, const char *path) {
    free(entry->path);
    entry->path = sim_allocate(strlen(path) + 1);
    memcpy(entry->path, path, strlen(path) + 1);
    entry->linked = false;
}

static sim_entry *add(sim_disk *disk, const char *path, bool is_folder) {
    sim_entry *entry = sim_allocate(sizeof *entry);
    name_entry(entry, path);
    entry->is_folder = is_folder;
    sim_push(&disk->entries, entry);
    return entry;
}

static void drop(sim_disk *disk, sim_entry *entry) {
    size_t i = 0;
    while (disk->entries.at[i] != entry) i++;
    kl_list_remove(&disk->entries, i);
    kl_buf_free(&entry->bytes);
    free(entry->path);
    free(entry);
}

static kl_code refuse(kl_error *err, int cause, const char *path) {
    return kl_fail(err, cause == ENOENT ? KL_ENOTFOUND : KL_EIO, cause, "%s", path);
}

static bool has_died(kl_disk *interface) {
    sim_disk *disk = (sim_disk *)interface;
    if (disk->writes_left > 0) return !disk->writes_left--;
    return !disk->writes_left;
}

/* An I/O task runs whole between two events, so an open file is simply its entry. */
static kl_code on_open(kl_disk *interface, const char *path, kl_file_mode mode, kl_file **out,
                       uint64_t *size_bytes, kl_error *err) {
    sim_disk *disk = (sim_disk *)interface;
    sim_entry *entry = sim_disk_find(disk, path);
    *out = NULL;
    if (mode != KL_FILE_READ && has_died(interface)) return refuse(err, EIO, path);
    if (mode == KL_FILE_READ ? !entry : !has_parent(disk, path)) return refuse(err, ENOENT, path);
    if (entry && mode == KL_FILE_CREATE) return refuse(err, EEXIST, path);
    if (!entry) entry = add(disk, path, false);
    if (size_bytes) *size_bytes = entry->bytes.size;
    *out = (kl_file *)entry;
    return KL_OK;
}

static kl_code on_read(kl_disk *interface, kl_file *file, uint64_t offset, void *bytes, size_t n,
                       kl_error *err) {
    (void)interface;
    const sim_entry *entry = (sim_entry *)file;
    if (offset + n > entry->bytes.size) return kl_fail(err, KL_ECORRUPT, 0, "%s is cut short", entry->path);
    if (n) memcpy(bytes, entry->bytes.data + offset, n);
    return KL_OK;
}

static kl_code on_append(kl_disk *interface, kl_file *file, const void *bytes, size_t n, kl_error *err) {
    sim_entry *entry = (sim_entry *)file;
    bool full = ((sim_disk *)interface)->checkpoints_full && strstr(entry->path, "/checkpoints/"),
         dead = has_died(interface);
    kl_write_bytes(&entry->bytes, bytes, full || dead ? n / 2 : n);
    return full || dead ? refuse(err, full ? ENOSPC : EIO, entry->path) : KL_OK;
}

static kl_code on_sync(kl_disk *interface, kl_file *file, kl_error *err) {
    sim_entry *entry = (sim_entry *)file;
    if (has_died(interface)) return refuse(err, EIO, entry->path);
    entry->synced_bytes = entry->bytes.size;
    return KL_OK;
}

static kl_code on_finish(kl_disk *interface, kl_file *file, kl_error *err) {
    (void)interface, (void)file, (void)err;
    return KL_OK;
}

static void on_close(kl_disk *interface, kl_file *file) { (void)interface, (void)file; }

static kl_code on_rename(kl_disk *interface, const char *from, const char *to, kl_error *err) {
    sim_disk *disk = (sim_disk *)interface;
    sim_entry *entry = sim_disk_find(disk, from), *replaced = sim_disk_find(disk, to);
    if (!entry || has_died(interface)) return refuse(err, entry ? EIO : ENOENT, from);
    name_entry(entry, to);
    entry->linked =
        replaced && replaced->linked; /* either file may then survive; say that the new one does */
    if (replaced) drop(disk, replaced);
    return KL_OK;
}

static kl_code on_remove(kl_disk *interface, const char *path, kl_error *err) {
    sim_disk *disk = (sim_disk *)interface;
    sim_entry *entry = sim_disk_find(disk, path);
    if (!entry || has_died(interface)) return refuse(err, entry ? EIO : ENOENT, path);
    for (size_t i = 0; i < disk->entries.count; i++)
        if (is_in(disk->entries.at[i], path)) return refuse(err, ENOTEMPTY, path);
    drop(disk, entry);
    return KL_OK;
}

static kl_code on_make_folder(kl_disk *interface, const char *path, kl_error *err) {
    sim_disk *disk = (sim_disk *)interface;
    if (sim_disk_find(disk, path)) return KL_OK;
    if (!has_parent(disk, path)) return refuse(err, ENOENT, path);
    if (has_died(interface)) return refuse(err, EIO, path);
    add(disk, path, true);
    return KL_OK;
}

static kl_code on_sync_folder(kl_disk *interface, const char *path, kl_error *err) {
    sim_disk *disk = (sim_disk *)interface;
    if (has_died(interface)) return refuse(err, EIO, path);
    for (size_t i = 0; i < disk->entries.count; i++)
        disk->entries.at[i]->linked |= is_in(disk->entries.at[i], path);
    return KL_OK;
}

static kl_code on_list(kl_disk *interface, const char *path, kl_strings *names, kl_error *err) {
    const sim_disk *disk = (sim_disk *)interface;
    if (!sim_disk_find(disk, path)) return refuse(err, ENOENT, path);
    for (size_t i = 0; i < disk->entries.count; i++)
        if (is_in(disk->entries.at[i], path) &&
            !kl_strings_add(names, strrchr(disk->entries.at[i]->path, '/') + 1))
            abort();
    kl_strings_sort(names);
    return KL_OK;
}

void sim_disk_init(sim_disk *disk, const char *folder) {
    *disk = (sim_disk){{on_open, on_read, on_append, on_sync, on_finish, on_close, on_rename, on_remove,
                        on_make_folder, on_sync_folder, on_list},
                       .writes_left = -1};
    add(disk, folder, true)->linked = true;
}

void sim_disk_free(sim_disk *disk) {
    while (disk->entries.count) drop(disk, disk->entries.at[0]);
    free(disk->entries.at);
}

void sim_disk_lose_power(sim_disk *disk) {
    for (size_t i = 0; i < disk->entries.count;) { /* a folder stands before what is in it */
        sim_entry *entry = disk->entries.at[i];
        entry->bytes.size = entry->synced_bytes;
        if (entry->linked && has_parent(disk, entry->path))
            i++;
        else
            drop(disk, entry);
    }
}
