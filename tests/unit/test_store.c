/* One suite for the contract of store.h, run on each back end; then the faults that only one of them has.
 * Given a URL, as by tests/k8s, it runs the contract alone, on stores whose URLs begin so. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "store/etcd_gateway.h"
#include "store/sqlite_file.h"
#include "store/store.h"
#include "support/check.h"
#include "support/etcd.h"

enum { LONG_MS = 60000, MAX_FD = 256 };

static bool on_etcd;   /* which back end the running group tests */
static test_etcd etcd; /* shared by that group, in which each test is a job of its own */
static test_etcd own;  /* of a test that needs another kind of cluster */
static const char *folder, *given_url;
static kl_store *store, *other; /* two clients of one job */

static kl_store *open_at(const char *url) {
    kl_error err;
    kl_store *opened;
    assert_ok(kl_store_open(url, kl_path_of("%s/job", folder).text, strrchr(folder, '/') + 1, &opened, &err));
    return opened;
}

static kl_store *open_store(void) {
    if (given_url) return open_at(kl_path_of("%s%x", given_url, kl_crc32c(0, folder, strlen(folder))).text);
    return open_at(on_etcd ? etcd.url : NULL);
}

static void reopen(const char *url) {
    kl_store_close(store);
    store = open_at(url);
}

static int setup(void **state) {
    if (scratch_setup(state)) return -1;
    folder = *state;
    return 0;
}

static void begin(void) {
    if (on_etcd && !etcd.count) {
        print_message("etcd is not installed (Debian's etcd-server has it)\n");
        skip();
    }
    store = open_store();
    other = open_store();
}

static int teardown(void **state) {
    kl_store_close(store);
    kl_store_close(other);
    store = other = NULL;
    test_etcd_stop(&own);
    return scratch_teardown(state);
}

static kl_revision put(kl_store *to, const char *key, const char *value, uint64_t lease,
                       kl_revision revision) {
    kl_error err;
    assert_ok(kl_store_swap(to, NULL, key, value, lease, &revision, &err));
    return revision;
}

static uint64_t grant(kl_store *from, uint32_t ttl_ms) {
    kl_error err;
    uint64_t lease;
    assert_ok(kl_store_grant(from, ttl_ms, &lease, &err));
    return lease;
}

static void assert_holds(kl_store *in, const char *key, const char *value, kl_revision revision) {
    kl_error err;
    kl_buf found = {0};
    kl_revision found_revision;
    kl_buf_printf(&found, "left over");
    assert_ok(kl_store_get(in, key, &found, &found_revision, &err));
    assert_string_equal((char *)found.data, value);
    assert_int_equal(found.size, strlen(value));
    assert_int_equal(found_revision, revision);
    kl_buf_free(&found);
}

static kl_code try_get(kl_store *from, kl_error *err) {
    kl_buf value = {0};
    kl_code rc = kl_store_get(from, "key", &value, &(kl_revision){0}, err);
    kl_buf_free(&value);
    return rc;
}

/* Adds 1 to the number under "count". */
static kl_code increment(kl_store *in, kl_error *err) {
    kl_buf value = {0};
    kl_revision revision;
    char next[32];
    kl_code rc = kl_store_get(in, "count", &value, &revision, err);
    if (!rc) snprintf(next, sizeof next, "%llu", strtoull((char *)value.data, NULL, 10) + 1);
    kl_buf_free(&value);
    return rc ? rc : kl_store_swap(in, NULL, "count", next, 0, &revision, err);
}

static uint64_t read_count(void) {
    kl_error err;
    kl_buf value = {0};
    assert_ok(kl_store_get(store, "count", &value, &(kl_revision){0}, &err));
    uint64_t count = strtoull((char *)value.data, NULL, 10);
    kl_buf_free(&value);
    return count;
}

/* A watch of "key" on another thread, through `other`. */
typedef struct {
    pthread_t thread;
    kl_revision revision;
    kl_code rc;
} watcher;

static void *run_watcher(void *context) {
    watcher *w = context;
    w->rc = kl_store_watch(other, "key", w->revision, LONG_MS, &(kl_error){0});
    return NULL;
}

static void start_watcher(watcher *w, kl_revision revision) {
    kl_error err;
    w->revision = revision;
    assert_int_equal(pthread_create(&w->thread, NULL, run_watcher, w), 0);
    assert_int_equal(kl_store_watch(store, "key", revision, 50, &err), KL_EAGAIN);
}

static kl_code join_watcher(watcher *w) {
    assert_int_equal(pthread_join(w->thread, NULL), 0);
    return w->rc;
}

static void test_swap_needs_the_current_revision(void **state) {
    (void)state;
    begin();
    kl_error err;
    assert_holds(store, "key", "", 0);
    assert_int_equal(kl_store_swap(store, NULL, "key", "x", 0, &(kl_revision){7}, &err), KL_ECONFLICT);
    kl_revision first = put(store, "key", "one", 0, 0), stale = first;
    assert_holds(other, "key", "one", first);
    assert_int_equal(kl_store_swap(other, NULL, "key", "x", 0, &(kl_revision){0}, &err), KL_ECONFLICT);
    kl_revision second = put(other, "key", "one", 0, first);
    assert_true(first > 0 && second > first);
    assert_int_equal(kl_store_swap(store, NULL, "key", "x", 0, &stale, &err), KL_ECONFLICT);
    assert_int_equal(stale, first);
    assert_holds(store, "key", "one", second);
    assert_holds(store, "ke", "", 0);
}

static void test_a_guarded_swap_also_needs_the_revision_of_its_guard(void **state) {
    (void)state;
    begin();
    kl_error err;
    kl_guard guard = {"lock", put(store, "lock", "mine", 0, 0)};
    kl_revision revision = 0;
    assert_ok(kl_store_swap(store, &guard, "key", "a", 0, &revision, &err));
    assert_int_equal(kl_store_swap(store, &guard, "key", "b", 0, &(kl_revision){0}, &err), KL_ECONFLICT);
    put(other, "lock", "theirs", 0, guard.revision);
    assert_int_equal(kl_store_swap(store, &guard, "key", "c", 0, &revision, &err), KL_ECONFLICT);
    assert_holds(other, "key", "a", revision);
}

static void test_keys_and_values_are_any_text_within_the_limits(void **state) {
    (void)state;
    begin();
    static const char *const texts[] = {"a",          "ab", "abc", "007", "a/b", "'; DROP TABLE entries; --",
                                        "\xff\n\"\\é"};
    for (size_t i = 0; i < KL_COUNT(texts); i++)
        assert_holds(other, texts[i], texts[i], put(store, texts[i], texts[i], 0, 0));
    assert_holds(other, "empty", "", put(store, "empty", "", 0, 0));
    static char large[KL_STORE_MAX_VALUE_BYTES + 2];
    kl_error err;
    memset(large, 'x', sizeof large - 1);
    assert_int_equal(kl_store_swap(store, NULL, "large", large, 0, &(kl_revision){0}, &err), KL_EINVAL);
    assert_int_equal(kl_store_swap(store, NULL, large, "x", 0, &(kl_revision){0}, &err), KL_EINVAL);
    assert_int_equal(kl_store_swap(store, NULL, "", "x", 0, &(kl_revision){0}, &err), KL_EINVAL);
    bool on_k8s = given_url && !strncmp(given_url, "k8s://", 6); /* There the whole store has 256 KiB. */
    const char *longest = on_k8s ? large + sizeof large - 200000 : large + 1;
    kl_revision revision = put(store, "large", longest, 0, 0);
    assert_holds(other, "large", longest, revision);
    const char *shorter = large + sizeof large - 10000;
    assert_holds(store, "large", shorter, put(other, "large", shorter, 0, revision));
}

static void test_revoking_a_lease_removes_its_keys(void **state) {
    (void)state;
    begin();
    kl_error err;
    uint64_t lease = grant(store, LONG_MS);
    kl_revision leased = put(store, "key", "x", lease, 0);
    kl_revision freed = put(store, "freed", "y", 0, put(store, "freed", "x", lease, 0));
    assert_ok(kl_store_renew(other, lease, &err));
    assert_holds(store, "key", "x", leased);
    assert_ok(kl_store_revoke(other, lease, &err));
    assert_holds(store, "key", "", 0);
    assert_holds(store, "freed", "y", freed);
    assert_ok(kl_store_revoke(store, lease, &err));
    assert_int_equal(kl_store_renew(store, lease, &err), KL_ENOTFOUND);
    assert_int_equal(kl_store_swap(store, NULL, "key", "x", lease, &(kl_revision){0}, &err), KL_ENOTFOUND);
    assert_true(put(store, "key", "x", 0, 0) > leased);
}

static void test_only_a_renewed_lease_lasts(void **state) {
    (void)state;
    begin();
    kl_error err;
    uint64_t start_ms = kl_now_ms(), kept = grant(store, 2000), dropped = grant(store, 2000);
    kl_revision stays = put(store, "stays", "x", kept, 0), goes = put(store, "goes", "x", dropped, 0);
    kl_code rc;
    while ((rc = kl_store_watch(other, "goes", goes, 100, &err)) == KL_EAGAIN &&
           kl_now_ms() < start_ms + LONG_MS)
        assert_ok(kl_store_renew(store, kept, &err));
    assert_int_equal(rc, KL_OK);
    assert_true(kl_now_ms() >= start_ms + 2000);
    assert_holds(store, "goes", "", 0);
    assert_holds(store, "stays", "x", stays);
    assert_int_equal(kl_store_renew(store, dropped, &err), KL_ENOTFOUND);
}

static void test_watch_wakes_for_its_key_alone(void **state) {
    (void)state;
    begin();
    kl_error err;
    watcher w;
    start_watcher(&w, 0); /* before the embedded store has a folder */
    kl_revision revision = put(store, "key", "x", 0, 0);
    assert_int_equal(join_watcher(&w), KL_OK);
    assert_ok(kl_store_watch(other, "key", 0, 0, &err));
    put(store, "key2", "x", 0, 0);
    uint64_t start_ms = kl_now_ms();
    assert_int_equal(kl_store_watch(other, "key", revision, 50, &err), KL_EAGAIN);
    assert_true(kl_now_ms() >= start_ms + 50);
    uint64_t lease = grant(store, LONG_MS);
    start_watcher(&w, put(store, "key", "y", lease, revision));
    assert_ok(kl_store_revoke(store, lease, &err));
    assert_int_equal(join_watcher(&w), KL_OK);
}

static void test_interrupt_ends_this_call_and_all_later_ones(void **state) {
    (void)state;
    begin();
    kl_error err;
    watcher w;
    start_watcher(&w, 0);
    kl_store_interrupt(other);
    assert_int_equal(join_watcher(&w), KL_EUNAVAILABLE);
    assert_int_equal(kl_store_swap(other, NULL, "key", "x", 0, &(kl_revision){0}, &err), KL_EUNAVAILABLE);
    assert_int_equal(kl_store_grant(other, 1000, &(uint64_t){0}, &err), KL_EUNAVAILABLE);
    assert_holds(store, "key", "", 0);
}

static void *add_fifty(void *client) {
    for (int added = 0; added < 50;) {
        kl_code rc = increment(client, &(kl_error){0});
        if (rc && rc != KL_ECONFLICT) break;
        added += !rc;
    }
    return NULL;
}

static void test_racing_writers_lose_nothing(void **state) {
    (void)state;
    begin();
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, add_fifty, other), 0);
    add_fifty(store);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_int_equal(read_count(), 100);
}

/* A thread of the store may be reading a certificate just now. */
static bool stays_open_on_exec(int fd) {
    for (uint64_t end_ms = kl_now_ms() + 5000; !fcntl(fd, F_GETFD) && kl_now_ms() < end_ms;) kl_sleep_ms(1);
    return !fcntl(fd, F_GETFD);
}

static void test_descriptors_close_on_exec_and_with_the_store(void **state) {
    (void)state;
    bool inherited[MAX_FD];
    for (int fd = 0; fd < MAX_FD; fd++) inherited[fd] = fcntl(fd, F_GETFD) >= 0;
    begin();
    assert_int_equal(kl_store_watch(store, "key", put(store, "key", "x", 0, 0), 50, &(kl_error){0}),
                     KL_EAGAIN);
    for (int fd = 0; fd < MAX_FD; fd++)
        if (!inherited[fd] && stays_open_on_exec(fd)) fail_msg("descriptor %d survives exec", fd);
    kl_store_close(store);
    kl_store_close(other);
    store = other = NULL;
    for (int fd = 0; fd < MAX_FD; fd++)
        if (!inherited[fd] && fcntl(fd, F_GETFD) >= 0) fail_msg("descriptor %d is still open", fd);
}

static void test_malformed_urls_are_refused(void **state) {
    (void)state;
    static const struct {
        const char *url, *cause;
    } cases[] = {
        {"", "not a store"},
        {"http://localhost:2379", "not a store"},
        {"etcd://", "host is empty"},
        {"etcd://:2379", "host is empty"},
        {"etcd:///job", "host is empty"},
        {"etcd://localhost:1,", "host is empty"},
        {"etcd://localhost:", "not a port"},
        {"etcd://localhost:0", "not a port"},
        {"etcd://localhost:+1", "not a port"},
        {"etcd://localhost:65536", "not a port"},
        {"etcd://::1:2379", "brackets"},
        {"etcd://[::1", "not a host"},
        {"etcd://[]:1", "not a host"},
        {"etcd://[::1]x:1", "not a host"},
        {"etcd://local host:1", "not a host"},
        {"etcd://localhost:1/a/b", "'/'"},
        {"k8s:///job", "the namespace has"},
        {"k8s://Job", "the name has"},
        {"k8s://team/job-", "the name has"},
        {"k8s://team/a/b", "the name has"},
        {"etcd://me:hunter2@localhost:1", "password"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err = {0};
        if (kl_store_open(cases[i].url, NULL, "job", &store, &err) != KL_EINVAL || store ||
            !strstr(err.text, cases[i].cause) || strstr(err.text, "hunter2"))
            fail_msg("%s: %s", cases[i].url, err.text);
    }
}

static void test_reading_makes_no_folder(void **state) {
    (void)state;
    begin();
    assert_holds(store, "key", "", 0);
    assert_int_equal(kl_store_renew(store, 1, &(kl_error){0}), KL_ENOTFOUND);
    assert_int_not_equal(access(kl_path_of("%s/job", folder).text, F_OK), 0);
}

static void test_a_damaged_file_is_named_and_kept(void **state) {
    (void)state;
    begin();
    kl_error err;
    kl_path path = kl_path_of("%s/job/store.db", folder);
    put(store, "key", "x", 0, 0);
    assert_int_equal(truncate(path.text, 1000), 0);
    assert_int_equal(kl_store_swap(store, NULL, "new", "x", 0, &(kl_revision){0}, &err), KL_ECORRUPT);
    assert_int_equal(try_get(store, &err), KL_ECORRUPT);
    assert_contains(err.text, path.text);
    assert_int_equal(truncate(path.text, 0), 0); /* as a loss of power may leave it */
    put(store, "key", "x", 0, 0);
}

static kl_code execute(sqlite3 *db, void *sql, kl_error *err) {
    return sqlite3_exec(db, sql, NULL, NULL, NULL) ? kl_sqlite_fail(db, err) : KL_OK;
}

static void test_a_reboot_ends_leases_and_keeps_the_rest(void **state) {
    (void)state;
    begin();
    kl_error err;
    static char *const reboots[] = {"UPDATE leases SET boot = 'another'",
                                    "UPDATE leases SET renewed_ms = renewed_ms + 1000000"};
    kl_revision lasting = put(store, "lasting", "x", 0, 0);
    for (size_t i = 0; i < KL_COUNT(reboots); i++) {
        put(store, "key", "x", grant(store, LONG_MS), 0);
        assert_ok(kl_sqlite_file_change(kl_path_of("%s/job", folder).text, execute, reboots[i], &err));
        assert_holds(store, "key", "", 0);
        assert_holds(store, "lasting", "x", lasting);
    }
}

static kl_code be_overtaken(sqlite3 *db, void *revision, kl_error *err) {
    *(kl_revision *)revision = put(other, "key", "overtook", 0, 0);
    return execute(db, "DELETE FROM entries", err);
}

static void test_a_stalled_writer_blocks_nobody_and_undoes_nothing(void **state) {
    (void)state;
    begin();
    kl_error err;
    kl_revision earlier = put(store, "earlier", "x", 0, 0), revision = 0;
    assert_int_equal(kl_sqlite_file_change(kl_path_of("%s/job", folder).text, be_overtaken, &revision, &err),
                     KL_EAGAIN);
    assert_holds(store, "key", "overtook", revision);
    assert_holds(store, "earlier", "x", earlier);
}

static pid_t spawn_writer(atomic_uint *acknowledged) {
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid) return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (kl_code rc; !(rc = increment(other, &(kl_error){0})) || rc == KL_ECONFLICT;) *acknowledged += !rc;
    _exit(1);
}

static void kill_writer(pid_t pid) {
    int status;
    kill(pid, SIGKILL);
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_true(WIFSIGNALED(status)); /* it met no error of its own */
}

/* Each round starts with no store. A killed writer may have made one write that it did not count. */
static void test_writers_are_frozen_and_killed_at_any_moment(void **state) {
    (void)state;
    begin();
    kl_error err;
    kl_rng rng = {1};
    atomic_uint *acknowledged =
        mmap(NULL, sizeof *acknowledged, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(acknowledged, MAP_FAILED);
    for (int round = 0; round < 20; round++) {
        pid_t writers[3];
        *acknowledged = 0;
        for (size_t i = 0; i < KL_COUNT(writers); i++) writers[i] = spawn_writer(acknowledged);
        usleep((useconds_t)kl_rng_below(&rng, 3000));
        kill_writer(writers[0]);
        for (size_t i = 1; i < KL_COUNT(writers); i++) kill(writers[i], SIGSTOP);
        for (kl_code rc; (rc = increment(store, &err));) assert_int_equal(rc, KL_ECONFLICT);
        unsigned goal = ++*acknowledged + 10;
        for (size_t i = 1; i < KL_COUNT(writers); i++) kill(writers[i], SIGCONT);
        for (uint64_t end_ms = kl_now_ms() + LONG_MS; *acknowledged < goal && kl_now_ms() < end_ms;)
            kl_sleep_ms(1);
        for (size_t i = 1; i < KL_COUNT(writers); i++) kill_writer(writers[i]);
        assert_true(*acknowledged >= goal);
        assert_in_range(read_count(), *acknowledged, *acknowledged + KL_COUNT(writers));
        assert_ok(kl_fs_remove_tree(kl_path_of("%s/job", folder).text, &err));
    }
    munmap(acknowledged, sizeof *acknowledged);
}

static void test_jobs_keep_apart_under_their_names(void **state) {
    (void)state;
    begin();
    put(other, "key", "unnamed", 0, 0);
    reopen(kl_path_of("%s/named", etcd.url).text);
    kl_revision revision = put(store, "key", "named", 0, 0);
    const char *full = "/kilter/named/key";
    json_t *reply =
        test_etcd_call(&etcd, "kv/range", json_pack("{so}", "key", kl_gateway_bytes(full, strlen(full))));
    assert_int_equal(kl_gateway_read_number(json_array_get(json_object_get(reply, "kvs"), 0), "mod_revision"),
                     revision);
    json_decref(reply);
}

static void test_a_proxy_in_the_environment_is_not_used(void **state) {
    (void)state;
    begin();
    kl_error err;
    unsetenv("no_proxy");
    unsetenv("NO_PROXY");
    setenv("http_proxy", kl_path_of("http://127.0.0.1:%d", test_free_port("127.0.0.1")).text, 1);
    kl_code rc = try_get(store, &err);
    unsetenv("http_proxy");
    assert_ok(rc);
}

static void test_an_outage_is_named_and_a_restart_loses_nothing(void **state) {
    (void)state;
    begin();
    kl_error err;
    watcher w;
    uint64_t lease = grant(store, LONG_MS);
    kl_revision revision = put(store, "key", "x", lease, 0);
    start_watcher(&w, revision);
    test_etcd_kill(&etcd, 0);
    assert_int_equal(join_watcher(&w), KL_EUNAVAILABLE);
    assert_int_equal(kl_store_renew(store, lease, &err), KL_EUNAVAILABLE);
    assert_contains(err.text, etcd.members[0].endpoint);
    assert_contains(err.text, "Connection refused");
    test_etcd_restart(&etcd, 0);
    assert_ok(kl_store_renew(store, lease, &err));
    start_watcher(&w, revision);
    put(store, "key", "y", 0, revision);
    assert_int_equal(join_watcher(&w), KL_OK);
}

static long context_switches(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

static void test_a_watcher_sees_changes_whose_history_is_gone(void **state) {
    (void)state;
    begin();
    kl_error err;
    uint64_t lease = grant(store, LONG_MS);
    kl_revision leaver = put(store, "leaver", "x", lease, 0);
    assert_int_equal(kl_store_watch(other, "leaver", leaver, 50, &err), KL_EAGAIN);
    test_etcd_kill(&etcd, 0); /* cuts the watcher's stream */
    test_etcd_restart(&etcd, 0);
    kl_revision joiner = put(store, "key", "x", 0, 0);
    assert_ok(kl_store_revoke(store, lease, &err));
    kl_revision last = put(store, "later", "x", 0, 0);
    json_decref(
        test_etcd_call(&etcd, "kv/compaction", json_pack("{so}", "revision", kl_gateway_number(last))));
    assert_ok(kl_store_watch(other, "leaver", leaver, 0, &err));
    assert_ok(kl_store_watch(other, "key", 0, 0, &err));
    long waits = context_switches();
    assert_int_equal(kl_store_watch(other, "key", joiner, 500, &err), KL_EAGAIN);
    assert_in_range(context_switches() - waits, 0, 40); /* a loop of calls would wait hundreds of times */
    watcher w;
    start_watcher(&w, joiner);
    put(store, "key", "y", 0, joiner);
    assert_int_equal(join_watcher(&w), KL_OK);
}

/* Repeats a read while the cluster elects a leader. */
static void await_service(void) {
    kl_error err;
    for (uint64_t end_ms = kl_now_ms() + LONG_MS; try_get(store, &err) && kl_now_ms() < end_ms;)
        kl_sleep_ms(20);
}

static void test_calls_move_on_from_dead_and_frozen_members(void **state) {
    (void)state;
    begin();
    kl_error err;
    test_etcd_start(&own, folder, "127.0.0.1", 3);
    reopen(own.url);
    kl_revision revision = put(store, "key", "x", 0, 0);
    test_etcd_kill(&own, 0);
    await_service();
    revision = put(store, "key", "y", 0, revision);
    test_etcd_restart(&own, 0);
    reopen(own.url);
    kill(own.members[0].pid, SIGSTOP);
    await_service();
    assert_holds(store, "key", "y", revision);
    test_etcd_kill(&own, 0);
    test_etcd_kill(&own, 1);
    assert_int_equal(kl_store_swap(store, NULL, "key", "z", 0, &revision, &err), KL_EUNAVAILABLE);
    assert_contains(err.text, own.members[2].endpoint);
}

static void test_etcd_on_ipv6(void **state) {
    (void)state;
    begin();
    if (!test_free_port("[::1]")) {
        print_message("this machine has no IPv6 loopback address\n");
        skip();
    }
    test_etcd_start(&own, folder, "[::1]", 1);
    reopen(own.url);
    assert_holds(store, "key", "x", put(store, "key", "x", 0, 0));
}

static void *etcd_folder;

static int start_etcd(void **state) {
    (void)state;
    on_etcd = true;
    if (scratch_setup(&etcd_folder)) return -1;
    if (test_etcd_installed()) test_etcd_start(&etcd, etcd_folder, "127.0.0.1", 1);
    return 0;
}

static int stop_etcd(void **state) {
    (void)state;
    test_etcd_stop(&etcd);
    return scratch_teardown(&etcd_folder);
}

#define store_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)
#define CONTRACT                                                                                             \
    store_test(test_swap_needs_the_current_revision),                                                        \
        store_test(test_a_guarded_swap_also_needs_the_revision_of_its_guard),                                \
        store_test(test_keys_and_values_are_any_text_within_the_limits),                                     \
        store_test(test_revoking_a_lease_removes_its_keys), store_test(test_only_a_renewed_lease_lasts),     \
        store_test(test_watch_wakes_for_its_key_alone),                                                      \
        store_test(test_interrupt_ends_this_call_and_all_later_ones),                                        \
        store_test(test_racing_writers_lose_nothing),                                                        \
        store_test(test_descriptors_close_on_exec_and_with_the_store)

int main(int argc, char **argv) {
    const struct CMUnitTest contract_tests[] = {CONTRACT};
    given_url = argc > 1 ? argv[1] : NULL;
    if (given_url) return cmocka_run_group_tests(contract_tests, NULL, NULL);
    const struct CMUnitTest embedded_tests[] = {
        CONTRACT,
        store_test(test_malformed_urls_are_refused),
        store_test(test_reading_makes_no_folder),
        store_test(test_a_damaged_file_is_named_and_kept),
        store_test(test_a_reboot_ends_leases_and_keeps_the_rest),
        store_test(test_a_stalled_writer_blocks_nobody_and_undoes_nothing),
        store_test(test_writers_are_frozen_and_killed_at_any_moment),
    };
    const struct CMUnitTest etcd_tests[] = {
        CONTRACT,
        store_test(test_jobs_keep_apart_under_their_names),
        store_test(test_a_proxy_in_the_environment_is_not_used),
        store_test(test_an_outage_is_named_and_a_restart_loses_nothing),
        store_test(test_a_watcher_sees_changes_whose_history_is_gone),
        store_test(test_calls_move_on_from_dead_and_frozen_members),
        store_test(test_etcd_on_ipv6),
    };
    int failed = cmocka_run_group_tests(embedded_tests, NULL, NULL);
    return failed + cmocka_run_group_tests(etcd_tests, start_etcd, stop_etcd);
}
