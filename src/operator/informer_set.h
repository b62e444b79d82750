/* informer_set.h: several informers, read together. One thread at a time. */
#ifndef KL_OPERATOR_INFORMER_SET_H
#define KL_OPERATOR_INFORMER_SET_H

#include "kube/informer.h"

enum { KL_INFORMER_SET_MOST = 8 };

typedef struct {
    size_t count;
    kl_informer *informers[KL_INFORMER_SET_MOST];
    /* These are each target's objects, valid while kl_informer_set_refresh returns true. */
    json_t *items[KL_INFORMER_SET_MOST];
    const kl_log *log;
    bool complained;
} kl_informer_set;

/* The caller closes it, also after a failure. */
kl_code kl_informer_set_open(kl_informer_set *set, kl_kube *kube, const kl_kube_target *targets, size_t count,
                             const kl_log *log, kl_error *err);
void kl_informer_set_close(kl_informer_set *set);
/* Waits at most that long for a change or a signal, and updates `items`. Returns false while any informer is
 * out of date, and logs why. */
bool kl_informer_set_refresh(kl_informer_set *set, int wait_ms);

#endif
