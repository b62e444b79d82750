#include "checkpoint/catalog.h"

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

static bool share_a_file(const kl_manifest *a, const kl_manifest *b) {
    for (size_t f = 0; f < a->files.count; f++)
        if (kl_manifest_uses(b, a->files.at[f].name.text)) return true;
    return false;
}

/* The manifest goes first, so that no checkpoint is ever seen with files missing. */
static kl_code remove_unused(kl_storage *storage, const char *name, const kl_manifest *const kept[3],
                             kl_error *err) {
    kl_path prefix = kl_checkpoint_key(name);
    kl_strings files = {0};
    kl_code rc = kl_storage_remove(storage, kl_manifest_key(name).text, err);
    if (!rc) rc = kl_storage_list(storage, prefix.text, &files, err);
    bool used = false;
    for (size_t f = 0; !rc && f < files.count; f++) {
        kl_path file = kl_path_of("%s/%s", name, files.at[f]);
        if (kl_manifest_uses(kept[0], file.text) || kl_manifest_uses(kept[1], file.text) ||
            kl_manifest_uses(kept[2], file.text))
            used = true;
        else
            rc = kl_storage_remove(storage, kl_checkpoint_key(file.text).text, err);
    }
    kl_strings_free(&files);
    if (!rc && !used) rc = kl_storage_remove(storage, prefix.text, err);
    return rc;
}

kl_code kl_catalog_tidy(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *newer,
                        const kl_manifest *older, kl_error *err) {
    kl_strings names = {0};
    kl_manifest apart = {0};
    bool have_apart = !share_a_file(newer, older);
    kl_code rc = kl_catalog_list(storage, &names, err);
    bool succeeded =
        names.count && kl_checkpoint_term(names.at[names.count - 1]) > kl_checkpoint_term(newer->name.text);
    for (size_t i = names.count; !rc && !succeeded && i--;) {
        if (strcmp(names.at[i], older->name.text) >= 0) continue;
        if (!have_apart) {
            have_apart =
                !kl_manifest_read(storage, catalog, names.at[i], &apart, err) && !share_a_file(newer, &apart);
            if (have_apart) continue;
            kl_manifest_free(&apart);
        }
        rc = remove_unused(storage, names.at[i], (const kl_manifest *[]){newer, older, &apart}, err);
    }
    kl_manifest_free(&apart);
    kl_strings_free(&names);
    return rc;
}
