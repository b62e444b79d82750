/* hosts.h: the machines that a job may use, as a plain list or as an AutoDist resource file. */
#ifndef KL_PLACEMENT_HOSTS_H
#define KL_PLACEMENT_HOSTS_H

#include <jansson.h>

#include "base/codec.h"
#include "base/util.h"
#include "net/address.h"

enum { KL_MAX_HOSTS = 4096 }; /* with their slots */

/* What the list does not say is NULL or 0. */
typedef struct {
    const char *user, *key_file;
    uint32_t port;
    const char *prelude;       /* a shell command to run first: python_venv */
    const json_t *environment; /* shared_envs: an object of texts */
} kl_ssh;

typedef struct {
    kl_address address;  /* its port is 0 unless the list gives one */
    uint32_t slots;      /* processes to run there: 1 unless the list says slots=N */
    uint32_t gpus, cpus; /* how many it lists */
    const json_t *gpu_indices;
    double gigabits; /* of its network, a second; 0 if the list does not say */
    kl_ssh ssh;
} kl_host;

/* Zeroed is empty. The chief comes first, and the others in their order. A plain list may repeat a host. */
typedef struct {
    KL_LIST(kl_host) list;
    json_t *texts; /* owns what the hosts point to */
} kl_hosts;

/* `source` is a file or a pipe; or the list itself, such as "a,b:2222". A plain list has entries
 * `[USER@]HOST[:PORT] [slots=N]`, apart by commas, blanks or lines, and # comments. Mistakes are KL_EINVAL,
 * and name the line or the node. The caller frees *out, also after a failure. */
kl_code kl_hosts_read(const char *source, kl_hosts *out, kl_error *err);
/* The same for a file's content. */
kl_code kl_hosts_parse(kl_span text, const char *name, kl_hosts *out, kl_error *err);
void kl_hosts_free(kl_hosts *hosts);

/* The host of each of a job's workers and servers, as its index in the list. Zeroed is empty. */
typedef struct {
    KL_LIST(size_t) workers, servers;
} kl_host_assignment;

/* Deals them to the hosts in turn. 0 workers: one for each GPU, or else slot. 0 servers: one for each host,
 * as far as a job can have them. False if out of memory. The caller frees *out either way. */
bool kl_hosts_assign(const kl_hosts *hosts, uint32_t workers, uint32_t servers, kl_host_assignment *out);
void kl_host_assignment_free(kl_host_assignment *host_assignment);

#endif
