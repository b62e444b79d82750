/* role_commands.h: what master.c and pserver.c offer to `kilter submit`. */
#ifndef KL_CLI_ROLE_COMMANDS_H
#define KL_CLI_ROLE_COMMANDS_H

#include "base/error.h"
#include "base/util.h"

/* Each returns KL_EINVAL unless its command knows these flags, and accepts their values. */
kl_code kl_master_check_flags(const kl_strings *words, kl_error *err);
kl_code kl_pserver_check_flags(const kl_strings *words, kl_error *err);

#endif
