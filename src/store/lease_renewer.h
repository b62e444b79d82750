/* lease_renewer.h: a lease in the store, and the thread that keeps renewing it. The master's election and the
 * locks of Paddle's mode both hold their keys through one. */
#ifndef KL_STORE_LEASE_RENEWER_H
#define KL_STORE_LEASE_RENEWER_H

#include "base/thread.h"
#include "store/store.h"

/* The owner fills in the first group of fields and zeroes the rest. */
typedef struct {
    kl_store *store; /* The renewer owns this client. Once the thread runs, no other may call it. */
    uint32_t period_ms, retry_ms; /* The thread pauses this long after a success, and after a failure. */
    kl_log log;
    const char *outage_note; /* This is logged, with the cause, when renewals begin to fail. */
    /* The thread calls this after each renewal, with the time at which that began, or with 0 if the lease had
     * ended. It checks the owner's keys, and then writes them again under a new lease or sets `lost` if need
     * be. KL_ECONFLICT means that another writer came between, and is not logged. */
    kl_code (*check_keys)(void *context, uint64_t renewed_ms, kl_error *err);
    void *context;

    uint64_t lease;   /* The owner sets this with kl_store_grant, first before the thread starts. */
    atomic_bool lost; /* A rival has the keys, so the thread ends. Any thread may read this. */
    kl_thread thread;
} kl_renewer;

kl_code kl_renewer_start(kl_renewer *renewer, kl_error *err);
/* Stops the thread, if it runs, and closes the store. The lease is left to run out. */
void kl_renewer_close(kl_renewer *renewer);

#endif
