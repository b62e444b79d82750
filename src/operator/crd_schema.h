/* crd_schema.h: the TrainingJob's schema, from the same file that the cluster is given. */
#ifndef KL_OPERATOR_CRD_SCHEMA_H
#define KL_OPERATOR_CRD_SCHEMA_H

#include <jansson.h>

#include "base/error.h"

/* Returns KL_EINVAL, and names the field, if one in `spec` is missing, unknown, of the wrong type or out of
 * range. */
kl_code kl_schema_check(const json_t *spec, kl_error *err);

#endif
