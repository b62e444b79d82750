/* hosts.h: the machines that a job may use, as a plain list or as an AutoDist resource file. */
#ifndef KL_PLACEMENT_HOSTS_H
#define KL_PLACEMENT_HOSTS_H

#include <jansson.h>

#include "base/codec.h"
#include "base/util.h"
#include "net/address.h"

enum { KL_MAX_HOSTS = 4096 }; /* This also limits the sum of their slots. */

/* A field that the list does not give is NULL or 0. */
typedef struct {
    const char *user, *key_file;
    uint32_t port;
    const char *prelude;       /* This shell command, from python_venv, is run first. */
    const json_t *environment; /* This object of strings comes from shared_envs. */
} kl_ssh;

typedef struct {
    kl_address address;  /* Its port is 0 unless the list gives one. */
    uint32_t slots;      /* This many processes run there: 1, unless the list says slots=N. */
    uint32_t gpus, cpus; /* These count the devices that the file lists. */
    const json_t *gpu_indices;
    double gigabits; /* This is its bandwidth in Gbit/s, or 0 if the list does not say. */
    kl_ssh ssh;
} kl_host;

/* Zeroed is empty. The chief comes first, and the others in their order. A plain list may repeat a host. */
typedef struct {
    KL_LIST(kl_host) list;
    json_t *texts; /* This owns what the hosts point to. */
} kl_hosts;

/* `source` is a file, a pipe, or the list itself, such as "a,b:2222". A plain list has # comments and entries
 * of the form `[USER@]HOST[:PORT] [slots=N]`, separated by commas, blanks or lines. Mistakes are KL_EINVAL,
 * and name the line or the node. The caller frees *out, even after a failure. */
kl_code kl_hosts_read(const char *source, kl_hosts *out, kl_error *err);
/* Works like kl_hosts_read, on a file's content. */
kl_code kl_hosts_parse(kl_span text, const char *name, kl_hosts *out, kl_error *err);
void kl_hosts_free(kl_hosts *hosts);

/* This gives the host of each worker and server as an index in the list. Zeroed is empty. */
typedef struct {
    KL_LIST(size_t) workers, servers;
} kl_host_assignment;

/* Assigns the processes to the hosts round-robin. With `workers` 0 there is one for each GPU, or else for
 * each slot. With `servers` 0 there is one for each host, up to KL_MAX_SERVERS. Returns false if out of
 * memory. The caller frees *out either way. */
bool kl_hosts_assign(const kl_hosts *hosts, uint32_t workers, uint32_t servers, kl_host_assignment *out);
void kl_host_assignment_free(kl_host_assignment *assignment);

#endif
