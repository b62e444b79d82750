/* broadcast.h: the chief publishes one file, and every other member fetches it, with its mode. */
#ifndef KL_LAUNCH_BROADCAST_H
#define KL_LAUNCH_BROADCAST_H

#include "launch/membership.h"

typedef struct kl_broadcast kl_broadcast;

/* The chief is worker 0, which from now on listens at `port` and watches for the file to be written. `path`
 * and `log` are borrowed. Members on several machines need $KILTER_SECRET_FILE. The caller owns *out, which
 * is NULL on failure. */
kl_code kl_broadcast_open(const char *path, const kl_membership *members, int port, int cancel_fd,
                          const kl_log *log, kl_broadcast **out, kl_error *err);
/* It accepts NULL. */
void kl_broadcast_close(kl_broadcast *broadcast);
/* The file passes only between members that have the same list of members, so none gets the file of an
 * earlier start. */
void kl_broadcast_set_members(kl_broadcast *broadcast, const kl_membership *members);

/* The next four are for the chief. */
/* Returns a descriptor that is readable when kl_broadcast_notice is due, or -1. */
int kl_broadcast_fd(const kl_broadcast *broadcast);
/* Publishes the file once it has been closed after writing, or renamed into place. */
kl_code kl_broadcast_notice(kl_broadcast *broadcast, kl_error *err);
/* Publishes the file as it is now. */
kl_code kl_broadcast_publish(kl_broadcast *broadcast, kl_error *err);
/* Returns KL_EAGAIN while some member lacks the file, and KL_ENOTFOUND if it has not been published. */
kl_code kl_broadcast_check_delivered(const kl_broadcast *broadcast, kl_error *err);

/* Every other member calls this to put the file in place, whole and checked. Returns KL_EAGAIN if it cannot
 * be had yet. */
kl_code kl_broadcast_fetch(kl_broadcast *broadcast, kl_error *err);

#endif
