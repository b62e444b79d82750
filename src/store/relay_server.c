#include "store/relay_server.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/printable.h"
#include "net/address_probe.h"
#include "net/http_server.h"
#include "store/leader_record.h"

enum { FRESH_MS = 20 }; /* However many clients poll, the store is read at most once in this time. */

typedef struct {
    kl_buf value;
    kl_revision revision;
    kl_code outcome;
    uint64_t stale_ms;
} cached_key;

struct kl_relay {
    pthread_mutex_t mutex; /* This guards the store and the two cached readings. */
    kl_store *store;
    cached_key leader, last;
    kl_http_server *server;
    kl_address_text listen;
};

/* The relay has no authentication, so it leaves out the folder's path. Whoever starts a worker or server
 * tells it the folder. */
static kl_code read_without_folder(kl_store *store, const char *key, cached_key *out) {
    json_t *record;
    kl_code rc = kl_store_get_json(store, key, &record, &out->revision, &(kl_error){0});
    json_object_del(record, "folder");
    kl_buf_free(&out->value);
    if (record) kl_write_printable_json(&out->value, record, JSON_COMPACT);
    json_decref(record);
    return out->value.failed ? KL_ENOMEM : rc;
}

static void answer(void *context, const kl_http_request *request, kl_http_reply *reply) {
    kl_relay *relay = context;
    const char *key = kl_http_request_parameter(request, "key");
    cached_key *r = !strcmp(key, KL_LEADER_KEY) ? &relay->leader
                    : !strcmp(key, KL_LAST_KEY) ? &relay->last
                                                : NULL;
    if (!r) return;
    pthread_mutex_lock(&relay->mutex);
    if (kl_now_ms() >= r->stale_ms) {
        r->outcome = read_without_folder(relay->store, key, r);
        r->stale_ms = kl_now_ms() + FRESH_MS;
    }
    reply->status = r->outcome ? 503 : 200;
    reply->type = "application/octet-stream";
    kl_write_u64(&reply->body, r->revision);
    kl_write_bytes(&reply->body, r->value.data, r->value.size);
    pthread_mutex_unlock(&relay->mutex);
}

kl_code kl_relay_open(const char *url, const char *folder, const kl_address *address, kl_relay **out,
                      kl_error *err) {
    kl_relay *relay = *out = calloc(1, sizeof *relay);
    if (!relay) return kl_fail_memory(err);
    pthread_mutex_init(&relay->mutex, NULL);
    kl_address listening = kl_listening_address(address);
    relay->listen = kl_address_format(&listening);
    kl_http_server_config config = {.listen = relay->listen.text, .handle = answer, .context = relay};
    if (!kl_fs_make_folders(folder, err) &&
        !kl_store_open(url, folder, KL_DEFAULT_JOB_NAME, &relay->store, err) &&
        !kl_http_server_open(&config, &relay->server, err))
        return KL_OK;
    kl_relay_close(relay);
    *out = NULL;
    return kl_error_code(err);
}

int kl_relay_port(const kl_relay *relay) { return kl_http_server_address(relay->server)->port; }

void kl_relay_close(kl_relay *relay) {
    if (!relay) return;
    kl_http_server_close(relay->server);
    kl_store_close(relay->store);
    kl_buf_free(&relay->leader.value);
    kl_buf_free(&relay->last.value);
    pthread_mutex_destroy(&relay->mutex);
    free(relay);
}
