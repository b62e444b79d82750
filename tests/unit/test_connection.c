/* Addresses, the handshake, and two real loops on one thread that talk over loopback. */
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/shm.h"
#include "net/address.h"
#include "net/handshake.h"
#include "net/loop.h"
#include "net/loop_state.h"
#include "net/tls_psk.h"
#include "support/check.h"

enum { PATIENCE_MS = 60000, HANDSHAKE_BYTES = KL_GREETING_BYTES + KL_KEY_BYTES };

static void test_addresses(void **state) {
    (void)state;
    static const struct {
        const char *text, *formatted;
    } cases[] = {
        {"a-b.c_d:80", "a-b.c_d:80"},
        {"10.0.0.1", "10.0.0.1:0"},
        {"::1", "[::1]:0"},
        {"[::1]", "[::1]:0"},
        {"[::1]:65535", "[::1]:65535"},
        {"[fe80::1%eth0]:1", "[fe80::1%eth0]:1"},
        {"", NULL},
        {":80", NULL},
        {"[]:80", NULL},
        {"a:", NULL},
        {"a:65536", NULL},
        {"a:-1", NULL},
        {"a:http", NULL},
        {"[::1", NULL},
        {"[::1]80", NULL},
        {"[host]:80", NULL},
        {"a:1:2", NULL},
        {":::1", NULL},
        {"::1:65535", NULL},
        {"127.1", NULL},
        {"8080", NULL},
        {"1.2.3.256", NULL},
        {"a b", NULL},
        {"a,b:80", NULL},
        {"http://a:80", NULL},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_address address;
        char text[300] = "";
        if (!kl_address_parse(cases[i].text, &address, &(kl_error){0}))
            snprintf(text, sizeof text, "%s", kl_address_format(&address).text);
        if (strcmp(text, cases[i].formatted ? cases[i].formatted : "") != 0)
            fail_msg("'%s' gave '%s'", cases[i].text, text);
    }
}

/* The same letter is the same secret; 0 is none. */
static kl_access access_of(char secret, uint64_t job_id, kl_tls_mode tls) {
    kl_access access = {.job_id = job_id, .tls = tls};
    uint8_t text[16];
    kl_error err;
    memset(text, secret, sizeof text);
    if (secret) assert_ok(kl_access_set_secret(&access, (kl_span){text, sizeof text}, &err));
    return access;
}

typedef struct {
    kl_handshake shake;
    kl_buf sent;
    size_t taken;
    int outcome;
} party;

/* A byte at a time. `flipped` is one that changes on its way: counted through the caller's, then the other's.
 */
static void shake_hands(party ends[2], const kl_access accesses[2], bool on_loopback, size_t flipped) {
    for (size_t i = 0; i < 2; i++) {
        ends[i] = (party){0};
        ends[i].outcome =
            kl_handshake_begin(&ends[i].shake, &accesses[i], i == 0, on_loopback, &ends[i].sent);
    }
    for (size_t turn = 0; turn < 8 * HANDSHAKE_BYTES; turn++) {
        party *from = &ends[turn % 2], *to = &ends[1 - turn % 2];
        if (to->outcome != EAGAIN || to->taken == from->sent.size) continue;
        uint8_t byte = from->sent.data[to->taken] ^ (turn % 2 * HANDSHAKE_BYTES + to->taken == flipped);
        to->taken++;
        to->outcome = kl_handshake_take(&to->shake, &(kl_span){&byte, 1}, &to->sent);
    }
}

static void free_parties(party ends[2]) {
    kl_buf_free(&ends[0].sent);
    kl_buf_free(&ends[1].sent);
}

static void test_who_is_let_in(void **state) {
    (void)state;
    static const struct {
        const char *name;
        char secrets[2]; /* the caller's first */
        uint64_t jobs[2];
        kl_tls_mode tls[2];
        bool remote, encrypted;
        int outcome;
    } cases[] = {
        {"the same secret", {'a', 'a'}, {1, 1}, .outcome = 0},
        {"both open", {0, 0}, .outcome = 0},
        {"a caller for any job", {'a', 'a'}, {0, 1}, .outcome = 0},
        {"another secret", {'a', 'b'}, {1, 1}, .outcome = EKEYREJECTED},
        {"a caller with none", {0, 'a'}, {0, 1}, .outcome = EKEYREJECTED},
        {"a listener with none", {'a', 0}, .outcome = EKEYREJECTED},
        {"another job with the same secret", {'a', 'a'}, {1, 2}, .outcome = ESTALE},
        {"a listener of no job", {'a', 'a'}, {1, 0}, .outcome = ESTALE},
        {"off loopback", {'a', 'a'}, .remote = true, .encrypted = true},
        {"the caller turns TLS off", {'a', 'a'}, .tls = {KL_TLS_OFF, KL_TLS_AUTO}, .remote = true},
        {"the listener turns TLS off", {'a', 'a'}, .tls = {KL_TLS_AUTO, KL_TLS_OFF}, .remote = true},
        {"the caller turns TLS on", {'a', 'a'}, .tls = {KL_TLS_ON, KL_TLS_AUTO}, .encrypted = true},
        {"the listener turns TLS on", {'a', 'a'}, .tls = {KL_TLS_AUTO, KL_TLS_ON}, .encrypted = true},
        {"on and off", {'a', 'a'}, .tls = {KL_TLS_OFF, KL_TLS_ON}, .outcome = EPROTONOSUPPORT},
    };
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        kl_access accesses[2];
        party ends[2];
        for (size_t i = 0; i < 2; i++)
            accesses[i] = access_of(cases[c].secrets[i], cases[c].jobs[i], cases[c].tls[i]);
        shake_hands(ends, accesses, !cases[c].remote, SIZE_MAX);
        for (size_t i = 0; i < 2; i++)
            if (ends[i].outcome != cases[c].outcome || ends[i].shake.encrypted != cases[c].encrypted)
                fail_msg("%s: end %zu has outcome %d, encrypted %d", cases[c].name, i, ends[i].outcome,
                         ends[i].shake.encrypted);
        free_parties(ends);
    }
}

static void test_no_byte_of_a_handshake_can_be_changed(void **state) {
    (void)state;
    kl_access accesses[2] = {access_of('a', 1, KL_TLS_AUTO), access_of('a', 1, KL_TLS_AUTO)};
    for (size_t flipped = 0; flipped < 2 * HANDSHAKE_BYTES; flipped++) {
        party ends[2];
        shake_hands(ends, accesses, false, flipped);
        bool listener_had_all = flipped >= HANDSHAKE_BYTES + KL_GREETING_BYTES;
        if (!ends[0].outcome || (!ends[1].outcome && !listener_had_all)) fail_msg("byte %zu", flipped);
        free_parties(ends);
    }
}

static void test_a_proof_serves_once_and_one_way(void **state) {
    (void)state;
    kl_access accesses[2] = {access_of('a', 1, KL_TLS_AUTO), access_of('a', 1, KL_TLS_AUTO)};
    party ends[2];
    kl_handshake fresh;
    kl_buf out = {0};
    shake_hands(ends, accesses, true, SIZE_MAX);
    for (size_t i = 0; i < 2; i++) {
        kl_span recorded = kl_span_of(&ends[i].sent);
        kl_handshake_begin(&fresh, accesses, i == 1, true, &out);
        assert_int_equal(kl_handshake_take(&fresh, &recorded, &out), EKEYREJECTED);
    }
    out.size = 0;
    uint8_t echo[KL_GREETING_BYTES];
    kl_handshake_begin(&fresh, accesses, true, true, &out);
    memcpy(echo, out.data, sizeof echo);
    assert_int_equal(kl_handshake_take(&fresh, &(kl_span){echo, sizeof echo}, &out), EAGAIN);
    memcpy(echo, out.data + KL_GREETING_BYTES, KL_KEY_BYTES);
    assert_int_equal(kl_handshake_take(&fresh, &(kl_span){echo, KL_KEY_BYTES}, &out), EKEYREJECTED);
    kl_buf_free(&out);
    free_parties(ends);
}

/* Gives the end all that the other has sent. The bytes decrypted, or -1. */
static long carry(kl_tls *to, kl_buf *sent, kl_buf *answer) {
    kl_span input = kl_span_of(sent);
    uint8_t plain[KL_TLS_RECORD_BYTES];
    sent->size = 0;
    for (size_t size, total = 0;; total += size) {
        size = sizeof plain;
        if (!kl_tls_read(to, &input, plain, &size, answer)) return -1;
        if (!size) return (long)total;
    }
}

static void test_tls_needs_the_key_outlasts_its_changes_and_notices_a_flip(void **state) {
    (void)state;
    enum { RECORDS = 70000 };
    for (uint8_t other = 0; other < 2; other++) {
        kl_tls *caller = kl_tls_new((uint8_t[KL_KEY_BYTES]){0}, true);
        kl_tls *listener = kl_tls_new((uint8_t[KL_KEY_BYTES]){other}, false);
        kl_buf up = {0}, down = {0};
        bool sound = true;
        for (int flight = 0; sound && flight < 2; flight++)
            sound = !carry(caller, &down, &up) && !carry(listener, &up, &down);
        assert_int_equal(sound && kl_tls_is_ready(listener) && kl_tls_is_ready(caller), !other);
        if (!other) {
            for (int i = 0; i < RECORDS; i++) assert_true(kl_tls_write(caller, (kl_span){&other, 1}, &up));
            assert_true(up.size > RECORDS * 23); /* 22 bytes a record, and the news of a key */
            assert_int_equal(carry(listener, &up, &down), RECORDS);
            assert_true(kl_tls_write(caller, (kl_span){&other, 1}, &up));
            up.data[5] ^= 1;
            assert_int_equal(carry(listener, &up, &down), -1);
        }
        kl_tls_free(caller);
        kl_tls_free(listener);
        kl_buf_free(&up);
        kl_buf_free(&down);
    }
}

static sem_t name_server;

/* Stands in for a name server, so that no question leaves this process. */
int getaddrinfo(const char *host, const char *io, const struct addrinfo *hints, struct addrinfo **out) {
    int (*real)(const char *, const char *, const struct addrinfo *, struct addrinfo **) =
        dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    if (hints->ai_flags & AI_NUMERICHOST) return real(host, io, hints, out);
    if (!strcmp(host, "slow.test")) sem_wait(&name_server);
    if (!strcmp(host, "slow.test")) return real("127.0.0.1", io, &numeric, out);
    if (strcmp(host, "two.test") != 0) return real(host, io, &numeric, out);
    int problem = real("127.0.0.2", io, &numeric, out);
    return problem ? problem : real("127.0.0.1", io, &numeric, &(*out)->ai_next);
}

typedef struct {
    kl_machine machine;
    kl_loop *loop;
    kl_io *io;
    kl_blob *body;  /* the last received */
    kl_blob *reply; /* sent for every frame, if there is one */
    bool keeps_loans;
    kl_piece kept;
    size_t frames, loans;
    uint64_t hash; /* of all heads and bodies */
    int cause;
} peer;

static peer caller, listener;
static char address[300];

static void on_place(kl_machine *machine, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    (void)conn;
    peer *p = (peer *)machine;
    p->loans += frame->lent != NULL;
    if (frame->lent && p->keeps_loans) kl_blob_keep((p->kept = frame->lent->at[0]).owner);
    kl_blob_release(p->body);
    p->body = kl_blob_new(frame->body_bytes);
    assert_true(kl_pieces_add(into, p->body->data, frame->body_bytes, NULL));
}

static void send_blob(peer *from, kl_conn *conn, kl_span head, kl_blob *blob, size_t size) {
    size_t split = size / 3;
    kl_piece pieces[] = {{blob->data, split, blob}, {blob->data + split, size - split, blob}};
    from->io->send(from->io, conn, head, size ? &(kl_pieces){pieces, 2, 2} : NULL);
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    peer *p = (peer *)machine;
    p->frames++;
    p->hash = kl_hash(frame->head.data, frame->head.size, p->hash);
    if (frame->body_bytes) p->hash = kl_hash(p->body->data, frame->body_bytes, p->hash);
    if (p->reply) send_blob(p, conn, frame->head, p->reply, p->reply->size);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    ((peer *)machine)->cause = cause;
}

static void on_tick(kl_machine *machine) { (void)machine; }

static void open_peer(peer *p, kl_access access) {
    kl_error err;
    *p = (peer){.machine = {.place = on_place, .receive = on_receive, .closed = on_closed, .tick = on_tick}};
    assert_ok(kl_loop_open(NULL, &p->loop, &err));
    kl_loop_set_access(p->loop, &access);
    p->io = kl_loop_io(p->loop);
}

typedef enum { OVER_TLS, OVER_TCP, UNIX_SOCKET } way;

static void open_pair(way how) {
    kl_error err;
    kl_tls_mode tls = how == OVER_TLS ? KL_TLS_ON : KL_TLS_AUTO;
    setenv("KILTER_TRANSPORT", how == UNIX_SOCKET ? "auto" : "tcp", true);
    open_peer(&caller, access_of('a', 1, tls));
    open_peer(&listener, access_of('a', 1, tls));
    assert_ok(kl_loop_listen(listener.loop, NULL, NULL, address, sizeof address, &err));
}

static void close_pair(void) {
    for (peer *p = &caller; p; p = p == &caller ? &listener : NULL) {
        kl_loop_close(p->loop);
        kl_blob_release(p->body);
        kl_blob_release(p->reply);
    }
}

static void turn(peer *p) {
    kl_loop_wake(p->loop);
    kl_loop_turn(p->loop, &p->machine);
}

#define RUN_UNTIL(condition)                                                                                 \
    for (uint64_t end_ms = kl_now_ms() + PATIENCE_MS; !(condition); turn(&caller), turn(&listener))          \
    assert_true(kl_now_ms() < end_ms)

static kl_conn *say_to(const char *host) {
    char target[400];
    snprintf(target, sizeof target, "%s%s", host, strrchr(address, ':'));
    kl_conn *conn = caller.io->connect(caller.io, target);
    caller.io->send(caller.io, conn, (kl_span){(const uint8_t *)"x", 1}, NULL);
    return conn;
}

static kl_blob *noise(size_t size) {
    kl_blob *blob = kl_blob_new(size);
    kl_rng rng = {size};
    for (size_t i = 0; i < size; i += 8) memcpy(blob->data + i, &(uint64_t){kl_rng_next(&rng)}, 8);
    return blob;
}

static void test_frames_of_any_size_arrive_whole_and_in_order(void **state) {
    (void)state;
    static const size_t sizes[] = {0, 3, 16383, 16384, 49153, 24 << 20, 0, 262145, 5};
    kl_blob *blob = noise(24 << 20);
    for (way how = OVER_TLS; how <= UNIX_SOCKET; how++) {
        open_pair(how);
        kl_conn *conn = caller.io->connect(caller.io, address);
        uint64_t hash = 0;
        for (size_t round = 1; round <= 2; round++) { /* before the handshake, and after */
            for (size_t i = 0; i < KL_COUNT(sizes); i++) {
                kl_span head = {blob->data + i, 1 + sizes[KL_COUNT(sizes) - 1 - i] % 100000};
                send_blob(&caller, conn, head, blob, sizes[i]);
                hash = kl_hash(head.data, head.size, hash);
                if (sizes[i]) hash = kl_hash(blob->data, sizes[i], hash);
            }
            RUN_UNTIL(listener.frames == round * KL_COUNT(sizes));
            assert_int_equal(listener.hash, hash);
        }
        assert_int_equal(listener.loans, how == UNIX_SOCKET ? 5 : 0);
        close_pair();
    }
    kl_blob_release(blob);
}

static void test_a_loan_is_not_copied_and_outlasts_its_connection(void **state) {
    (void)state;
    enum { SIZE = 1 << 20 };
    open_pair(UNIX_SOCKET);
    listener.keeps_loans = true;
    kl_conn *conn = say_to("127.0.0.1");
    RUN_UNTIL(listener.frames);
    kl_blob *blob = kl_shm_blob(SIZE);
    memset(blob->data, 1, SIZE);
    send_blob(&caller, conn, (kl_span){blob->data, 1}, blob, SIZE);
    RUN_UNTIL(listener.loans);
    blob->data[0] = 2;
    caller.io->close(caller.io, conn);
    RUN_UNTIL(listener.cause);
    for (uint64_t until_us = caller.io->now_us + 3 * KL_TICK_US; caller.io->now_us < until_us;)
        kl_loop_turn(caller.loop, &caller.machine);
    assert_true(blob->references > 1);
    assert_memory_equal(listener.kept.data, "\2\1\1", 3);
    kl_blob_release(listener.kept.owner);
    RUN_UNTIL(blob->references == 1);
    kl_blob_release(blob);
    close_pair();
}

static void test_bodies_go_through_the_socket_while_all_loans_are_out(void **state) {
    (void)state;
    enum { SENT = 40 };
    open_pair(UNIX_SOCKET);
    kl_conn *conn = say_to("127.0.0.1");
    RUN_UNTIL(listener.frames);
    kl_blob *blob = noise(4096);
    uint64_t hash = listener.hash;
    for (size_t i = 0; i < SENT; i++) {
        send_blob(&caller, conn, (kl_span){blob->data + i, 1}, blob, blob->size - i);
        hash = kl_hash(blob->data, blob->size - i, kl_hash(blob->data + i, 1, hash));
    }
    RUN_UNTIL(listener.frames == 1 + SENT);
    assert_in_range(listener.loans, 1, SENT - 1);
    assert_int_equal(listener.hash, hash);
    kl_blob_release(blob);
    close_pair();
}

static void test_a_machine_never_hears_of_a_stranger(void **state) {
    (void)state;
    open_pair(UNIX_SOCKET);
    kl_access other = access_of('b', 1, KL_TLS_AUTO);
    kl_loop_set_access(caller.loop, &other);
    say_to("127.0.0.1");
    RUN_UNTIL(caller.cause);
    assert_int_equal(caller.cause, EKEYREJECTED);
    kl_loop_set_access(listener.loop, &other);
    say_to("127.0.0.1");
    RUN_UNTIL(listener.frames);
    assert_int_equal(listener.frames + listener.cause, 1);
    close_pair();
}

static void test_a_peer_that_takes_no_answers_must_wait(void **state) {
    (void)state;
    enum { ASKED = 24 };
    for (way how = OVER_TLS; how <= OVER_TCP; how++) {
        open_pair(how);
        listener.reply = noise(8 << 20);
        kl_conn *conn = say_to("127.0.0.1");
        RUN_UNTIL(caller.frames);
        for (int i = 1; i < ASKED; i++) {
            caller.io->send(caller.io, conn, (kl_span){(const uint8_t *)"x", 1}, NULL);
            for (int turns = 0; turns < 10; turns++) turn(&listener);
        }
        assert_in_range(listener.frames, 1, 14); /* 64 MiB, and what the kernel holds */
        RUN_UNTIL(caller.frames == ASKED);
        close_pair();
    }
}

static void test_a_queue_that_only_grows_ends_its_connection(void **state) {
    (void)state;
    open_pair(OVER_TCP);
    kl_blob *head = noise(1 << 20);
    kl_conn *conn = say_to("127.0.0.1");
    int sent = 0;
    for (; !caller.cause && sent < 1000; sent++, turn(&caller))
        caller.io->send(caller.io, conn, (kl_span){head->data, head->size}, NULL);
    assert_int_equal(caller.cause, ENOBUFS);
    assert_in_range(sent, 256, 260);
    kl_blob_release(head);
    close_pair();
}

static void test_ticks_slow_down_while_a_machine_is_idle(void **state) {
    (void)state;
    open_pair(UNIX_SOCKET);
    const kl_loop_state *loop = (const kl_loop_state *)caller.io;
    kl_conn *conn = say_to("127.0.0.1");
    RUN_UNTIL(listener.frames);
    uint64_t since_us = caller.io->now_us;
    while (!loop->resting && caller.io->now_us - since_us < 2 * KL_REST_AFTER_US)
        kl_loop_turn(caller.loop, &caller.machine);
    assert_true(uv_timer_get_repeat(&loop->timer) == KL_RESTING_TICK_US / 1000);
    caller.io->send(caller.io, conn, (kl_span){(const uint8_t *)"x", 1}, NULL);
    assert_true(uv_timer_get_repeat(&loop->timer) == KL_TICK_US / 1000);
    close_pair();
}

static void test_names_hold_nothing_up(void **state) {
    (void)state;
    sem_init(&name_server, 0, 0);
    open_pair(OVER_TCP);
    say_to("slow.test");
    say_to("two.test"); /* nothing listens at its first address */
    RUN_UNTIL(listener.frames == 1);
    say_to("unknown.test");
    RUN_UNTIL(caller.cause);
    assert_int_equal(caller.cause, EHOSTUNREACH);
    assert_int_equal(listener.frames, 1);
    sem_post(&name_server);
    RUN_UNTIL(listener.frames == 2);
    say_to("slow.test");
    close_pair();
    sem_post(&name_server);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_addresses),
        cmocka_unit_test(test_who_is_let_in),
        cmocka_unit_test(test_no_byte_of_a_handshake_can_be_changed),
        cmocka_unit_test(test_a_proof_serves_once_and_one_way),
        cmocka_unit_test(test_tls_needs_the_key_outlasts_its_changes_and_notices_a_flip),
        cmocka_unit_test(test_names_hold_nothing_up),
        cmocka_unit_test(test_frames_of_any_size_arrive_whole_and_in_order),
        cmocka_unit_test(test_a_loan_is_not_copied_and_outlasts_its_connection),
        cmocka_unit_test(test_bodies_go_through_the_socket_while_all_loans_are_out),
        cmocka_unit_test(test_ticks_slow_down_while_a_machine_is_idle),
        cmocka_unit_test(test_a_machine_never_hears_of_a_stranger),
        cmocka_unit_test(test_a_peer_that_takes_no_answers_must_wait),
        cmocka_unit_test(test_a_queue_that_only_grows_ends_its_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
