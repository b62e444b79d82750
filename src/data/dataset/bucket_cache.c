#include "data/dataset/bucket_cache.h"

#include <stdlib.h>

#include "base/clock.h"
#include "data/dataset/index_lead.h"
#include "data/dataset/shared_parse.h"
#include "data/formats/bucket_files.h"

enum { FIRST_POLL_MS = 100, LAST_POLL_MS = 1000 };

/* KL_ENOTFOUND if the note is absent or damaged. */
static kl_code load_note(kl_storage *bucket, const char *key, kl_cache *cache, kl_input *input,
                         kl_error *err) {
    kl_buf note = {0};
    kl_code rc = kl_storage_get(bucket, key, INT32_MAX, &note, err);
    if (!rc && !kl_cache_decode_note(&note, cache, input))
        rc = kl_fail(err, KL_ENOTFOUND, 0, "%s is damaged", kl_storage_name(bucket, key).text);
    kl_buf_free(&note);
    return rc;
}

static kl_code store(kl_storage *bucket, const char *key, kl_buf *bytes, kl_error *err) {
    kl_code rc = bytes->failed ? kl_fail_memory(err)
                               : kl_storage_put(bucket, key, bytes->data, bytes->size, KL_PUT_DURABLE, err);
    kl_buf_free(bytes);
    return rc;
}

static kl_code store_note(kl_storage *bucket, const char *key, const kl_cache *cache, const kl_input *input,
                          kl_error *err) {
    kl_buf note = {0};
    kl_cache_encode_note(cache, input, &note);
    return store(bucket, key, &note, err);
}

/* Opens the records of cache->content. KL_ENOTFOUND if their index is absent or damaged. */
static kl_code load_records(kl_storage *bucket, kl_cache *cache, kl_error *err) {
    kl_path key = kl_cache_name(KL_RECORDS_PREFIX, cache->content);
    cache->bucket = *bucket;
    cache->path = kl_storage_name(bucket, key.text);
    kl_buf bytes = {0};
    kl_code rc = kl_storage_get(bucket, key.text, INT32_MAX, &bytes, err);
    if (!rc && !kl_cache_decode_segmented(&bytes, cache))
        rc = kl_fail(err, KL_ENOTFOUND, 0, "%s is damaged", cache->path.text);
    kl_buf_free(&bytes);
    return rc;
}

/* ---- Indexing ---- */

typedef struct {
    const kl_cache_request *request;
    const kl_input *input;
    kl_storage bucket;
    uint64_t stamp;
    kl_path prefix;
    kl_index_lead lead;
} indexing;

static kl_code begin_indexing(indexing *x, const kl_cache_request *request, const kl_input *input,
                              kl_error *err) {
    *x = (indexing){request, input, .lead = {.storage = &x->bucket, .prefix = x->prefix.text}};
    if (kl_storage_open(&x->bucket, request->folder, err) ||
        kl_cache_stamp(request, input, &x->stamp, &(uint64_t){0}, err))
        return err->code;
    x->prefix = kl_cache_name(".kilter-indexing-", x->stamp);
    return KL_OK;
}

typedef enum { LEAD, LEAD_ALONE, HELP } pass_role;

/* The lead's pass leaves in `out` what is to be stored under the records' name. */
static kl_code run_pass(indexing *x, pass_role role, kl_cache *cache, kl_buf *out, kl_error *err) {
    const kl_cache_request *request = x->request;
    kl_segments segments = {0};
    kl_shared_parse *shared =
        kl_shared_parse_new((kl_shared_parse_options){&x->bucket, x->prefix.text, &request->options->log,
                                                      role == LEAD_ALONE, &segments, &x->lead.least_rows});
    if (!shared) return kl_fail_memory(err);
    kl_record_source source = role == HELP ? kl_shared_parse_help(shared) : kl_shared_parse_lead(shared);
    kl_buf index = {0};
    kl_code rc = kl_cache_index_records(&source, x->input, request->options, kl_cache_given_columns(request),
                                        request->labels, cache, &index, err);
    if (!rc) kl_cache_encode_segmented(&segments, &index, out);
    kl_buf_free(&index);
    kl_shared_parse_free(shared);
    free(segments.at);
    return rc;
}

/* Parses the files into a closed cache. If it is to replace `damaged`, they must hold the same records. */
static kl_code build(indexing *x, const kl_cache *damaged, kl_cache *cache, kl_error *err) {
    kl_buf records = {0};
    kl_code rc = run_pass(x, damaged ? LEAD_ALONE : LEAD, cache, &records, err);
    if (rc == KL_ECORRUPT && !damaged) {
        kl_cache_close(cache);
        rc = run_pass(x, LEAD_ALONE, cache, &records, err);
    }
    cache->stamp = x->stamp;
    if (!rc) rc = kl_cache_check_built(x->request, x->input, cache, damaged, err);
    kl_path key = kl_cache_name(KL_RECORDS_PREFIX, cache->content);
    if (!rc) rc = store(&x->bucket, key.text, &records, err);
    kl_buf_free(&records);
    if (!rc) rc = store_note(&x->bucket, kl_cache_name(KL_NOTE_PREFIX, x->stamp).text, cache, x->input, err);
    return rc ? rc : load_records(&x->bucket, cache, err);
}

/* What a helper cannot parse is left to the lead, which reports the error. */
static void help(indexing *x) {
    kl_cache unused = {.fd = -1};
    run_pass(x, HELP, &unused, NULL, &(kl_error){0});
    kl_cache_close(&unused);
}

/* Opens the records of these very files. KL_ENOTFOUND, with the cache closed, if they have not been parsed.
 */
static kl_code find(indexing *x, kl_cache *cache, kl_error *err) {
    kl_input files = {0};
    kl_code rc = load_note(&x->bucket, kl_cache_name(KL_NOTE_PREFIX, x->stamp).text, cache, &files, err);
    if (!rc) rc = load_records(&x->bucket, cache, err);
    kl_input_free(&files);
    if (rc) kl_cache_close(cache);
    return rc;
}

static kl_code find_or_index(indexing *x, kl_cache *out, kl_error *err) {
    bool helped = false;
    for (uint64_t helped_rows = 0, pause_ms = FIRST_POLL_MS;;) {
        /* An earlier lead may have finished just before this process took its place. */
        kl_code rc = find(x, out, err);
        if (rc != KL_ENOTFOUND) return rc;
        if (x->lead.is_leading) return build(x, NULL, out, err);
        if (kl_index_lead_poll(&x->lead, err)) return err->code;
        if (x->lead.is_leading) continue;
        if (!helped)
            kl_logf(&x->request->options->log, "helping another process to index the data in %s",
                    x->bucket.url.text);
        if (!helped || helped_rows != x->lead.least_rows) {
            helped = true;
            helped_rows = x->lead.least_rows;
            help(x);
        }
        kl_sleep_ms(pause_ms);
        pause_ms = KL_MIN(2 * pause_ms, LAST_POLL_MS);
    }
}

/* ---- The back end ---- */

static kl_code open_cache(const kl_cache_request *request, const kl_input *input, kl_cache *out,
                          kl_error *err) {
    indexing x;
    *out = (kl_cache){.fd = -1};
    kl_code rc = begin_indexing(&x, request, input, err) ? err->code : find_or_index(&x, out, err);
    kl_index_lead_end(&x.lead);
    return rc;
}

static kl_code repair_cache(const kl_cache_request *request, const kl_input *input, kl_cache *cache,
                            kl_error *err) {
    indexing x;
    kl_cache fresh = {.fd = -1};
    kl_code rc = begin_indexing(&x, request, input, err) ? err->code : build(&x, cache, &fresh, err);
    if (!rc) KL_SWAP(cache->segments, fresh.segments);
    kl_cache_close(&fresh);
    return rc && rc != KL_EUNAVAILABLE ? kl_cache_fail_lost(cache, err) : rc;
}

static kl_code open_noted(const kl_cache_request *request, const kl_input *input, kl_cache *cache,
                          kl_error *err) {
    kl_storage bucket;
    if (kl_storage_open(&bucket, request->folder, err)) return err->code;
    kl_code rc = load_records(&bucket, cache, err);
    if (rc != KL_ENOTFOUND) return rc;
    return repair_cache(request, input, cache, err) ? err->code : load_records(&bucket, cache, err);
}

static kl_code read_pin(const char *pin, kl_cache *cache, kl_input *input, kl_error *err) {
    kl_storage bucket;
    const char *key;
    return kl_bucket_open(pin, &bucket, &key, err) ? err->code : load_note(&bucket, key, cache, input, err);
}

/* Every worker pins the same data, and a store may refuse many writes to one key. */
static kl_code write_pin(const kl_cache *cache, const kl_input *input, const char *pin, kl_error *err) {
    kl_cache pinned = {.fd = -1};
    kl_input files = {0};
    bool is_there = !read_pin(pin, &pinned, &files, err) && pinned.content == cache->content;
    kl_input_free(&files);
    kl_cache_close(&pinned);
    if (is_there) return KL_OK;
    kl_storage bucket;
    const char *key;
    return kl_bucket_open(pin, &bucket, &key, err) ? err->code : store_note(&bucket, key, cache, input, err);
}

const kl_cache_backend kl_bucket_cache = {open_cache, open_noted, repair_cache, write_pin, read_pin};
