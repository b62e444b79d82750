#include "launch/descendants.h"

#include <dirent.h>
#include <stdlib.h>
#include <unistd.h>

/* A zombie whose other threads still run counts as alive. */
static bool is_live(const kl_process_info *process) {
    return process->state && (process->state != 'Z' || process->threads > 1);
}

static bool is_among(const kl_process_info *process, const kl_descendants *list) {
    for (size_t i = 0; i < list->count; i++)
        if (list->at[i].pid == process->pid && list->at[i].born_ticks == process->born_ticks) return true;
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
    DIR *folder = kl_process_info_read("self").pid == getpid() ? opendir("/proc") : NULL;
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (*entry->d_name < '1' || *entry->d_name > '9') continue;
        kl_process_info process = kl_process_info_read(entry->d_name);
        if (is_live(&process) && !kl_list_push(&all, process)) break;
    }
    closedir(folder);
    add_children(getpid(), &all, strangers, out);
    for (size_t i = 0; i < out->count; i++) add_children(out->at[i].pid, &all, strangers, out);
    free(all.at);
}
