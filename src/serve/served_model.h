/* served_model.h: the newest sound model at a path. One thread refreshes it, while any number use it. */
#ifndef KL_SERVE_SERVED_MODEL_H
#define KL_SERVE_SERVED_MODEL_H

#include "serve/model_version.h"

typedef struct {
    const char *path;
    kl_log log;
    pthread_mutex_t lock; /* It guards `current`, and the counting of a new user. */
    kl_model_version *current;
    uint64_t tried,
        seen; /* The stamps of what was last loaded or refused, and of what was last at the path. */
    uint64_t seen_ms, next_look_ms;
    _Atomic uint64_t loads, refusals, loaded_s;
} kl_served_model;

/* Borrows the path. Close it also after a failure. */
kl_code kl_served_model_open(kl_served_model *model, const char *path, const kl_log *log, kl_error *err);
void kl_served_model_close(kl_served_model *model);
/* Takes up a model that has changed, or tells the log why not. Call it every few hundredths of a second. It
 * fails only if the model in use can no longer be kept sound. */
kl_code kl_served_model_refresh(kl_served_model *model, kl_error *err);

/* The version stays open until it is released. */
kl_model_version *kl_served_model_acquire(kl_served_model *model);
static inline void kl_served_model_release(kl_model_version *version) { version->users--; }

#endif
