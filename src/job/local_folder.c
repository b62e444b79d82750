#include "job/local_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/system_info.h"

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
