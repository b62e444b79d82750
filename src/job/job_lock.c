#include "job/job_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/fs.h"

/* This is a lock of the open file description. Unlike flock, it can be asked about without being taken. */
kl_code kl_job_lock(const char *folder, bool shared, int *fd, kl_error *err) {
    kl_path path = kl_path_of("%s/lock", folder);
    *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path.text);
    if (!fcntl(*fd, F_OFD_SETLK, &(struct flock){.l_type = shared ? F_RDLCK : F_WRLCK})) return KL_OK;
    int cause = errno;
    close(*fd);
    *fd = -1;
    if (cause != EAGAIN && cause != EACCES) return kl_fail(err, KL_EIO, cause, "lock %s", path.text);
    return kl_fail(err, KL_ECONFLICT, 0, "a job is already running in %s: stop it, or choose another --out",
                   folder);
}

bool kl_job_is_locked(const char *folder) {
    struct flock lock = {.l_type = F_WRLCK};
    int fd = open(kl_path_of("%s/lock", folder).text, O_RDONLY | O_CLOEXEC);
    bool locked = fd >= 0 && !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
    if (fd >= 0) close(fd);
    return locked;
}
