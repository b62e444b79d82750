/* template_merge.h: lays the user's pod template for a role over the one that Kilter made. No I/O. */
#ifndef KL_OPERATOR_TEMPLATE_MERGE_H
#define KL_OPERATOR_TEMPLATE_MERGE_H

#include "base/error.h"
#include "kube/object_fields.h"

/* Returns KL_EINVAL if the template sets what Kilter must decide. `path` names it in the message, and
 * `container` is the name of Kilter's container. The template may be NULL. */
kl_code kl_template_check(const json_t *template, const char *path, const char *container, kl_error *err);

/* Maps are merged, and so are the lists whose items have an identity, such as containers and variables.
 * Tolerations are added, and any other value is replaced. A container with no name means the first. */
void kl_template_merge(json_t *made, const json_t *given);

#endif
