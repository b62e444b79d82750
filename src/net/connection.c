#include "net/connection.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

#include "net/close_on_fork.h"
#include "net/unix_socket.h"

enum {
    /* A larger read would copy more of a body before its destination is known. */
    PLAIN_INPUT_BYTES = 64 << 10,
    DIRECT_BYTES = 16 << 10, /* A piece of this size is read straight into its destination. */
    MOST_BACKLOG_BYTES = 64 << 20,
    /* The kernel holds at most this much unsent data. More would fall out of the CPU's cache before it is
     * sent. */
    UNSENT_BYTES = 128 << 10,
    KEEPALIVE_S = 60,
};

static void on_written(void *owner, int status);
static void pace_reading(kl_connection *c);

static void set_stage(kl_connection *c, kl_connection_stage stage) {
    kl_loop_state *loop = c->loop;
    if (c->stage != KL_ENDED) {
        TAILQ_REMOVE(&loop->connections[c->stage], c, entry);
        loop->counts[c->stage]--;
    }
    c->stage = stage;
    if (stage == KL_ENDED) return;
    TAILQ_INSERT_TAIL(&loop->connections[stage], c, entry);
    loop->counts[stage]++;
}

void kl_connection_open_socket(kl_connection *c) {
    uv_tcp_init(&c->loop->uv, &c->tcp);
    c->tcp.data = c;
    c->since_us = c->loop->io.now_us;
}

void kl_connection_guard_socket(kl_connection *c) {
    if (!uv_fileno((uv_handle_t *)&c->tcp, &c->fd)) kl_forking_guard(c->fd);
}

void kl_connection_close_socket(kl_connection *c, uv_close_cb closed) {
    if (uv_is_closing((uv_handle_t *)&c->tcp)) return;
    if (c->fd >= 0) kl_forking_release(c->fd);
    c->fd = -1;
    uv_close((uv_handle_t *)&c->tcp, closed);
}

kl_connection *kl_connection_new(kl_loop_state *loop, bool accepted) {
    kl_connection *c = malloc(sizeof *c);
    if (!c) {
        loop->io.shortage = ENOMEM;
        return NULL;
    }
    *c = (kl_connection){.conn.moved_us = loop->io.now_us,
                         .loop = loop,
                         .stage = KL_ENDED,
                         .accepted = accepted,
                         .fd = -1,
                         .passed = {-1, -1}};
    c->sending = (kl_send_queue){(uv_stream_t *)&c->tcp, &loop->output, .on_written = on_written};
    STAILQ_INIT(&c->sending.waiting);
    set_stage(c, accepted ? KL_STRANGER : KL_DIALING);
    kl_connection_open_socket(c);
    return c;
}

void kl_connection_free(kl_connection *c) {
    kl_machine *machine = c->loop->machine;
    kl_loop_read_clock(c->loop);
    kl_send_queue_clear(&c->sending);
    if (c->cause && machine) machine->closed(machine, &c->conn, c->cause);
    /* Declining an offer closes any descriptors that came with it. */
    kl_shm_transport_accept((uint8_t[KL_OFFER_BYTES]){0}, c->passed, false);
    kl_shm_transport_retire(c->lender);
    kl_blob_release(c->view);
    kl_tls_free(c->tls);
    kl_deframer_free(&c->deframer);
    free(c);
}

static void on_ended(uv_handle_t *handle) { kl_connection_free(handle->data); }

void kl_connection_end(kl_connection *c, int cause) {
    if (c->stage == KL_ENDED) return;
    c->cause = c->stage == KL_STRANGER ? 0 : cause;
    if (c->cause == ENOMEM || c->cause == EMFILE) c->loop->io.shortage = c->cause;
    kl_resolver_close(c->lookup);
    c->lookup = NULL;
    set_stage(c, KL_ENDED);
    kl_loop_note_activity(c->loop);
    kl_connection_close_socket(c, on_ended);
}

static void end_if_failed(kl_connection *c, int cause) {
    if (cause) kl_connection_end(c, cause);
}

static void flush(kl_connection *c) { end_if_failed(c, kl_send_queue_flush(&c->sending)); }

static void send_waiting(kl_connection *c) {
    if (c->stage == KL_PROVED) end_if_failed(c, kl_send_queue_write(&c->sending, c->tls));
}

static void on_written(void *owner, int status) {
    kl_connection *c = owner;
    if (!status) c->conn.moved_us = c->loop->io.now_us;
    end_if_failed(c, kl_write_failure(status));
    send_waiting(c);
    pace_reading(c);
}

void kl_connection_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    kl_connection *c = (kl_connection *)conn;
    kl_buf *note = &c->loop->note;
    /* A reply to an outsider, such as a supervisor that polls the status, must let an idle machine rest. */
    if (conn->tag || !c->accepted) kl_loop_note_activity((kl_loop_state *)io);
    if (c->stage == KL_ENDED) return;
    if (note->failed) kl_buf_free(note);
    note->size = 0;
    bool lent = c->stage == KL_PROVED && kl_shm_transport_lend(c->lender, body, note);
    size_t note_at = KL_FRAME_PREFIX_BYTES + head.size, note_bytes = lent ? note->size : 0;
    uint8_t *front = NULL;
    end_if_failed(c, kl_send_queue_add(&c->sending, note_at + note_bytes, lent ? NULL : body, &front));
    if (!front) return;
    kl_frame_prefix(front, head.size, lent ? note_bytes : kl_pieces_size(body), lent);
    memcpy(front + KL_FRAME_PREFIX_BYTES, head.data, head.size);
    if (lent) memcpy(front + note_at, note->data, note_bytes);
    send_waiting(c);
}

static void copy_pieces(kl_loop_state *loop, const kl_pieces *into, const kl_pieces *from) {
    size_t filled = 0, next = 0;
    for (size_t i = 0; i < from->count; i++) {
        for (size_t taken = 0, n; taken < from->at[i].size && next < into->count; taken += n) {
            n = KL_MIN(from->at[i].size - taken, into->at[next].size - filled);
            kl_parallel_op_add(&loop->copies,
                               (kl_parallel_range){KL_PARALLEL_OP_COPY,
                                                   .out = (char *)into->at[next].data + filled,
                                                   .in = (char *)from->at[i].data + taken, .size_bytes = n});
            filled = (filled + n) % into->at[next].size;
            next += !filled;
        }
    }
    kl_parallel_op_finish(&loop->copies, loop->io.thread_pool);
}

/* Delivers a frame whose body lies in the peer's shared memory. */
static void deliver_lent(kl_connection *c) {
    kl_machine *machine = c->loop->machine;
    kl_pieces *body = &c->loop->borrowed;
    kl_blob *loan = kl_shm_transport_borrow(c->view, c->deframer.note, body);
    if (!loan) {
        kl_connection_end(c, EPROTO);
        return;
    }
    kl_frame frame = {c->deframer.frame.head, kl_pieces_size(body), body};
    machine->place(machine, &c->conn, &frame, &c->deframer.into);
    if (c->stage == KL_PROVED) copy_pieces(c->loop, &c->deframer.into, body);
    kl_blob_release(loan);
    frame.lent = NULL;
    if (c->stage == KL_PROVED) machine->receive(machine, &c->conn, &frame);
}

/* The offer was sent in one call, so it always arrives in one read. */
static void take_offer(kl_connection *c, kl_span *input) {
    if (input->size < KL_OFFER_BYTES) {
        kl_connection_end(c, EPROTO);
        return;
    }
    c->view = kl_shm_transport_accept(input->data, c->passed, c->loop->machine->place);
    c->awaits_offer = false;
    *input = (kl_span){input->data + KL_OFFER_BYTES, input->size - KL_OFFER_BYTES};
}

static void deliver(kl_connection *c, kl_span input) {
    kl_machine *machine = c->loop->machine;
    if (c->stage == KL_PROVED && c->awaits_offer && input.size) take_offer(c, &input);
    while (c->stage == KL_PROVED) {
        kl_deframed event = kl_deframe(&c->deframer, &input);
        const kl_frame *frame = &c->deframer.frame;
        if (event == KL_DEFRAME_MORE) break;
        if (event == KL_DEFRAME_WHOLE)
            machine->receive(machine, &c->conn, frame);
        else if (event == KL_DEFRAME_PLACE && machine->place)
            machine->place(machine, &c->conn, frame, &c->deframer.into);
        else if (event == KL_DEFRAME_LENT && machine->place)
            deliver_lent(c);
        else
            kl_connection_end(c, c->deframer.bytes.failed ? ENOMEM : EPROTO);
    }
}

/* The peer has proved itself. On a Unix socket, our offer of shared memory must precede every frame. */
static void admit(kl_connection *c) {
    set_stage(c, KL_PROVED);
    /* If the peer has hung up, the reader finds that out. */
    if (c->awaits_offer &&
        (c->sending.flushing ||
         (!kl_shm_transport_offer(&c->loop->lenders, c->fd, c->loop->machine->place, &c->lender) &&
          errno != EPIPE)))
        kl_connection_end(c, ENOBUFS);
    send_waiting(c);
}

static kl_piece read_target(const kl_connection *c, void *buffer, size_t size) {
    kl_piece target = kl_deframer_target(&c->deframer);
    return target.size >= DIRECT_BYTES ? target : (kl_piece){.data = buffer, .size = size};
}

static void decrypt(kl_connection *c, kl_span input) {
    kl_loop_state *loop = c->loop;
    while (c->stage != KL_ENDED) {
        kl_piece plain = read_target(c, loop->plain, sizeof loop->plain);
        bool sound = kl_tls_read(c->tls, &input, plain.data, &plain.size, &loop->output);
        flush(c);
        if (!sound) kl_connection_end(c, EBADMSG);
        if (c->stage < KL_PROVED && kl_tls_is_ready(c->tls)) admit(c);
        if (!plain.size) break;
        deliver(c, (kl_span){plain.data, plain.size});
    }
}

static bool find_peer(const kl_connection *c, struct sockaddr_storage *peer) {
    return !c->unix_socket && !uv_tcp_getpeername(&c->tcp, (struct sockaddr *)peer, &(int){sizeof *peer});
}

static void report_refusal(kl_connection *c, int cause) {
    struct sockaddr_storage peer;
    kl_error refusal;
    if (!c->accepted || !kl_access_is_refusal(cause, &refusal)) return;
    kl_address from = {.host = "this host"};
    if (find_peer(c, &peer)) from = kl_address_of((struct sockaddr *)&peer);
    kl_error_prefix(&refusal, "refused a process on %s", from.host);
    kl_loop_warn(c->loop, &refusal);
}

static void continue_handshake(kl_connection *c, int outcome) {
    flush(c);
    if (outcome == EAGAIN || c->stage == KL_ENDED) return;
    if (outcome) {
        report_refusal(c, outcome);
        kl_connection_end(c, outcome);
    } else if (!c->handshake.encrypted) {
        admit(c);
    } else if (!(c->tls = kl_tls_new(c->handshake.tls_key, !c->accepted))) {
        kl_connection_end(c, ENOMEM);
    } else {
        c->awaits_offer = false;
    }
}

static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buf) {
    (void)suggested;
    kl_connection *c = handle->data;
    kl_piece target = c->tls ? (kl_piece){.data = c->loop->input, .size = KL_INPUT_BYTES}
                             : read_target(c, c->loop->input, PLAIN_INPUT_BYTES);
    /* libuv would drop the descriptors that come with the offer. An empty buffer makes it leave the read to
     * on_read. */
    if (c->awaits_offer) target.size = 0;
    *buf = (uv_buf_t){.base = target.data, .len = KL_MIN(target.size, (size_t)1 << 30)};
}

static void on_read(uv_stream_t *stream, ssize_t got, const uv_buf_t *buf) {
    kl_connection *c = stream->data;
    if (got == UV_ENOBUFS && c->awaits_offer) {
        got = kl_unix_socket_receive(c->fd, buf->base, PLAIN_INPUT_BYTES, c->passed);
        if (got <= 0) got = !got ? UV_EOF : errno == EAGAIN || errno == EINTR ? 0 : -errno;
    }
    if (got < 0) kl_connection_end(c, got == UV_EOF ? ECONNRESET : (int)-got);
    if (got <= 0 || !c->loop->machine) return;
    kl_loop_read_clock(c->loop);
    kl_shm_transport_collect(&c->loop->lenders, false);
    c->conn.moved_us = c->loop->io.now_us;
    kl_span input = {(uint8_t *)buf->base, (size_t)got};
    if (c->stage < KL_PROVED && !c->tls)
        continue_handshake(c, kl_handshake_take(&c->handshake, &input, &c->loop->output));
    (c->tls ? decrypt : deliver)(c, input);
    pace_reading(c);
}

/* Stops reading from a peer that does not take its replies, and resumes when it does. Only the accepting end
 * pauses, so two ends never wait for each other. */
static void pace_reading(kl_connection *c) {
    uv_stream_t *stream = (uv_stream_t *)&c->tcp;
    if (!c->accepted || c->stage != KL_PROVED) return;
    bool behind = c->sending.waiting_bytes + uv_stream_get_write_queue_size(stream) > MOST_BACKLOG_BYTES;
    if (behind == c->paused) return;
    c->paused = behind;
    int status = behind ? uv_read_stop(stream) : uv_read_start(stream, on_allocate, on_read);
    end_if_failed(c, -status);
}

void kl_connection_begin(kl_connection *c) {
    kl_loop_state *loop = c->loop;
    pthread_mutex_lock(&loop->mutex);
    kl_access access = loop->access;
    bool has_access = loop->has_access;
    pthread_mutex_unlock(&loop->mutex);
    struct sockaddr_storage peer;
    int status = c->unix_socket || find_peer(c, &peer)
                     ? uv_read_start((uv_stream_t *)&c->tcp, on_allocate, on_read)
                     : UV_ECONNRESET;
    if (status || !has_access) {
        kl_connection_end(c, status ? -status : ENOKEY);
        return;
    }
    c->awaits_offer = c->unix_socket;
    if (!c->unix_socket) {
        uv_tcp_nodelay(&c->tcp, 1);
        setsockopt(c->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){UNSENT_BYTES}, sizeof(int));
        /* Without keepalives, the connection of a machine that vanished would stay open for ever. */
        uv_tcp_keepalive(&c->tcp, 1, KEEPALIVE_S);
    }
    continue_handshake(c, kl_handshake_begin(&c->handshake, &access, !c->accepted,
                                             c->unix_socket || kl_is_loopback((struct sockaddr *)&peer),
                                             &loop->output));
}
