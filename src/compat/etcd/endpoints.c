#include "compat/etcd/endpoints.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

/* Adds one URL's host to `location`, and points *name at its path, if it has one. */
static kl_code add_endpoint(char *url, bool secure, kl_buf *location, const char **name, kl_error *err) {
    const char *scheme = secure ? "https://" : "http://";
    url += strspn(url, " ");
    if (!strncmp(url, scheme, strlen(scheme))) url += strlen(scheme);
    if (strstr(url, "://"))
        return kl_fail(err, KL_EINVAL, 0,
                       "write http://HOST:PORT for every endpoint, or https://HOST:PORT for every one");
    const char *host = strsep(&url, "/");
    kl_buf_printf(location, "%s%s", location->data ? "," : "", host);
    if (!url || !*url) return KL_OK;
    if (**name && strcmp(*name, url) != 0) return kl_fail(err, KL_EINVAL, 0, "the URLs name different jobs");
    *name = url;
    return KL_OK;
}

kl_code kl_store_open_endpoints(const char *endpoints, kl_store **out, kl_error *err) {
    *out = NULL;
    if (kl_store_refuse_secrets(endpoints, err)) return err->code;
    char *list = strdup(endpoints);
    const char *name = "";
    kl_buf location = {0};
    bool secure = strstr(endpoints, "https://");
    kl_code rc = list ? KL_OK : kl_fail_memory(err);
    for (char *rest = list; !rc && rest;)
        rc = add_endpoint(strsep(&rest, ","), secure, &location, &name, err);
    kl_buf_printf(&location, "/%s", name);
    if (!rc)
        rc = location.failed ? kl_fail_memory(err)
                             : kl_store_open_etcd((char *)location.data, secure, out, err);
    kl_buf_free(&location);
    free(list);
    return rc ? kl_wrap(err, "'%s'", endpoints) : KL_OK;
}

uint64_t kl_endpoints_name_hash(const char *endpoints) {
    const char *last = strrchr(endpoints, ','), *url = last ? last + 1 : endpoints;
    const char *scheme = strstr(url, "://"), *name = strchr(scheme ? scheme + 3 : url, '/');
    return name && name[1] ? kl_hash(name, strlen(name), 0) : 0;
}
