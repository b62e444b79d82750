#include "compat/pserver/checkpoints.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "compat/etcd/resume_pass.h"

static kl_path key_of(uint32_t index) { return kl_path_of("checkpoints/%u", index); }
void kl_pserver_checkpoints_free(kl_pserver_checkpoints *self) { json_decref(self->last_good); }

static kl_path path_of(const kl_pserver_checkpoints *self, const char *name) {
    return kl_path_of("%s/%s", self->folder.text, name);
}

kl_path kl_pserver_checkpoints_path(const kl_pserver_checkpoints *self, uint32_t index,
                                    const char *extension) {
    if (!self->name_hash) return kl_path_of("%s/server-%u.%s", self->folder.text, index, extension);
    return kl_path_of("%s/server-%u-%016" PRIx64 ".%s", self->folder.text, index, self->name_hash, extension);
}

kl_code kl_pserver_checkpoints_read_record(const kl_pserver_checkpoints *self, uint32_t index, json_t **out,
                                           kl_error *err) {
    kl_code rc = kl_fs_read_json(kl_pserver_checkpoints_path(self, index, "json").text, out, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_pserver_checkpoints_is_known(const kl_pserver_checkpoints *self, uint32_t index, bool *known,
                                        kl_error *err) {
    kl_code rc = kl_store_watch(self->store, key_of(index).text, 0, 0, err);
    *known = !rc;
    return rc == KL_EAGAIN ? KL_OK : rc;
}

kl_code kl_pserver_checkpoints_check_folder(const char *folder, kl_error *err) {
    kl_atomic_file probe = {0};
    kl_code rc = kl_fs_make_folders(folder, err);
    if (!rc) rc = kl_atomic_file_open(&probe, kl_path_of("%s/probe", folder).text, err);
    kl_atomic_file_close(&probe);
    return rc;
}

/* The folder may be mounted elsewhere than it was for the writer. */
static kl_code restore_file(kl_pserver_checkpoints *self, json_t *record, kl_parameter_set *out,
                            kl_error *err) {
    kl_path path = path_of(self, kl_json_get_text(record, "uuid"));
    if (access(path.text, F_OK)) path = kl_path_of("%s", kl_json_get_text(record, "path"));
    if (kl_parameters_read(path.text, (uint32_t)kl_json_get_integer(record, "crc32"), out, err))
        return err->code;
    kl_logf(&self->info, "restored %s, at push %" PRIu64, path.text, out->version);
    json_decref(self->last_good);
    self->last_good = json_copy(record);
    json_object_del(self->last_good, "previous");
    return self->last_good ? KL_OK : kl_fail_memory(err);
}

static kl_code restore_newest(kl_pserver_checkpoints *self, json_t *record, kl_parameter_set *out,
                              kl_error *err) {
    if (!*kl_json_get_text(record, "uuid"))
        return kl_fail(err, KL_ECORRUPT, 0, "its record names no checkpoint");
    json_t *previous = json_object_get(record, "previous");
    kl_code rc = restore_file(self, record, out, err);
    if (!rc || rc == KL_ENOMEM || !previous) return rc;
    kl_logf(&self->warning, "%s; trying the checkpoint before it", err->text);
    return restore_file(self, previous, out, err);
}

/* Returns how this server's file names begin. The lineage is in them because jobs with separate stores may
 * share a folder. */
static kl_path prefix_of(const kl_pserver_checkpoints *self, const kl_parameter_set *set) {
    if (!self->lock) return kl_path_of("index-%u-", self->index);
    return kl_path_of("pserver-%u-%016" PRIx64 "-", self->index, set->lineage);
}

static kl_code commit(kl_pserver_checkpoints *self, const json_t *record, kl_revision revision,
                      kl_error *err) {
    char *text = json_dumps(record, JSON_COMPACT);
    if (!text) return kl_fail_memory(err);
    kl_guard guard = self->lock ? kl_lease_lock_guard(self->lock) : (kl_guard){0};
    kl_code rc = kl_store_swap(self->store, self->lock ? &guard : NULL, key_of(self->index).text, text, 0,
                               &revision, err);
    free(text);
    return rc;
}

static kl_code write_copy(const kl_pserver_checkpoints *self, json_t *record, kl_error *err) {
    if (!self->lock) return KL_OK;
    json_t *copy = json_pack("{sO so sI sI}", "checkpoint", record, "address", kl_json_text(self->address),
                             "servers", (json_int_t)self->server_count, "pass", (json_int_t)self->pass);
    kl_code rc =
        copy ? kl_fs_write_json(kl_pserver_checkpoints_path(self, self->index, "json").text, copy, true, err)
             : kl_fail_memory(err);
    json_decref(copy);
    return rc;
}

/* This is for a server of which etcd names no checkpoint. If the server has trained, it tells the others so.
 * If it has nothing, it fails if the others have trained, since starting empty would silently lose part of
 * the model. */
static kl_code check_resume_pass(kl_pserver_checkpoints *self, const kl_parameter_set *set, kl_error *err) {
    if (self->last_good) return set->version ? kl_resume_write(self->store, self->pass, err) : KL_OK;
    uint32_t pass;
    kl_code rc = kl_resume_read(self->store, &pass, err);
    if (rc) return rc == KL_ENOTFOUND ? KL_OK : rc;
    return kl_fail(err, KL_EFAILED, 0,
                   "the other servers have trained, but neither etcd nor %s has its checkpoint",
                   self->folder.text);
}

/* Returns whether `record` directly follows `stored`, which means that it was saved while etcd was
 * unreachable. */
static bool follows(const json_t *record, const json_t *stored) {
    return json_equal(json_object_get(json_object_get(record, "previous"), "uuid"),
                      json_object_get(stored, "uuid"));
}

static kl_code restore_from_copy(kl_pserver_checkpoints *self, json_t *copy, kl_revision revision,
                                 kl_parameter_set *out, kl_error *err) {
    json_t *record = json_object_get(copy, "checkpoint");
    if (kl_json_get_integer(copy, "servers") != self->server_count)
        return kl_fail(err, KL_ECONFLICT, 0, "it was saved with -num-pservers=%" PRId64 ", not %u",
                       kl_json_get_integer(copy, "servers"), self->server_count);
    if (!revision)
        kl_logf(
            &self->warning,
            "etcd names no checkpoint, so the job in %s goes on; a new job needs another -checkpoint-path",
            self->folder.text);
    if (restore_newest(self, record, out, err) || (!revision && check_resume_pass(self, out, err)))
        return err->code;
    kl_code rc = commit(self, record, revision, err);
    if (rc == KL_ECONFLICT) return kl_fail(err, KL_EUNAVAILABLE, 0, "the claim of its index is in doubt");
    return rc ? rc : write_copy(self, record, err);
}

kl_code kl_pserver_checkpoints_restore(kl_pserver_checkpoints *self, kl_parameter_set *out, kl_error *err) {
    kl_revision revision;
    json_t *stored, *copy = NULL;
    kl_code rc = kl_store_get_json(self->store, key_of(self->index).text, &stored, &revision, err);
    if (!rc && self->lock) rc = kl_pserver_checkpoints_read_record(self, self->index, &copy, err);
    if (rc == KL_ECORRUPT && revision) rc = KL_OK; /* The copy is written again from etcd's record. */
    self->pass = (uint32_t)kl_json_get_integer(copy, "pass");
    if (!rc && copy && (!revision || follows(json_object_get(copy, "checkpoint"), stored)))
        rc = restore_from_copy(self, copy, revision, out, err);
    else if (!rc && revision)
        rc = restore_newest(self, stored, out, err) ? err->code : write_copy(self, stored, err);
    else if (!rc && self->lock)
        rc = check_resume_pass(self, out, err);
    if (rc) kl_parameters_free(out);
    if (!rc && self->lock && self->last_good) kl_lease_lock_set_witness(self->lock, key_of(self->index).text);
    json_decref(stored);
    json_decref(copy);
    return rc;
}

/* Deletes this server's older files. `names` was listed before the commit, so none of them can be a
 * successor's. */
static void delete_older(const kl_pserver_checkpoints *self, const kl_strings *names, const char *prefix) {
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->at[i];
        if (strncmp(name, prefix, strlen(prefix)) != 0 ||
            !strcmp(name, kl_json_get_text(self->last_good, "uuid")))
            continue;
        kl_error err;
        if (kl_fs_remove(path_of(self, name).text, &err)) kl_logf(&self->warning, "%s", err.text);
    }
}

/* The caller owns *record. */
static kl_code write_file(const kl_pserver_checkpoints *self, const kl_parameter_set *set, kl_path *path,
                          json_t **record, kl_error *err) {
    kl_path name = kl_path_of("%s%016" PRIx64, prefix_of(self, set).text, kl_random_id());
    *path = path_of(self, name.text);
    uint32_t checksum;
    if (kl_parameters_write(path->text, set, &checksum, err)) return kl_error_code(err);
    *record = json_pack("{ss so sI sI sO*}", "uuid", name.text, "path", kl_json_text(path->text), "crc32",
                        (json_int_t)checksum, "timestamp", (json_int_t)kl_wall_us() * 1000, "previous",
                        self->last_good);
    return *record ? KL_OK : kl_fail_memory(err);
}

kl_code kl_pserver_checkpoints_save_aside(kl_pserver_checkpoints *self, const kl_parameter_set *set,
                                          kl_error *err) {
    kl_path path;
    json_t *record;
    if (write_file(self, set, &path, &record, err)) return err->code;
    kl_code rc = write_copy(self, record, err);
    json_decref(record);
    if (!rc)
        kl_logf(&self->warning, "etcd is away, so only the folder names %s, saved at push %" PRIu64,
                path.text, set->version);
    return rc;
}

static kl_code add_file(kl_pserver_checkpoints *self, const kl_parameter_set *set, const kl_strings *older,
                        kl_revision revision, kl_error *err) {
    kl_path prefix = prefix_of(self, set), path;
    json_t *record;
    if (write_file(self, set, &path, &record, err)) return err->code;
    kl_code rc = commit(self, record, revision, err);
    kl_error ignored;
    /* The record was certainly not written, so nothing names the file. */
    if (rc == KL_ECONFLICT || rc == KL_EINVAL) kl_fs_remove(path.text, &ignored);
    if (!rc) rc = write_copy(self, record, err);
    if (!rc) {
        delete_older(self, older, prefix.text);
        if (self->lock && !self->last_good) kl_lease_lock_set_witness(self->lock, key_of(self->index).text);
        json_decref(self->last_good);
        json_object_del(record, "previous");
        self->last_good = json_incref(record);
        kl_logf(&self->info, "saved %s, at push %" PRIu64, path.text, set->version);
    }
    json_decref(record);
    return rc;
}

kl_code kl_pserver_checkpoints_save(kl_pserver_checkpoints *self, const kl_parameter_set *set,
                                    kl_error *err) {
    kl_strings older = {0};
    kl_revision revision;
    kl_code rc = kl_store_get_text(self->store, key_of(self->index).text, &(kl_path){0}, &revision, err);
    if (!rc && self->lock) rc = kl_resume_read_queue(self->store, &self->pass, err);
    if (!rc && self->lock && !revision) rc = check_resume_pass(self, set, err);
    if (!rc) rc = kl_fs_make_folders(self->folder.text, err);
    if (!rc) rc = kl_fs_list(self->folder.text, &older, err);
    if (!rc) rc = add_file(self, set, &older, revision, err);
    kl_strings_free(&older);
    return rc;
}
