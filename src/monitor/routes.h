/* routes.h: a job's HTTP routes: the live page and /metrics. They only read the job's folder and its status,
 * so any process can serve them, and none of it runs on a master's own thread. */
#ifndef KL_MONITOR_ROUTES_H
#define KL_MONITOR_ROUTES_H

#include <jansson.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "storage/storage.h"

typedef struct kl_routes kl_routes;

/* What it points to must outlive the routes. */
typedef struct {
    kl_storage *storage; /* This is the job's folder, which must exist. */
    const char *listen;  /* It has the form HOST[:PORT]. */
    /* What readers must show. If it is NULL, a reader on loopback must be this user or root, and elsewhere
     * must show a token that is kept in the folder. */
    const char *token;
    const atomic_bool *ready;
    /* It is called on the HTTP server's threads. */
    kl_code (*status)(kl_storage *storage, json_t **out, kl_error *err);
} kl_routes_config;

/* The caller owns *out, which is NULL on failure. */
kl_code kl_routes_open(const kl_routes_config *config, kl_routes **out, kl_error *err);
/* It accepts NULL. */
void kl_routes_close(kl_routes *routes);
const char *kl_routes_url(const kl_routes *routes);
bool kl_routes_asks_for_token(const kl_routes *routes);

#endif
