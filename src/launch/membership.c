#include "launch/membership.h"

#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/hash.h"

void kl_membership_free(kl_membership *membership) {
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        free(membership->task_types[task_type].at);
    *membership = (kl_membership){0};
}

uint64_t kl_membership_digest(const kl_membership *membership) {
    uint64_t digest = membership->generation;
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++) {
        digest = kl_derive(digest, membership->task_types[task_type].count);
        for (size_t i = 0; i < membership->task_types[task_type].count; i++) {
            const kl_address *member = &membership->task_types[task_type].at[i];
            digest = kl_hash(member->host, strlen(member->host), kl_derive(digest, (uint64_t)member->port));
        }
    }
    return digest;
}

static int next_port(const kl_membership *membership, const char *host, int first) {
    int port = first;
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        for (size_t i = 0; i < membership->task_types[task_type].count; i++) {
            const kl_address *other = &membership->task_types[task_type].at[i];
            if (other->port >= port && !strcmp(other->host, host)) port = other->port + 1;
        }
    return port;
}

kl_code kl_membership_number_ports(kl_membership *membership, int first, kl_error *err) {
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        for (size_t i = 0; i < membership->task_types[task_type].count; i++) {
            kl_address *member = &membership->task_types[task_type].at[i];
            if (!member->port && *member->host) member->port = next_port(membership, member->host, first);
            if (member->port > UINT16_MAX)
                return kl_fail(err, KL_EINVAL, 0, "the members on %s need ports above 65535: lower --port",
                               member->host);
        }
    return KL_OK;
}

void kl_membership_export(const kl_membership *membership, kl_task_type task_type, int port, const char *name,
                          kl_command_line *program) {
    kl_buf list = {0};
    kl_buf_printf(&list, "%s=", name);
    for (size_t i = 0; i < membership->task_types[task_type].count; i++) {
        kl_address member = membership->task_types[task_type].at[i];
        if (port > 0) member.port = port;
        kl_buf_printf(&list, "%s%s", i ? "," : "",
                      port == KL_NO_PORT ? member.host : kl_address_format(&member).text);
    }
    program->failed |= list.failed;
    if (!list.failed)
        (*name == '-' ? kl_command_line_add : kl_command_line_change)(program, "%s", (char *)list.data);
    kl_buf_free(&list);
}
