/* master.c: the master's life, and where its events go. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/rlimits.h"
#include "checkpoint/catalog.h"
#include "job/job_dir.h"
#include "master/state.h"

void kl_master_finish(kl_master *m, kl_master_fate fate) {
    if (m->phase == KL_OVER) return;
    m->phase = KL_OVER;
    m->end.fate = fate;
    if (fate == KL_MASTER_DONE) m->control.record.state = KL_RUN_DONE;
    if (fate == KL_MASTER_STOPPED) m->control.record.state = KL_RUN_STOPPED;
    if (fate == KL_MASTER_FAILED) m->control.record.state = KL_RUN_FAILED;
    memcpy(m->control.record.error, m->end.err.text, sizeof m->end.err.text);
    if (fate != KL_MASTER_DONE && fate != KL_MASTER_FAILED) return; /* they wait for a successor */
    for (size_t i = 0; fate == KL_MASTER_DONE && i < m->workers.count; i++)
        kl_master_name_if_hung(m, m->workers.at[i]);
    kl_message end = {KL_END, .outcome = {fate == KL_MASTER_DONE ? KL_OK : KL_EFAILED, m->end.err.text}};
    for (size_t i = 0; i < m->workers.count; i++) kl_send(m->io, m->workers.at[i]->conn, &end, NULL);
    for (size_t i = 0; i < m->servers.count; i++) kl_send(m->io, m->servers.at[i]->conn, &end, NULL);
}

void kl_master_fail(kl_master *m, kl_code code, const char *fmt, ...) {
    if (m->phase == KL_OVER) return;
    va_list args;
    va_start(args, fmt);
    vsnprintf(m->end.err.text, sizeof m->end.err.text, fmt, args);
    va_end(args);
    m->end.err.code = code;
    kl_master_finish(m, KL_MASTER_FAILED);
}

bool kl_master_need(kl_master *m, bool allocated) {
    if (!allocated)
        kl_master_fail(m, KL_ENOMEM, "the master is out of memory%s", kl_rlimit_remedy(ENOMEM).text);
    return allocated;
}

void kl_master_stop(kl_master *m) {
    if (m->stopping) return;
    m->stopping = true;
    m->recovery.since_us = m->io->now_us;
    if (m->phase == KL_GATHERING)
        kl_master_gather(m);
    else if (m->phase == KL_SEARCHING || (m->phase == KL_INSTALLING && m->recovery.mode != KL_KEEP))
        kl_master_finish(m, KL_MASTER_STOPPED);
    else if (m->phase != KL_INSTALLING && m->phase < KL_EXPORTING)
        kl_master_next(m);
}

static void consider_handing_over(kl_master *m) {
    if (!m->handing_over || m->stopping || m->phase >= KL_AWAITING_CHECKPOINT) return;
    bool saved = *m->save.newest.name.text && m->save.newest.step >= m->parting_step;
    if (saved || m->parting_step < 0 || *m->save.fault || m->move.stage || kl_master_is_recovering(m))
        kl_master_finish(m, KL_MASTER_HANDED_OVER);
    m->save.due_us = 0;
}

void kl_master_hand_over(kl_master *m) {
    if (m->handing_over || m->stopping) return;
    m->handing_over = m->config.supervised || m->standbys.count;
    m->parting_step = m->commit.step;
    if (!m->handing_over) kl_master_stop(m);
}

void kl_master_scale(kl_master *m, kl_size size) {
    m->control.record.workers_pinned |= size.workers != KL_UNCHANGED;
    if (size.workers != KL_UNCHANGED && size.workers != m->control.record.workers) {
        kl_master_event(m, "resized", "going from %u to %u workers", m->control.record.workers, size.workers);
        m->control.record.workers = size.workers;
    }
    bool possible = size.servers <= KL_MAX_SERVERS && (size.servers || !m->config.policy.servers);
    if (possible && size.servers != m->control.record.servers) {
        kl_master_event(m, "resized", "going from %u to %u servers", m->control.record.servers, size.servers);
        m->control.record.servers = size.servers;
        kl_master_servers_changed(m);
    }
}

static void send_report(kl_master *m, kl_conn *conn) {
    json_t *status = kl_master_status(m);
    char *text = json_dumps(status, JSON_COMPACT);
    if (text) kl_send(m->io, conn, &(kl_message){KL_REPORT, .report = text}, NULL);
    free(text);
    json_decref(status);
}

static bool from_stranger(kl_master *m, kl_conn *conn, const kl_message *message) {
    kl_member *member;
    switch (message->type) {
    case KL_HELLO: kl_master_hello(m, conn, &message->hello); return true;
    case KL_HEARTBEAT:
        if (!(member = kl_master_member(m, message->id))) return true;
        member->heard_us = m->io->now_us;
        member->usage = message->usage;
        return true;
    case KL_CRASHED: kl_master_on_crash(m, message->id); break;
    case KL_PREEMPTED: kl_master_on_preemption(m, message->id); break;
    case KL_STANDBY: kl_master_on_standby(m, &message->hello); break;
    case KL_SCALE: kl_master_scale(m, message->size); break;
    case KL_QUERY: break;
    case KL_LEAVE: return true; /* it has been sent away already */
    default: return false;
    }
    kl_controller_store(&m->control);
    send_report(m, conn);
    return true;
}

static bool from_worker(kl_master *m, kl_member *worker, const kl_message *message) {
    if (!worker->busy || (message->type != KL_DONE && message->type != KL_FAILED)) return false;
    if (!--worker->busy) worker->dealt = (kl_assignment){0};
    if (message->type == KL_DONE) return kl_master_on_done(m, worker, message);
    kl_master_on_failed(m, worker, message);
    return true;
}

static bool from_server(kl_master *m, kl_member *server, const kl_message *message) {
    if (message->generation != m->generation) return true;
    switch (message->type) {
    case KL_STATE: return kl_master_on_state(m, server, message);
    case KL_INSTALLED: kl_master_on_installed(m, server, message); return true;
    case KL_NORMS: return kl_master_on_norms(m, server, message);
    case KL_COPIED: kl_master_on_copied(m, server, message); return true;
    case KL_SAVED: return kl_master_on_saved(m, server, message);
    default: return false;
    }
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_master *m = (kl_master *)machine;
    if (m->phase == KL_OVER) return;
    kl_member *member = conn->tag;
    kl_message message;
    bool valid = kl_message_read(frame->head, &message);
    if (!member) {
        if (!valid || !from_stranger(m, conn, &message)) m->io->close(m->io, conn);
        return;
    }
    member->heard_us = m->io->now_us;
    if (valid && message.type == KL_ABORT)
        kl_master_fail(m, KL_EFAILED, "%s", message.outcome.text);
    else if (valid && message.type == KL_LEAVE)
        kl_master_on_leave(m, member);
    else if (valid && message.type != KL_HEARTBEAT)
        valid = (member->role == KL_WORKER ? from_worker : from_server)(m, member, &message);
    if (!valid) kl_master_evict(m, member, "broke the protocol");
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    kl_member *member = conn->tag;
    if (member) {
        member->hung_up = true;
        kl_master_lose((kl_master *)machine, member, "is gone");
    }
    kl_master_need((kl_master *)machine, cause != ENOMEM);
}

static void on_tick(kl_machine *machine) {
    kl_master *m = (kl_master *)machine;
    if (m->phase == KL_OVER) return;
    kl_master_watch_members(m);
    kl_master_release_leavers(m);
    kl_master_recruit_hosts(m);
    kl_master_gather(m);
    if (m->phase == KL_LEASING) kl_master_find_stragglers(m);
    kl_master_schedule(m);
    consider_handing_over(m);
    kl_master_retry_record(m);
    kl_master_consider_saving(m);
    kl_master_plan(m);
    kl_master_consider_moving(m);
    kl_controller_store(&m->control);
    kl_master_publish(m);
}

static json_t *read_status(kl_storage *storage) {
    json_t *status;
    kl_error ignored; /* it is only a report */
    kl_storage_get_json(storage, KL_STATUS_FILE, &status, &ignored);
    return status;
}

kl_code kl_master_last_term(kl_storage *storage, uint32_t *term, kl_error *err) {
    if (kl_catalog_term(storage, term, err)) return err->code;
    kl_control control;
    kl_control_read(storage, &control, &(kl_error){0});
    *term = KL_MAX(*term, control.master.term);
    return KL_OK;
}

kl_code kl_master_open(kl_io *io, kl_storage *storage, const kl_master_config *config, kl_master **out,
                       kl_error *err) {
    *out = NULL;
    kl_master *m = calloc(1, sizeof *m);
    if (!m) return kl_fail_memory(err);
    m->machine = (kl_machine){.receive = on_receive, .closed = on_closed, .tick = on_tick};
    m->io = io;
    m->config = *config;
    m->config.policy.replicas = KL_MAX(config->policy.replicas, 1);
    kl_controller_open(&m->control, io, storage, config);
    m->awaits_workers = true;
    m->plan.strategy = config->policy.strategy;
    if (m->plan.strategy.kind == KL_AUTO)
        kl_strategy_named(m->control.record.strategy, &m->plan.strategy.kind);
    m->commit.step = KL_NO_VERSION;
    m->generation = kl_generation_first(config->self.term);
    json_t *status = read_status(storage);
    kl_code rc = kl_master_recall(m, status) ? KL_OK : kl_fail_memory(err);
    if (!rc) rc = kl_job_dir_read_spec(storage, &m->spec, err);
    kl_master_recall_batching(m);
    json_decref(status);
    if (rc || kl_job_dir_last_epoch(storage, &m->epochs.last, err)) {
        kl_master_close(m);
        return kl_error_code(err);
    }
    m->catalog = (kl_catalog){config->self.job_id, m->spec};
    if (m->spec) kl_master_adopt_strategy(m, m->plan.strategy.kind);
    if (m->phase != KL_OVER) kl_master_recover(m);
    m->recovery.expects_copies = m->spec != NULL;
    m->recovery.patience_us = m->control.took_over ? kl_master_timeout_us(m) : UINT64_MAX;
    kl_controller_store(&m->control);
    *out = m;
    return KL_OK;
}

void kl_master_close(kl_master *m) {
    if (!m) return;
    for (size_t i = 0; i < m->workers.count; i++) kl_member_free(m->workers.at[i]);
    for (size_t i = 0; i < m->servers.count; i++) kl_member_free(m->servers.at[i]);
    void *arrays[] = {m->workers.at,      m->servers.at,       m->step.slots,
                      m->step.granted.at, m->step.tuned.at,    m->poison.strikes.at,
                      m->step.norms,      m->report.stalls.at, m->report.all_worker_stats.at,
                      m->step.checks.at,  m->standbys.at,      m->plan.keys.at,
                      m->plan.counting.at};
    for (size_t i = 0; i < KL_COUNT(arrays); i++) free(arrays[i]);
    kl_manifest *manifests[] = {&m->recovery.found, &m->recovery.restoring, &m->save.newest,
                                &m->save.building, &m->save.sealing};
    for (size_t i = 0; i < KL_COUNT(manifests); i++) kl_manifest_free(manifests[i]);
    json_t *values[] = {m->epochs.record, m->finish.result, m->report.writing, m->report.recoveries,
                        m->report.builds, m->report.events, m->plan.writing};
    for (size_t i = 0; i < KL_COUNT(values); i++) json_decref(values[i]);
    json_decref(m->goodput.speedup);
    kl_buf_free(&m->map_bytes);
    kl_buf_free(&m->commit_bytes);
    kl_buf_free(&m->recovery.target);
    kl_strings_free(&m->recovery.damaged);
    kl_map_free(&m->map);
    kl_map_free(&m->move.next);
    kl_commit_free(&m->commit);
    kl_spec_free(m->spec);
    free(m);
}

kl_machine *kl_master_machine(kl_master *m) { return &m->machine; }
const kl_control *kl_master_control(const kl_master *m) { return &m->control.record; }
const kl_master_end *kl_master_outcome(const kl_master *m) { return &m->end; }
