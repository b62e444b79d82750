/* live_page.h: the live page of `train`, `run` and `master`. */
#ifndef KL_CLI_LIVE_PAGE_H
#define KL_CLI_LIVE_PAGE_H

#include "cli/role_flags.h"
#include "monitor/routes.h"

#define KL_PAGE_FLAG(at)                                                                                     \
    KL_HTTP_FLAG(at, "the live page, /metrics, /healthz and /readyz, or off (default: loopback, any free "   \
                     "port, for you alone)")

/* `http` is that flag's value, or NULL. The caller owns *out, which is NULL if it is off. `ready` may be
 * NULL. */
kl_code kl_serve_page(kl_storage *storage, const char *http, const atomic_bool *ready, kl_routes **out,
                      kl_error *err);
/* Logs where the page is served. It accepts NULL routes. */
void kl_announce_page(const kl_routes *routes, const char *folder);

#endif
