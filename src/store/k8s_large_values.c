#include "store/k8s_large_values.h"

#include <string.h>

#include "base/json.h"
#include "store/etcd_gateway.h"

static kl_kube_target target_of(const char *namespace, const char *name) {
    return (kl_kube_target){.api = "v1", .resource = "configmaps", .namespace = namespace, .name = name};
}

kl_code kl_k8s_value_write(kl_kube *kube, const json_t *owner, const char *name, const char *value,
                           kl_error *err) {
    const json_t *metadata = json_object_get(owner, "metadata");
    json_t *map = json_pack("{s{ss s[{ss ss ss ss}]} sb s{so}}", "metadata", "name", name, "ownerReferences",
                            "apiVersion", "coordination.k8s.io/v1", "kind", "Lease", "name",
                            kl_json_get_text(metadata, "name"), "uid", kl_json_get_text(metadata, "uid"),
                            "immutable", true, "binaryData", "value", kl_gateway_bytes(value, strlen(value)));
    kl_kube_target target = target_of(kl_json_get_text(metadata, "namespace"), NULL);
    kl_code rc = map ? kl_kube_call(kube, KL_KUBE_CREATE, &target, map, NULL, err) : kl_fail_memory(err);
    json_decref(map);
    return rc;
}

kl_code kl_k8s_value_read(kl_kube *kube, const char *namespace, const char *name, kl_buf *value,
                          kl_error *err) {
    kl_kube_target target = target_of(namespace, name);
    json_t *map;
    if (kl_kube_call(kube, KL_KUBE_GET, &target, NULL, &map, err)) return err->code;
    bool read = kl_gateway_read_bytes(json_object_get(map, "binaryData"), "value", value);
    json_decref(map);
    return read ? KL_OK : kl_fail(err, KL_ECORRUPT, 0, "the ConfigMap %s cannot be decoded", name);
}

void kl_k8s_value_remove(kl_kube *kube, const char *namespace, const char *name) {
    kl_kube_target target = target_of(namespace, name);
    kl_kube_call(kube, KL_KUBE_DELETE, &target, NULL, NULL, &(kl_error){0});
}
