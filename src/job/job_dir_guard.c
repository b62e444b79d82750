#include "job/job_dir_guard.h"

#include "job/job_dir.h"

static kl_code check(const kl_disk *disk, kl_error *err) {
    const kl_job_dir_guard *guard = (const kl_job_dir_guard *)disk;
    return kl_job_dir_check_id(guard->folder.text, guard->job_id, err);
}

static kl_code guarded_open(kl_disk *disk, const char *path, kl_file_mode mode, kl_file **out,
                            uint64_t *size_bytes, kl_error *err) {
    *out = NULL;
    if (mode != KL_FILE_READ && check(disk, err)) return err->code;
    return kl_disk_real()->open(disk, path, mode, out, size_bytes, err);
}

static kl_code guarded_rename(kl_disk *disk, const char *from, const char *to, kl_error *err) {
    return check(disk, err) ? err->code : kl_disk_real()->rename(disk, from, to, err);
}

static kl_code guarded_remove(kl_disk *disk, const char *path, kl_error *err) {
    return check(disk, err) ? err->code : kl_disk_real()->remove(disk, path, err);
}

static kl_code guarded_make_folder(kl_disk *disk, const char *path, kl_error *err) {
    return check(disk, err) ? err->code : kl_disk_real()->make_folder(disk, path, err);
}

void kl_job_dir_guard_init(kl_job_dir_guard *guard, const char *folder, uint64_t job_id) {
    *guard =
        (kl_job_dir_guard){.disk = *kl_disk_real(), .folder = kl_path_of("%s", folder), .job_id = job_id};
    guard->disk.open = guarded_open;
    guard->disk.rename = guarded_rename;
    guard->disk.remove = guarded_remove;
    guard->disk.make_folder = guarded_make_folder;
}
