/* paddle_flags.h: what the master and the pserver share in Paddle's mode. */
#ifndef KL_CLI_PADDLE_FLAGS_H
#define KL_CLI_PADDLE_FLAGS_H

#include <signal.h>

#include "cli/common.h"
#include "cli/role_flags.h"
#include "net/address.h"

/* `legacy` means that the binary was called as `master` or `pserver`, so Paddle's defaults and variables
 * apply. */
int kl_command_paddle_master(int argc, char **argv, bool legacy);
int kl_command_paddle_pserver(int argc, char **argv, bool legacy);

/* Returns whether any argument is one of the flags in `names`, which ends with NULL. */
bool kl_paddle_is_meant(const char *const *names, int argc, char **argv);

typedef struct {
    /* These are flags. Set `port` to its default before parsing; if it stays NULL, any free port on loopback
     * is used. */
    const char *port, *listen, *advertise;
    int log_level;

    /* Parsing sets these. It also rewrites `listen` into the form that kl_loop_listen takes. */
    kl_log info, warning; /* Each is silent if -log-level is above it. */
    kl_address_text listen_text;
} kl_paddle_common;

/* These are the table rows for the flags above. `at` is the offset of a kl_paddle_common. */
/* clang-format off */
#define KL_PADDLE_COMMON_FLAGS(at) \
    {"port", KL_FLAG_TEXT, (at) + offsetof(kl_paddle_common, port), "[HOST:]PORT", \
     "where to listen: on all interfaces unless a host is given", 0, 0}, \
    {"listen", KL_FLAG_TEXT, (at) + offsetof(kl_paddle_common, listen), "HOST[:PORT]", "the same, for the host", 0, 0}, \
    {"advertise", KL_FLAG_TEXT, (at) + offsetof(kl_paddle_common, advertise), "HOST[:PORT]", \
     "where others reach this process (default: the host listened on, or the first IPv4 address that is not loopback)", 0, 0}, \
    KL_TLS_FLAG, \
    KL_TRANSPORT_FLAG, \
    {"log-level", KL_FLAG_CHOICE, (at) + offsetof(kl_paddle_common, log_level), \
     "info|debug|warn|warning|error|crit|fatal|panic", "the least that is logged (default info)", 0, 0}
/* clang-format on */

/* Works like kl_cli_parse_flags, in Go's syntax: -h and mistakes print the usage, and give status 2. `common`
 * must lie in the group's target. */
bool kl_paddle_parse(const kl_help *help, const kl_flag_group *group, kl_paddle_common *common, bool legacy,
                     int argc, char **argv, int *status);

#endif
