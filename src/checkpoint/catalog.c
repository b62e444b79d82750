#include "checkpoint/catalog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job/job_dir.h"

kl_code kl_catalog_list(kl_storage *storage, kl_strings *names, kl_error *err) {
    kl_code rc = kl_storage_list(storage, KL_CHECKPOINTS_FOLDER, names, err);
    for (size_t i = names->count; i--;) {
        if (kl_checkpoint_term(names->at[i])) continue;
        free(names->at[i]);
        kl_list_remove(names, i);
    }
    return rc;
}

kl_code kl_catalog_term(kl_storage *storage, uint32_t *term, kl_error *err) {
    kl_strings names = {0};
    kl_code rc = kl_catalog_list(storage, &names, err);
    *term = names.count ? kl_checkpoint_term(names.at[names.count - 1]) : 0;
    kl_strings_free(&names);
    return rc;
}

kl_code kl_catalog_newest(kl_storage *storage, const kl_catalog *catalog, const char *below, kl_manifest *out,
                          kl_strings *damaged, kl_error *err) {
    kl_strings names = {0};
    *out = (kl_manifest){0};
    kl_code rc = kl_catalog_list(storage, &names, err);
    for (size_t i = names.count; !rc && i--;) {
        if (*below && strcmp(names.at[i], below) >= 0) continue;
        rc = kl_manifest_read(storage, catalog, names.at[i], out, err);
        if (!rc) break;
        kl_manifest_free(out);
        if (rc == KL_ECORRUPT || rc == KL_EIO)
            rc = kl_strings_add(damaged, err->text) ? KL_OK : kl_fail_memory(err);
        if (rc == KL_ENOTFOUND) rc = KL_OK;
    }
    kl_strings_free(&names);
    return rc;
}

kl_checkpoint_name kl_commit_best_checkpoint(const kl_commit *commit) {
    kl_checkpoint_name name = {""};
    if (commit->validation.best_step < commit->step)
        snprintf(name.text, sizeof name.text, "%s", commit->validation.best_checkpoint);
    return name;
}

/* A best of the manifest's own step is pinned too, since the commits of later steps will name that one. */
static kl_code pinned_by(const kl_manifest *manifest, kl_checkpoint_name *name, kl_error *err) {
    kl_commit commit = {0};
    bool fits = kl_commit_read(kl_span_of(&manifest->commit), &commit);
    snprintf(name->text, sizeof name->text, "%s", commit.validation.best_checkpoint);
    kl_commit_free(&commit);
    return fits ? KL_OK : kl_fail_memory(err);
}

kl_code kl_catalog_best(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *last,
                        kl_manifest *out, kl_error *err) {
    kl_checkpoint_name best;
    *out = (kl_manifest){0};
    if (pinned_by(last, &best, err)) return err->code;
    bool is_earlier = *best.text && kl_checkpoint_step(best.text) < last->step;
    return kl_manifest_read(storage, catalog, is_earlier ? best.text : last->name.text, out, err);
}

kl_code kl_catalog_model(kl_storage *storage, const kl_catalog *catalog, int64_t last_step, kl_manifest *out,
                         kl_error *err) {
    kl_manifest last;
    kl_strings damaged = {0};
    *out = (kl_manifest){0};
    kl_code rc = kl_catalog_newest(storage, catalog, "", &last, &damaged, err);
    if (!rc && (!*last.name.text || last.step != last_step))
        rc = kl_fail(err, KL_ENOTFOUND, 0, "%s",
                     damaged.count ? damaged.at[0] : "the last checkpoint is gone");
    if (!rc) rc = kl_catalog_best(storage, catalog, &last, out, err);
    kl_strings_free(&damaged);
    kl_manifest_free(&last);
    return rc;
}

static bool share_a_file(const kl_manifest *a, const kl_manifest *b) {
    for (size_t f = 0; f < a->files.count; f++)
        if (kl_manifest_uses(b, a->files.at[f].name.text)) return true;
    return false;
}

/* What a checkpoint may be kept for. Each of the first three pins the best that is PINNERS places further on.
 */
enum { NEWER, OLDER, APART, PINNERS, BEST = PINNERS, BEFORE_BEST = 2 * PINNERS, PURPOSES };

typedef struct {
    const kl_manifest *at[PURPOSES]; /* Each is NULL if there is none. */
    kl_manifest read[PURPOSES];      /* These own the ones that were read from the storage. */
    /* A best whose manifest cannot be read. Nothing says which files it needs, so all up to it stay. */
    kl_checkpoint_name unreadable;
} kept_checkpoints;

static bool is_kept(const kept_checkpoints *kept, const char *name) {
    for (size_t k = 0; k < PURPOSES; k++)
        if (kept->at[k] && !strcmp(kept->at[k]->name.text, name)) return true;
    return strcmp(name, kept->unreadable.text) <= 0;
}

static bool is_used(const kept_checkpoints *kept, const char *file) {
    for (size_t k = 0; k < PURPOSES; k++)
        if (kept->at[k] && kl_manifest_uses(kept->at[k], file)) return true;
    return false;
}

/* Keeps the newest sound checkpoint before `below` that shares no file with `from`, if there is one. */
static void keep_apart(kl_storage *storage, const kl_catalog *catalog, const kl_strings *names,
                       const kl_manifest *from, const kl_manifest *below, kept_checkpoints *kept,
                       size_t purpose) {
    kl_manifest *apart = &kept->read[purpose];
    for (size_t i = names->count; !kept->at[purpose] && i--;) {
        if (strcmp(names->at[i], below->name.text) >= 0) continue;
        if (!kl_manifest_read(storage, catalog, names->at[i], apart, &(kl_error){0}) &&
            !share_a_file(from, apart))
            kept->at[purpose] = apart;
        else
            kl_manifest_free(apart);
    }
}

static kl_code keep_pinned(kl_storage *storage, const kl_catalog *catalog, const kl_strings *names,
                           kept_checkpoints *kept, kl_error *err) {
    for (size_t k = 0; k < PINNERS; k++) {
        kl_checkpoint_name best = {""};
        if (kept->at[k] && pinned_by(kept->at[k], &best, err)) return err->code;
        if (!*best.text) continue;
        kl_code rc = kl_manifest_read(storage, catalog, best.text, &kept->read[BEST + k], err);
        if (!rc) kept->at[BEST + k] = &kept->read[BEST + k];
        if (rc && k == NEWER) kept->unreadable = best;
    }
    if (!kept->at[BEST]) return KL_OK;
    keep_apart(storage, catalog, names, kept->at[BEST], kept->at[BEST], kept, BEFORE_BEST);
    /* If all earlier ones share a file with it, the one before it at least does without its own files. */
    keep_apart(storage, catalog, names, &(kl_manifest){0}, kept->at[BEST], kept, BEFORE_BEST);
    return KL_OK;
}

/* The manifest goes first, so that no checkpoint is ever seen with files missing. */
static kl_code remove_unused(kl_storage *storage, const char *name, const kept_checkpoints *kept,
                             kl_error *err) {
    kl_path prefix = kl_checkpoint_key(name);
    kl_strings files = {0};
    kl_code rc = kl_storage_remove(storage, kl_manifest_key(name).text, err);
    if (!rc) rc = kl_storage_list(storage, prefix.text, &files, err);
    bool used = false;
    for (size_t f = 0; !rc && f < files.count; f++) {
        kl_path file = kl_path_of("%s/%s", name, files.at[f]);
        if (is_used(kept, file.text))
            used = true;
        else
            rc = kl_storage_remove(storage, kl_checkpoint_key(file.text).text, err);
    }
    kl_strings_free(&files);
    if (!rc && !used) rc = kl_storage_remove(storage, prefix.text, err);
    return rc;
}

kl_code kl_catalog_tidy(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *newer,
                        const kl_manifest *older, bool pins, kl_error *err) {
    kl_strings names = {0};
    kept_checkpoints kept = {.at = {[NEWER] = newer, [OLDER] = older}};
    kl_code rc = kl_catalog_list(storage, &names, err);
    bool succeeded =
        names.count && kl_checkpoint_term(names.at[names.count - 1]) > kl_checkpoint_term(newer->name.text);
    if (!rc && !succeeded) {
        if (share_a_file(newer, older)) keep_apart(storage, catalog, &names, newer, older, &kept, APART);
        if (pins) rc = keep_pinned(storage, catalog, &names, &kept, err);
    }
    for (size_t i = names.count; !rc && !succeeded && i--;)
        if (strcmp(names.at[i], older->name.text) < 0 && !is_kept(&kept, names.at[i]))
            rc = remove_unused(storage, names.at[i], &kept, err);
    for (size_t k = 0; k < PURPOSES; k++) kl_manifest_free(&kept.read[k]);
    kl_strings_free(&names);
    return rc;
}
