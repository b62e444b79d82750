#include "base/cgroup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "base/util.h"

/* Gives the number that follows `key` in one of the group's files. It is 0 if it is absent or not positive,
 * as "max" and -1 are, which stand for no limit. */
static uint64_t read_number(const char *group, const char *name, const char *key) {
    long long number = strtoll(kl_fs_find_line(kl_path_of("%s/%s", group, name).text, key).text, NULL, 10);
    return number > 0 ? (uint64_t)number : 0;
}

static void limit_memory(kl_cgroup_limits *limits, uint64_t bytes) {
    if (bytes) limits->memory_bytes = KL_MIN(limits->memory_bytes, bytes);
}

static void limit_cores(kl_cgroup_limits *limits, uint64_t quota_us, uint64_t period_us) {
    if (quota_us && period_us)
        limits->cores = (uint32_t)KL_MIN(limits->cores, (quota_us - 1) / period_us + 1);
}

/* Above memory.high a process is not killed, but without swap it all but stands still. */
static void read_v2(const char *group, kl_cgroup_limits *limits) {
    kl_path cpu = kl_fs_find_line(kl_path_of("%s/cpu.max", group).text, ""); /* It is "QUOTA PERIOD". */
    limit_cores(limits, read_number(group, "cpu.max", ""),
                strtoull(cpu.text + strcspn(cpu.text, " "), NULL, 10));
    limit_memory(limits, read_number(group, "memory.max", ""));
    limit_memory(limits, read_number(group, "memory.high", ""));
}

/* The hierarchical limit also covers the ancestors that a container's mount hides. */
static void read_v1_memory(const char *group, kl_cgroup_limits *limits) {
    limit_memory(limits, read_number(group, "memory.limit_in_bytes", ""));
    limit_memory(limits, read_number(group, "memory.stat", "hierarchical_memory_limit "));
}

static void read_v1_cpu(const char *group, kl_cgroup_limits *limits) {
    limit_cores(limits, read_number(group, "cpu.cfs_quota_us", ""),
                read_number(group, "cpu.cfs_period_us", ""));
}

typedef struct {
    const char *file_system;
    const char *controller; /* It is empty for version 2, whose one hierarchy is listed with no names. */
    void (*read)(const char *group, kl_cgroup_limits *limits);
} hierarchy;

static const hierarchy hierarchies[] = {
    {"cgroup2", "", read_v2},
    {"cgroup", "memory", read_v1_memory},
    {"cgroup", "cpu", read_v1_cpu},
};

static bool is_listed(const char *word, const char *comma_list) {
    return strstr(kl_path_of(",%s,", comma_list).text, kl_path_of(",%s,", word).text);
}

/* The lines of the process's `cgroup` file are ID:CONTROLLERS:PATH. The path is empty if none is found. */
static kl_path find_own_group(const char *process, const char *controller) {
    FILE *file = fopen(kl_path_of("%s/cgroup", process).text, "re");
    kl_path group = {""};
    char *line = NULL;
    for (size_t capacity = 0; file && !*group.text && getline(&line, &capacity, file) > 0;) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && is_listed(controller, controllers)) group = kl_path_of("%s", strsep(&rest, "\n"));
    }
    free(line);
    if (file) fclose(file);
    return group;
}

typedef struct {
    char *root; /* The group that is seen at the mount point. */
    char *point, *file_system, *options;
} mount_entry;

/* The kernel writes a space, tab, newline or backslash as a backslash and three octal digits. */
static void unescape(char *text) {
    char *to = text;
    for (const char *from = text; *from; to++) {
        bool escaped = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(escaped ? (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0') : *from);
        from += escaped ? 4 : 1;
    }
    *to = '\0';
}

/* A line of mountinfo is: ID PARENT DEVICE ROOT POINT FLAGS [TAG...] - TYPE SOURCE OPTIONS. */
static bool parse_mount(char *line, mount_entry *mount) {
    char *tail = strstr(line, " - ");
    if (!tail) return false;
    *tail = '\0';
    tail += strlen(" - ");
    for (int skipped = 0; skipped < 3; skipped++) strsep(&line, " ");
    mount->root = strsep(&line, " ");
    mount->point = strsep(&line, " ");
    mount->file_system = strsep(&tail, " ");
    strsep(&tail, " ");
    mount->options = strsep(&tail, "\n");
    if (!mount->point || !mount->options) return false;
    unescape(mount->root);
    unescape(mount->point);
    return true;
}

/* The part of `group` that lies below `root`, or NULL if it lies elsewhere. A group outside the process's
 * cgroup namespace has a path that starts with "/..". */
static const char *path_below(const char *root, const char *group) {
    size_t length = strcmp(root, "/") ? strlen(root) : 0;
    if (!*group || strncmp(group, root, length) != 0) return NULL;
    const char *below = group + length;
    bool outside = (*below && *below != '/') || !strncmp(kl_path_of("%s/", below).text, "/../", 4);
    return outside ? NULL : below;
}

static void read_mount(const char *process, const mount_entry *mount, const hierarchy *kind,
                       kl_cgroup_limits *limits) {
    if (strcmp(mount->file_system, kind->file_system) != 0) return;
    if (*kind->controller && !is_listed(kind->controller, mount->options)) return;
    kl_path own = find_own_group(process, kind->controller);
    const char *below = path_below(mount->root, own.text);
    if (!below) return;
    for (const char *end = below + strlen(below); end; end = memrchr(below, '/', (size_t)(end - below)))
        kind->read(kl_path_of("%s%.*s", mount->point, (int)(end - below), below).text, limits);
}

kl_cgroup_limits kl_cgroup_read_limits(const char *process) {
    kl_cgroup_limits limits = {.memory_bytes = UINT64_MAX, .cores = UINT32_MAX};
    FILE *mounts = fopen(kl_path_of("%s/mountinfo", process).text, "re");
    char *line = NULL;
    for (size_t capacity = 0; mounts && getline(&line, &capacity, mounts) > 0;) {
        mount_entry mount;
        if (!parse_mount(line, &mount)) continue;
        for (size_t i = 0; i < KL_COUNT(hierarchies); i++)
            read_mount(process, &mount, &hierarchies[i], &limits);
    }
    free(line);
    if (mounts) fclose(mounts);
    return limits;
}
