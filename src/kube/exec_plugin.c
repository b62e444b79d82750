#include "kube/exec_plugin.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/process.h"
#include "kube/object_fields.h"

enum { UNATTENDED_S = 60, INTERACTIVE_S = 300, MAX_OUTPUT_BYTES = 1 << 20, COMPLAINT_BYTES = 500 };

typedef struct {
    const json_t *exec;
    bool interactive;
    kl_strings arguments, variables;
    pid_t pid;
    int pipes[2][2]; /* They carry its standard output and error. */
    kl_buf written[2];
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

static kl_code start(plugin *self, kl_error *err) {
    if (pipe2(self->pipes[0], O_CLOEXEC) || pipe2(self->pipes[1], O_CLOEXEC))
        return kl_fail(err, KL_EIO, errno, "make a pipe");
    kl_process_options options = {.argv = self->arguments.at, .changes = &self->variables};
    options.streams[STDOUT_FILENO] = self->pipes[0][1];
    if (!self->interactive) {
        options.streams[STDIN_FILENO] = KL_NULL_STREAM;
        options.streams[STDERR_FILENO] = self->pipes[1][1];
        options.group = KL_OWN_GROUP;
    }
    kl_code rc = kl_process_spawn(&options, &self->pid, err);
    for (size_t i = 0; i < KL_COUNT(self->pipes); i++) kl_close_fd(&self->pipes[i][1]);
    if (rc != KL_EINVAL) return rc;
    const char *hint = kl_json_get_text(self->exec, "installHint");
    kl_error_set(err, KL_EINVAL, err->os_errno, "start it");
    return *hint ? kl_fail(err, KL_EINVAL, 0, "%s. %s", err->text, hint) : KL_EINVAL;
}

/* Takes what has been written, for as long as more comes within wait_ms. */
static kl_code collect(plugin *self, int cancel_fd, int wait_ms, kl_error *err) {
    for (;; wait_ms = 0) {
        struct pollfd fds[] = {
            {self->pipes[0][0], POLLIN, 0}, {self->pipes[1][0], POLLIN, 0}, {cancel_fd, POLLIN, 0}};
        if (poll(fds, KL_COUNT(fds), wait_ms) <= 0) return KL_OK;
        if (fds[2].revents) return kl_fail(err, KL_EUNAVAILABLE, 0, "interrupted");
        for (size_t i = 0; i < KL_COUNT(self->pipes); i++) {
            if (!fds[i].revents) continue;
            char block[4096];
            ssize_t n = read(fds[i].fd, block, sizeof block);
            if (n <= 0) kl_close_fd(&self->pipes[i][0]);
            if (n > 0) kl_write_bytes(&self->written[i], block, (size_t)n);
            if (self->written[i].failed) return kl_fail_memory(err);
            if (self->written[i].size > MAX_OUTPUT_BYTES)
                return kl_fail(err, KL_EINVAL, 0, "it wrote over %d MiB", MAX_OUTPUT_BYTES >> 20);
        }
    }
}

static kl_code explain_exit(const plugin *self, int status, kl_error *err) {
    const kl_buf *said = &self->written[1];
    size_t end = said->size;
    while (end && said->data[end - 1] == '\n') end--;
    size_t length = KL_MIN(end, COMPLAINT_BYTES);
    return kl_fail(err, KL_EINVAL, 0, "it ended with %s %d%s%.*s", WIFEXITED(status) ? "status" : "signal",
                   WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status), length ? ": " : "",
                   (int)length, length ? (const char *)said->data + end - length : "");
}

/* This waits for the plugin's exit, not for the end of its output, which a browser that it started may hold
 * open. */
static kl_code await(plugin *self, int cancel_fd, kl_error *err) {
    int limit_s = self->interactive ? INTERACTIVE_S : UNATTENDED_S, status = 0;
    uint64_t deadline_ms = kl_now_ms() + (uint64_t)limit_s * 1000;
    /* The loop also ends if the program that we are linked into has reaped the plugin itself. */
    while (!kl_process_try_reap(self->pid, &status)) {
        kl_code rc = collect(self, cancel_fd, 10, err);
        if (!rc && kl_now_ms() >= deadline_ms)
            rc = kl_fail(err, KL_EUNAVAILABLE, 0, "it did not finish in %d s", limit_s);
        if (!rc) continue;
        kill(self->interactive ? self->pid : -self->pid, SIGKILL);
        kl_process_reap(self->pid);
        return rc;
    }
    if (collect(self, -1, 0, err)) return err->code;
    return status ? explain_exit(self, status, err) : KL_OK;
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
    plugin self = {.exec = kl_at(config, "user.exec"), .pipes = {{-1, -1}, {-1, -1}}};
    kl_code rc = prepare(&self, json_object_get(config, "cluster"), err);
    if (!rc) rc = start(&self, err);
    if (!rc) rc = await(&self, cancel_fd, err);
    if (!rc) rc = decode(&self.written[0], status, err);
    for (size_t i = 0; i < KL_COUNT(self.pipes); i++) {
        kl_close_fd(&self.pipes[i][0]);
        kl_close_fd(&self.pipes[i][1]);
        kl_buf_free(&self.written[i]);
    }
    kl_strings_free(&self.arguments);
    kl_strings_free(&self.variables);
    return rc ? kl_wrap(err, "the kubeconfig's plugin '%s'", kl_json_get_text(self.exec, "command")) : KL_OK;
}
