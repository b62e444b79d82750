#include "launch/descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* These are fields of /proc/PID/stat, counted from the state. */
enum { PARENT = 1, GROUP = 2, THREADS = 17, BORN = 19 };

static bool read_process(const char *name, kl_descendant *out) {
    char text[1024];
    snprintf(text, sizeof text, "/proc/%s/stat", name);
    int fd = *name >= '1' && *name <= '9' ? open(text, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return false;
    ssize_t got = read(fd, text, sizeof text - 1);
    close(fd);
    text[KL_MAX(got, 0)] = '\0';
    char *state = strrchr(text, ')');
    if (!state || strlen(state) < 4) return false;
    unsigned long long fields[BORN + 1];
    char *at = state + 3;
    for (int i = PARENT; i <= BORN; i++) fields[i] = strtoull(at, &at, 10);
    *out = (kl_descendant){(pid_t)strtol(name, NULL, 10), (pid_t)fields[PARENT], (pid_t)fields[GROUP],
                           fields[BORN]};
    return state[2] != 'Z' || fields[THREADS] > 1;
}

static bool is_our_proc(void) {
    char pid[16] = "";
    return readlink("/proc/self", pid, sizeof pid - 1) > 0 && strtol(pid, NULL, 10) == getpid();
}

static bool is_among(const kl_descendant *process, const kl_descendants *list) {
    for (size_t i = 0; i < list->count; i++)
        if (list->at[i].pid == process->pid && list->at[i].born == process->born) return true;
    return false;
}

static void add_children(pid_t parent, kl_descendants *all, const kl_descendants *strangers,
                         kl_descendants *out) {
    for (size_t i = 0; i < all->count; i++)
        if (all->at[i].parent == parent && !is_among(&all->at[i], strangers) && kl_list_push(out, all->at[i]))
            /* This keeps a process from being found twice if a pid was reused during the scan. */
            all->at[i].parent = -1;
}

void kl_find_descendants(const kl_descendants *strangers, kl_descendants *out) {
    kl_descendants all = {0};
    out->count = 0;
    DIR *folder = is_our_proc() ? opendir("/proc") : NULL;
    if (!folder) return;
    kl_descendant process;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (read_process(entry->d_name, &process) && !kl_list_push(&all, process)) break;
    closedir(folder);
    add_children(getpid(), &all, strangers, out);
    for (size_t i = 0; i < out->count; i++) add_children(out->at[i].pid, &all, strangers, out);
    free(all.at);
}
