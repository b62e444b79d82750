#include "operator/template_merge.h"

#include "base/util.h"

kl_code kl_template_check(const json_t *template, const char *path, const char *container, kl_error *err) {
    if (kl_at(template, "spec.restartPolicy"))
        return kl_fail(err, KL_EINVAL, 0, "%s cannot set restartPolicy: spec.retries limits restarts", path);
    if (kl_at(template, "spec.serviceAccountName") || kl_at(template, "spec.serviceAccount"))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s cannot name a service account: give spec.serviceAccountName, which gets the job's "
                       "rights",
                       path);
    size_t i;
    const json_t *item;
    json_array_foreach(kl_at(template, "spec.containers"), i, item) {
        bool is_kilters = !kl_at(item, "name") || kl_is_at(item, "name", container);
        if (is_kilters && (kl_at(item, "command") || kl_at(item, "args")))
            return kl_fail(err, KL_EINVAL, 0,
                           "%s cannot set the command of the container '%s': use spec.command, spec.train or "
                           "the role's args",
                           path, container);
        if (!is_kilters && !kl_at(item, "image"))
            return kl_fail(err, KL_EINVAL, 0,
                           "%s adds the container '%.80s' with no image; Kilter's own is named '%s'", path,
                           kl_text_at(item, "name"), container);
    }
    return KL_OK;
}

/* An item's `identity` says which of Kilter's it stands for. Only a container is merged with that one, since
 * a variable or a volume with two sources is invalid. */
static const struct {
    const char *list, *identity;
} keyed_lists[] = {{"containers", "name"},        {"env", "name"},   {"volumes", "name"},
                   {"volumeMounts", "mountPath"}, {"ports", "name"}, {"imagePullSecrets", "name"}};

static void merge_items(json_t *made, const json_t *given, const char *identity, bool are_containers) {
    size_t i;
    const json_t *item;
    json_array_foreach(given, i, item) {
        size_t at = 0;
        if (kl_at(item, identity) || !are_containers)
            while (at < json_array_size(made) &&
                   !json_equal(kl_at(json_array_get(made, at), identity), kl_at(item, identity)))
                at++;
        if (at == json_array_size(made))
            json_array_append_new(made, json_deep_copy(item));
        else if (are_containers)
            kl_template_merge(json_array_get(made, at), item);
        else
            json_array_set_new(made, at, json_deep_copy(item));
    }
}

/* Returns false for a list that is to be replaced. */
static bool merge_list(const char *key, json_t *made, const json_t *given) {
    if (!strcmp(key, "tolerations")) {
        /* Of two tolerations for one taint, the first counts. */
        for (size_t i = 0; i < json_array_size(given); i++)
            json_array_insert_new(made, i, json_deep_copy(json_array_get(given, i)));
        return true;
    }
    for (size_t i = 0; i < KL_COUNT(keyed_lists); i++) {
        if (strcmp(key, keyed_lists[i].list) != 0) continue;
        merge_items(made, given, keyed_lists[i].identity, !strcmp(key, "containers"));
        return true;
    }
    return false;
}

void kl_template_merge(json_t *made, const json_t *given) {
    const char *key;
    const json_t *value;
    json_object_foreach((json_t *)given, key, value) {
        json_t *present = json_object_get(made, key);
        if (json_is_null(value)) continue;
        if (json_is_object(present) && json_is_object(value))
            kl_template_merge(present, value);
        else if (!json_is_array(present) || !json_is_array(value) || !merge_list(key, present, value))
            json_object_set_new(made, key, json_deep_copy(value));
    }
}
