/* go_flags.h: command lines as Go programs read them, from the tables of base/flags.h.
 *
 * `-x=v`, `-x v`, `--x=v` and `--x v` are equal, and the last repeat wins. Flags end at "--" or at the first
 * other argument. A KL_FLAG_TEXT may be empty. There are no switches. */
#ifndef KL_COMPAT_GO_FLAGS_H
#define KL_COMPAT_GO_FLAGS_H

#include "base/flags.h"

/* Works like kl_flags_parse. With `environment`, an absent flag is read from the variable of its name in
 * upper case, with '_' for '-', even if that is empty. If two flags share a field, the one on the command
 * line wins over the other's variable. */
kl_code kl_go_flags_parse(const kl_flag_group *group, bool environment, int argc, char **argv,
                          kl_arguments *out, kl_error *err);
/* Returns whether an argument gives the flag `name`. */
bool kl_go_flag_is(const char *argument, const char *name);

#endif
