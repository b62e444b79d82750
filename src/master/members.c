#include "master/members.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/rule_switches.h"

enum { MOST_STANDBYS = 16, STANDBY_SILENCE_US = 1000000, HEARTBEATS_IN_TIMEOUT = 6 };

kl_member *kl_members_add(kl_members *members, kl_conn *conn, const kl_hello *hello) {
    kl_member *member = malloc(sizeof *member);
    if (!member || !(hello->role == KL_WORKER ? kl_list_push(&members->workers, member)
                                              : kl_list_push(&members->servers, member))) {
        free(member);
        return NULL;
    }
    members->joined_us = members->io->now_us;
    *member = (kl_member){.conn = conn,
                          .role = (kl_role)hello->role,
                          .id = hello->id,
                          .launch = hello->launch,
                          .pid = hello->pid,
                          .heard_us = members->joined_us,
                          .joined_us = members->joined_us,
                          .leaving = hello->leaving,
                          .host_worker = hello->host_worker,
                          .position = -1};
    snprintf(member->host, sizeof member->host, "%s", hello->host);
    snprintf(member->address, sizeof member->address, "%s", hello->address);
    conn->tag = member;
    return member;
}

void kl_members_remove(kl_members *members, kl_member *member) {
    bool is_worker = member->role == KL_WORKER;
    kl_member **list = is_worker ? members->workers.at : members->servers.at;
    size_t *count = is_worker ? &members->workers.count : &members->servers.count, index = 0;
    while (list[index] != member) index++;
    kl_close_gap(list, (*count)--, index, sizeof(kl_member *));
    member->conn->tag = NULL;
}

void kl_member_free(kl_member *member) {
    kl_buf_free(&member->map);
    kl_buf_free(&member->chain);
    kl_buf_free(&member->held);
    kl_buf_free(&member->updater.digests);
    free(member);
}

void kl_members_free(kl_members *members) {
    for (size_t i = 0; i < kl_members_count(members); i++) kl_member_free(kl_members_at(members, i));
    free(members->workers.at);
    free(members->servers.at);
    free(members->standbys.at);
}

kl_member *kl_members_at(const kl_members *members, size_t index) {
    size_t workers = members->workers.count;
    return index < workers ? members->workers.at[index] : members->servers.at[index - workers];
}

kl_member *kl_members_find(const kl_members *members, uint64_t id) {
    for (size_t i = 0; i < kl_members_count(members); i++)
        if (kl_members_at(members, i)->id == id) return kl_members_at(members, i);
    return NULL;
}

uint32_t kl_members_count_workers(const kl_members *members) {
    uint32_t count = 0;
    for (size_t i = 0; i < members->workers.count; i++) count += !members->workers.at[i]->leaving;
    return count;
}

uint32_t kl_members_count_servers(const kl_members *members, bool hosted) {
    uint32_t count = 0;
    for (size_t i = 0; i < members->servers.count; i++)
        count += !members->servers.at[i]->leaving && !!members->servers.at[i]->host_worker == hosted;
    return count;
}

uint32_t kl_members_workers_needed(const kl_members *members) {
    return KL_MAX(members->config->policy.min_workers, members->config->policy.verify > 0 ? 2 : 0);
}

/* A pid alone is not enough, because in containers all processes have the same one. */
kl_path kl_members_name(const kl_members *members, const kl_member *member) {
    bool far = *member->host && strcmp(member->host, members->config->host) != 0;
    return kl_path_of("%s %u%s%s", member->host_worker ? "the server in worker" : kl_role_name(member->role),
                      member->pid, far ? " on " : "", far ? member->host : "");
}

void kl_members_tell_holders(kl_members *members, const kl_message *message) {
    for (size_t i = 0; i < members->servers.count; i++) {
        kl_member *server = members->servers.at[i];
        if (server->position < 0) continue;
        if (message->type == KL_SAVE) server->saving = true;
        if (message->type == KL_INSTALL || message->type == KL_MEASURE) server->owes = true;
        kl_send(members->io, server->conn, message, NULL);
    }
}

bool kl_members_owe_answers(const kl_members *members) {
    for (size_t i = 0; i < members->servers.count; i++)
        if (members->servers.at[i]->owes) return true;
    return false;
}

bool kl_members_note_standby(kl_members *members, const kl_hello *hello) {
    kl_standby standby = {.pid = hello->pid, .heard_us = members->io->now_us};
    snprintf(standby.host, sizeof standby.host, "%s", hello->host);
    for (size_t i = 0; i < members->standbys.count; i++) {
        kl_standby *known = &members->standbys.at[i];
        if (known->pid != standby.pid || strcmp(known->host, standby.host) != 0) continue;
        *known = standby;
        return false;
    }
    return members->standbys.count < MOST_STANDBYS && kl_list_push(&members->standbys, standby);
}

bool kl_members_tick(kl_members *members) {
    uint64_t now_us = members->io->now_us;
    for (size_t i = members->standbys.count; i--;)
        if (now_us - members->standbys.at[i].heard_us > STANDBY_SILENCE_US)
            kl_list_remove(&members->standbys, i);
    if (now_us - members->watched_us < KL_HEARTBEAT_US) return false;
    members->watched_us = now_us;
    return true;
}

bool kl_members_is_silent(const kl_members *members, const kl_member *member) {
    return members->io->now_us - member->heard_us > members->config->policy.timeout_ms * 1000 &&
           kl_obeys(members->io, KL_RULE_SILENCE);
}

bool kl_members_send_heartbeat(kl_members *members, kl_member *member) {
    uint64_t gap_us = members->config->policy.timeout_ms * 1000 / HEARTBEATS_IN_TIMEOUT;
    if (members->io->now_us - member->told_us < gap_us) return false;
    member->told_us = members->io->now_us;
    kl_send(members->io, member->conn, &(kl_message){.type = KL_HEARTBEAT}, NULL);
    return true;
}
