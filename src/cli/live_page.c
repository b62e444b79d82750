#include "cli/live_page.h"

#include <string.h>

#include "cli/common.h"
#include "job/job_dir.h"
#include "job/local_folder.h"
#include "supervisor/job_status.h"

kl_code kl_serve_page(kl_storage *storage, const char *http, const atomic_bool *ready, kl_routes **out,
                      kl_error *err) {
    *out = NULL;
    if (http && !strcmp(http, "off")) return KL_OK;
    kl_routes_config config = {storage, http ? http : "127.0.0.1", kl_environment("KILTER_TOKEN"), ready,
                               kl_status_now};
    return kl_routes_open(&config, out, err);
}

void kl_announce_page(const kl_routes *routes, const char *folder) {
    if (!routes) return;
    if (!kl_routes_asks_for_token(routes))
        kl_logf(&kl_cli_log, "live page: %s", kl_routes_url(routes));
    else if (kl_environment("KILTER_TOKEN"))
        kl_logf(&kl_cli_log, "live page: %s (it asks for $KILTER_TOKEN)", kl_routes_url(routes));
    else
        kl_logf(&kl_cli_log, "live page: %s (it asks for the token in %s/" KL_TOKEN_FILE ")",
                kl_routes_url(routes), kl_job_local_folder(folder).text);
}
