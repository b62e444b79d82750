/* world.h: processes, connections and a clock, all from one seed. It drives state machines as net/loop.h
 * does. */
#ifndef KL_SIM_WORLD_H
#define KL_SIM_WORLD_H

#include <stdio.h>

#include "base/hash.h"
#include "net/framing.h"
#include "proto/message.h"
#include "sim/storage.h"

typedef struct sim_world sim_world;
typedef struct sim_node sim_node;
typedef struct sim_end sim_end;

struct sim_node {
    kl_io io; /* It comes first, so that a pointer to it is one to the node. */
    sim_world *world;
    uint32_t index;
    char address[16];
    kl_machine *machine;    /* NULL once the process is dead. */
    uint64_t held_until_us; /* Its events wait until then, because it is frozen or computing. */
    bool vanished;          /* Its host is gone, so no peer sees a connection close, and nothing answers. */
    uint64_t woke_us;
    void (*after_event)(sim_node *);
    void (*on_sent_to)(sim_node *, const kl_message *); /* If set, it sees what is sent to the node. */
    void *owner;
    KL_LIST(kl_io_task *) unrun_io_tasks;
};

/* One side of a connection. */
struct sim_end {
    kl_conn conn; /* It comes first, so that a pointer to it is one to this end. */
    sim_node *node;
    sim_end *peer;
    bool open;
    KL_LIST(kl_buf) arriving; /* The packets in order. An empty one means that the peer hung up. */
    uint64_t last_arrival_us;
    kl_deframer deframer;
};

typedef struct {
    uint64_t at_us, serial;
    sim_node *node; /* If set, the event waits while this node is held, and is dropped once it is dead. */
    void (*happen)(sim_world *, sim_node *, void *subject);
    void *subject;
} sim_event;

typedef struct {
    const sim_node *from, *to; /* NULL means any node. */
    uint64_t until_us;
} sim_cut;

struct sim_world {
    kl_rng rng;
    uint64_t now_us, serial;
    uint32_t broken_rules;
    FILE *trace; /* It may be NULL. */
    sim_storage store;
    KL_LIST(sim_event) events; /* It is a heap, with the earliest first. */
    KL_LIST(sim_node *) nodes;
    KL_LIST(sim_end *) ends;
    KL_LIST(sim_cut) cuts;
    uint64_t deliveries;
    uint64_t rollbacks, convictions; /* They are counted from the lines that masters log. */
};

void sim_world_init(sim_world *world, uint64_t seed, const char *folder);
void sim_world_free(sim_world *world);
void sim_schedule(sim_world *world, uint64_t delay_us, sim_node *node,
                  void (*happen)(sim_world *, sim_node *, void *), void *subject);
void sim_advance(sim_world *world); /* Runs the earliest event. */
void sim_trace(const sim_world *world, const char *fmt, ...) KL_PRINTF(2, 3);

static inline uint64_t sim_below(sim_world *world, uint64_t bound) {
    return kl_rng_below(&world->rng, bound);
}
/* Draws a delay that is mostly near the usual one, and sometimes a hundred times longer. */
uint64_t sim_delay(sim_world *world, uint64_t usual_us);

/* The caller sets its machine. */
sim_node *sim_node_new(sim_world *world, void (*after_event)(sim_node *), void *owner);
/* What it has sent is cut off anywhere, and so is an I/O task that it was doing. The caller then frees the
 * machine. */
void sim_node_kill(sim_node *node);
/* Breaks a connection: what is on the way is lost, and one side may never hear of it. */
void sim_reset(sim_world *world, sim_end *end);

#endif
