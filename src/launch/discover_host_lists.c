/* discover_host_lists.c: a job's members are the entries of host lists. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/system_info.h"
#include "launch/membership.h"
#include "net/address_probe.h"
#include "placement/hosts.h"

typedef struct {
    kl_finder finder; /* It comes first, so that a finder can be cast to this struct. */
    kl_membership members;
    int lock_fd;
} list_finder;

static kl_code add_list(kl_membership *members, kl_task_type task_type, const char *source, kl_error *err) {
    kl_hosts hosts;
    kl_code rc = kl_hosts_read(source, &hosts, err);
    for (size_t i = 0; !rc && i < hosts.list.count; i++) {
        kl_address member = hosts.list.at[i].address;
        for (uint32_t slot = 0; !rc && slot < hosts.list.at[i].slots; slot++, member.port += member.port != 0)
            if (!kl_list_push(&members->task_types[task_type], member)) rc = kl_fail_memory(err);
    }
    kl_hosts_free(&hosts);
    return rc ? kl_wrap(err, task_type == KL_TASK_TYPE_WORKERS ? "--hosts" : "--server-hosts") : KL_OK;
}

/* Claims an entry of the list by binding an abstract socket, which needs no folder and ends with the process.
 * Returns KL_ECONFLICT if another process has the entry. */
static kl_code take(list_finder *f, kl_task_type task_type, size_t rank, kl_error *err) {
    const kl_address *entry = &f->members.task_types[task_type].at[rank];
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "kilter-launch-%016" PRIx64 "-%d",
             kl_hash(entry->host, strlen(entry->host), 0), entry->port);
    if (bind(f->lock_fd, (struct sockaddr *)&name, sizeof name))
        return errno == EADDRINUSE
                   ? kl_fail(err, KL_ECONFLICT, 0,
                             "another launcher on this machine has rank %zu (%s, port %d); for a second job, "
                             "change --port",
                             rank, entry->host, entry->port)
                   : kl_fail(err, KL_EIO, errno, "lock rank %zu", rank);
    f->members.task_type = task_type;
    f->members.rank = (int)rank;
    return KL_OK;
}

static kl_code take_given(list_finder *f, kl_task_type task_type, int64_t rank, const kl_log *log,
                          kl_error *err) {
    size_t count = f->members.task_types[task_type].count;
    if ((uint64_t)rank >= count)
        return kl_fail(err, KL_EINVAL, 0, "--rank must be below %zu, the length of its list", count);
    const kl_address *entry = &f->members.task_types[task_type].at[rank];
    if (!kl_is_this_machine(entry))
        kl_logf(log, "rank %" PRId64 " is listed as %s, which is no address of this machine", rank,
                entry->host);
    return take(f, task_type, (size_t)rank, err);
}

static kl_code take_first_free(list_finder *f, kl_task_type wanted, kl_error *err) {
    kl_error_set(err, KL_EINVAL, 0, "this machine, %s, is not in the list: add it, or give --rank",
                 kl_this_host().text);
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        for (size_t i = 0; (wanted == KL_ANY_TASK_TYPE || wanted == task_type) &&
                           i < f->members.task_types[task_type].count;
             i++) {
            kl_code rc = kl_is_this_machine(&f->members.task_types[task_type].at[i])
                             ? take(f, task_type, i, err)
                             : KL_ECONFLICT;
            if (rc != KL_ECONFLICT) return rc;
        }
    return err->code;
}

static kl_code look(kl_finder *finder, kl_membership *out, kl_error *err) {
    const kl_membership *members = &((list_finder *)finder)->members;
    *out = (kl_membership){.task_type = members->task_type, .rank = members->rank};
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        for (size_t i = 0; i < members->task_types[task_type].count; i++)
            if (!kl_list_push(&out->task_types[task_type], members->task_types[task_type].at[i]))
                return kl_fail_memory(err);
    return KL_OK;
}

static void close_finder(kl_finder *finder) {
    list_finder *f = (list_finder *)finder;
    if (f->lock_fd >= 0) close(f->lock_fd);
    kl_membership_free(&f->members);
    free(f);
}

kl_code kl_find_in_lists(const char *const lists[2], kl_task_type task_type, int64_t rank, int port,
                         const kl_log *log, kl_finder **out, kl_error *err) {
    list_finder *f = calloc(1, sizeof *f);
    *out = NULL;
    if (!f) return kl_fail_memory(err);
    f->finder = (kl_finder){look, close_finder, {-1, -1, -1}};
    f->lock_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    kl_code rc = f->lock_fd < 0 ? kl_fail(err, KL_EIO, errno, "make a socket") : KL_OK;
    for (kl_task_type i = KL_TASK_TYPE_WORKERS; !rc && i <= KL_TASK_TYPE_SERVERS; i++)
        if (lists[i]) rc = add_list(&f->members, i, lists[i], err);
    if (!rc) rc = kl_membership_number_ports(&f->members, port, err);
    if (!rc)
        rc = rank < 0 ? take_first_free(f, task_type, err)
                      : take_given(f, task_type == KL_ANY_TASK_TYPE ? KL_TASK_TYPE_WORKERS : task_type, rank,
                                   log, err);
    if (rc)
        close_finder(&f->finder);
    else
        *out = &f->finder;
    return rc;
}
