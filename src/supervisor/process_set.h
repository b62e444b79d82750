/* process_set.h: the processes of a job, kept at the numbers that its status asks for. */
#ifndef KL_SUPERVISOR_PROCESS_SET_H
#define KL_SUPERVISOR_PROCESS_SET_H

#include "base/fs.h"
#include "supervisor/host_pool.h"

/* One of the job's processes. Its replacement reuses the struct, and so has the same label and log file. */
typedef struct {
    kl_child child;
    kl_role role;
    kl_agent_connection *host; /* It is NULL if the process is, or was, our own child. */
    uint32_t pid;              /* The pid on its host, or 0 until the host has reported it. */
    int stop_signal;           /* The stop signal that its host last reported. */
    /* Its host has reported `exit_status`, and the supervisor has yet to act on that. */
    bool has_exited;
    int exit_status;

    bool released;       /* It exited by itself with status 0, and is not replaced. */
    bool leaving;        /* It is leaving, and no longer counts towards the job's size. */
    bool abandoned;      /* It is not to be replaced, since others before it came to the same end. */
    bool joined;         /* A status has listed it. */
    bool named_absent;   /* The log has said that it has not joined. */
    bool is_last_worker; /* It was started after the job was done, to run the rest of the script. */
    bool overdue;        /* It is killed unless it has finished, since the job was done long ago. */
    uint64_t started_ms;
    uint64_t oom_kills;  /* This machine's count of OOM kills when it was started. */
    bool told_to_stop;   /* It is a master, and has been told to stop. */
    uint64_t drained_ms; /* When we asked it to leave, or 0. */
    uint64_t frozen_ms;  /* When it was first seen frozen, or 0. */
} kl_job_process;

typedef struct {
    const kl_supervision *plan;
    kl_watchdog watchdog;
    kl_host_pool host_pool;
    bool job_is_done;         /* The supervisor sets it. */
    bool workers_know_launch; /* A status has shown that $KILTER_LAUNCH reaches the workers. */
    kl_error refusal;         /* Why a host could not start a process. */
    KL_LIST(kl_job_process *) processes;
    /* Both are by role. `unfilled` counts the processes still to be started that replace no other. */
    uint32_t wanted[3], unfilled[3];
    uint32_t restarts[3];
    uint64_t inspected_ms;
    bool lacks_stand_ins[3]; /* The log has said that no more of this role are started. */
} kl_process_set;

/* The set must be zeroed, and must not move afterwards. This starts no process. The caller frees the set,
 * also after a failure. */
kl_code kl_process_set_open(kl_process_set *set, const kl_supervision *plan, kl_error *err);
void kl_process_set_free(kl_process_set *set);
/* Returns the process that is our own child with this pid, or NULL. */
kl_job_process *kl_process_set_find(const kl_process_set *set, int64_t pid);
/* Sends the signal, on whichever host the process runs. */
void kl_job_process_signal(const kl_job_process *proc, int number, bool with_its_group);
/* This is kl_child_signal_unless_finished for any host. For another host, `finished` is set a moment later.
 */
void kl_job_process_signal_unless_finished(const kl_process_set *set, kl_job_process *proc, int number);
/* Returns the signal that holds it stopped, or 0. */
int kl_job_process_stop_signal(const kl_job_process *proc);
/* Returns whether the kernel has killed some process of this machine for memory while this one ran here. */
bool kl_job_process_saw_oom_kill(const kl_job_process *proc);
/* Returns the label of its output, or else its role, followed by its host if that is another. */
kl_path kl_job_process_name(const kl_job_process *proc);
/* Returns " on HOST", or "" for our own child. */
kl_path kl_job_process_place(const kl_job_process *proc);
size_t kl_process_set_count_alive(const kl_process_set *set, kl_role role);
size_t kl_process_set_count_released(const kl_process_set *set, kl_role role);

/* Starts one more process of the role. It does nothing if that needs a host and none is up. */
kl_code kl_process_set_start(kl_process_set *set, kl_role role, kl_error *err);
/* Starts what is missing. A process that is leaving counts as missing, and so do frozen ones, up to a limit.
 */
kl_code kl_process_set_fill(kl_process_set *set, kl_error *err);
/* Takes the job's size from a status, which may be NULL, notes which processes are frozen or leaving, and
 * drains those that are surplus or on the wrong host. */
void kl_process_set_follow(kl_process_set *set, const json_t *status, uint64_t now_ms);

#endif
