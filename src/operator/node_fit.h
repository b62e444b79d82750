/* node_fit.h: as much of the scheduler's reasoning as sharing a cluster needs. No I/O. */
#ifndef KL_OPERATOR_NODE_FIT_H
#define KL_OPERATOR_NODE_FIT_H

#include "autoscale/allocator.h"
#include "kube/object_fields.h"

/* Every resource whose name ends in /gpu counts as GPUs. */
kl_resources kl_node_capacity(const json_t *node);
kl_resources kl_pod_request(const json_t *pod_spec);

/* Judges by the node's readiness, cordon and taints, and by the pod's node selector and required node
 * affinity. */
bool kl_node_admits(const json_t *node, const json_t *pod_spec);

#endif
