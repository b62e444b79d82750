#include "compat/capi/pserver_client.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/restart_state.h"
#include "compat/capi/pserver_requests.h"
#include "compat/etcd/registry.h"
#include "compat/etcd/secret.h"
#include "compat/protocol/optimizer.h"
#include "kernels/vector_ops.h"
#include "net/address.h"

#define LOCK_KEY "init_ps/lock"

enum { LOCK_TTL_MS = 5000, RETRY_MS = 100, FIRST_COMPLAINT_MS = 2000 };

/* This is a parameter's initial value, kept until it is sent. `block` holds the values, then the name and the
 * config. */
typedef struct {
    kl_array_header entry;
    size_t number; /* Of two offers with one name, the one with the higher number counts. */
    kl_blob *block;
} offer;

struct kl_pservers {
    kl_log log;
    kl_loop *loop;
    kl_pserver_calls calls;
    bool selected;
    char *endpoints; /* This and `store` are NULL without etcd. */
    kl_store *store;
    kl_lease_lock *lock;
    KL_LIST(offer) offers;
};

/* This spaces out the log lines about a wait, at ever longer intervals. */
typedef struct {
    uint64_t since_ms, after_ms;
} wait_timer;

static wait_timer begin_waiting(void) { return (wait_timer){kl_now_ms(), FIRST_COMPLAINT_MS}; }

static bool is_log_due(wait_timer *p) {
    if (kl_now_ms() - p->since_ms < p->after_ms) return false;
    p->after_ms = 2 * (kl_now_ms() - p->since_ms);
    return true;
}

/* If the failure may be temporary, this pauses and returns true. */
static bool should_retry(const kl_pservers *s, kl_code rc, const kl_error *err, wait_timer *p) {
    if (rc != KL_EAGAIN && rc != KL_EUNAVAILABLE) return false;
    if (is_log_due(p)) kl_logf(&s->log, "still waiting: %s", err->text);
    kl_sleep_ms(RETRY_MS);
    return true;
}

static void end_initialising(kl_pservers *s) {
    for (size_t i = 0; i < s->offers.count; i++) kl_blob_release(s->offers.at[i].block);
    s->offers.count = 0;
    kl_lease_lock_close(s->lock);
    s->lock = NULL;
}

void kl_pservers_close(kl_pservers *s) {
    if (!s) return;
    kl_loop_close(s->loop);
    end_initialising(s);
    kl_pserver_calls_free(&s->calls);
    kl_store_close(s->store);
    free(s->offers.at);
    free(s->endpoints);
    free(s);
}

static kl_code open_calls(kl_pservers *s, uint32_t count, kl_error *err) {
    kl_access access;
    kl_code rc = s->store ? kl_access_from_environment(&access, err) : kl_access_of_user(&access, err);
    if (rc || kl_loop_open(&s->log, &s->loop, err)) return err->code;
    kl_loop_set_access(s->loop, &access);
    if (!kl_pserver_calls_init(&s->calls, kl_loop_io(s->loop), kl_random_id(), count))
        return kl_fail_memory(err);
    s->calls.addresses_change = s->store;
    return KL_OK;
}

/* As in Go, ":8001" means this machine. */
static kl_code read_address(const char *text, size_t length, char address[KL_ADDRESS_BYTES], kl_error *err) {
    kl_address parsed;
    snprintf(address, KL_ADDRESS_BYTES, "%s%.*s", *text == ':' ? "127.0.0.1" : "", (int)length, text);
    if (kl_address_parse(address, &parsed, err)) return err->code;
    return parsed.port ? KL_OK : kl_fail(err, KL_EINVAL, 0, "'%s' has no port: write HOST:PORT", address);
}

static kl_code use_list(kl_pservers *s, const char *list, kl_error *err) {
    size_t count = 1;
    for (const char *c = list; *c; c++) count += *c == ',';
    if (count > KL_MAX_REGISTERED)
        return kl_fail(err, KL_EINVAL, 0, "there are over %d pservers", KL_MAX_REGISTERED);
    if (open_calls(s, (uint32_t)count, err)) return err->code;
    for (size_t i = 0; i < count; i++, list += strcspn(list, ",") + 1)
        if (read_address(list, strcspn(list, ","), s->calls.at[i].address, err))
            return kl_wrap(err, "pserver %zu", i);
    return KL_OK;
}

static kl_code use_etcd(kl_pservers *s, const char *endpoints, kl_error *err) {
    s->endpoints = strdup(endpoints);
    if (!s->endpoints) return kl_fail_memory(err);
    if (kl_store_open_endpoints(endpoints, &s->store, err)) return err->code;
    wait_timer p = begin_waiting();
    uint32_t count;
    kl_code rc;
    do rc = kl_registry_count(s->store, 0, &count, err);
    while (should_retry(s, rc, err, &p));
    return rc ? rc : open_calls(s, count, err);
}

kl_code kl_pservers_open(const kl_pservers_options *options, kl_pservers **out, kl_error *err) {
    kl_pservers *s = *out = malloc(sizeof *s);
    if (!s) return kl_fail_memory(err);
    *s = (kl_pservers){.log = options->log, .selected = options->selected};
    if (!(options->endpoints ? use_etcd(s, options->endpoints, err) : use_list(s, options->addresses, err)))
        return KL_OK;
    kl_pservers_close(s);
    *out = NULL;
    return kl_error_code(err);
}

static void describe(const kl_pservers *s, uint32_t index, kl_error *err) {
    const kl_pserver_call *call = &s->calls.at[index];
    kl_error_set(err, call->outcome.code, 0, "pserver %u%s%s: %s", index, *call->address ? " at " : "",
                 call->address, call->outcome.text);
}

static kl_code look_up(kl_pservers *s, uint32_t index, kl_error *err) {
    kl_access access;
    char address[KL_ADDRESS_BYTES];
    if (kl_registry_address(s->store, index, address, err) ||
        kl_shared_secret_look_up(s->store, &access, err))
        return err->code;
    memcpy(s->calls.at[index].address, address, sizeof address);
    kl_loop_set_access(s->loop, &access);
    return KL_OK;
}

/* Sends the calls that are due. If etcd has no address for a server, the last known one is tried. */
static void advance(kl_pservers *s, bool complain) {
    for (uint32_t i = 0; i < s->calls.count; i++) {
        kl_pserver_call *call = &s->calls.at[i];
        kl_error err;
        if (s->store && kl_pserver_calls_wants_address(&s->calls, call) && look_up(s, i, &err))
            call->outcome = err;
        kl_pserver_calls_advance(&s->calls, call);
        if (!complain || !call->open || !call->outcome.code) continue;
        describe(s, i, &err);
        kl_logf(&s->log, "still waiting for %s", err.text);
    }
}

/* Sends to every server if `to_all`, else to those with entries, and waits for their answers. */
static kl_code exchange(kl_pservers *s, bool to_all, kl_error *err) {
    for (uint32_t i = 0; i < s->calls.count; i++)
        if (s->calls.at[i].entries.size > KL_MAX_HEAD_BYTES / 2)
            return kl_fail(err, KL_EINVAL, 0, "the names and configs for one pserver take over %d MiB",
                           KL_MAX_HEAD_BYTES >> 21);
    for (uint32_t i = 0; i < s->calls.count; i++)
        if (to_all || s->calls.at[i].entries.size) kl_pserver_calls_open(&s->calls, &s->calls.at[i]);
    for (wait_timer p = begin_waiting(); s->calls.open_count;) {
        advance(s, is_log_due(&p));
        kl_loop_turn(s->loop, &s->calls.machine);
    }
    for (uint32_t i = 0; i < s->calls.count; i++) {
        if (!s->calls.at[i].outcome.code) continue;
        describe(s, i, err);
        return kl_error_code(err);
    }
    return KL_OK;
}

static kl_code add_entry(kl_pservers *s, kl_array_header entry, void *data, kl_error *err) {
    if (kl_array_header_check(&entry, err)) return err->code;
    kl_pserver_call *call = &s->calls.at[kl_array_header_server(entry.name, s->calls.count)];
    kl_array_header_codec(&(kl_codec){.out = &call->entries}, &entry);
    bool added = !call->entries.failed && kl_pieces_add(&call->body, data, entry.size_bytes, NULL);
    return added ? KL_OK : kl_fail_memory(err);
}

static kl_code ask_status(kl_pservers *s, bool *initialised, kl_error *err) {
    kl_pserver_calls_begin(&s->calls, KL_PADDLE_STATUS);
    kl_code rc = exchange(s, true, err);
    *initialised = !rc;
    for (uint32_t i = 0; i < s->calls.count; i++) *initialised &= s->calls.at[i].lineage != 0;
    return rc;
}

/* If all the servers, their checkpoints and etcd were lost together, only the launcher's restart state shows
 * that the job had trained. Initialising again would then silently discard that training. */
static kl_code check_untrained(const kl_pservers *s, kl_error *err) {
    json_t *restart_state = kl_restart_state_read();
    bool is_ours = kl_json_get_id(restart_state, "name") == kl_endpoints_name_hash(s->endpoints);
    uint32_t pass = is_ours ? (uint32_t)kl_json_get_integer(restart_state, "pass") : 0;
    json_decref(restart_state);
    if (!pass) return KL_OK;
    return kl_fail(err, KL_EFAILED, 0,
                   "the job had reached pass %u, but a pserver has lost its checkpoint: give the servers a "
                   "-checkpoint-path that outlives them, and start the job again",
                   pass);
}

/* Tries to become the trainer that initialises the servers. It asks the servers, not etcd, whether they are
 * initialised, because one of them may have lost its checkpoint. */
static kl_code try_election(kl_pservers *s, bool *selected, kl_error *err) {
    bool initialised;
    if (ask_status(s, &initialised, err)) return err->code;
    if (initialised) return KL_OK;
    if (check_untrained(s, err)) return err->code;
    kl_code rc = kl_store_watch(s->store, LOCK_KEY, 0, 0, err); /* KL_EAGAIN means that the key is absent. */
    if (rc == KL_EAGAIN)
        rc = kl_lease_lock_try(s->lock, LOCK_KEY, "1", 0, err);
    else if (!rc)
        rc = KL_ECONFLICT;
    if (rc == KL_ECONFLICT)
        return kl_fail(err, KL_EAGAIN, 0, "another trainer is initialising the parameters");
    if (rc || ask_status(s, &initialised, err)) return err->code;
    *selected = !initialised;
    return KL_OK;
}

kl_code kl_pservers_elect(kl_pservers *s, bool *selected, kl_error *err) {
    *selected = s->selected || s->lock;
    if (!s->store || s->lock) return KL_OK;
    if (kl_lease_lock_open(s->endpoints, LOCK_TTL_MS, &s->log, &s->lock, err)) return err->code;
    wait_timer p = begin_waiting();
    kl_code rc;
    do rc = try_election(s, selected, err);
    while (should_retry(s, rc, err, &p));
    if (!*selected) end_initialising(s);
    return rc;
}

kl_code kl_pservers_offer(kl_pservers *s, const kl_array *parameter, kl_error *err) {
    kl_array_header entry = parameter->entry;
    kl_paddle_optimizer optimizer;
    if (kl_array_header_check(&entry, err)) return err->code;
    if (kl_paddle_optimizer_read(entry.config, &optimizer, err))
        return kl_wrap(err, "parameter %s", entry.name);
    if (optimizer.clips)
        kl_logf(&s->log, "parameter %s: as in Paddle, clip_norm and clip_value do nothing", entry.name);
    size_t name_bytes = strlen(entry.name) + 1;
    if (!kl_list_reserve(&s->offers, s->offers.count + 1)) return kl_fail_memory(err);
    kl_blob *block = kl_blob_new(entry.size_bytes + name_bytes + entry.config.size);
    if (!block) return kl_fail_memory(err);
    uint8_t *name = block->data + entry.size_bytes, *config = name + name_bytes;
    if (entry.size_bytes) memcpy(block->data, parameter->data, entry.size_bytes);
    if (entry.config.size) memcpy(config, entry.config.data, entry.config.size);
    entry.name = memcpy(name, entry.name, name_bytes);
    entry.config.data = config;
    s->offers.at[s->offers.count] = (offer){entry, s->offers.count, block};
    s->offers.count++;
    return KL_OK;
}

static int compare_offers(const void *left, const void *right) {
    const offer *a = left, *b = right;
    int order = strcmp(a->entry.name, b->entry.name);
    return order ? order : KL_COMPARE(b->number, a->number);
}

static kl_code send_offers(kl_pservers *s, kl_error *err) {
    kl_pserver_calls_begin(&s->calls, KL_PADDLE_INIT);
    for (size_t i = 0; i < s->offers.count; i++) {
        const offer *o = &s->offers.at[i];
        if (i && !strcmp(o[-1].entry.name, o->entry.name)) continue;
        if (add_entry(s, o->entry, o->block->data, err)) return err->code;
    }
    return exchange(s, true, err);
}

/* The loop repeats if a server died before its first checkpoint. */
kl_code kl_pservers_finish(kl_pservers *s, kl_error *err) {
    if (s->offers.count) qsort(s->offers.at, s->offers.count, sizeof(offer), compare_offers);
    bool initialised;
    kl_code rc = ask_status(s, &initialised, err);
    if (!rc && !initialised && !s->offers.count)
        rc = kl_fail(err, KL_EINVAL, 0, "there is no parameter to initialise the pservers with");
    while (!rc && !initialised) {
        rc = send_offers(s, err);
        if (!rc) rc = ask_status(s, &initialised, err);
    }
    end_initialising(s);
    return rc;
}

static bool is_finite_gradient(const kl_array *gradient) {
    enum { BATCH = 1024 };
    const uint8_t *bytes = gradient->data;
    bool is_finite = true;
    if (gradient->entry.element == KL_ELEMENT_FLOAT32) {
        float unused[BATCH];
        for (size_t i = 0, n = gradient->entry.size_bytes / sizeof(float); i < n; i += BATCH)
            is_finite &=
                kl_vector_scale(unused, (const void *)(bytes + i * sizeof(float)), 1, KL_MIN(BATCH, n - i));
    } else if (gradient->entry.element == KL_ELEMENT_FLOAT64) {
        for (size_t at = 0; at < gradient->entry.size_bytes; at += sizeof(double)) {
            double value;
            memcpy(&value, bytes + at, sizeof value);
            is_finite &= fabs(value) <= KL_MAX_GRADIENT;
        }
    }
    return is_finite;
}

kl_code kl_pservers_push(kl_pservers *s, const kl_array *gradients, size_t count, kl_error *err) {
    kl_pserver_calls_begin(&s->calls, KL_PADDLE_PUSH);
    for (const kl_array *g = gradients; g < gradients + count; g++) {
        if (add_entry(s, g->entry, g->data, err)) return err->code;
        if (!is_finite_gradient(g))
            return kl_fail(
                err, KL_EDATA, 0,
                "the gradient of %s is NaN or beyond %g, so none was sent: lower the learning rate",
                g->entry.name, KL_MAX_GRADIENT);
    }
    return exchange(s, false, err);
}

kl_code kl_pservers_get(kl_pservers *s, kl_array *parameters, size_t count, kl_error *err) {
    kl_pserver_calls_begin(&s->calls, KL_PADDLE_GET);
    for (size_t i = 0; i < count; i++) {
        /* A request to get has no element type yet, and every valid size is a multiple of an int32. */
        parameters[i].entry.element = KL_ELEMENT_INT32;
        if (add_entry(s, parameters[i].entry, parameters[i].data, err)) return err->code;
    }
    if (exchange(s, false, err)) return err->code;
    for (size_t i = count; i--;) {
        kl_buf *elements =
            &s->calls.at[kl_array_header_server(parameters[i].entry.name, s->calls.count)].elements;
        if (!elements->size) return kl_fail(err, KL_ECORRUPT, 0, "a pserver's answer is incomplete");
        parameters[i].entry.element = elements->data[--elements->size];
    }
    return KL_OK;
}
