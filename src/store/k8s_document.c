#include "store/k8s_document.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "base/json.h"

enum { FORMAT = 1 };

static kl_path name_of(uint64_t lease) { return kl_path_of("%016" PRIx64, lease); }

static json_t *keys_of(const json_t *document) { return json_object_get(document, "keys"); }
static json_t *leases_of(const json_t *document) { return json_object_get(document, "leases"); }

kl_code kl_k8s_document_parse(const char *text, kl_revision origin, json_t **document, kl_error *err) {
    if (!text || !*text) {
        *document =
            json_pack("{si sI s{} s{}}", "format", FORMAT, "revision", (json_int_t)origin, "leases", "keys");
        return *document ? KL_OK : kl_fail_memory(err);
    }
    *document = json_loads(text, 0, NULL);
    int64_t format = kl_json_get_integer(*document, "format"),
            revision = kl_json_get_integer(*document, "revision");
    if (format == FORMAT && revision > 0 && revision < INT64_MAX && json_is_object(keys_of(*document)) &&
        json_is_object(leases_of(*document)))
        return KL_OK;
    json_decref(*document);
    *document = NULL;
    if (format > FORMAT) return kl_fail(err, KL_ECORRUPT, 0, "it was written by a later Kilter");
    return kl_fail(err, KL_ECORRUPT, 0, "it is damaged: remove it, and the job's master fills it again");
}

/* `out` has room for three bytes for each of the text's, and a NUL. */
static const char *escape(const char *text, char *out) {
    char *at = out;
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        at += snprintf(at, 4, *c < 0x80 && *c != '%' ? "%c" : "%%%02X", *c);
    *at = '\0';
    return out;
}

static const json_t *find_entry(const json_t *document, const char *key) {
    char escaped[3 * KL_STORE_MAX_KEY_BYTES + 1];
    return json_object_get(keys_of(document), escape(key, escaped));
}

kl_revision kl_k8s_document_revision(const json_t *document, const char *key) {
    return (kl_revision)kl_json_get_integer(find_entry(document, key), "revision");
}

void kl_k8s_document_value(const json_t *document, const char *key, kl_buf *value) {
    for (const char *c = kl_json_get_text(find_entry(document, key), "value"); *c; c++) {
        if (*c == '%' && c[1] && c[2]) {
            kl_write_u8(value, (uint8_t)strtoul((char[]){c[1], c[2], '\0'}, NULL, 16));
            c += 2;
        } else {
            kl_write_u8(value, (uint8_t)*c);
        }
    }
}

static json_int_t next_revision(json_t *document) {
    json_t *revision = json_object_get(document, "revision");
    json_integer_set(revision, json_integer_value(revision) + 1);
    return json_integer_value(revision);
}

bool kl_k8s_document_put(json_t *document, const char *key, const char *value, uint64_t lease) {
    char escaped[3 * KL_STORE_MAX_KEY_BYTES + 1], *text = malloc(3 * strlen(value) + 1);
    if (!text) return false;
    json_t *entry = json_pack("{sI ss* ss}", "revision", next_revision(document), "lease",
                              lease ? name_of(lease).text : NULL, "value", escape(value, text));
    free(text);
    return !json_object_set_new(keys_of(document), escape(key, escaped), entry);
}

bool kl_k8s_document_has_lease(const json_t *document, uint64_t lease) {
    return json_is_object(json_object_get(leases_of(document), name_of(lease).text));
}

bool kl_k8s_document_grant(json_t *document, uint64_t lease, uint32_t ttl_ms) {
    return !json_object_set_new(leases_of(document), name_of(lease).text,
                                json_pack("{sI}", "ttl_ms", (json_int_t)ttl_ms)) &&
           kl_k8s_document_renew(document, lease);
}

bool kl_k8s_document_renew(json_t *document, uint64_t lease) {
    return !json_object_set_new(json_object_get(leases_of(document), name_of(lease).text), "renewed",
                                json_integer(next_revision(document)));
}

void kl_k8s_document_revoke(json_t *document, uint64_t lease) {
    const char *key;
    json_t *entry;
    void *next;
    json_object_foreach_safe(keys_of(document), next, key, entry) {
        if (kl_json_get_id(entry, "lease") == lease) json_object_del(keys_of(document), key);
    }
    json_object_del(leases_of(document), name_of(lease).text);
}

uint64_t kl_k8s_document_observe(const json_t *document, json_t *renewals_seen, uint64_t now_ms,
                                 uint64_t *end_ms) {
    const char *name;
    json_t *item;
    void *next;
    json_object_foreach_safe(renewals_seen, next, name, item) {
        if (!json_object_get(leases_of(document), name)) json_object_del(renewals_seen, name);
    }
    uint64_t first = 0;
    *end_ms = UINT64_MAX;
    json_object_foreach(leases_of(document), name, item) {
        uint64_t lease = strtoull(name, NULL, 16), since_ms = now_ms;
        /* A malformed name could never be revoked. */
        if (!lease || strcmp(name, name_of(lease).text) != 0) continue;
        const json_t *seen = json_object_get(renewals_seen, name);
        json_int_t renewed = kl_json_get_integer(item, "renewed");
        if (seen && renewed <= kl_json_get_integer(seen, "renewed"))
            since_ms = (uint64_t)kl_json_get_integer(seen, "at_ms");
        else
            json_object_set_new(renewals_seen, name,
                                json_pack("{sI sI}", "renewed", renewed, "at_ms", (json_int_t)now_ms));
        uint64_t until_ms = since_ms + (uint32_t)kl_json_get_integer(item, "ttl_ms");
        if (until_ms >= *end_ms) continue;
        *end_ms = until_ms;
        first = lease;
    }
    return first;
}
