#include "data/dataset/index_lead.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/hash.h"

/* Some stores take only one write a second to a key. */
enum { BEAT_MS = 1500, SILENCE_MS = 8000, BEAT_BYTES = 24 };

static kl_path lead_key(const kl_index_lead *lead) { return kl_path_of("%s/lead", lead->prefix); }

static kl_code put_beat(kl_index_lead *lead, const char *key, kl_put_mode mode, kl_error *err) {
    uint64_t beat[] = {lead->id, lead->beats++, lead->least_rows};
    return kl_storage_put(lead->storage, key, beat, sizeof beat, mode, err);
}

static void *keep_beating(void *context) {
    kl_index_lead *lead = context;
    while (kl_thread_rest(&lead->heartbeat, BEAT_MS))
        put_beat(lead, lead_key(lead).text, KL_PUT_REPORT, &(kl_error){0});
    return NULL;
}

static kl_code take_lead(kl_index_lead *lead, kl_error *err) {
    lead->is_leading = true;
    return kl_thread_start(&lead->heartbeat, keep_beating, lead, err);
}

static kl_code compete(kl_index_lead *lead, const char *key, kl_error *err) {
    kl_code rc = put_beat(lead, key, KL_PUT_IF_ABSENT, err);
    return rc == KL_ECONFLICT ? KL_OK : rc ? rc : take_lead(lead, err);
}

static kl_code follow(kl_index_lead *lead, const kl_buf *beat, kl_error *err) {
    kl_reader in = {.at = beat->data, .left = beat->size};
    if (kl_read_u64(&in) == lead->id) return take_lead(lead, err); /* The reply to our own write was lost. */
    kl_read_u64(&in);
    lead->least_rows = kl_read_u64(&in);
    uint64_t hash = kl_hash(beat->data, beat->size, 0), now_ms = kl_now_ms();
    if (hash != lead->seen) {
        lead->seen = hash;
        lead->seen_ms = now_ms;
        lead->takeovers = 0;
    }
    if (now_ms - lead->seen_ms < SILENCE_MS) return KL_OK;
    /* Those who saw the same last beat compete for one key, and for the next if its winner never beats. */
    lead->seen_ms = now_ms;
    return compete(lead,
                   kl_path_of("%s/after-%016" PRIx64 "-%" PRIu64, lead->prefix, hash, lead->takeovers++).text,
                   err);
}

kl_code kl_index_lead_poll(kl_index_lead *lead, kl_error *err) {
    if (!lead->id) lead->id = kl_random_id();
    kl_buf beat = {0};
    kl_code rc =
        kl_storage_get_range(lead->storage, lead_key(lead).text, 0, BEAT_BYTES, &beat, &(uint64_t){0}, err);
    if (rc == KL_ENOTFOUND)
        rc = compete(lead, lead_key(lead).text, err);
    else if (!rc)
        rc = follow(lead, &beat, err);
    kl_buf_free(&beat);
    return rc;
}

void kl_index_lead_end(kl_index_lead *lead) {
    if (!lead->is_leading) return;
    kl_thread_join(&lead->heartbeat);
    kl_storage_remove(lead->storage, lead_key(lead).text,
                      &(kl_error){0}); /* Failing that, it falls silent. */
    lead->is_leading = false;
}
