#include "compat/queue/secure_etcd.h"

#include <string.h>

#include "base/json.h"
#include "compat/etcd/endpoints.h"
#include "compat/retry.h"
#include "operator/pod_templates.h"
#include "store/backend.h"
#include "store/etcd_credentials.h"

#define ROOT "root" /* etcd requires this user, with the role of the same name. */

enum { QUIET_MS = 10000 };

typedef struct {
    kl_gateway *gateway;
    json_t *login; /* This has root's name and password. */
    bool was_open; /* This stays set through retries, so that a late failure does not skip the clean-up. */
} setup;

/* Deletes every user but the one named `kept`, if any. */
static kl_code delete_users(const setup *s, const char *kept, kl_error *err) {
    json_t *reply, *user;
    size_t i;
    kl_code rc = kl_gateway_call(s->gateway, "auth/user/list", json_object(), &reply, err);
    json_array_foreach(json_object_get(reply, "users"), i, user) {
        const char *name = json_string_value(user);
        if (rc || !name || (kept && !strcmp(name, kept))) continue;
        rc = kl_gateway_send(s->gateway, "auth/user/delete", json_pack("{ss}", "name", name), err);
    }
    json_decref(reply);
    return rc;
}

/* On a host's network, somebody else's etcd may have the port that the sidecar was to have. */
static kl_code check_is_sidecar(const setup *s, kl_error *err) {
    json_t *reply;
    if (kl_gateway_call(s->gateway, "cluster/member/list", json_object(), &reply, err)) return err->code;
    const char *name = kl_json_get_text(json_array_get(json_object_get(reply, "members"), 0), "name");
    kl_code rc = KL_OK;
    if (strcmp(name, KL_SIDECAR_ETCD_NAME) != 0)
        rc = kl_fail(
            err, KL_EINVAL, 0,
            "this etcd is named '%.80s' and may be in other use, so it is left as it is: give the job an "
            "etcd of its own, with --name=" KL_SIDECAR_ETCD_NAME ", where the port is free",
            name);
    json_decref(reply);
    return rc;
}

static kl_code try_to_enable(void *context, kl_error *err) {
    setup *s = context;
    /* Any call logs in first, and gets a token only if authentication is on. */
    if (kl_gateway_send(s->gateway, "auth/user/list", json_object(), err)) return err->code;
    if (!kl_gateway_has_token(s->gateway)) {
        if (check_is_sidecar(s, err)) return err->code;
        s->was_open = true;
        if (delete_users(s, NULL, err) ||
            kl_gateway_send(s->gateway, "auth/user/add", json_incref(s->login), err) ||
            kl_gateway_send(s->gateway, "auth/user/grant", json_pack("{ss ss}", "user", ROOT, "role", ROOT),
                            err) ||
            kl_gateway_send(s->gateway, "auth/enable", json_object(), err))
            return err->code;
    }
    if (!s->was_open) return KL_OK;
    if (delete_users(s, ROOT, err)) return err->code;
    /* To etcd, the range from the byte 0 to the byte 0 is every key. */
    return kl_gateway_send(
        s->gateway, "kv/deleterange",
        json_pack("{so so}", "key", kl_gateway_bytes("", 1), "range_end", kl_gateway_bytes("", 1)), err);
}

kl_code kl_etcd_enable_auth(const char *endpoints, const volatile sig_atomic_t *stop, const kl_log *log,
                            kl_error *err) {
    setup s = {0};
    kl_store *store = NULL;
    kl_code rc = kl_etcd_read_login(&s.login, err);
    if (!rc && strcmp(kl_json_get_text(s.login, "name"), ROOT) != 0)
        rc = kl_fail(err, KL_EINVAL, 0, "set KILTER_ETCD_USER to " ROOT ", and KILTER_ETCD_PASSWORD_FILE");
    if (!rc) rc = kl_store_open_endpoints(endpoints, &store, err);
    if (!rc) {
        s.gateway = kl_etcd_gateway(store);
        rc = kl_retry((kl_retry_policy){.stop = stop, .outage_log = log, .quiet_ms = QUIET_MS}, try_to_enable,
                      &s, err);
    }
    kl_store_close(store);
    json_decref(s.login);
    return rc;
}
