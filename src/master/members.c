/* members.c: workers and servers joining, falling silent and leaving. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "job/job_dir.h"
#include "master/state.h"
#include "proto/rule_switches.h"

enum { MOST_STANDBYS = 16, STANDBY_US = 1000000, HEARTBEATS_IN_TIMEOUT = 6 };

kl_member *kl_master_member(const kl_master *m, uint64_t id) {
    for (size_t i = 0; i < m->workers.count; i++)
        if (m->workers.at[i]->id == id) return m->workers.at[i];
    for (size_t i = 0; i < m->servers.count; i++)
        if (m->servers.at[i]->id == id) return m->servers.at[i];
    return NULL;
}

void kl_member_free(kl_member *member) {
    kl_buf_free(&member->map);
    kl_buf_free(&member->chain);
    kl_buf_free(&member->held);
    free(member);
}

static void run_write_spec(kl_io_task *io_task, kl_storage *storage) {
    const kl_master *m = io_task->context;
    io_task->code = kl_job_dir_write_spec(storage, m->spec, &io_task->err);
}

static void end_write_spec(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    if (io_task->code) kl_master_fail(m, io_task->code, "%s", io_task->err.text);
    kl_master_gather(m);
}

/* The first worker's declaration is the job. */
static kl_code take_declaration(kl_master *m, const char *text, kl_error *err) {
    if (m->spec) {
        if (!kl_obeys(m->io, KL_RULE_SCHEMA) || !kl_spec_match(m->spec, text, err)) return KL_OK;
        return kl_job_dir_explain_conflict(m->config.folder, err);
    }
    if (kl_spec_parse(text, &m->spec, err)) return err->code;
    m->catalog.spec = m->spec;
    kl_master_adopt_strategy(m, m->plan.strategy.kind);
    m->spec_io_task = (kl_io_task){.run = run_write_spec, .done = end_write_spec, .context = m};
    m->io->start(m->io, &m->spec_io_task);
    return KL_OK;
}

static kl_member *admit(kl_master *m, kl_conn *conn, const kl_hello *hello) {
    kl_member *member = calloc(1, sizeof *member);
    bool listed = member && (hello->role == KL_WORKER ? kl_list_push(&m->workers, member)
                                                      : kl_list_push(&m->servers, member));
    if (!kl_master_need(m, listed) || !member) {
        free(member);
        return NULL;
    }
    *member = (kl_member){.conn = conn,
                          .role = (kl_role)hello->role,
                          .id = hello->id,
                          .launch = hello->launch,
                          .pid = hello->pid,
                          .heard_us = m->io->now_us,
                          .joined_us = m->io->now_us,
                          .leaving = hello->leaving,
                          .host_worker = hello->host_worker,
                          .position = -1};
    snprintf(member->host, sizeof member->host, "%s", hello->host);
    snprintf(member->address, sizeof member->address, "%s", hello->address);
    conn->tag = member;
    m->joined_us = m->io->now_us;
    kl_master_note(m, "joined", "%s joins", kl_master_name(m, member).text);
    kl_send(m->io, conn,
            &(kl_message){KL_WELCOME, m->generation,
                          .welcome = {m->config.self.id, (uint32_t)m->config.policy.timeout_ms}},
            NULL);
    return member;
}

static uint64_t build_of(const kl_hello *hello) { return kl_hash(hello->build, strlen(hello->build), 0); }

static void greet_worker(kl_master *m, kl_member *worker, const kl_hello *hello) {
    if (!m->declared_us) m->declared_us = m->io->now_us;
    kl_master_note_returned_worker(m, worker->id);
    worker->build = build_of(hello);
    worker->worker_stats = kl_master_worker_stats(m, hello);
    if (!m->control.took_over && m->report.all_worker_stats.count == m->spec->job.slots + 1 &&
        m->workers.count == m->report.all_worker_stats.count)
        kl_logf(&m->io->log,
                "warning: there are more workers than slots (%u), so the rest only stand by: raise --slots "
                "to use them",
                m->spec->job.slots);
    if (kl_master_is_recovering(m)) return;
    kl_master_send_map(m, worker);
    kl_master_schedule(m);
}

static kl_code check_worker(kl_master *m, const kl_hello *hello, kl_error *err) {
    if (kl_controller_is_faulty(&m->control, hello->id))
        return kl_fail(err, KL_EFAILED, 0,
                       "this worker has computed a wrong gradient, and may not come back");
    if (m->config.policy.verify > 0 && m->workers.count && m->workers.at[0]->build != build_of(hello))
        return kl_fail(err, KL_ECONFLICT, 0,
                       "--verify needs workers that compute alike, and this one ('%s') is unlike the others: "
                       "`kilter status --json` has their builds",
                       hello->build);
    return take_declaration(m, hello->spec, err);
}

void kl_master_hello(kl_master *m, kl_conn *conn, const kl_hello *hello) {
    const kl_leader *self = &m->config.self;
    if (hello->job_id != self->job_id) { /* it followed an old address */
        m->io->close(m->io, conn);
        return;
    }
    if (kl_obeys(m->io, KL_RULE_TERM) &&
        (hello->term > self->term || (hello->term == self->term && hello->master_id != self->id))) {
        m->end.term_seen = hello->term;
        kl_master_finish(m, KL_MASTER_SUPERSEDED);
        return;
    }
    kl_member *member = kl_master_member(m, hello->id);
    if (member) kl_master_evict(m, member, "lost its connection");
    kl_error err = {0};
    if (m->workers.count + m->servers.count == KL_MAX_MEMBERS)
        kl_error_set(&err, KL_EINVAL, 0, "the job has %d members already", KL_MAX_MEMBERS);
    if (err.code || (hello->role == KL_WORKER && check_worker(m, hello, &err))) {
        kl_send(m->io, conn, &(kl_message){KL_END, .outcome = {err.code, err.text}}, NULL);
        return;
    }
    member = m->phase == KL_OVER ? NULL : admit(m, conn, hello);
    if (member && member->role == KL_WORKER) {
        greet_worker(m, member, hello);
    } else if (member) {
        m->move.due = true;
        if (m->phase == KL_GATHERING) kl_master_fence(m, member);
        if (m->phase == KL_SEARCHING) kl_master_recover(m); /* only one that is fenced can be installed */
    }
}

void kl_master_lose(kl_master *m, kl_member *member, const char *why) {
    bool is_worker = member->role == KL_WORKER;
    bool drained = member->leaving && (is_worker ? !member->busy : member->position < 0);
    kl_member **list = is_worker ? m->workers.at : m->servers.at;
    size_t *count = is_worker ? &m->workers.count : &m->servers.count, index = 0;
    while (list[index] != member) index++;
    kl_close_gap(list, (*count)--, index, sizeof(kl_member *));
    member->conn->tag = NULL;
    m->report.due_us = 0;

    if (m->phase < KL_EXPORTING) {
        kl_master_event(m, drained ? "drained" : "lost", "%s %s", kl_master_name(m, member).text, why);
        if (!drained && !member->host_worker && (is_worker || member->position >= 0))
            kl_master_note_loss(m, member->role);
        if (is_worker ? m->plan.uses[1] : !drained) kl_master_servers_changed(m);
        if (is_worker)
            kl_master_take_back(m, member);
        else if (member->position >= 0 || member->receiving || m->phase == KL_SEARCHING)
            kl_master_recover(m);
        else
            kl_master_gather(m);
    }
    kl_member_free(member);
}

void kl_master_dismiss(kl_master *m, kl_member *member, kl_outcome outcome, const char *why) {
    kl_send(m->io, member->conn, &(kl_message){KL_END, .outcome = outcome}, NULL);
    kl_master_lose(m, member, why);
}

void kl_master_on_leave(kl_master *m, kl_member *member) {
    member->leaving = true;
    m->report.due_us = 0;
    if (member->role == KL_PSERVER) kl_master_servers_changed(m);
}

static bool is_needed(const kl_master *m, const kl_member *member) {
    if (member->role == KL_WORKER) return member->busy;
    if (m->phase == KL_GATHERING)
        return (member->owes || member->installed) &&
               m->io->now_us - m->recovery.since_us < kl_master_timeout_us(m);
    return kl_master_is_recovering(m) || member->receiving ||
           (member->position >= 0 && m->commit.step != KL_NO_VERSION);
}

void kl_master_release_leavers(kl_master *m) {
    for (size_t i = m->workers.count + m->servers.count; i-- && m->phase < KL_EXPORTING;) {
        kl_member *member = i < m->workers.count ? m->workers.at[i] : m->servers.at[i - m->workers.count];
        if (member->leaving && !is_needed(m, member))
            kl_master_dismiss(m, member, (kl_outcome){KL_EDRAINED, "told to leave"}, "leaves");
    }
}

uint32_t kl_master_count_workers(const kl_master *m) {
    uint32_t staying = 0;
    for (size_t i = 0; i < m->workers.count; i++) staying += !m->workers.at[i]->leaving;
    return staying;
}

uint32_t kl_master_workers_needed(const kl_master *m) {
    return KL_MAX(m->config.policy.min_workers, m->config.policy.verify > 0 ? 2 : 0);
}

kl_path kl_master_name(const kl_master *m, const kl_member *member) {
    bool far = *member->host && strcmp(member->host, m->config.host) != 0;
    return kl_path_of("%s %u%s%s", member->host_worker ? "the server in worker" : kl_role_name(member->role),
                      member->pid, far ? " on " : "", far ? member->host : "");
}

void kl_master_on_standby(kl_master *m, const kl_hello *hello) {
    kl_standby standby = {.pid = hello->pid, .heard_us = m->io->now_us};
    snprintf(standby.host, sizeof standby.host, "%s", hello->host);
    for (size_t i = 0; i < m->standbys.count; i++) {
        if (m->standbys.at[i].pid != standby.pid || strcmp(m->standbys.at[i].host, standby.host) != 0)
            continue;
        m->standbys.at[i] = standby;
        return;
    }
    if (m->standbys.count < MOST_STANDBYS && kl_list_push(&m->standbys, standby)) m->report.due_us = 0;
}

void kl_master_evict(kl_master *m, kl_member *member, const char *why) {
    kl_conn *conn = member->conn;
    kl_master_lose(m, member, why);
    m->io->close(m->io, conn);
}

void kl_master_watch_members(kl_master *m) {
    uint64_t now_us = m->io->now_us;
    bool due = now_us - m->watched_us >= KL_HEARTBEAT_US;
    if (due) m->watched_us = now_us;
    for (size_t i = m->standbys.count; i--;)
        if (now_us - m->standbys.at[i].heard_us > STANDBY_US) kl_list_remove(&m->standbys, i);
    for (size_t i = m->workers.count + m->servers.count; due && i--;) {
        kl_member *member = i < m->workers.count ? m->workers.at[i] : m->servers.at[i - m->workers.count];
        if (now_us - member->heard_us > kl_master_timeout_us(m) && kl_obeys(m->io, KL_RULE_SILENCE)) {
            kl_master_evict(m, member, "has fallen silent");
        } else if (now_us - member->told_us >= kl_master_timeout_us(m) / HEARTBEATS_IN_TIMEOUT) {
            member->told_us = now_us;
            kl_master_name_if_hung(m, member);
            kl_send(m->io, member->conn, &(kl_message){.type = KL_HEARTBEAT}, NULL);
        }
    }
}

void kl_master_tell_holders(kl_master *m, const kl_message *message) {
    for (size_t i = 0; i < m->servers.count; i++) {
        kl_member *server = m->servers.at[i];
        if (server->position < 0) continue;
        if (message->type == KL_SAVE) server->saving = true;
        if (message->type == KL_INSTALL || message->type == KL_MEASURE) server->owes = true;
        kl_send(m->io, server->conn, message, NULL);
    }
}

bool kl_master_is_owed(const kl_master *m) {
    for (size_t i = 0; i < m->servers.count; i++)
        if (m->servers.at[i]->owes) return true;
    return false;
}
