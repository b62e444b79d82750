#include "sim/world.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { NETWORK_US = 200, STORAGE_US = 1500, STORAGE_LOSS_ODDS = 32, LONGEST_GAP_US = 5 * KL_TICK_US };

void sim_world_init(sim_world *world, uint64_t seed, const char *folder) {
    *world = (sim_world){.rng = {seed}, .now_us = 1000000};
    sim_storage_init(&world->store, folder);
    world->store.rng.state = kl_mix(seed);
    world->store.loss_odds = STORAGE_LOSS_ODDS;
}

static void drop_arriving(sim_end *end, size_t kept) {
    while (end->arriving.count > kept) kl_buf_free(&end->arriving.at[--end->arriving.count]);
}

void sim_world_free(sim_world *world) {
    for (size_t i = 0; i < world->ends.count; i++) {
        drop_arriving(world->ends.at[i], 0);
        free(world->ends.at[i]->arriving.at);
        kl_deframer_free(&world->ends.at[i]->deframer);
        free(world->ends.at[i]);
    }
    for (size_t i = 0; i < world->nodes.count; i++) {
        free(world->nodes.at[i]->unrun_io_tasks.at);
        free(world->nodes.at[i]);
    }
    free(world->ends.at);
    free(world->nodes.at);
    free(world->events.at);
    free(world->cuts.at);
    sim_storage_free(&world->store);
}

void sim_trace(const sim_world *world, const char *fmt, ...) {
    if (!world->trace) return;
    va_list args;
    va_start(args, fmt);
    fprintf(world->trace, "%10.6f ", (double)world->now_us / 1e6);
    vfprintf(world->trace, fmt, args);
    fputc('\n', world->trace);
    va_end(args);
}

uint64_t sim_delay(sim_world *world, uint64_t usual_us) {
    return 1 + sim_below(world, sim_below(world, 40) ? usual_us : 100 * usual_us);
}

static bool is_earlier(const sim_event *a, const sim_event *b) {
    return a->at_us != b->at_us ? a->at_us < b->at_us : a->serial < b->serial;
}

void sim_schedule(sim_world *world, uint64_t delay_us, sim_node *node,
                  void (*happen)(sim_world *, sim_node *, void *), void *subject) {
    sim_event event = {world->now_us + delay_us, world->serial++, node, happen, subject};
    sim_push(&world->events, event);
    sim_event *heap = world->events.at;
    size_t at = world->events.count - 1;
    for (; at && is_earlier(&event, &heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = event;
}

static sim_event take_earliest(sim_world *world) {
    sim_event *heap = world->events.at, first = heap[0], last = heap[--world->events.count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < world->events.count; at = child) {
        child += child + 1 < world->events.count && is_earlier(&heap[child + 1], &heap[child]);
        if (!is_earlier(&heap[child], &last)) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

void sim_advance(sim_world *world) {
    sim_event event = take_earliest(world);
    sim_node *node = event.node;
    world->now_us = event.at_us;
    if (node && !node->machine) return;
    if (node && node->held_until_us > world->now_us) {
        sim_schedule(world, node->held_until_us - world->now_us + sim_below(world, 50), node, event.happen,
                     event.subject);
        return;
    }
    if (node) {
        node->io.now_us += KL_MIN(world->now_us - node->woke_us, LONGEST_GAP_US);
        node->io.wall_us = node->woke_us = world->now_us;
    }
    event.happen(world, node, event.subject);
    if (node && node->machine) node->after_event(node);
}

static uint64_t cut_until(const sim_world *world, const sim_node *from, const sim_node *to) {
    uint64_t until_us = 0;
    for (size_t i = 0; i < world->cuts.count; i++) {
        const sim_cut *cut = &world->cuts.at[i];
        if ((!cut->from || cut->from == from) && (!cut->to || cut->to == to))
            until_us = KL_MAX(until_us, cut->until_us);
    }
    return until_us;
}

static void arrive(sim_world *world, sim_node *node, void *subject);

static void transmit(sim_world *world, sim_end *to, kl_buf bytes) {
    if (!to || !to->open) {
        kl_buf_free(&bytes);
        return;
    }
    uint64_t leaves_us = KL_MAX(world->now_us, cut_until(world, to->peer ? to->peer->node : NULL, to->node));
    uint64_t at_us = leaves_us + sim_delay(world, NETWORK_US);
    to->last_arrival_us = KL_MAX(to->last_arrival_us, at_us);
    sim_push(&to->arriving, bytes);
    sim_schedule(world, to->last_arrival_us - world->now_us, to->node, arrive, to);
}

static void io_close(kl_io *io, kl_conn *conn) {
    sim_end *end = (sim_end *)conn;
    if (!end->open) abort(); /* A machine has used a connection that it no longer has. */
    end->open = false;
    transmit(((sim_node *)io)->world, end->peer, (kl_buf){0});
}

static void deliver(sim_end *end, kl_span input) {
    kl_machine *machine = end->node->machine;
    end->conn.moved_us = end->node->io.now_us;
    while (end->open) {
        kl_deframed event = kl_deframe(&end->deframer, &input);
        if (event == KL_DEFRAME_MORE) break;
        if (event == KL_DEFRAME_BAD) abort();
        if (event == KL_DEFRAME_PLACE)
            machine->place(machine, &end->conn, &end->deframer.frame, &end->deframer.into);
        else
            machine->receive(machine, &end->conn, &end->deframer.frame);
    }
}

static void arrive(sim_world *world, sim_node *node, void *subject) {
    sim_end *end = subject;
    if (!end->open || !end->arriving.count) return;
    kl_buf bytes = end->arriving.at[0];
    kl_list_remove(&end->arriving, 0);
    if (bytes.size) {
        world->deliveries += bytes.size > 40; /* A frame this small is a heartbeat, not activity. */
        deliver(end, kl_span_of(&bytes));
    } else {
        end->open = false;
        node->machine->closed(node->machine, &end->conn, ECONNRESET);
    }
    kl_buf_free(&bytes);
}

static void io_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    sim_world *world = ((sim_node *)io)->world;
    sim_end *end = (sim_end *)conn;
    if (!end->open) abort();
    kl_message message;
    sim_node *to = end->peer ? end->peer->node : NULL;
    if (to && to->machine && to->on_sent_to && kl_message_read(head, &message)) to->on_sent_to(to, &message);
    kl_buf bytes = {0}, rest = {0};
    kl_frame_prefix(kl_buf_extend(&bytes, KL_FRAME_PREFIX_BYTES), head.size, kl_pieces_size(body), false);
    kl_write_bytes(&bytes, head.data, head.size);
    for (size_t i = 0; body && i < body->count; i++)
        kl_write_bytes(&bytes, body->at[i].data, body->at[i].size);
    if (!sim_below(world, 4)) { /* The frame arrives in two packets. */
        size_t first = 1 + sim_below(world, bytes.size - 1);
        kl_write_bytes(&rest, bytes.data + first, bytes.size - first);
        bytes.size = first;
    }
    transmit(world, end->peer, bytes);
    if (rest.size) transmit(world, end->peer, rest);
}

static sim_end *new_end(sim_node *node) {
    sim_end *end = sim_allocate(sizeof *end);
    *end = (sim_end){.conn.moved_us = node->io.now_us, .node = node, .open = true};
    sim_push(&node->world->ends, end);
    return end;
}

static kl_conn *io_connect(kl_io *io, const char *address) {
    sim_node *node = (sim_node *)io, *target = node->world->nodes.at[strtoul(address + 1, NULL, 10)];
    sim_end *end = new_end(node);
    if (target->machine) {
        end->peer = new_end(target);
        end->peer->peer = end;
    } else if (!target->vanished) {
        transmit(node->world, end, (kl_buf){0});
    }
    return &end->conn;
}

static void end_io_task(sim_world *world, sim_node *node, void *subject) {
    (void)world, (void)node;
    kl_io_task *io_task = subject;
    io_task->busy = false;
    io_task->done(io_task);
}

static void run_io_task(sim_world *world, sim_node *node, void *subject) {
    kl_io_task *io_task = subject;
    size_t i = 0;
    while (node->unrun_io_tasks.at[i] != io_task) i++;
    kl_list_remove(&node->unrun_io_tasks, i);
    io_task->run(io_task, &world->store.storage);
    sim_schedule(world, sim_delay(world, STORAGE_US), node, end_io_task, io_task);
}

static void io_start(kl_io *io, kl_io_task *io_task) {
    sim_node *node = (sim_node *)io;
    for (size_t i = 0; i < node->unrun_io_tasks.count; i++)
        if (node->unrun_io_tasks.at[i] == io_task) abort();
    io_task->busy = true;
    sim_push(&node->unrun_io_tasks, io_task);
    sim_schedule(node->world, sim_delay(node->world, STORAGE_US), node, run_io_task, io_task);
}

static uint64_t io_stopwatch(kl_io *io) { return ((sim_node *)io)->world->now_us; }

static void tick(sim_world *world, sim_node *node, void *subject) {
    sim_schedule(world, KL_TICK_US, node, tick, subject);
    node->machine->tick(node->machine);
}

static void write_log(void *context, const char *line) {
    const sim_node *node = context;
    node->world->rollbacks += strstr(line, "going back from step") != NULL;
    node->world->convictions += strstr(line, "computed a wrong gradient") != NULL;
    sim_trace(node->world, "%s: %s", node->address, line);
}

sim_node *sim_node_new(sim_world *world, void (*after_event)(sim_node *), void *owner) {
    sim_node *node = sim_allocate(sizeof *node);
    *node = (sim_node){.io = {1000000,
                              world->now_us,
                              {write_log, node},
                              NULL,
                              world->broken_rules,
                              io_connect,
                              io_send,
                              io_close,
                              io_start,
                              io_stopwatch},
                       .world = world,
                       .index = (uint32_t)world->nodes.count,
                       .woke_us = world->now_us,
                       .after_event = after_event,
                       .owner = owner};
    snprintf(node->address, sizeof node->address, "n%u", node->index);
    sim_push(&world->nodes, node);
    sim_schedule(world, sim_below(world, KL_TICK_US), node, tick, NULL);
    return node;
}

void sim_node_kill(sim_node *node) {
    sim_world *world = node->world;
    for (size_t i = 0; i < node->unrun_io_tasks.count; i++) {
        world->store.writes_left = (int64_t)sim_below(world, 12);
        node->unrun_io_tasks.at[i]->run(node->unrun_io_tasks.at[i], &world->store.storage);
    }
    world->store.writes_left = -1;
    node->machine = NULL;
    for (size_t i = 0; i < world->ends.count; i++) {
        sim_end *end = world->ends.at[i];
        if (end->node != node || !end->open) continue;
        if (end->peer) drop_arriving(end->peer, sim_below(world, end->peer->arriving.count + 1));
        if (node->vanished)
            end->open = false;
        else
            io_close(&node->io, &end->conn);
    }
}

void sim_reset(sim_world *world, sim_end *end) {
    sim_end *peer = end->peer;
    if (!peer || !peer->open) return;
    drop_arriving(end, 0);
    drop_arriving(peer, 0);
    transmit(world, end, (kl_buf){0});
    if (sim_below(world, 3)) transmit(world, peer, (kl_buf){0});
    end->peer = peer->peer = NULL;
}
