/* rebalance.c: bringing the map to where it should be, while the job trains: after a loss, a resize or a
 * drain. Servers copy in the background, then catch up between two steps; a recovery then installs the new
 * map. A recovery is also what ends a move that fails. */
#include "master/state.h"
#include "placement/placement.h"

enum { FIRST_RETRY_US = 250000, MOST_DOUBLINGS = 8 };

void kl_master_servers_changed(kl_master *m) {
    m->move.due = true;
    m->move.changed_us = m->io->now_us;
    m->move.retry_us = 0;
}

static void enter(kl_master *m, kl_move_stage stage) {
    m->move.stage = stage;
    m->move.stage_us = m->io->now_us;
    m->report.due_us = 0;
}

static void go_on_if_copied(kl_master *m) {
    for (size_t i = 0; i < m->servers.count; i++)
        if (m->servers.at[i]->copying) return;
    enter(m, m->move.stage == KL_COPYING ? KL_CAUGHT_UP : KL_ARRIVED);
    if (m->move.stage == KL_ARRIVED) kl_master_recover(m);
}

static void order_copies(kl_master *m, kl_move_stage stage, const kl_message *order) {
    enter(m, stage);
    for (size_t i = 0; i < m->servers.count; i++) {
        kl_member *server = m->servers.at[i];
        server->copying = server->receiving;
        if (server->copying) kl_send(m->io, server->conn, order, NULL);
    }
    go_on_if_copied(m);
}

static void begin_move(kl_master *m) {
    const kl_map *next = &m->move.next;
    kl_servers receivers = 0;
    uint32_t copies = 0, drops = 0;
    for (size_t p = 0; p < next->holders.count; p++) {
        receivers |= next->holders.at[p] & ~m->map.holders.at[p];
        copies += (next->holders.at[p] & ~m->map.holders.at[p]) != 0;
        drops += (m->map.holders.at[p] & ~next->holders.at[p]) != 0;
    }
    if (!copies && !drops) return;
    if (copies)
        kl_master_note(m, "resized", "copying %u partitions to %u of the servers", copies,
                       kl_servers_count(receivers));
    for (; receivers; receivers &= receivers - 1)
        kl_master_member(m, next->servers[kl_servers_first(receivers)].id)->receiving = true;
    kl_buf to = {0};
    kl_map_write(&to, next);
    if (kl_master_need(m, !to.failed))
        order_copies(m, KL_COPYING,
                     &(kl_message){KL_COPY, m->generation,
                                   .copy = {m->spec->text, kl_span_of(&m->map_bytes), kl_span_of(&to)}});
    kl_buf_free(&to);
}

void kl_master_end_move(kl_master *m) {
    kl_buf chain = {0};
    kl_chain_extend(&chain, kl_span_of(&m->commit_bytes), 1);
    m->phase = KL_MOVING;
    if (kl_master_need(m, !chain.failed))
        order_copies(m, KL_LAST_ROUND,
                     &(kl_message){KL_COPY, m->generation, .copy.chain = kl_span_of(&chain)});
    kl_buf_free(&chain);
}

void kl_master_on_copied(kl_master *m, kl_member *server, const kl_message *copied) {
    if (!server->receiving) return;
    if (copied->outcome.code) {
        kl_logf(&m->io->log, "pserver %u could not copy its partitions, and will try again: %s", server->pid,
                copied->outcome.text);
        m->move.retry_us =
            m->io->now_us + ((uint64_t)FIRST_RETRY_US << KL_MIN(m->move.failures, MOST_DOUBLINGS));
        m->move.failures++;
        kl_master_recover(m);
    } else if (server->copying) {
        server->copying = false;
        go_on_if_copied(m);
    }
}

static bool has_leaving_holder(const kl_master *m) {
    for (size_t i = 0; i < m->servers.count; i++)
        if (m->servers.at[i]->leaving && m->servers.at[i]->position >= 0) return true;
    return false;
}

/* A step that nobody is working on may be long in coming, and a server that is leaving will not wait long. */
static bool may_interrupt(const kl_master *m) {
    if (m->phase != KL_LEASING && m->phase != KL_VERIFYING) return false;
    uint64_t waited_us = m->io->now_us - m->move.stage_us;
    if (has_leaving_holder(m) && waited_us > kl_master_timeout_us(m)) return true;
    for (size_t i = 0; i < m->workers.count; i++)
        if (m->workers.at[i]->busy) return false;
    return true;
}

/* With too few servers, a replacement gets a moment to turn up before the rest share out its part. */
static bool may_begin(const kl_master *m) {
    if (!m->move.due || m->move.stage || m->phase < KL_LEASING || m->phase > KL_RECORDING) return false;
    if (m->stopping || m->handing_over || m->commit.step == KL_NO_VERSION || kl_master_is_finished(m) ||
        m->move.evacuating || *m->save.building.name.text || m->io->now_us < m->move.retry_us)
        return false;
    return !kl_master_lacks_servers(m) || m->io->now_us - m->move.changed_us > kl_master_timeout_us(m);
}

void kl_master_consider_moving(kl_master *m) {
    if (m->move.stage == KL_CAUGHT_UP && may_interrupt(m)) kl_master_next(m);
    if (!may_begin(m)) return;
    m->move.due = false;
    m->report.due_us = 0;
    kl_map goal = {0};
    if (has_leaving_holder(m) && (!kl_master_can_place(m) || m->move.failures > 1)) {
        m->move.evacuating = true;
        kl_master_next(m);
    } else if (kl_master_can_place(m) &&
               kl_master_need(m, kl_master_place(m, &goal) &&
                                     kl_placement_step(&m->map, &goal, &m->move.next))) {
        begin_move(m);
    }
    kl_map_free(&goal);
}
