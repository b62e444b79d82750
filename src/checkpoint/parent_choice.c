#include "checkpoint/parent_choice.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/parent_source.h"
#include "job/job_dir.h"
#include "job/parent.h"

/* The job's processes may run in other working folders, and a link may later lead elsewhere. */
static bool resolve(const char *path, kl_path *out) {
    kl_storage bucket;
    if (kl_is_bucket_url(path) && !kl_storage_open(&bucket, path, &(kl_error){0})) {
        *out = bucket.url;
        return true;
    }
    if (realpath(path, out->text)) return true;
    *out = kl_path_of("%s", path);
    return false;
}

bool kl_parent_paths_match(const char *a, const char *b) {
    kl_path first, second;
    bool has_first = resolve(a, &first), has_second = resolve(b, &second);
    return (!has_first && !has_second) || !strcmp(first.text, second.text);
}

/* The worker declares its changes again, so they are left out. Damage is reported by whoever needs the spec.
 */
static json_t *read_stored(const char *folder) {
    kl_storage storage;
    kl_spec *spec = NULL;
    kl_error ignored;
    if (folder && !kl_storage_open(&storage, folder, &ignored))
        kl_job_dir_read_spec(&storage, &spec, &ignored);
    json_t *stored = spec ? json_incref(kl_spec_parent(spec)) : NULL;
    json_object_clear(json_object_get(stored, "changes"));
    kl_spec_free(spec);
    return stored;
}

static kl_code describe(const char *path, bool verifies, json_t **out, kl_error *err) {
    kl_parent_source source;
    kl_thread_pool *pool = verifies ? kl_thread_pool_new(kl_usable_cores()) : NULL;
    kl_code rc = kl_parent_source_open(&source, NULL, path, err);
    if (!rc && verifies) rc = kl_parent_source_verify(&source, pool, err);
    *out = rc ? NULL : json_incref(source.description);
    kl_parent_source_close(&source);
    kl_thread_pool_free(pool);
    return rc;
}

static bool is_same_parent(const json_t *a, const json_t *b) {
    return json_equal(json_object_get(a, "model_sha256"), json_object_get(b, "model_sha256")) &&
           !json_object_get(a, "checkpoint") == !json_object_get(b, "checkpoint");
}

kl_code kl_parent_choose(const char *given, const char *folder, bool thorough, json_t **out, kl_error *err) {
    kl_path path, child;
    *out = NULL;
    if (kl_path_or_bucket_check(given, err)) return kl_wrap(err, "cannot start from %s", given);
    bool exists = resolve(given, &path);
    if (folder && resolve(folder, &child) && !strcmp(path.text, child.text))
        return kl_fail(err, KL_EINVAL, 0,
                       "cannot start from %s, which is the job's own folder: a parent is only read, so give "
                       "the new job another --out",
                       given);
    json_t *stored = read_stored(folder);
    bool is_as_stored = stored && (!exists || !strcmp(path.text, kl_json_get_text(stored, "path")));
    kl_code rc = is_as_stored && !thorough ? KL_OK : describe(path.text, thorough && !stored, out, err);
    if (*out ? stored && is_same_parent(stored, *out) : is_as_stored) {
        KL_SWAP(*out, stored);
        rc = KL_OK;
    } else if (*out && stored) {
        rc = kl_fail(
            err, KL_ECONFLICT, 0,
            "the job in %s began with another model than %s now holds: name the parent that was at %s, "
            "or choose another --out",
            folder, given, kl_json_get_text(stored, "path"));
        json_decref(*out);
        *out = NULL;
    }
    json_decref(stored);
    return rc;
}
