/* crd_schema.h: the TrainingJob's schema, from the same file that the cluster is given. */
#ifndef KL_OPERATOR_CRD_SCHEMA_H
#define KL_OPERATOR_CRD_SCHEMA_H

#include <jansson.h>

#include "base/error.h"

/* KL_EINVAL, naming the field, if `spec` has one that is missing, unknown, of another type or out of range.
 */
kl_code kl_schema_check(const json_t *spec, kl_error *err);

#endif
