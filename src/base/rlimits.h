/* rlimits.h: the limits that `ulimit` sets on this process, and what to tell a user who has run into one. */
#ifndef KL_BASE_RLIMITS_H
#define KL_BASE_RLIMITS_H

#include <stdbool.h>
#include <stddef.h>

/* Returns whether a resource of getrlimit(2), such as RLIMIT_AS, has a limit. */
bool kl_rlimit_is_set(int resource);

/* Raises the soft limit to `wanted`, or as far as it may go, and returns the lesser of it and `wanted`. */
size_t kl_rlimit_raise(int resource, size_t wanted);
/* Whether that much more memory can be mapped now. It is for code that cannot report a failed allocation. */
bool kl_rlimit_has_room(size_t size_bytes);

typedef struct {
    char text[128];
} kl_remedy;

/* The end of a message about ENOMEM or EMFILE, such as ": raise `ulimit -n`, which is 64". It is empty for
 * any other errno, and if no limit is set. It allocates nothing. */
kl_remedy kl_rlimit_remedy(int os_errno);

/* The same for the EAGAIN of a process or thread that could not be made. */
kl_remedy kl_rlimit_process_remedy(void);

#endif
