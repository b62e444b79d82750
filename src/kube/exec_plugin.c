#include "kube/exec_plugin.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/credential_helper.h"
#include "base/json.h"
#include "kube/object_fields.h"

typedef struct {
    const json_t *exec;
    bool interactive;
    kl_strings arguments, variables;
} plugin;

/* Returns the description of the cluster that a plugin gets if it sets `provideClusterInfo`. */
static json_t *describe_cluster(const json_t *cluster) {
    json_t *told = json_copy((json_t *)cluster);
    const json_t *extensions = json_object_get(cluster, "extensions");
    for (size_t i = 0; i < json_array_size(extensions); i++) {
        const json_t *extension = json_array_get(extensions, i);
        if (kl_is_at(extension, "name", "client.authentication.k8s.io/exec"))
            json_object_set(told, "config", json_object_get(extension, "extension"));
    }
    json_object_del(told, "extensions");
    return told;
}

static kl_code prepare_variables(plugin *self, const json_t *cluster, kl_error *err) {
    bool ok = true;
    const json_t *own = json_object_get(self->exec, "env");
    for (size_t i = 0; ok && i < json_array_size(own); i++) {
        const char *name, *value;
        if (json_unpack(json_array_get(own, i), "{ss ss}", "name", &name, "value", &value))
            return kl_fail(err, KL_EINVAL, 0, "each of 'env' needs a name and a value that are text");
        ok = kl_argv_add(&self->variables, "%s=%s", name, value);
    }
    bool asks = json_is_true(json_object_get(self->exec, "provideClusterInfo"));
    json_t *request = json_pack("{ss ss s{sb so*}}", "kind", "ExecCredential", "apiVersion",
                                kl_json_get_text(self->exec, "apiVersion"), "spec", "interactive",
                                self->interactive, "cluster", asks ? describe_cluster(cluster) : NULL);
    char *text = json_dumps(request, JSON_COMPACT);
    ok = ok && text && kl_argv_add(&self->variables, "KUBERNETES_EXEC_INFO=%s", text);
    free(text);
    json_decref(request);
    return ok ? KL_OK : kl_fail_memory(err);
}

static kl_code prepare(plugin *self, const json_t *cluster, kl_error *err) {
    const char *mode = kl_json_get_text(self->exec, "interactiveMode");
    self->interactive = strcmp(mode, "Never") != 0 && isatty(STDIN_FILENO) && isatty(STDERR_FILENO);
    if (!self->interactive && !strcmp(mode, "Always"))
        return kl_fail(err, KL_EINVAL, 0, "it needs a terminal (interactiveMode is Always)");
    if (!kl_strings_add(&self->arguments, kl_json_get_text(self->exec, "command")))
        return kl_fail_memory(err);
    const json_t *arguments = json_object_get(self->exec, "args");
    for (size_t i = 0; i < json_array_size(arguments); i++) {
        const char *argument = json_string_value(json_array_get(arguments, i));
        if (!argument) return kl_fail(err, KL_EINVAL, 0, "each of 'args' must be text: quote it");
        if (!kl_strings_add(&self->arguments, argument)) return kl_fail_memory(err);
    }
    return prepare_variables(self, cluster, err);
}

static kl_code run(plugin *self, int cancel_fd, kl_buf *output, kl_error *err) {
    kl_process_options options = {.argv = self->arguments.at, .changes = &self->variables};
    kl_code rc = kl_credential_helper_run(&options, self->interactive, cancel_fd, output, err);
    const char *hint = kl_json_get_text(self->exec, "installHint");
    return rc == KL_EINVAL && err->os_errno && *hint ? kl_fail(err, rc, 0, "%s. %s", err->text, hint) : rc;
}

/* The output is a secret, so no error repeats it. */
static kl_code decode(const kl_buf *output, json_t **status, kl_error *err) {
    json_t *credential = json_loadb((const char *)output->data, output->size, 0, NULL);
    json_t *found = json_object_get(credential, "status");
    if (*kl_json_get_text(found, "token") ||
        (*kl_json_get_text(found, "clientCertificateData") && *kl_json_get_text(found, "clientKeyData")))
        *status = json_incref(found);
    json_decref(credential);
    return *status ? KL_OK
                   : kl_fail(err, KL_EINVAL, 0, "it printed no ExecCredential with a token or a certificate");
}

kl_code kl_kube_plugin_run(const json_t *config, int cancel_fd, json_t **status, kl_error *err) {
    *status = NULL;
    plugin self = {.exec = kl_at(config, "user.exec")};
    kl_buf output = {0};
    kl_code rc = prepare(&self, json_object_get(config, "cluster"), err);
    if (!rc) rc = run(&self, cancel_fd, &output, err);
    if (!rc) rc = decode(&output, status, err);
    kl_buf_free(&output);
    kl_strings_free(&self.arguments);
    kl_strings_free(&self.variables);
    return rc ? kl_wrap(err, "the kubeconfig's plugin '%s'", kl_json_get_text(self.exec, "command")) : KL_OK;
}
