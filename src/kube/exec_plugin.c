#include "kube/exec_plugin.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/util.h"

enum { UNATTENDED_S = 60, INTERACTIVE_S = 300, MAX_OUTPUT_BYTES = 1 << 20, COMPLAINT_BYTES = 500 };

typedef struct {
    const json_t *exec;
    bool interactive;
    kl_strings arguments, variables;
    pid_t pid;
    int pipes[2][2]; /* of its standard output and error */
    kl_buf written[2];
} plugin;

/* What the plugin is told of the cluster, if it asks for that. */
static json_t *describe_cluster(const json_t *cluster) {
    json_t *told = json_copy((json_t *)cluster);
    const json_t *extensions = json_object_get(cluster, "extensions");
    for (size_t i = 0; i < json_array_size(extensions); i++) {
        const json_t *extension = json_array_get(extensions, i);
        if (!strcmp(kl_json_get_text(extension, "name"), "client.authentication.k8s.io/exec"))
            json_object_set(told, "config", json_object_get(extension, "extension"));
    }
    json_object_del(told, "extensions");
    return told;
}

static bool set_variable(kl_strings *variables, const char *name, const char *value) {
    kl_buf line = {0};
    kl_buf_printf(&line, "%s=%s", name, value);
    bool added = !line.failed && kl_strings_add(variables, (const char *)line.data);
    for (size_t i = 0; added && i + 1 < variables->count; i++) {
        if (strncmp(variables->at[i], (const char *)line.data, strlen(name) + 1) != 0) continue;
        free(variables->at[i]);
        kl_list_remove(variables, i);
        variables->at[variables->count] = NULL;
        break;
    }
    kl_buf_free(&line);
    return added;
}

static kl_code prepare_variables(plugin *self, const json_t *cluster, kl_error *err) {
    bool ok = true;
    for (char **inherited = environ; ok && *inherited; inherited++)
        ok = kl_strings_add(&self->variables, *inherited);
    const json_t *own = json_object_get(self->exec, "env");
    for (size_t i = 0; ok && i < json_array_size(own); i++) {
        const char *name, *value;
        if (json_unpack(json_array_get(own, i), "{ss ss}", "name", &name, "value", &value))
            return kl_fail(err, KL_EINVAL, 0, "each of 'env' needs a name and a value that are text");
        ok = set_variable(&self->variables, name, value);
    }
    bool asks = json_is_true(json_object_get(self->exec, "provideClusterInfo"));
    json_t *request = json_pack("{ss ss s{sb so*}}", "kind", "ExecCredential", "apiVersion",
                                kl_json_get_text(self->exec, "apiVersion"), "spec", "interactive",
                                self->interactive, "cluster", asks ? describe_cluster(cluster) : NULL);
    char *text = json_dumps(request, JSON_COMPACT);
    ok = ok && text && set_variable(&self->variables, "KUBERNETES_EXEC_INFO", text);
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

static void close_end(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

static kl_code start(plugin *self, kl_error *err) {
    if (pipe2(self->pipes[0], O_CLOEXEC) || pipe2(self->pipes[1], O_CLOEXEC))
        return kl_fail(err, KL_EIO, errno, "make a pipe");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, self->pipes[0][1], STDOUT_FILENO);
    if (!self->interactive) {
        posix_spawn_file_actions_adddup2(&actions, self->pipes[1][1], STDERR_FILENO);
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    }
    posix_spawnattr_t attributes;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                              (self->interactive ? 0 : POSIX_SPAWN_SETPGROUP));
    int problem = posix_spawnp(&self->pid, self->arguments.at[0], &actions, &attributes, self->arguments.at,
                               self->variables.at);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    for (size_t i = 0; i < KL_COUNT(self->pipes); i++) close_end(&self->pipes[i][1]);
    if (!problem) return KL_OK;
    const char *hint = kl_json_get_text(self->exec, "installHint");
    kl_error_set(err, KL_EINVAL, problem, "start it");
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
            if (n <= 0) close_end(&self->pipes[i][0]);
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

/* Its exit counts, and not the end of its output, which a browser that it started may hold open. */
static kl_code await(plugin *self, int cancel_fd, kl_error *err) {
    int limit_s = self->interactive ? INTERACTIVE_S : UNATTENDED_S, status = 0;
    uint64_t deadline_ms = kl_now_ms() + (uint64_t)limit_s * 1000;
    while (!waitpid(self->pid, &status, WNOHANG)) { /* it fails if the program's own reaper came first */
        kl_code rc = collect(self, cancel_fd, 10, err);
        if (!rc && kl_now_ms() >= deadline_ms)
            rc = kl_fail(err, KL_EUNAVAILABLE, 0, "it did not finish in %d s", limit_s);
        if (!rc) continue;
        kill(self->interactive ? self->pid : -self->pid, SIGKILL);
        waitpid(self->pid, NULL, 0);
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
    plugin self = {.exec = json_object_get(json_object_get(config, "user"), "exec"),
                   .pipes = {{-1, -1}, {-1, -1}}};
    kl_code rc = prepare(&self, json_object_get(config, "cluster"), err);
    if (!rc) rc = start(&self, err);
    if (!rc) rc = await(&self, cancel_fd, err);
    if (!rc) rc = decode(&self.written[0], status, err);
    for (size_t i = 0; i < KL_COUNT(self.pipes); i++) {
        close_end(&self.pipes[i][0]);
        close_end(&self.pipes[i][1]);
        kl_buf_free(&self.written[i]);
    }
    kl_strings_free(&self.arguments);
    kl_strings_free(&self.variables);
    return rc ? kl_wrap(err, "the kubeconfig's plugin '%s'", kl_json_get_text(self.exec, "command")) : KL_OK;
}
