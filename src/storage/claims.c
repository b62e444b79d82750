#include "storage/claims.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/system_info.h"
#include "base/thread.h"

enum { MISSED_RENEWALS = 3, RENEWALS_PER_LOOK = 5, CLOCK_SKEW_MS = 10000, SLOW_CALL_MS = 1000 };

static kl_path key_of(const kl_path *series, uint32_t number) {
    return kl_path_of("%s/%010u", series->text, number);
}

/* A pid means the same only to processes for which this is the same. It is empty if the system does not tell.
 */
static kl_path pid_space(void) {
    kl_path boot = kl_fs_find_line("/proc/sys/kernel/random/boot_id", "");
    char space[64] = "";
    bool is_known = *boot.text && readlink("/proc/self/ns/pid", space, sizeof space - 1) > 0;
    return is_known ? kl_path_of("%s %s %s", boot.text, space, kl_this_host().text) : (kl_path){""};
}

/* A damaged claim is read as an empty one, which is free. */
static kl_code read_claim(kl_claim_view *view, uint32_t number, kl_error *err) {
    json_t *claim;
    uint64_t began_ms = kl_now_ms();
    kl_code rc = kl_storage_get_json(view->storage, key_of(&view->series, number).text, &claim, err);
    /* A call that has waited out an outage succeeds, but the holder could not renew in that time. */
    uint64_t waited_ms = kl_now_ms() - began_ms;
    if (waited_ms >= SLOW_CALL_MS) view->changed_ms += waited_ms;
    if (rc && rc != KL_ECORRUPT) return rc;
    if (number != view->number || !json_equal(claim, view->claim)) {
        view->was_renewed = number == view->number;
        view->changed_ms = kl_now_ms();
    }
    view->number = number;
    json_decref(view->claim);
    view->claim = claim;
    return KL_OK;
}

static kl_code find_newest(kl_claim_view *view, kl_error *err) {
    kl_strings names = {0};
    uint32_t newest = 0;
    kl_code rc = kl_storage_list(view->storage, view->series.text, &names, err);
    for (size_t i = 0; i < names.count; i++)
        newest = KL_MAX(newest, (uint32_t)strtoul(names.at[i], NULL, 10));
    kl_strings_free(&names);
    return rc || !newest ? rc : read_claim(view, newest, err);
}

/* A holder cannot renew while storage fails, so that time is not counted against it. */
static kl_code conclude(kl_claim_view *view, kl_code code) {
    if (code == KL_ENOTFOUND) return KL_OK;
    if (code) view->changed_ms = kl_now_ms();
    return code;
}

kl_code kl_claim_view_advance(kl_claim_view *view, kl_error *err) {
    if (!view->number) return conclude(view, find_newest(view, err));
    kl_code rc;
    do rc = read_claim(view, view->number + 1, err);
    while (!rc);
    return conclude(view, rc);
}

kl_code kl_claim_view_refresh(kl_claim_view *view, kl_error *err) {
    uint32_t known = view->number;
    if (kl_claim_view_advance(view, err)) return err->code;
    return known && known == view->number ? conclude(view, read_claim(view, known, err)) : KL_OK;
}

json_t *kl_claim_view_value(const kl_claim_view *view) { return json_object_get(view->claim, "value"); }

static uint64_t lifetime_ms(const json_t *claim) {
    return MISSED_RENEWALS * (uint64_t)(uint32_t)kl_json_get_integer(claim, "period_ms");
}

static bool has_ended(const json_t *claim) {
    const char *space = kl_json_get_text(claim, "pid_space");
    return !claim || json_is_true(json_object_get(claim, "released")) ||
           (*space && !strcmp(space, pid_space().text) &&
            !kl_process_is_alive((uint32_t)kl_json_get_integer(claim, "pid")));
}

bool kl_claim_view_is_free(const kl_claim_view *view) {
    return has_ended(view->claim) || kl_now_ms() - view->changed_ms >= lifetime_ms(view->claim);
}

bool kl_claim_view_seems_held(const kl_claim_view *view) {
    uint64_t renewed_ms = (uint64_t)kl_json_get_integer(view->claim, "renewed_us") / 1000;
    return !has_ended(view->claim) &&
           kl_wall_us() / 1000 < renewed_ms + lifetime_ms(view->claim) + CLOCK_SKEW_MS;
}

void kl_claim_view_free(kl_claim_view *view) {
    json_decref(view->claim);
    view->claim = NULL;
    view->number = 0;
}

struct kl_claim {
    kl_storage storage;
    kl_path key, next_key;
    json_t *json;
    uint32_t period_ms;
    atomic_bool lost;
    kl_thread thread;
};

static kl_code write_claim(kl_claim *claim, kl_put_mode mode, kl_error *err) {
    json_object_set_new(claim->json, "renewed_us", json_integer((json_int_t)kl_wall_us()));
    return kl_storage_put_json(&claim->storage, claim->key.text, claim->json, mode, err);
}

/* A put whose reply was lost is repeated, and then meets its own object. */
static kl_code create(kl_claim *claim, kl_error *err) {
    kl_code rc = write_claim(claim, KL_PUT_IF_ABSENT, err);
    json_t *winner;
    if (rc != KL_ECONFLICT || kl_storage_get_json(&claim->storage, claim->key.text, &winner, err))
        return rc ? err->code : KL_OK;
    bool is_own = kl_json_get_id(winner, "holder") == kl_json_get_id(claim->json, "holder");
    json_decref(winner);
    return is_own ? KL_OK : kl_fail(err, KL_ECONFLICT, 0, "another process was quicker");
}

/* A failure is left to the next round. The job's other requests report an outage. */
static void *renew(void *context) {
    kl_claim *claim = context;
    kl_error ignored;
    for (uint32_t round = 1; !claim->lost && kl_thread_rest(&claim->thread, claim->period_ms); round++) {
        write_claim(claim, KL_PUT_DURABLE, &ignored);
        if (round % RENEWALS_PER_LOOK == 0)
            claim->lost = !kl_storage_stat(&claim->storage, claim->next_key.text, &(uint64_t){0}, &ignored);
    }
    return NULL;
}

static void free_claim(kl_claim *claim) {
    json_decref(claim->json);
    free(claim);
}

kl_code kl_claim_take(const kl_claim_view *view, json_t *value, uint32_t period_ms, kl_claim **out,
                      kl_error *err) {
    kl_claim *claim = calloc(1, sizeof *claim);
    *out = NULL;
    if (!claim) return kl_fail_memory(err);
    claim->storage = (kl_storage){.backend = view->storage->backend, .url = view->storage->url};
    claim->key = key_of(&view->series, view->number + 1);
    claim->next_key = key_of(&view->series, view->number + 2);
    claim->period_ms = period_ms;
    claim->json = json_pack("{so so sI sI sO*}", "holder", kl_json_id(kl_random_id()), "pid_space",
                            kl_json_text(pid_space().text), "pid", (json_int_t)getpid(), "period_ms",
                            (json_int_t)period_ms, "value", value);
    kl_code rc = claim->json ? create(claim, err) : kl_fail_memory(err);
    claim->storage.is_impatient = true;
    claim->storage.cancel = &claim->thread.stopping;
    if (!rc) rc = kl_thread_start(&claim->thread, renew, claim, err);
    if (rc)
        free_claim(claim);
    else
        *out = claim;
    return rc;
}

bool kl_claim_is_lost(const kl_claim *claim) { return claim->lost; }

void kl_claim_release(kl_claim *claim) {
    if (!claim) return;
    kl_thread_join(&claim->thread);
    claim->storage.cancel = NULL;
    json_object_set_new(claim->json, "released", json_true());
    if (!claim->lost) write_claim(claim, KL_PUT_DURABLE, &(kl_error){0});
    free_claim(claim);
}
