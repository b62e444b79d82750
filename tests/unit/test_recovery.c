/* What a new master makes of the states that two servers report. The simulator seldom reaches the odd ones.
 */
#include "support/check.h"

#include "job/job_dir.h"
#include "master/master.h"
#include "placement/placement.h"
#include "sim/storage.h"

typedef struct {
    kl_io io;
    sim_storage store;
    kl_io_task *io_task; /* the last one started */
    int mode;            /* of the last INSTALL, or -1 */
    kl_generation fenced;
} script;

static void on_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    (void)conn, (void)body;
    script *s = (script *)io;
    kl_message message;
    assert_true(kl_message_read(head, &message));
    if (message.type == KL_FENCE) s->fenced = message.generation;
    if (message.type == KL_INSTALL) s->mode = (int)message.install.mode;
}

static void on_start(kl_io *io, kl_io_task *io_task) { ((script *)io)->io_task = io_task; }

static void tell(kl_master *master, kl_conn *conn, const kl_message *message) {
    kl_buf head = {0};
    kl_message_write(&head, message);
    kl_master_machine(master)->receive(kl_master_machine(master), conn,
                                       &(kl_frame){.head = kl_span_of(&head)});
    kl_buf_free(&head);
}

/* A letter for each commit: equal letters in equal places are the same commit. */
static kl_buf chain_of(const char *history) {
    kl_buf chain = {0};
    for (kl_commit commit = {0}; history[commit.step]; commit.step++) {
        kl_buf bytes = {0};
        commit.generation = (kl_generation)history[commit.step];
        kl_commit_write(&bytes, &commit);
        kl_chain_extend(&chain, kl_span_of(&bytes), 1);
        commit.parent_hash = kl_commit_hash(kl_span_of(&bytes));
        kl_buf_free(&bytes);
    }
    return chain;
}

static kl_spec *declare(void) {
    kl_error err;
    kl_spec *spec;
    assert_ok(kl_spec_new(&(kl_job){.records = 100, .batch_size = 10, .epochs = 1}, &spec, &err));
    assert_ok(kl_spec_add_tensor(spec, &(kl_tensor){.name = "w", .role = KL_BUFFER, .rank = 1, .shape = {8}},
                                 &err));
    assert_ok(kl_spec_seal(spec, &err));
    return spec;
}

static int decision(const char *const histories[2], const kl_generation installed[2]) {
    script s = {.io = {.send = on_send, .start = on_start}, .mode = -1};
    kl_error err;
    kl_spec *spec = declare();
    kl_map map = {.server_count = 2, .servers = {{.id = 1}, {.id = 2}}};
    kl_buf map_bytes = {0};
    assert_true(kl_placement_assign(&map, spec, &(kl_strategy){0}, 1));
    kl_map_write(&map_bytes, &map);
    sim_storage_init(&s.store, "job");
    assert_ok(kl_job_dir_write_spec(&s.store.storage, spec, &err));
    kl_master *master;
    assert_ok(kl_master_open(&s.io, &s.store.storage,
                             &(kl_master_config){{9, 7, 5, "m"}, "job", "", .policy.servers = 2}, &master,
                             &err));

    kl_conn conns[2] = {{0}, {0}};
    for (size_t i = 0; i < 2; i++)
        tell(master, &conns[i], &(kl_message){KL_HELLO, .hello = {KL_PSERVER, i + 1, .job_id = 7}});
    s.io.now_us += 1000000;
    for (size_t i = 0; i < 2; i++) {
        kl_buf chain = chain_of(histories[i]);
        uint8_t held = 0;
        for (uint32_t p = 0; p < spec->partitions.count; p++) held |= kl_map_holds(&map, (uint32_t)i, p) << p;
        tell(master, &conns[i],
             &(kl_message){KL_STATE, s.fenced,
                           .state = {installed[i], kl_span_of(&map_bytes), kl_span_of(&chain), {&held, 1}}});
        kl_buf_free(&chain);
    }
    if (s.io_task) { /* the search for a checkpoint, which finds none */
        s.io_task->run(s.io_task, &s.store.storage);
        s.io_task->done(s.io_task);
    }
    kl_master_close(master);
    sim_storage_free(&s.store);
    kl_buf_free(&map_bytes);
    kl_map_free(&map);
    kl_spec_free(spec);
    return s.mode;
}

static void test_copies_are_kept_only_if_they_are_of_one_history(void **state) {
    (void)state;
    static const struct {
        const char *name, *histories[2];
        kl_generation installed[2];
        kl_install_mode want;
    } cases[] = {
        {"equal", {"aaa", "aaa"}, {1, 1}, KL_KEEP},
        {"one missed the last commit", {"aa", "aaa"}, {1, 1}, KL_KEEP},
        {"one missed step 0", {"a", ""}, {1, 1}, KL_KEEP},
        {"one missed the last install", {"aaa", "aaa"}, {2, 1}, KL_KEEP},
        {"equal versions of different histories", {"abb", "aaa"}, {2, 1}, KL_EMPTY},
        {"one behind, on another history", {"abb", "aa"}, {2, 1}, KL_EMPTY},
        {"one missed a rollback", {"aa", "aaa"}, {2, 1}, KL_EMPTY},
        {"two behind", {"aaaa", "aa"}, {1, 1}, KL_EMPTY},
        {"one is new", {"aaa", ""}, {1, 0}, KL_EMPTY},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        int got = decision(cases[i].histories, cases[i].installed);
        if (got != (int)cases[i].want) fail_msg("%s: got mode %d", cases[i].name, got);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_copies_are_kept_only_if_they_are_of_one_history)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
