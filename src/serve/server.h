/* server.h: serves a built-in model over HTTP: the routes of the Open Inference Protocol, and who may use
 * them. */
#ifndef KL_SERVE_SERVER_H
#define KL_SERVE_SERVER_H

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

#include "kilter/error.h"

/* What it points to must outlive the server. */
typedef struct {
    const char *path, *name, *listen;
    const char *token; /* It may be NULL on loopback, or with `no_token`. */
    bool no_token;
    uint64_t transfer_ms;
    kl_log log;
} kl_model_server_config;

typedef struct kl_model_server kl_model_server;

/* Loads the model and starts to answer. The caller owns *out, which is NULL on failure. */
kl_code kl_model_server_open(const kl_model_server_config *config, kl_model_server **out, kl_error *err);
const char *kl_model_server_url(const kl_model_server *server);
/* Takes up newer models until *stop is set, and then finishes the requests that have begun. */
kl_code kl_model_server_run(kl_model_server *server, const volatile sig_atomic_t *stop, kl_error *err);
void kl_model_server_close(kl_model_server *server); /* accepts NULL */

#endif
