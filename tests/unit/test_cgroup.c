/* Control groups as files in a folder, laid out as the kernel's documentation describes them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cgroup.h"
#include "base/fs.h"
#include "base/util.h"
#include "support/check.h"

#define NO_MEMORY_LIMIT UINT64_MAX
#define NO_QUOTA UINT32_MAX
#define V1_UNLIMITED "9223372036854771712\n"

typedef struct {
    const char *root, *point, *type_and_options;
} mount_case;

typedef struct {
    const char *name, *groups;
    mount_case mounts[4];
    const char *files[8][2];
    kl_cgroup_limits want;
} layout;

static const layout layouts[] = {
    {"version 2: the least of the ancestors, and not a sibling's",
     "0::/slurm/job/step\n",
     {{"/", "all", "cgroup2 cgroup2 rw,nsdelegate"}},
     {{"all/slurm/job/step/memory.max", "max\n"},
      {"all/slurm/job/step/cpu.max", "max 100000\n"},
      {"all/slurm/job/memory.max", "20971520\n"},
      {"all/slurm/job/cpu.max", "800000 100000\n"},
      {"all/slurm/memory.max", "1073741824\n"},
      {"all/slurm/cpu.max", "125000 50000\n"},
      {"all/slurm/other/memory.max", "4096\n"}},
     {20971520, 3}},
    {"version 2: memory.high, and a quota below one core",
     "0::/a\n",
     {{"/", "all", "cgroup2 cgroup2 rw"}},
     {{"all/a/memory.max", "9000\n"}, {"all/a/memory.high", "8000\n"}, {"all/a/cpu.max", "1000 100000\n"}},
     {8000, 1}},
    {"version 2: no limit",
     "0::/a\n",
     {{"/", "all", "cgroup2 cgroup2 rw"}},
     {{"all/a/memory.max", "max\n"}, {"all/a/cpu.max", "max 100000\n"}},
     {NO_MEMORY_LIMIT, NO_QUOTA}},
    {"a container with a namespace of its own",
     "0::/\n",
     {{"/", "all", "cgroup2 cgroup rw"}},
     {{"all/memory.max", "5000\n"}, {"all/cpu.max", "200000 100000\n"}, {"memory.max", "1\n"}},
     {5000, 2}},
    {"a process that has left its namespace's group",
     "0::/../elsewhere\n",
     {{"/", "all", "cgroup2 cgroup rw"}},
     {{"all/memory.max", "5000\n"}, {"elsewhere/memory.max", "1\n"}},
     {NO_MEMORY_LIMIT, NO_QUOTA}},
    {"a container whose mounts show a part of the tree",
     "5:cpuacct,cpu:/docker/c1/app\n4:memory:/docker/c1/app\n",
     {{"/docker/c1", "memory", "cgroup cgroup rw,memory"},
      {"/docker/c1", "cpu", "cgroup cgroup rw,cpuacct,cpu"}},
     {{"memory/app/memory.limit_in_bytes", V1_UNLIMITED},
      {"memory/app/memory.stat", "cache 5\nhierarchical_memory_limit 7000\nhierarchical_memsw_limit 9\n"},
      {"cpu/app/cpu.cfs_quota_us", "-1\n"},
      {"cpu/app/cpu.cfs_period_us", "100000\n"},
      {"cpu/cpu.cfs_quota_us", "400000\n"},
      {"cpu/cpu.cfs_period_us", "100000\n"}},
     {7000, 4}},
    {"a mount of another group whose name starts alike",
     "4:memory:/docker/c12\n",
     {{"/docker/c1", "memory", "cgroup cgroup rw,memory"}},
     {{"memory/memory.limit_in_bytes", "1\n"}, {"memory2/memory.limit_in_bytes", "1\n"}},
     {NO_MEMORY_LIMIT, NO_QUOTA}},
    {"hybrid, with each controller in another group",
     "9:name=systemd:/x\n4:memory:/m/job\n3:cpuset:/x\n0::/u\n",
     {{"/", "memory", "cgroup cgroup rw,memory"},
      {"/", "cpuset", "cgroup cgroup rw,cpuset"},
      {"/", "unified", "cgroup2 cgroup2 rw"}},
     {{"memory/m/job/memory.limit_in_bytes", V1_UNLIMITED},
      {"memory/m/memory.limit_in_bytes", "6000\n"},
      {"memory/x/memory.limit_in_bytes", "1\n"},
      {"unified/u/cpu.max", "500000 100000\n"},
      {"unified/x/cpu.max", "1000 100000\n"}},
     {6000, 5}},
    {"names with spaces, backslashes and colons",
     "0::/a\\x2db c/d:e\n",
     {{"/a\\134x2db\\040c", "my\\040groups", "cgroup2 none rw"}},
     {{"my groups/d:e/memory.max", "3000\n"}},
     {3000, NO_QUOTA}},
    {"nothing mounted",
     "0::/a\n",
     {{"/", "all", "tmpfs tmpfs rw"}},
     {{"all/a/memory.max", "1\n"}},
     {NO_MEMORY_LIMIT, NO_QUOTA}},
};

static void put(const char *folder, const char *name, const void *text, size_t size) {
    kl_error err;
    kl_path path = kl_path_of("%s/%s", folder, name), parent = path;
    *strrchr(parent.text, '/') = '\0';
    assert_ok(kl_fs_make_folders(parent.text, &err));
    assert_ok(kl_fs_write(path.text, text, size, false, &err));
}

/* The folder also stands for /proc/self. The caller frees the text of its mountinfo. */
static kl_buf lay_out(const char *folder, const layout *l) {
    kl_buf mounts = {0};
    kl_buf_printf(&mounts, "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n");
    for (const mount_case *m = l->mounts; m->root; m++)
        kl_buf_printf(&mounts, "36 22 0:32 %s %s/%s rw shared:9 master:2 - %s\n", m->root, folder, m->point,
                      m->type_and_options);
    put(folder, "mountinfo", mounts.data, mounts.size);
    put(folder, "cgroup", l->groups, strlen(l->groups));
    for (size_t f = 0; l->files[f][0]; f++)
        put(folder, l->files[f][0], l->files[f][1], strlen(l->files[f][1]));
    return mounts;
}

static void test_the_least_limits_are_found(void **state) {
    for (size_t i = 0; i < KL_COUNT(layouts); i++) {
        kl_path folder = kl_path_of("%s/%zu", (char *)*state, i);
        kl_buf mounts = lay_out(folder.text, &layouts[i]);
        kl_cgroup_limits got = kl_cgroup_read_limits(folder.text), want = layouts[i].want;
        if (got.memory_bytes != want.memory_bytes || got.cores != want.cores)
            fail_msg("%s: got %llu bytes and %u cores", layouts[i].name, (unsigned long long)got.memory_bytes,
                     got.cores);
        kl_buf_free(&mounts);
    }
}

/* Each byte of mountinfo is replaced in turn by those that the parser looks for. */
static void test_a_garbled_mount_gives_its_own_limit_or_none(void **state) {
    const layout *l = &layouts[KL_COUNT(layouts) - 2];
    kl_buf mounts = lay_out(*state, l);
    size_t missed = 0;
    for (size_t at = 0; at < mounts.size; at++) {
        uint8_t sound = mounts.data[at];
        for (size_t k = 0; k < sizeof " \n\\"; k++) {
            mounts.data[at] = (uint8_t) " \n\\"[k];
            put(*state, "mountinfo", mounts.data, mounts.size);
            uint64_t bytes = kl_cgroup_read_limits(*state).memory_bytes;
            assert_true(bytes == l->want.memory_bytes || bytes == NO_MEMORY_LIMIT);
            missed += bytes == NO_MEMORY_LIMIT;
        }
        mounts.data[at] = sound;
    }
    assert_in_range(missed, 1, 4 * mounts.size - 1);
    kl_buf_free(&mounts);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_the_least_limits_are_found),
        scratch_test(test_a_garbled_mount_gives_its_own_limit_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
