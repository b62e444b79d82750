/* process_set.h: the processes of a job, kept at the numbers that its status asks for. */
#ifndef KL_SUPERVISOR_PROCESS_SET_H
#define KL_SUPERVISOR_PROCESS_SET_H

#include "base/fs.h"
#include "supervisor/host_pool.h"

/* A place for one process after another, with one label and one log. */
typedef struct {
    kl_child child;
    kl_role role;
    kl_agent_connection *host; /* NULL: it is, or was, our own child */
    uint32_t pid;              /* on its host; 0 until that has said */
    int stop_signal;           /* as its host last said */
    bool has_exited;           /* on its host, with exit_status, and the supervisor has yet to act on that */
    int exit_status;

    bool released;       /* it exited by itself, content */
    bool parting;        /* it is on its way out, and no longer counts */
    bool abandoned;      /* It is not to be replaced, since others before it came to the same end. */
    bool joined;         /* A status has listed it. */
    bool named_absent;   /* The log has said that it has not joined. */
    bool is_last_worker; /* It was started after the job was done, to run the rest of the script. */
    bool overdue;        /* It is killed unless it has finished, since the job was done long ago. */
    uint64_t started_ms;
    uint64_t oom_kills;  /* This machine's count of them when it was started. */
    bool told;           /* a master: to stop */
    uint64_t drained_ms; /* when we asked it to leave, or 0 */
    uint64_t frozen_ms;  /* when it was first seen frozen, or 0 */
} kl_process;

typedef struct {
    const kl_supervision *plan;
    kl_watchdog watchdog;
    kl_host_pool host_pool;
    bool job_is_done;         /* The supervisor sets it. */
    bool workers_know_launch; /* A status has shown that $KILTER_LAUNCH reaches the workers. */
    kl_error refusal;         /* why a host could not start a process */
    KL_LIST(kl_process *) processes;
    uint32_t wanted[3], unfilled[3]; /* by role; the second are the places that nobody has had yet */
    uint32_t restarts[3];
    uint64_t inspected_ms;
    bool lacks_stand_ins[3]; /* By role: the log has said that no more are started. */
} kl_process_set;

/* For a zeroed process set, which must not move. It starts no process. The caller frees it, also after a
 * failure. */
kl_code kl_process_set_open(kl_process_set *process_set, const kl_supervision *plan, kl_error *err);
void kl_process_set_free(kl_process_set *process_set);
kl_process *kl_process_set_find(const kl_process_set *process_set,
                                int64_t pid); /* among our own children, or NULL */
/* Wherever it runs. */
void kl_process_signal(const kl_process *proc, int number, bool with_its_group);
/* As kl_child_signal_unless_finished. From another host, `finished` is set a moment later. */
void kl_process_signal_unless_finished(const kl_process_set *process_set, kl_process *proc, int number);
int kl_process_stop_signal(const kl_process *proc); /* 0 unless it is frozen */
/* Whether the kernel has killed some process of this machine for memory while this one ran here. */
bool kl_process_saw_oom_kill(const kl_process *proc);
kl_path kl_process_name(const kl_process *proc);  /* as in its output's label, with its place */
kl_path kl_process_place(const kl_process *proc); /* " on HOST", or "" */
size_t kl_process_set_count_alive(const kl_process_set *process_set, kl_role role);
size_t kl_process_set_count_released(const kl_process_set *process_set, kl_role role);

void kl_process_set_want(kl_process_set *process_set, kl_role role, uint32_t count);
kl_code kl_process_set_start(kl_process_set *process_set, kl_role role,
                             kl_error *err); /* one more, unless no host is up */
/* Starts what is missing. A process that is leaving counts as missing, and so do frozen ones, up to a limit.
 */
kl_code kl_process_set_fill(kl_process_set *process_set, kl_error *err);
/* Takes the job's size from a status, notes who is frozen or leaving, and drains those that are too many or
 * on the wrong host. */
void kl_process_set_follow(kl_process_set *process_set, const json_t *status, uint64_t now_ms);

#endif
