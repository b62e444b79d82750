#include "job/supervisor_link.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/system_info.h"
#include "base/thread.h"
#include "base/util.h"
#include "job/local_folder.h"
#include "storage/storage.h"

#define LIFELINE_VARIABLE "KILTER_LIFELINE"

kl_code kl_lifeline_open(kl_lifeline *line, kl_error *err) {
    int ends[2];
    *line = KL_NO_LIFELINE;
    if (pipe2(line->group, O_CLOEXEC) || pipe2(ends, O_CLOEXEC))
        return kl_fail(err, KL_EIO, errno, "make a pipe");
    close(ends[0]);
    line->descendants = ends[1];
    return KL_OK;
}

void kl_lifeline_cut(kl_lifeline *line) {
    const int ends[] = {line->group[0], line->group[1], line->descendants};
    for (size_t i = 0; i < KL_COUNT(ends); i++)
        if (ends[i] >= 0) close(ends[i]);
    *line = KL_NO_LIFELINE;
}

/* Whichever end closes first gives the signal through the other. */
void kl_lifeline_tie(const kl_lifeline *line) {
    for (int i = 0; i < 2; i++)
        if (!fcntl(line->group[i], F_SETOWN, -getpid()) && !fcntl(line->group[i], F_SETSIG, SIGKILL))
            fcntl(line->group[i], F_SETFL, O_ASYNC);
}

/* A wrapper may take the environment to another machine or container, where a pid means something else. */
static kl_path pid_space(void) {
    struct stat space = {0};
    (void)stat("/proc/self/ns/pid", &space);
    return kl_path_of(" %ju %s", (uintmax_t)space.st_ino, kl_this_host().text);
}

kl_path kl_lifeline_variable(const kl_lifeline *line) {
    struct stat facts = {0};
    (void)fstat(line->descendants, &facts);
    return kl_path_of(LIFELINE_VARIABLE "=%d %d %ju%s", getpid(), line->descendants, (uintmax_t)facts.st_ino,
                      pid_space().text);
}

static void *await_cut(void *context) {
    const int *fd = context;
    char byte;
    ssize_t got;
    do got = read(*fd, &byte, 1);
    while (got < 0 && errno == EINTR);
    if (!got) kill(0, SIGKILL);
    return NULL;
}

/* The pipe is opened through /proc, because many wrappers close the descriptors that they inherit. It is
 * watched for as long as the process lives. If that cannot be done, the worker still ends with the child's
 * group. */
void kl_lifeline_join(void) {
    static atomic_flag joined = ATOMIC_FLAG_INIT;
    static kl_thread watcher;
    static int fd;
    const char *text = kl_environment(LIFELINE_VARIABLE);
    if (!text || atomic_flag_test_and_set(&joined)) return;
    char *rest;
    long holder = strtol(text, &rest, 10), number = strtol(rest, &rest, 10);
    uintmax_t inode = strtoumax(rest, &rest, 10);
    if (holder <= 0 || strcmp(rest, pid_space().text) != 0) return;
    kl_path path = kl_path_of("/proc/%ld/fd/%ld", holder, number);
    struct stat line;
    if (!kl_process_is_alive((uint32_t)holder)) kill(0, SIGKILL);
    if (stat(path.text, &line) || !S_ISFIFO(line.st_mode) || line.st_ino != inode) return;
    fd = open(path.text, O_RDONLY | O_CLOEXEC);
    kl_error ignored;
    if (fd >= 0 && !kl_thread_start(&watcher, await_cut, &fd, &ignored)) pthread_detach(watcher.handle);
}

kl_path kl_finish_mark_path(const char *folder, uint64_t launch) {
    return kl_path_of("%s/logs/finished-%016" PRIx64, kl_job_local_folder(folder).text, launch);
}

static void put_mark(const char *url) {
    kl_path key;
    kl_storage bucket;
    kl_error ignored;
    if (!kl_storage_open_object(&bucket, url, &key, &ignored))
        kl_storage_put(&bucket, key.text, "", 0, KL_PUT_DURABLE, &ignored);
}

/* A failure is safe to ignore: a supervisor ends no worker unless another has left its mark. */
void kl_finish_mark_leave(const char *folder) {
    kl_path supervised = kl_finish_mark_path(folder, kl_this_launch());
    const char *path = kl_this_launch() ? supervised.text : kl_environment("KILTER_FINISH_MARK");
    if (!path) return;
    if (kl_is_bucket_url(path)) {
        put_mark(path);
        return;
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0) close(fd);
}
