#include "job/local_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/system_info.h"

enum { UPLOADED_LOG_BYTES = 1 << 20 };

static kl_path all_jobs(void) {
    const char *cache = kl_environment("XDG_CACHE_HOME"), *home = kl_environment("HOME");
    return cache && *cache == '/' ? kl_path_of("%s/kilter/jobs", cache)
                                  : kl_path_of("%s/.cache/kilter/jobs", home ? home : "");
}

kl_path kl_job_local_folder(const char *folder) {
    if (!kl_is_bucket_url(folder)) return kl_path_of("%s", folder);
    size_t length = strlen(folder);
    while (folder[length - 1] == '/') length--;
    return kl_path_of("%s/%016" PRIx64, all_jobs().text, kl_hash(folder, length, 0));
}

kl_code kl_job_local_folder_make(const char *folder, kl_error *err) {
    if (!kl_is_bucket_url(folder)) return KL_OK;
    kl_path path = kl_job_local_folder(folder);
    kl_code rc = kl_fs_make_folders(all_jobs().text, err);
    if (!rc && mkdir(path.text, S_IRWXU) && errno != EEXIST)
        rc = kl_fail(err, KL_EIO, errno, "create %s", path.text);
    return rc ? kl_fail(err, rc, 0, "%s: set XDG_CACHE_HOME to a folder that can be written", err->text)
              : KL_OK;
}

static kl_code upload_log(kl_storage *local, const char *name, int stem_length, kl_storage *bucket,
                          kl_error *err) {
    kl_path from = kl_path_of("logs/%s", name),
            to = kl_path_of("logs/%.*s@%s.log", stem_length, name, kl_this_host().text);
    kl_buf end = {0};
    uint64_t size;
    kl_code rc = kl_storage_stat(local, from.text, &size, err);
    if (!rc)
        rc = kl_storage_get_range(local, from.text, size - KL_MIN(size, UPLOADED_LOG_BYTES),
                                  UPLOADED_LOG_BYTES, &end, &size, err);
    if (!rc && end.size) rc = kl_storage_put(bucket, to.text, end.data, end.size, KL_PUT_REPORT, err);
    kl_buf_free(&end);
    return rc;
}

void kl_job_local_folder_upload_logs(kl_storage *bucket) {
    if (!kl_storage_is_remote(bucket)) return;
    kl_storage local;
    kl_strings names = {0};
    kl_error err;
    kl_code rc = kl_storage_open(&local, kl_job_local_folder(bucket->url.text).text, &err);
    if (!rc) rc = kl_storage_list(&local, "logs", &names, &err);
    for (size_t i = 0; !rc && i < names.count; i++) {
        const char *suffix = strrchr(names.at[i], '.');
        if (suffix && !strcmp(suffix, ".log"))
            rc = upload_log(&local, names.at[i], (int)(suffix - names.at[i]), bucket, &err);
    }
    kl_strings_free(&names);
}
