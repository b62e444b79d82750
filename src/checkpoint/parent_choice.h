/* parent_choice.h: turns what the user gave as --from into the "parent" section of a job's spec. */
#ifndef KL_CHECKPOINT_PARENT_CHOICE_H
#define KL_CHECKPOINT_PARENT_CHOICE_H

#include <jansson.h>
#include <stdbool.h>

#include "base/error.h"

/* A supervisor names the parent to its workers in this variable. */
#define KL_FROM_VARIABLE "KILTER_FROM"

/* `folder` is the child's. It may be NULL, and need not exist. If its job is declared already, that
 * declaration stands for a parent that has since been moved or deleted.
 *
 * With `thorough`, as in a command that starts a job, a new job's parent is read whole to find any damage,
 * and a parent that has been replaced is noticed. Nothing is written. The caller owns *out, which is NULL on
 * failure. */
kl_code kl_parent_choose(const char *given, const char *folder, bool thorough, json_t **out, kl_error *err);
/* Whether two paths lead to the same place, or both nowhere. */
bool kl_parent_paths_match(const char *a, const char *b);

#endif
