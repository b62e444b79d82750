/* The standalone pserver's machine, on a port that only records, and its checkpoints on a failing disk. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "compat/protocol/pserver_messages.h"
#include "compat/pserver/checkpoints.h"
#include "compat/pserver/server.h"
#include "support/check.h"

enum { INTERVAL_US = 1000000 };

/* A server of the one float "w", under SGD at a rate of 1. */
typedef struct {
    kl_io io; /* first, so that the port is its rig */
    kl_standalone *server;
    kl_conn conn;
    kl_buf entries, head;
    kl_piece body; /* of the last answer, held as a socket would hold it */
    kl_io_task *io_task;
    kl_pserver_checkpoints checkpoints;
    bool holds_index, closed;
} rig;

static void record(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    (void)conn;
    rig *r = (rig *)io;
    assert_true(kl_buf_assign(&r->head, head));
    if (!body || !body->count) return;
    kl_blob_release(r->body.owner);
    r->body = body->at[0];
    kl_blob_keep(r->body.owner);
}

static void note_close(kl_io *io, kl_conn *conn) {
    (void)conn;
    ((rig *)io)->closed = true;
}

static void note_io_task(kl_io *io, kl_io_task *io_task) {
    io_task->busy = true;
    ((rig *)io)->io_task = io_task;
}

static bool holds_index(void *context) { return ((rig *)context)->holds_index; }

static bool is_frail;

static kl_code save(void *context, const kl_parameter_set *shard, kl_error *err) {
    return kl_pserver_checkpoints_save(&((rig *)context)->checkpoints, shard, err);
}

static void start(rig *r, const char *folder) {
    kl_error err;
    kl_parameter_set restored = {0};
    *r = (rig){.io = {.send = record, .close = note_close, .start = note_io_task},
               .checkpoints.folder = kl_path_of("%s", folder),
               .holds_index = true};
    kl_array_header_codec(&(kl_codec){.out = &r->entries},
                          &(kl_array_header){"w", KL_ELEMENT_FLOAT32, sizeof(float), {0}});
    assert_ok(kl_store_open(NULL, folder, NULL, &r->checkpoints.store, &err));
    assert_ok(kl_pserver_checkpoints_restore(&r->checkpoints, &restored, &err));
    kl_standalone_config config = {.lineage = 7,
                                   .save_interval_us = INTERVAL_US,
                                   .context = r,
                                   .holds_index = holds_index,
                                   .save = save};
    r->server = kl_standalone_new(&r->io, &config, &restored);
    assert_non_null(r->server);
}

static void crash(rig *r) {
    kl_standalone_free(r->server);
    kl_pserver_checkpoints_free(&r->checkpoints);
    kl_store_close(r->checkpoints.store);
    kl_blob_release(r->body.owner);
    kl_buf_free(&r->entries);
    kl_buf_free(&r->head);
}

static void deliver(rig *r, const kl_frame *frame, float value) {
    kl_machine *machine = kl_standalone_machine(r->server);
    kl_pieces into = {0};
    if (frame->body_bytes) machine->place(machine, &r->conn, frame, &into);
    if (into.count) memcpy(into.at[0].data, &value, sizeof value);
    if (!r->closed) machine->receive(machine, &r->conn, frame);
    free(into.at);
}

static kl_code ask(rig *r, kl_paddle_verb verb, uint64_t sequence, float value) {
    kl_paddle_request request = {verb, .client = 1, .sequence = sequence, .entries = kl_span_of(&r->entries)};
    kl_paddle_request_send(&r->io, &r->conn, request, NULL);
    kl_buf head = r->head;
    r->head = (kl_buf){0};
    deliver(r, &(kl_frame){kl_span_of(&head), verb == KL_PADDLE_GET ? 0 : sizeof value, NULL}, value);
    kl_buf_free(&head);
    kl_paddle_answer answer;
    assert_true(kl_paddle_answer_read(&(kl_frame){.head = kl_span_of(&r->head)}, &answer));
    return answer.code;
}

static int last_read(const rig *r) { return r->body.data ? (int)*(float *)r->body.data : -1; }

static int weight(rig *r) {
    assert_int_equal(ask(r, KL_PADDLE_GET, 0, 0), KL_OK);
    return last_read(r);
}

static void begin_save(rig *r) {
    r->io.now_us += INTERVAL_US;
    kl_standalone_machine(r->server)->tick(kl_standalone_machine(r->server));
}

static kl_code end_save(rig *r, bool on_frail_disk) {
    kl_io_task *io_task = r->io_task;
    if (!io_task) return KL_ENOTFOUND;
    r->io_task = NULL;
    is_frail = on_frail_disk;
    io_task->run(io_task, NULL);
    is_frail = false;
    io_task->busy = false;
    io_task->done(io_task);
    return io_task->code;
}

static void start_at_zero(rig *r, const char *folder) {
    start(r, folder);
    assert_int_equal(ask(r, KL_PADDLE_INIT, 0, 0), KL_OK);
    assert_int_equal(ask(r, KL_PADDLE_GET, 0, 0), KL_EAGAIN);
    assert_int_equal(end_save(r, false), KL_OK);
}

static void count(rig *r, uint64_t sequence) {
    assert_int_equal(ask(r, KL_PADDLE_PUSH, sequence, -1), KL_OK);
}

static void test_a_read_and_a_checkpoint_keep_their_moment(void **state) {
    rig r;
    start_at_zero(&r, *state);
    count(&r, 1);
    assert_int_equal(weight(&r), 1);
    count(&r, 2);
    assert_int_equal(last_read(&r), 1);
    begin_save(&r);
    count(&r, 3);
    assert_int_equal(end_save(&r, false), KL_OK);
    assert_non_null(kl_standalone_unsaved(r.server));
    crash(&r);
    start(&r, *state);
    assert_int_equal(weight(&r), 2);
    crash(&r);
}

static void test_a_repeat_is_known_after_a_restart(void **state) {
    rig r;
    start_at_zero(&r, *state);
    count(&r, 1);
    count(&r, 2);
    begin_save(&r);
    assert_int_equal(end_save(&r, false), KL_OK);
    crash(&r);
    start(&r, *state);
    count(&r, 2);
    count(&r, 1);
    assert_int_equal(weight(&r), 2);
    count(&r, 3);
    assert_int_equal(weight(&r), 3);
    crash(&r);
}

static void test_without_its_index_it_neither_serves_nor_saves(void **state) {
    rig r;
    start_at_zero(&r, *state);
    count(&r, 1);
    r.holds_index = false;
    assert_int_equal(ask(&r, KL_PADDLE_PUSH, 2, -1), KL_EUNAVAILABLE);
    assert_int_equal(ask(&r, KL_PADDLE_GET, 3, 0), KL_EUNAVAILABLE);
    begin_save(&r);
    assert_null(r.io_task);
    r.holds_index = true;
    assert_int_equal(weight(&r), 1);
    crash(&r);
}

/* The linker puts these in place of the calls that write. While the disk is frail, every one fails after so
 * many, as if the process had died there. */
static int writes_left, syncs;

static kl_code spend(kl_error *err) {
    return !is_frail || writes_left-- > 0 ? KL_OK : kl_fail(err, KL_EIO, ENOSPC, "write");
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names */
__typeof__(kl_file_append) __real_kl_file_append;
__typeof__(kl_file_sync) __real_kl_file_sync;
__typeof__(kl_fs_rename) __real_kl_fs_rename;
__typeof__(kl_fs_sync_folder) __real_kl_fs_sync_folder;
__typeof__(kl_fs_remove) __real_kl_fs_remove;

kl_code __wrap_kl_file_append(kl_file *file, const void *bytes, size_t n, kl_error *err) {
    return spend(err) ? err->code : __real_kl_file_append(file, bytes, n, err);
}

kl_code __wrap_kl_file_sync(kl_file *file, kl_error *err) {
    syncs++;
    return spend(err) ? err->code : __real_kl_file_sync(file, err);
}

kl_code __wrap_kl_fs_rename(const char *from, const char *to, kl_error *err) {
    if (is_frail && !strstr(to, "/store.db")) assert_int_equal(syncs, 1);
    return spend(err) ? err->code : __real_kl_fs_rename(from, to, err);
}

kl_code __wrap_kl_fs_sync_folder(const char *path, kl_error *err) {
    syncs++;
    return spend(err) ? err->code : __real_kl_fs_sync_folder(path, err);
}

kl_code __wrap_kl_fs_remove(const char *path, kl_error *err) {
    return spend(err) ? err->code : __real_kl_fs_remove(path, err);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static size_t count_checkpoints(const char *folder) {
    kl_strings names = {0};
    kl_error err;
    size_t found = 0;
    assert_ok(kl_fs_list(folder, &names, &err));
    for (size_t i = 0; i < names.count; i++) found += !strncmp(names.at[i], "index-0-", 8);
    kl_strings_free(&names);
    return found;
}

static void test_the_old_checkpoint_stays_until_the_new_is_durable(void **state) {
    rig r;
    start_at_zero(&r, *state);
    int saved = 0, failures = 0;
    for (int allowed = 0; writes_left <= 0; allowed++) {
        count(&r, (uint64_t)allowed + 1);
        begin_save(&r);
        writes_left = allowed;
        syncs = 0;
        kl_code rc = end_save(&r, true);
        if (!rc) assert_int_equal(syncs, 2);
        saved += !rc;
        failures += rc == KL_EIO;
        crash(&r);
        start(&r, *state);
        assert_int_equal(weight(&r), saved);
    }
    assert_true(failures >= 4 && saved >= 2);
    assert_int_equal(count_checkpoints(*state), 2);
    crash(&r);
}

static void test_garbled_requests_are_refused_or_hung_up_on(void **state) {
    rig r;
    start_at_zero(&r, *state);
    kl_rng rng = {1};
    int hang_ups = 0;
    for (int round = 0; round < 2000; round++) {
        kl_paddle_request request = {.verb = KL_PADDLE_PUSH, .entries = kl_span_of(&r.entries)};
        kl_paddle_request_send(&r.io, &r.conn, request, NULL);
        kl_buf head = r.head;
        r.head = (kl_buf){0};
        head.data[kl_rng_below(&rng, head.size)] = (uint8_t)kl_rng_next(&rng);
        deliver(&r, &(kl_frame){kl_span_of(&head), sizeof(float), NULL}, 0);
        assert_true(r.closed != (r.head.size > 0));
        hang_ups += r.closed;
        r.closed = false;
        kl_buf_free(&head);
    }
    assert_in_range(hang_ups, 1, 1999);
    assert_int_equal(weight(&r), 0);
    crash(&r);
}

static void test_only_the_longest_silent_sender_is_forgotten(void **state) {
    (void)state;
    kl_parameter_set shard = {0};
    kl_error err;
    for (uint64_t id = 0; id < KL_MAX_SENDERS; id++)
        assert_ok(kl_parameters_push(&shard, id, 1, (kl_span){0}, NULL, &err));
    assert_ok(kl_parameters_push(&shard, 0, 2, (kl_span){0}, NULL, &err));
    assert_ok(kl_parameters_push(&shard, KL_MAX_SENDERS, 1, (kl_span){0}, NULL, &err));
    assert_int_equal(shard.senders.count, KL_MAX_SENDERS);
    assert_int_equal(shard.senders.at[0].id, 0);
    assert_int_equal(shard.senders.at[1].id, 2);
    kl_parameters_free(&shard);
}

static void test_placement_is_fnv_1a(void **state) {
    (void)state;
    assert_int_equal(kl_array_header_server("param_a", UINT32_MAX), 0xc39eda42);
    assert_int_equal(kl_array_header_server("param_a", 7), 0xc39eda42 % 7);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_read_and_a_checkpoint_keep_their_moment),
        scratch_test(test_a_repeat_is_known_after_a_restart),
        scratch_test(test_without_its_index_it_neither_serves_nor_saves),
        scratch_test(test_the_old_checkpoint_stays_until_the_new_is_durable),
        scratch_test(test_garbled_requests_are_refused_or_hung_up_on),
        cmocka_unit_test(test_only_the_longest_silent_sender_is_forgotten),
        cmocka_unit_test(test_placement_is_fnv_1a),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
