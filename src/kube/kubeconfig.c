#include "kube/kubeconfig.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/json.h"
#include "base/system_info.h"
#include "base/util.h"
#include "base/yaml.h"

#define ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount"

typedef enum { TEXT, PATH, BOOLEAN, MAPPING, SEQUENCE, UNSUPPORTED } field_kind;

static const struct {
    const char *entry, *name;
    field_kind kind;
} fields[] = {
    {"context", "cluster", TEXT},
    {"context", "user", TEXT},
    {"context", "namespace", TEXT},
    {"cluster", "server", TEXT},
    {"cluster", "tls-server-name", TEXT},
    {"cluster", "insecure-skip-tls-verify", BOOLEAN},
    {"cluster", "certificate-authority", PATH},
    {"cluster", "certificate-authority-data", TEXT},
    {"cluster", "proxy-url", TEXT},
    {"user", "client-certificate", PATH},
    {"user", "client-certificate-data", TEXT},
    {"user", "client-key", PATH},
    {"user", "client-key-data", TEXT},
    {"user", "token", TEXT},
    {"user", "tokenFile", PATH},
    {"user", "exec", MAPPING},
    {"user", "as", TEXT},
    {"user", "as-uid", TEXT},
    {"user", "as-groups", SEQUENCE},
    {"user", "as-user-extra", UNSUPPORTED},
    {"user", "auth-provider", UNSUPPORTED},
    {"user", "username", UNSUPPORTED},
};

/* A relative path in a kubeconfig is relative to that file's folder. */
static kl_code anchor_path(json_t *object, const char *key, const char *file, kl_error *err) {
    const char *path = kl_json_get_text(object, key);
    if (*path == '/') return KL_OK;
    char here[PATH_MAX] = "";
    if (*file != '/' && !getcwd(here, sizeof here)) return kl_fail(err, KL_EIO, errno, "find %s", file);
    kl_path whole = kl_path_of("%s%s%s", here, *here ? "/" : "", file);
    *strrchr(whole.text, '/') = '\0';
    if (!json_object_set_new(object, key, json_sprintf("%s/%s", whole.text, path))) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "the path of '%s' is not UTF-8", key);
}

static kl_code check_field(json_t *entry, const char *name, field_kind kind, const char *file,
                           kl_error *err) {
    const json_t *value = json_object_get(entry, name);
    if (!value || json_is_null(value) || (json_is_string(value) && !json_string_length(value))) {
        json_object_del(entry, name);
        return KL_OK;
    }
    switch (kind) {
    case UNSUPPORTED:
        return kl_fail(err, KL_EINVAL, 0,
                       "'%s' is not supported: use a token, a client certificate or an exec plugin", name);
    case BOOLEAN:
        return json_is_boolean(value) ? KL_OK : kl_fail(err, KL_EINVAL, 0, "'%s' must be a boolean", name);
    case SEQUENCE:
        return json_is_array(value) ? KL_OK : kl_fail(err, KL_EINVAL, 0, "'%s' must be a list", name);
    case MAPPING:
        return json_is_object(value) ? KL_OK : kl_fail(err, KL_EINVAL, 0, "'%s' must be a mapping", name);
    default:
        if (!json_is_string(value)) return kl_fail(err, KL_EINVAL, 0, "'%s' must be text: quote it", name);
        return kind == PATH ? anchor_path(entry, name, file, err) : KL_OK;
    }
}

static kl_code check_entry(json_t *entry, const char *kind, const char *file, kl_error *err) {
    for (size_t i = 0; i < KL_COUNT(fields); i++)
        if (!strcmp(fields[i].entry, kind) && check_field(entry, fields[i].name, fields[i].kind, file, err))
            return err->code;
    json_t *plugin = json_object_get(entry, "exec");
    if (strchr(kl_json_get_text(plugin, "command"), '/')) return anchor_path(plugin, "command", file, err);
    const char *server = kl_json_get_text(entry, "server");
    if (!strcmp(kind, "cluster") && (!*server || strpbrk(server, "@?# ")))
        return kl_fail(err, KL_EINVAL, 0, "write 'server' as https://HOST:PORT");
    return KL_OK;
}

/* `files` maps each path to its document. The first file that has the name wins. *entry is borrowed. */
static kl_code find_entry(json_t *files, const char *kind, const char *name, json_t **entry, kl_error *err) {
    const char *file, *first = json_object_iter_key(json_object_iter(files));
    json_t *document;
    json_object_foreach(files, file, document) {
        const json_t *list = json_object_get(document, kl_path_of("%ss", kind).text);
        for (size_t i = 0; i < json_array_size(list); i++) {
            json_t *item = json_array_get(list, i);
            if (strcmp(kl_json_get_text(item, "name"), name) != 0) continue;
            *entry = json_object_get(item, kind);
            if (*entry && !json_is_null(*entry) && !json_is_object(*entry))
                return kl_fail(err, KL_EINVAL, 0, "%s: the %s '%s' must be a mapping", file, kind, name);
            if (!json_is_object(*entry)) *entry = NULL;
            return check_entry(*entry, kind, file, err) ? kl_wrap(err, "%s: %s '%s'", file, kind, name)
                                                        : KL_OK;
        }
    }
    return kl_fail(err, KL_EINVAL, 0, "%s has no %s named '%s'",
                   json_object_size(files) > 1 ? "$KUBECONFIG" : first, kind, name);
}

static kl_code choose(json_t *files, const char *name, json_t **config, kl_error *err) {
    const char *file;
    json_t *document, *context = NULL, *cluster = NULL, *user = NULL;
    json_object_foreach(files, file, document) {
        if (!name || !*name) name = kl_json_get_text(document, "current-context");
    }
    if (!name || !*name)
        return kl_fail(err, KL_EINVAL, 0, "%s has no current-context: run kubectl config use-context NAME",
                       json_object_iter_key(json_object_iter(files)));
    if (find_entry(files, "context", name, &context, err) ||
        find_entry(files, "cluster", kl_json_get_text(context, "cluster"), &cluster, err))
        return err->code;
    const char *who = kl_json_get_text(context, "user"), *namespace = kl_json_get_text(context, "namespace");
    if (*who && find_entry(files, "user", who, &user, err)) return err->code;
    *config = json_pack("{sO sO* ss}", "cluster", cluster, "user", user, "namespace",
                        *namespace ? namespace : "default");
    return *config ? KL_OK : kl_fail_memory(err);
}

static kl_code add_file(json_t *files, const char *path, kl_error *err) {
    json_t *documents;
    if (kl_yaml_read(path, &documents, err)) return err->code;
    json_t *document = json_array_size(documents) ? json_array_get(documents, 0) : json_null();
    kl_code rc = KL_OK;
    if (!json_is_object(document) && !json_is_null(document))
        rc = kl_fail(err, KL_EINVAL, 0, "%s is not a kubeconfig", path);
    else if (json_object_set_nocheck(files, path, document))
        rc = kl_fail_memory(err);
    json_decref(documents);
    return rc;
}

/* As with kubectl, some of them may be missing. */
static kl_code add_files(json_t *files, const char *paths, kl_error *err) {
    char *copy = strdup(paths);
    kl_code rc = copy ? KL_OK : kl_fail_memory(err);
    for (char *rest = copy; !rc && rest;)
        if ((rc = add_file(files, strsep(&rest, ":"), err)) == KL_ENOTFOUND) rc = KL_OK;
    free(copy);
    if (rc || json_object_size(files)) return rc;
    return kl_fail(err, KL_EINVAL, 0, "no file of $KUBECONFIG exists: %s", paths);
}

static kl_code add_home_file(json_t *files, kl_error *err) {
    const char *home = kl_environment("HOME");
    kl_code rc = home ? add_file(files, kl_path_of("%s/.kube/config", home).text, err) : KL_ENOTFOUND;
    if (rc != KL_ENOTFOUND) return rc;
    if (kl_environment("KUBERNETES_SERVICE_HOST"))
        return kl_fail(err, KL_EINVAL, 0,
                       "this pod has no " ACCOUNT "/token: set automountServiceAccountToken, or $KUBECONFIG");
    return kl_fail(err, KL_EINVAL, 0,
                   "no Kubernetes cluster is configured: this is not a pod, $KUBECONFIG is not set and "
                   "~/.kube/config does not exist");
}

static bool is_made_of(const char *text, const char *characters) { return !text[strspn(text, characters)]; }

static kl_code load_account(const char *host, json_t **config, kl_error *err) {
    const char *port = kl_environment("KUBERNETES_SERVICE_PORT");
    if (!port) port = "443";
    bool ipv6 = inet_pton(AF_INET6, host, &(struct in6_addr){0}) == 1;
    if (!ipv6 && !is_made_of(host, "-._0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"))
        return kl_fail(err, KL_EINVAL, 0, "$KUBERNETES_SERVICE_HOST is '%s', not a host name or an address",
                       host);
    unsigned long number = strtoul(port, NULL, 10);
    if (!is_made_of(port, "0123456789") || !number || number > UINT16_MAX)
        return kl_fail(err, KL_EINVAL, 0, "$KUBERNETES_SERVICE_PORT is '%s', not a port", port);
    char namespace[64] = "default";
    (void)sscanf(kl_fs_find_line(ACCOUNT "/namespace", "").text, "%63s", namespace);
    json_t *server = json_sprintf("https://%s%s%s:%s", ipv6 ? "[" : "", host, ipv6 ? "]" : "", port);
    *config = json_pack("{s{so ss} s{ss} so}", "cluster", "server", server, "certificate-authority",
                        ACCOUNT "/ca.crt", "user", "tokenFile", ACCOUNT "/token", "namespace",
                        kl_json_text(namespace));
    return *config ? KL_OK : kl_fail_memory(err);
}

kl_code kl_kube_config_load(const kl_kube_options *options, json_t **config, kl_error *err) {
    *config = NULL;
    const char *paths = kl_environment("KUBECONFIG"), *host = kl_environment("KUBERNETES_SERVICE_HOST");
    if (!options->kubeconfig && !options->context && !paths && host && !access(ACCOUNT "/token", F_OK))
        return load_account(host, config, err);
    json_t *files = json_object();
    kl_code rc = options->kubeconfig ? add_file(files, options->kubeconfig, err)
                 : paths             ? add_files(files, paths, err)
                                     : add_home_file(files, err);
    if (!rc) rc = choose(files, options->context, config, err);
    json_decref(files);
    if (rc && rc != KL_ENOMEM) rc = err->code = KL_EINVAL; /* Callers would take KL_ENOTFOUND for a 404. */
    return rc;
}
