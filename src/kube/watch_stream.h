/* watch_stream.h: what informer.c needs of a client beyond api_client.h. */
#ifndef KL_KUBE_WATCH_STREAM_H
#define KL_KUBE_WATCH_STREAM_H

#include "kube/api_client.h"

/* Returns once the server has accepted a watch of the collection, which it will end after duration_s. The
 * client's next call ends it too. */
kl_code kl_kube_watch(kl_kube *kube, const kl_kube_target *target, const char *version, uint32_t duration_s,
                      kl_error *err);
/* The caller owns *event, which is NULL on failure and at the orderly end of the watch. */
kl_code kl_kube_next_event(kl_kube *kube, uint64_t deadline_ms, json_t **event, kl_error *err);

/* Waits for half to all of *pause_ms, and doubles that up to a few seconds. False if cancelled. */
bool kl_kube_back_off(const kl_kube *kube, uint32_t *pause_ms);

#endif
