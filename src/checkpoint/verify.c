#include "checkpoint/verify.h"

#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "checkpoint/server_file.h"
#include "job/job_dir.h"

enum { MOST_ROUNDS = 20 };

typedef struct {
    kl_storage *storage;
    kl_catalog catalog;
    bool thorough;
    json_t *entries; /* The oldest comes first. */
    json_t *needed;  /* Its keys are the checkpoints whose files later ones use. */
    int64_t resume_step;
    bool overtaken; /* The job deleted a checkpoint while it was being read. */
} verification;

static bool is_damage(kl_code code) { return code == KL_ECORRUPT || code == KL_EIO || code == KL_ENOTFOUND; }

static bool has_manifest(const verification *a, const char *name) {
    uint64_t size_bytes;
    return kl_storage_stat(a->storage, kl_manifest_key(name).text, &size_bytes, &(kl_error){0}) !=
           KL_ENOTFOUND;
}

static kl_code note_problem(json_t *problems, kl_error *err) {
    if (!is_damage(err->code)) return err->code;
    return json_array_append_new(problems, kl_json_text(err->text)) ? kl_fail_memory(err) : KL_OK;
}

static kl_code check_files(verification *a, const kl_manifest *manifest, json_t *entry, kl_error *err) {
    json_t *files = json_object_get(entry, "files");
    for (uint32_t f = 0; f < manifest->files.count; f++) {
        const char *name = manifest->files.at[f].name.text;
        if (json_array_append_new(files, kl_json_text(name)) ||
            json_object_setn_new_nocheck(a->needed, name, strcspn(name, "/"), json_true()))
            return kl_fail_memory(err);
        if (kl_blocks_check(a->storage, manifest, f, a->thorough, err) &&
            note_problem(json_object_get(entry, "problems"), err))
            return err->code;
    }
    return KL_OK;
}

static kl_code conclude(verification *a, const char *name, json_t *entry, bool finished, kl_error *err) {
    bool damaged = json_array_size(json_object_get(entry, "problems"));
    if (damaged && !has_manifest(a, name)) { /* A running job deletes the manifest first. */
        a->overtaken = true;
        return KL_OK;
    }
    if (!finished && json_object_get(a->needed, name)) return KL_OK;
    if (finished && !damaged && a->resume_step < 0) a->resume_step = kl_checkpoint_step(name);
    const char *state = damaged ? "damaged" : finished ? "ok" : "unfinished";
    if (json_object_set_new(entry, "state", json_string(state)) || json_array_insert(a->entries, 0, entry))
        return kl_fail_memory(err);
    return KL_OK;
}

static kl_code examine(verification *a, const char *name, kl_error *err) {
    kl_manifest manifest;
    kl_code rc = kl_manifest_read(a->storage, &a->catalog, name, &manifest, err);
    if (rc) kl_manifest_free(&manifest);
    bool finished = rc != KL_ENOTFOUND;
    json_t *entry =
        json_pack("{ss sI sn sI sI s[] s[]}", "name", name, "step", (json_int_t)kl_checkpoint_step(name),
                  "state", "bytes", (json_int_t)kl_manifest_bytes(&manifest, false), "own_bytes",
                  (json_int_t)kl_manifest_bytes(&manifest, true), "files", "problems");
    if (!entry)
        rc = kl_fail_memory(err);
    else if (rc)
        rc = finished ? note_problem(json_object_get(entry, "problems"), err) : KL_OK;
    else
        rc = check_files(a, &manifest, entry, err);
    if (!rc) rc = conclude(a, name, entry, finished, err);
    json_decref(entry);
    kl_manifest_free(&manifest);
    return rc;
}

static kl_code examine_all(verification *a, kl_error *err) {
    kl_strings names = {0};
    json_array_clear(a->entries);
    a->overtaken = false;
    kl_code rc = kl_catalog_list(a->storage, &names, err);
    if (!a->catalog.spec) kl_strings_free(&names); /* These were begun after the spec was looked for. */
    for (size_t i = names.count; !rc && i--;) rc = examine(a, names.at[i], err);
    if (!rc && names.count &&
        a->resume_step < 0) { /* The job may have replaced them all since the listing. */
        kl_strings now = {0};
        rc = kl_catalog_list(a->storage, &now, err);
        a->overtaken |= now.count && strcmp(now.at[now.count - 1], names.at[names.count - 1]) != 0;
        kl_strings_free(&now);
    }
    kl_strings_free(&names);
    return rc;
}

kl_code kl_checkpoints_verify(kl_storage *storage, bool thorough, json_t **out, kl_error *err) {
    verification a = {.storage = storage, .thorough = thorough, .resume_step = -1};
    kl_spec *spec;
    *out = NULL;
    kl_code rc = kl_job_dir_id(storage, &a.catalog.job_id, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0, "%s holds no job: name the folder that was given as --out",
                       storage->url.text);
    if (rc || kl_job_dir_read_spec(storage, &spec, err)) return err->code;
    a.catalog.spec = spec;
    a.entries = json_array();
    a.needed = json_object();
    rc = a.entries && a.needed ? examine_all(&a, err) : kl_fail_memory(err);
    for (int round = 1; !rc && a.overtaken && a.resume_step < 0; round++)
        rc = round < MOST_ROUNDS ? examine_all(&a, err)
                                 : kl_fail(err, KL_EAGAIN, 0,
                                           "the job replaces its checkpoints faster than they can be read: "
                                           "stop it, or raise its --checkpoint-interval");
    if (!rc)
        *out = json_pack("{sO so}", "checkpoints", a.entries, "resume_step",
                         a.resume_step < 0 ? json_null() : json_integer(a.resume_step));
    json_decref(a.entries);
    json_decref(a.needed);
    kl_spec_free(spec);
    return rc || *out ? rc : kl_fail_memory(err);
}
