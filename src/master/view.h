/* view.h: a read-only look at a whole master, for its status and for tests. It holds until the next event. */
#ifndef KL_MASTER_VIEW_H
#define KL_MASTER_VIEW_H

#include "master/adaptive_batch.h"
#include "master/autoscaler.h"
#include "master/checkpointer.h"
#include "master/early_stopping.h"
#include "master/epoch_records.h"
#include "master/phase.h"
#include "master/rebalance.h"
#include "master/recovery.h"
#include "master/updaters.h"
#include "master/verify.h"

typedef struct kl_master_view {
    kl_phase phase;
    const kl_master_end *end;
    const kl_process_facts *process;
    const kl_context *ctx;
    const kl_placer *placer;
    const kl_recovery *recovery;
    const kl_rebalancer *rebalancer;
    const kl_scheduler *scheduler;
    const kl_verifier *verifier;
    const kl_checkpointer *checkpointer;
    const kl_epoch_records *epochs;
    const kl_adaptive_batch *batch;
    const kl_autoscaler *autoscaler;
    const kl_early_stopping *early_stopping;
    const kl_updaters *updaters;
} kl_master_view;

#endif
