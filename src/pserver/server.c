#include "pserver/server.h"

#include <stdlib.h>

#include "pserver/checkpoint_writer.h"
#include "pserver/partitions.h"
#include "pserver/requests.h"
#include "pserver/transfer.h"

/* A draining server waits this long for a master, and then leaves with its partitions. */
enum { PARTING_US = 1000000 };

static void report_state(kl_pserver *s) {
    kl_buf map = {0}, held = {0};
    if (s->installed) kl_map_write(&map, &s->map);
    for (size_t p = 0; s->installed && p < s->spec->partitions.count; p++) {
        if (p % 8 == 0) kl_write_u8(&held, 0);
        if (s->parts[p].spec && !held.failed) held.data[p / 8] |= (uint8_t)(1 << p % 8);
    }
    kl_message state = {KL_STATE, s->fenced,
                        .state = {s->installed, kl_span_of(&map), kl_span_of(&s->chain), kl_span_of(&held)}};
    if (map.failed || held.failed)
        kl_link_drop(&s->link);
    else
        kl_link_send(&s->link, &state);
    kl_buf_free(&map);
    kl_buf_free(&held);
}

/* A recovery begins here. The server stops serving, gives up its background work, and tells the master what
 * it holds. It keeps its staged attempts, since it may yet be given the commits that it missed. */
static void fence(kl_pserver *s, kl_generation generation) {
    kl_pserver_abandon_snapshots(s);
    kl_transfer_end(s, true);
    s->fenced = generation;
    s->restore.cancelled = true;
    s->restore.queued.size = 0;
    kl_requests_serve_waiting(s);
    report_state(s);
}

/* Returns false if the order cannot be carried out. Only FENCE and COPY may bring a new generation. */
static bool obey(kl_pserver *s, const kl_frame *frame, const kl_message *order) {
    bool expected = order->generation == s->fenced && (order->type == KL_INSTALL || kl_pserver_is_serving(s));
    if (!expected && order->type != KL_FENCE && order->type != KL_COPY) return false;
    switch (order->type) {
    case KL_FENCE: fence(s, order->generation); return true;
    case KL_INSTALL: kl_partitions_install(s, frame, order); return true;
    case KL_MEASURE: kl_partitions_measure(s, order); return true;
    case KL_SAVE: kl_pserver_save(s, order); return true;
    case KL_COPY:
        /* A spare may still have partitions from an earlier generation, which must not be mixed with these.
         */
        if (!order->copy.chain.size && s->installed != order->generation) kl_partitions_wipe(s);
        kl_transfer_order(s, order);
        return true;
    case KL_COMMIT:
        if (!kl_partitions_commit(s, order->bytes)) return false;
        kl_requests_serve_waiting(s);
        return true;
    default: return false;
    }
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_pserver *s = (kl_pserver *)machine;
    kl_message order;
    s->failed_allocations = kl_failed_allocations();
    if (kl_transfer_owns(s, conn))
        kl_transfer_receive(s, conn, frame);
    else if (conn != s->link.conn)
        kl_requests_receive(s, conn, frame);
    else if (kl_link_receive(&s->link, frame, &order) == KL_LINK_ORDER && !obey(s, frame, &order))
        kl_link_drop(&s->link); /* Joining again makes the master start a recovery. */
}

static void on_place(kl_machine *machine, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    kl_pserver *s = (kl_pserver *)machine;
    s->failed_allocations = kl_failed_allocations();
    if (conn == s->link.conn)
        kl_link_drop(&s->link);
    else if (!kl_transfer_owns(s, conn))
        kl_requests_place(s, conn, frame, into);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)cause;
    kl_pserver *s = (kl_pserver *)machine;
    if (conn == s->link.conn)
        kl_link_closed(&s->link);
    else if (kl_transfer_owns(s, conn))
        kl_transfer_closed(s, conn);
    else if (conn->tag)
        kl_requests_end_session(s, conn->tag);
}

static void on_tick(kl_machine *machine) {
    kl_pserver *s = (kl_pserver *)machine;
    kl_link_tick(&s->link);
    kl_transfer_tick(s);
}

kl_pserver *kl_pserver_new(kl_io *io, const kl_pserver_config *config) {
    kl_pserver *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    s->machine = (kl_machine){on_place, on_receive, on_closed, on_tick};
    s->io = io;
    s->config = *config;
    s->config.hello.role = KL_PSERVER;
    s->budget.limit_bytes = config->memory_bytes;
    s->commit.step = KL_NO_VERSION;
    kl_link_init(&s->link, io, &s->config.hello);
    return s;
}

void kl_pserver_free(kl_pserver *s) {
    if (!s) return;
    s->restore.io_task.busy = false;
    s->io = NULL; /* The driver has stopped, and has closed the connections itself. */
    kl_partitions_wipe(s);
    kl_pserver_free_writer(s->save.flushing);
    while (s->sessions.count) kl_requests_end_session(s, s->sessions.at[0]);
    free(s->sessions.at);
    free(s->lookups.at);
    free(s->pieces.at);
    free(s->parts);
    kl_staging_free(&s->stage);
    for (size_t i = 0; i < KL_COUNT(s->rooms); i++) kl_sum_room_free(&s->rooms[i]);
    kl_map_free(&s->map);
    kl_buf *buffers[] = {&s->chain, &s->sections, &s->restore.chain, &s->restore.queued};
    for (size_t i = 0; i < KL_COUNT(buffers); i++) kl_buf_free(buffers[i]);
    kl_spec_free(s->spec);
    free(s);
}

kl_machine *kl_pserver_machine(kl_pserver *s) { return &s->machine; }
kl_link *kl_pserver_link(kl_pserver *s) { return &s->link; }

void kl_pserver_drain(kl_pserver *s) { kl_link_leave(&s->link, s->installed ? PARTING_US : 0); }

void kl_pserver_follow(kl_pserver *s, const kl_leader *leader) { kl_link_follow(&s->link, leader); }
