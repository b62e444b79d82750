/* role_flags.h: flags that mean the same to a whole job on one machine and to its single roles. Each takes
 * the offset of its field. */
#ifndef KL_CLI_ROLE_FLAGS_H
#define KL_CLI_ROLE_FLAGS_H

#include <signal.h>

#include "base/flags.h"
#include "base/system_info.h"
#include "master/master.h"

enum { KL_MAX_WORKERS = 1024 };

/* clang-format off */
#define KL_STORE_FLAG(at) {"store", KL_FLAG_TEXT, at, "URL", \
    "where the processes find each other: etcd[s]://HOST:PORT[,HOST:PORT...][/NAME] or k8s://[NAMESPACE/]NAME (default: the job's bucket, or a file in its folder, for one machine)", 0, 0}
#define KL_SERVERS_FLAG(at) {"servers", KL_FLAG_U32, at, "N", "parameter servers that hold the model (default: as many as --replicas; none for all-reduce)", 1, KL_MAX_SERVERS}
#define KL_REPLICAS_FLAG(at) {"replicas", KL_FLAG_U32, at, "N", \
    "copies of each partition (default 1); with 2 or more, a lost server replays nothing", 1, 8}
#define KL_STRATEGY_FLAG(at) {"strategy", KL_FLAG_TEXT, at, "NAME|FILE", \
    "where the model lives: auto (default), ps, ps-balanced, partitioned-ps, uneven-partitioned-ps, allreduce, partitioned-allreduce, parallax, or an edited plan", 0, 0}
#define KL_MIN_WORKERS_FLAG(at) {"min-workers", KL_FLAG_U32, at, "N", "pause while there are fewer workers than this", 1, KL_MAX_WORKERS}
#define KL_VERIFY_FLAG(at) {"verify", KL_FLAG_REAL, at, "FRACTION", \
    "compute this share of the slots on two workers, and evict one that a third finds wrong", 0, 1}
#define KL_SERVER_MEMORY_FLAG(at) {"server-memory", KL_FLAG_SIZE, at, "SIZE", \
    "the most that one server's parameters may take, such as 8G (default: its share of 70% of the free memory)", 1, 0}
#define KL_CHECKPOINT_FLAG(at) {"checkpoint-interval", KL_FLAG_DURATION, at, "30s", \
    "time between checkpoints (default: as often as costs 2% of the time, at least every 30s)", 1, 1e12}
#define KL_TIMEOUT_FLAG(at) {"timeout", KL_FLAG_DURATION, at, "3s", "silence after which a process counts as lost (default 3s)", 500, 3600000}
#define KL_LISTEN_FLAG(at) {"listen", KL_FLAG_TEXT, at, "HOST[:PORT]", \
    "where to listen (default: loopback, any free port)", 0, 0}
#define KL_ADVERTISE_FLAG(at) {"advertise", KL_FLAG_TEXT, at, "HOST[:PORT]", \
    "where others reach this process (default: --listen, or for 0.0.0.0 and :: this machine's first address that is not loopback)", 0, 0}
#define KL_TLS_FLAG {"tls", KL_FLAG_VARIABLE, SIZE_MAX, "auto|on|off", \
    "whether connections are encrypted (default: $KILTER_TLS, else auto, which encrypts all but loopback)", 0, 0}
#define KL_TRANSPORT_FLAG {"transport", KL_FLAG_VARIABLE, SIZE_MAX, "auto|tcp", \
    "how processes on one host talk (default: $KILTER_TRANSPORT, else auto, which is shared memory)", 0, 0}
#define KL_HTTP_FLAG(at, what) {"http", KL_FLAG_TEXT, at, "HOST[:PORT]", "where to serve " what, 0, 0}
#define KL_MEMBER_OUT_FLAG(at) {"out", KL_FLAG_TEXT, at, "DIR", "the job's folder, as mounted here (default: the master's path)", 0, 0}
/* clang-format on */

/* A supervisor tells its masters `usual_servers` by this variable, since --servers would pin the number. */
#define KL_USUAL_SERVERS_VARIABLE "KILTER_USUAL_SERVERS"

/* Fills in the defaults that depend on other flags, and refuses what cannot work. The caller frees its
 * strategy. */
kl_code kl_policy_settle(kl_policy *policy, const char *strategy, kl_error *err);

/* Parses words that may only be flags of this group. */
kl_code kl_role_parse_flags(const kl_flag_group *group, const kl_strings *words, kl_error *err);
/* Returns the exit status of a master or a server that has ended without an error. In a pod it first waits to
 * be stopped (see KL_LINGER_VARIABLE). */
int kl_role_exit_status(const volatile sig_atomic_t *stop);

#endif
