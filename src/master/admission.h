/* admission.h: decides whether a worker or a server may join. The first worker's declaration becomes the
 * job's spec, and every later one must equal it. */
#ifndef KL_MASTER_ADMISSION_H
#define KL_MASTER_ADMISSION_H

#include "master/placement.h"

typedef struct {
    kl_context *ctx;
    kl_placer *placer;
    kl_master_task spec_task; /* It stores a new spec. No model may be installed until it has succeeded. */
} kl_admission;

/* Whether the process has obeyed another master whose term is at least as high as this one's. */
bool kl_admission_is_superseded(const kl_admission *admission, const kl_hello *hello);
/* Welcomes the process and returns it as a member. Returns NULL if it has been told why it is refused, or if
 * the job has failed. No member may have its id. */
kl_member *kl_admit(kl_admission *admission, kl_conn *conn, const kl_hello *hello);

#endif
