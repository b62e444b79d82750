/* leader_watch.h: the two background threads of a worker or server, which keep running however long it
 * computes. One watches the store to learn who the master is. The other sends that master heartbeats and,
 * while there is no master, checks whether the job has ended. */
#ifndef KL_STORE_LEADER_WATCH_H
#define KL_STORE_LEADER_WATCH_H

#include "base/fs.h"
#include "net/loop.h"
#include "proto/master_link.h"

typedef struct kl_leader_watch kl_leader_watch;

typedef struct {
    kl_leader leader;   /* Its id is 0 until a leader has been seen. */
    kl_access access;   /* These are the credentials for that leader's job. */
    kl_storage storage; /* This is the job's folder. Its URL is empty until that is known. */
    bool done;          /* The job has written its model. */
    kl_error err;       /* Unless its code is KL_OK, this says why the job cannot be joined. */
} kl_leader_state;

/* `url` is as in kl_store_open; if there is one, `folder` may be NULL. `loop`, unless NULL, is woken at each
 * change and must outlive the watch. The caller owns *out, which is NULL on failure. */
kl_code kl_leader_watch_open(const char *url, const char *folder, uint64_t member_id, kl_loop *loop,
                             const kl_log *log, kl_leader_watch **out, kl_error *err);
void kl_leader_watch_close(kl_leader_watch *watch); /* accepts NULL */
/* If the state has changed since the last call, this copies it to *state, gives the loop the job's
 * credentials, and returns true. Otherwise it is cheap. Only the loop's thread may call. */
bool kl_leader_watch_poll(kl_leader_watch *watch, kl_leader_state *state);

/* Waits, however long, until a master has told the store where its job's folder is. */
kl_code kl_leader_watch_find_folder(const char *url, const kl_log *log, kl_path *folder, kl_error *err);

#endif
