/* train_list.h: the list of files that the trainers of Paddle's v1 API share out. */
#ifndef KL_COMPAT_POD_SCRIPTS_TRAIN_LIST_H
#define KL_COMPAT_POD_SCRIPTS_TRAIN_LIST_H

#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

/* Adds the lines that are not blank. Returns KL_EINVAL if there are fewer than trainers. */
kl_code kl_train_list_read(const char *path, uint32_t trainers, kl_strings *lines, kl_error *err);
/* Writes one trainer's share of the lines, which is contiguous. Shares differ in length by at most one. */
kl_code kl_train_list_write(const kl_strings *lines, uint32_t rank, uint32_t trainers, const char *path,
                            kl_error *err);

#endif
