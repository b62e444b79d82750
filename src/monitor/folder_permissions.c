#include "monitor/folder_permissions.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "base/util.h"
#include "job/job_dir.h"

/* The group's bits count too, since a member of the group never gets the others'. An access control list may
 * shut out any user, whatever the mode says. */
static bool grants_everyone(const char *path, mode_t bits) {
    struct stat info;
    return !stat(path, &info) && (info.st_mode & bits) == bits &&
           getxattr(path, "system.posix_acl_access", NULL, 0) < 0;
}

static bool everyone_may_enter(const char *folder) {
    kl_path path;
    if (!realpath(folder, path.text)) return false;
    for (char *slash; (slash = strrchr(path.text, '/')); *slash = '\0')
        if (!grants_everyone(path.text, S_IXGRP | S_IXOTH)) return false;
    return true;
}

static bool is_absent(const char *path) { return stat(path, &(struct stat){0}) && errno == ENOENT; }

bool kl_everyone_may_read_job(const char *folder) {
    static const char *const sources[] = {KL_STATUS_FILE, KL_HISTORY_FILE, KL_RESULT_FILE};
    for (size_t i = 0; i < KL_COUNT(sources); i++) {
        kl_path path = kl_path_of("%s/%s", folder, sources[i]);
        if (!is_absent(path.text) && !grants_everyone(path.text, S_IRGRP | S_IROTH)) return false;
    }
    return everyone_may_enter(folder);
}
