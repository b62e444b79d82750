/* membership.h: who takes part in a launched job, and the ways to find that out. */
#ifndef KL_LAUNCH_MEMBERSHIP_H
#define KL_LAUNCH_MEMBERSHIP_H

#include "launch/command_line.h"
#include "net/address.h"

typedef enum { KL_TASK_TYPE_WORKERS, KL_TASK_TYPE_SERVERS, KL_TASK_TYPE_MASTER, KL_TASK_TYPES } kl_task_type;

#define KL_ANY_TASK_TYPE KL_TASK_TYPES

/* A zeroed one is empty. */
typedef struct {
    /* The members of each task type, by rank. A port is 0 unless it was given, and a host is "" if it cannot
     * be known. */
    KL_LIST(kl_address) task_types[KL_TASK_TYPES];
    kl_task_type task_type; /* This process's task type, unless `rank` is negative. */
    int rank;
    uint32_t generation; /* It grows when a member is replaced, if ranks are recorded. */
    char owner_uid[48];  /* The uid of this pod's controller, such as its Job, or "". */
    bool in_pods;        /* Members are pods, so even those with one address have devices of their own. */
    bool spare;          /* Every rank belongs to another pod, and `task_types` is not filled in. */
    bool done;           /* This is a spare, and the holders of the ranks have succeeded. */
} kl_membership;

void kl_membership_free(kl_membership *membership);
/* The digest is the same for all members that agree on the membership. */
uint64_t kl_membership_digest(const kl_membership *membership);
/* Gives `first` to each member that has no port; those that share a host count up from it. */
kl_code kl_membership_number_ports(kl_membership *membership, int first, kl_error *err);

enum { KL_NO_PORT = -1, KL_OWN_PORT = 0 };

/* Gives the program "NAME=a:PORT,b:PORT": as an argument if `name` begins with a dash, else as a variable. */
void kl_membership_export(const kl_membership *membership, kl_task_type task_type, int port, const char *name,
                          kl_command_line *program);

typedef struct kl_finder kl_finder;

struct kl_finder {
    /* Fills an empty membership, without waiting for anyone. The caller frees it, also after a failure.
     *   KL_EAGAIN, KL_EUNAVAILABLE  not now; the text says what is missing
     *   KL_EFAILED                  too many pods have failed
     *   KL_ECONFLICT                this process has no place in the job, or has lost it */
    kl_code (*look)(kl_finder *, kl_membership *out, kl_error *);
    void (*close)(kl_finder *);
    /* Each is -1, or becomes readable on a change. The caller must look once a second in any case. */
    int fds[KL_TASK_TYPES];
};

#define KL_NO_LIMIT UINT32_MAX

/* In the following, the caller closes *out, which is NULL on failure. Arguments are borrowed until then. */

typedef struct {
    struct {
        const char *selector; /* It is NULL if the job has no such task type. */
        enum {
            KL_RANKED,   /* There are `count` pods, with stable ranks. */
            KL_COUNTED,  /* The `count` oldest pods are taken, in no meaningful order. */
            KL_SNAPSHOT, /* The pods that run when the other task types are first complete are taken. */
        } kind;
        uint32_t count;
    } task_types[KL_TASK_TYPES];
    bool is_member;
    kl_task_type task_type; /* The task type in which to look for this pod. */
    uint32_t max_failed;    /* How many workers may fail before the job has formed. */
} kl_pod_search;

kl_code kl_find_in_pods(const kl_pod_search *search, int cancel_fd, const kl_log *log, kl_finder **out,
                        kl_error *err);

/* Takes the first free entry that is this machine's, or the entry `rank` unless that is negative. `lists` are
 * the workers' and the servers', as for kl_hosts_read, or NULL. */
kl_code kl_find_in_lists(const char *const lists[2], kl_task_type task_type, int64_t rank, int port,
                         const kl_log *log, kl_finder **out, kl_error *err);

bool kl_is_under_adaptdl(void);
kl_code kl_find_by_adaptdl(int cancel_fd, kl_finder **out, kl_error *err);

#endif
