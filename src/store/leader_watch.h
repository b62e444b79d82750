/* leader_watch.h: a member's two background threads, which neither computing nor an optimizer can hold up.
 * One watches the store for the master. The other sends that master heartbeats, and while there is none looks
 * for the job's end. */
#ifndef KL_STORE_LEADER_WATCH_H
#define KL_STORE_LEADER_WATCH_H

#include "base/fs.h"
#include "net/loop.h"
#include "proto/master_link.h"

typedef struct kl_leader_watch kl_leader_watch;

typedef struct {
    kl_leader leader;   /* its id is 0 until there has been one */
    kl_access access;   /* to that leader's job */
    kl_storage storage; /* This is the job's folder. Its URL is empty until that is known. */
    bool done;          /* the job's model is there */
    kl_error err;       /* unless its code is KL_OK, the job cannot be joined */
} kl_leader_state;

/* `url` as in kl_store_open; with one, `folder` may be NULL. `loop`, if not NULL, is woken for news and must
 * outlive the presence. The caller owns *out. */
kl_code kl_leader_watch_open(const char *url, const char *folder, uint64_t member_id, kl_loop *loop,
                             const kl_log *log, kl_leader_watch **out, kl_error *err);
void kl_leader_watch_close(kl_leader_watch *leader_watch); /* accepts NULL */
/* True, with *news replaced, if something has changed since the last call; the loop then has the
 * job's access. Cheap otherwise. */
bool kl_leader_watch_poll(kl_leader_watch *leader_watch, kl_leader_state *news);

/* Waits, however long, until a master has told the store where its job's folder is. */
kl_code kl_leader_watch_find_folder(const char *url, const kl_log *log, kl_path *folder, kl_error *err);

#endif
