/* The Kubernetes client for tests: each line of input is a JSON command, and each line of output its result.
 * `do` is open, informer, read, wait, cancel, list or a verb; the other fields are the arguments. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/json.h"
#include "base/util.h"
#include "kube/informer.h"

static kl_kube *kube;
static kl_informer *informer;
static int cancel_fd;

static const char *text_of(const json_t *command, const char *key) {
    return json_string_value(json_object_get(command, key));
}

static void close_all(void) {
    kl_informer_close(informer);
    kl_kube_close(kube);
    informer = NULL;
    kube = NULL;
}

static kl_code open_client(const json_t *command, json_t **reply, kl_error *err) {
    close_all();
    kl_kube_options options = {text_of(command, "kubeconfig"), text_of(command, "context"),
                               (uint32_t)kl_json_get_integer(command, "patience_ms")};
    if (kl_kube_open(&options, cancel_fd, &kube, err)) return err->code;
    *reply = json_string(kl_kube_namespace(kube));
    return KL_OK;
}

static kl_code await_news(int ms, kl_error *err) {
    if (poll(&(struct pollfd){kl_informer_fd(informer), POLLIN, 0}, 1, ms) > 0) return KL_OK;
    return kl_fail(err, KL_EAGAIN, 0, "nothing has changed");
}

static kl_code obey(const json_t *command, json_t **reply, kl_error *err) {
    static const char *const verbs[] = {"get",        "create",    "update", "merge",
                                        "json_patch", "strategic", "apply",  "delete"};
    const char *action = kl_json_get_text(command, "do");
    kl_kube_target target = {text_of(command, "api"),         text_of(command, "resource"),
                             text_of(command, "namespace"),   text_of(command, "name"),
                             text_of(command, "subresource"), text_of(command, "labels"),
                             text_of(command, "fields"),      text_of(command, "query")};
    if (!strcmp(action, "open")) return open_client(command, reply, err);
    if (!strcmp(action, "cancel")) return eventfd_write(cancel_fd, 1) ? KL_EIO : KL_OK;
    if (!strcmp(action, "list")) return kl_kube_list(kube, &target, reply, err);
    if (!strcmp(action, "read")) return kl_informer_read(informer, reply, err);
    if (!strcmp(action, "wait")) return await_news((int)kl_json_get_integer(command, "ms"), err);
    if (!strcmp(action, "mirror")) {
        kl_informer_close(informer);
        return kl_informer_open(kube, &target, &informer, err);
    }
    for (size_t i = 0; i < KL_COUNT(verbs); i++)
        if (!strcmp(action, verbs[i]))
            return kl_kube_call(kube, (kl_kube_verb)i, &target, json_object_get(command, "body"), reply, err);
    abort();
}

int main(void) {
    static const char *const codes[] = {
        [KL_OK] = "ok",         [KL_EINVAL] = "invalid",           [KL_ENOTFOUND] = "not found",
        [KL_EAGAIN] = "again",  [KL_EUNAVAILABLE] = "unavailable", [KL_ECONFLICT] = "conflict",
        [KL_EFAILED] = "failed"};
    cancel_fd = eventfd(0, EFD_CLOEXEC);
    for (json_t *command; (command = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *reply = NULL;
        kl_error err = {0};
        kl_code rc = obey(command, &reply, &err);
        json_t *result = json_pack("{ss? so si so?}", "code", codes[rc], "error", kl_json_text(err.text),
                                   "status", kube ? kl_kube_status(kube) : 0, "reply", reply);
        json_dumpf(result, stdout, JSON_COMPACT);
        puts("");
        fflush(stdout);
        json_decref(result);
        json_decref(command);
    }
    close_all();
    return 0;
}
