#include "checkpoint/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/json.h"
#include "job/job_dir.h"

enum { FORMAT = 1, DEEPEST = 32 };

/* The file starts with the checksum of the rest of it, and is JSON all the same. */
#define OPENING "{\"crc32c\":\"%08x\","
enum { OPENING_BYTES = 21 };

kl_checkpoint_name kl_checkpoint_name_of(kl_generation generation, int64_t step) {
    kl_checkpoint_name name;
    snprintf(name.text, sizeof name.text, "g%010u.%010u-step%010u", kl_generation_term(generation),
             (uint32_t)generation, (uint32_t)step);
    return name;
}

kl_checkpoint_name kl_checkpoint_file_of(const char *checkpoint, uint32_t server) {
    kl_checkpoint_name name;
    snprintf(name.text, sizeof name.text, "%s/server-%u.bin", checkpoint, server);
    return name;
}

uint32_t kl_checkpoint_term(const char *name) {
    static const char pattern[] = "g0000000000.0000000000-step0000000000";
    for (size_t i = 0; i < sizeof pattern; i++)
        if (pattern[i] == '0' ? name[i] < '0' || name[i] > '9' : name[i] != pattern[i]) return 0;
    return (uint32_t)strtoul(name + 1, NULL, 10);
}

uint32_t kl_checkpoint_step(const char *name) { return (uint32_t)strtoul(strrchr(name, 'p') + 1, NULL, 10); }

kl_path kl_checkpoint_key(const char *name) { return kl_path_of(KL_CHECKPOINTS_FOLDER "/%s", name); }

kl_path kl_manifest_key(const char *checkpoint) {
    return kl_path_of(KL_CHECKPOINTS_FOLDER "/%s/" KL_MANIFEST_FILE, checkpoint);
}

void kl_extent_codec(kl_codec *codec, kl_extent *extent) {
    kl_codec_u32(codec, &extent->partition);
    kl_codec_bool(codec, &extent->whole);
    kl_codec_u64(codec, &extent->offset);
    kl_codec_u64(codec, &extent->size_bytes);
    kl_codec_u32(codec, &extent->checksum);
}

void kl_manifest_free(kl_manifest *manifest) {
    kl_buf_free(&manifest->commit);
    free(manifest->files.at);
    free(manifest->extents.at);
    *manifest = (kl_manifest){0};
}

static size_t find_file(const kl_manifest *manifest, const char *file) {
    size_t f = 0;
    while (f < manifest->files.count && strcmp(manifest->files.at[f].name.text, file) != 0) f++;
    return f;
}

bool kl_manifest_uses(const kl_manifest *manifest, const char *file) {
    return find_file(manifest, file) < manifest->files.count;
}

/* Every partition has a whole extent and then only changes, and each lies inside its file. */
static bool is_complete(const kl_manifest *manifest, const kl_spec *spec) {
    size_t partitions = 0;
    for (size_t e = 0; e < manifest->extents.count; e++) {
        const kl_extent *extent = &manifest->extents.at[e];
        partitions += extent->whole;
        if ((size_t)extent->partition + 1 != partitions || extent->file >= manifest->files.count)
            return false;
        uint64_t file_bytes = manifest->files.at[extent->file].size_bytes;
        if (extent->offset > file_bytes || extent->size_bytes > file_bytes - extent->offset) return false;
        if (extent->partition < spec->dense_partitions && !extent->size_bytes) return false;
    }
    return partitions == spec->partitions.count;
}

static int by_partition(const void *a, const void *b) {
    return KL_COMPARE(((const kl_extent *)a)->partition, ((const kl_extent *)b)->partition);
}

static bool inherit_extent(kl_manifest *manifest, const kl_manifest *parent, kl_extent extent) {
    const kl_manifest_file *file = &parent->files.at[extent.file];
    extent.file = (uint32_t)find_file(manifest, file->name.text);
    manifest->depth = parent->depth + 1;
    if (extent.file == manifest->files.count && !kl_list_push(&manifest->files, *file)) return false;
    return kl_list_push(&manifest->extents, extent);
}

kl_code kl_manifest_inherit(kl_manifest *manifest, const kl_manifest *parent, const kl_spec *spec,
                            kl_error *err) {
    kl_extents written = manifest->extents;
    if (written.count) qsort(written.at, written.count, sizeof *written.at, by_partition);
    manifest->extents = (kl_extents){0};
    bool fits = true;
    size_t w = 0, old = 0;
    for (uint32_t p = 0; p < spec->partitions.count; p++) {
        const kl_extent *fresh = w < written.count && written.at[w].partition == p ? &written.at[w++] : NULL;
        for (; old < parent->extents.count && parent->extents.at[old].partition == p; old++)
            if (!fresh || !fresh->whole) fits &= inherit_extent(manifest, parent, parent->extents.at[old]);
        if (fresh) fits &= kl_list_push(&manifest->extents, *fresh);
    }
    free(written.at);
    if (!fits) return kl_fail_memory(err);
    if (w == written.count && is_complete(manifest, spec)) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "the servers did not write every partition once");
}

uint64_t kl_manifest_bytes(const kl_manifest *manifest, bool own) {
    uint64_t bytes = 0;
    for (size_t f = 0; f < manifest->files.count; f++) {
        const kl_manifest_file *file = &manifest->files.at[f];
        if (!own || !strncmp(file->name.text, manifest->name.text, strlen(manifest->name.text)))
            bytes += file->size_bytes;
    }
    return bytes;
}

bool kl_manifest_needs_compacting(const kl_manifest *manifest) {
    uint64_t base = 0, kept = kl_manifest_bytes(manifest, false), own = kl_manifest_bytes(manifest, true);
    /* Depth slows a restore only where there are changes to apply. Without any, frozen weights stay put. */
    bool is_deep = false;
    for (size_t e = 0; e < manifest->extents.count; e++) {
        const kl_extent *extent = &manifest->extents.at[e];
        base += extent->whole ? extent->size_bytes : 0;
        is_deep |= !extent->whole && manifest->depth >= DEEPEST;
    }
    return manifest->depth && (is_deep || kept > 2 * base || 2 * own > base);
}

static json_t *hex_of(const kl_buf *bytes) {
    kl_buf hex = {0};
    for (size_t i = 0; i < bytes->size; i++) {
        kl_write_u8(&hex, (uint8_t) "0123456789abcdef"[bytes->data[i] >> 4]);
        kl_write_u8(&hex, (uint8_t) "0123456789abcdef"[bytes->data[i] & 15]);
    }
    json_t *json = hex.failed ? NULL : json_stringn((char *)hex.data, hex.size);
    kl_buf_free(&hex);
    return json;
}

static char *dump(const kl_catalog *catalog, const kl_manifest *manifest) {
    json_t *files = json_array(), *extents = json_array();
    int failed = 0;
    for (size_t f = 0; f < manifest->files.count; f++) {
        const kl_manifest_file *file = &manifest->files.at[f];
        failed |= json_array_append_new(
            files, json_pack("{ss sI}", "name", file->name.text, "bytes", (json_int_t)file->size_bytes));
    }
    for (size_t e = 0; e < manifest->extents.count; e++) {
        const kl_extent *x = &manifest->extents.at[e];
        failed |= json_array_append_new(
            extents, json_pack("[iibIII]", (int)x->partition, (int)x->file, x->whole, (json_int_t)x->offset,
                               (json_int_t)x->size_bytes, (json_int_t)x->checksum));
    }
    json_t *json =
        json_pack("{si so sI sI si so so so ss}", "format", FORMAT, "job", kl_json_id(catalog->job_id),
                  "term", (json_int_t)kl_checkpoint_term(manifest->name.text), "step",
                  (json_int_t)manifest->step, "depth", (int)manifest->depth, "files", files, "extents",
                  extents, "commit", hex_of(&manifest->commit), "spec", catalog->spec->text);
    char *text = failed ? NULL : json_dumps(json, JSON_COMPACT);
    json_decref(json);
    return text;
}

static kl_code check_files(kl_storage *storage, const kl_manifest *manifest, kl_error *err) {
    for (size_t f = 0; f < manifest->files.count; f++) {
        kl_path key = kl_checkpoint_key(manifest->files.at[f].name.text);
        uint64_t size;
        if (kl_storage_stat(storage, key.text, &size, err))
            return kl_wrap(err, "the master must see the servers' files");
        if (size != manifest->files.at[f].size_bytes)
            return kl_fail(err, KL_ECORRUPT, 0, "%s has the wrong size",
                           kl_storage_name(storage, key.text).text);
    }
    return KL_OK;
}

kl_code kl_manifest_write(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                          kl_error *err) {
    if (check_files(storage, manifest, err)) return err->code;
    char *body = dump(catalog, manifest);
    if (!body) return kl_fail_memory(err);
    kl_buf text = {0};
    kl_buf_printf(&text, OPENING "%s", kl_crc32c(0, body + 1, strlen(body + 1)), body + 1);
    free(body);
    kl_code rc = text.failed ? kl_fail_memory(err)
                             : kl_storage_put(storage, kl_manifest_key(manifest->name.text).text, text.data,
                                              text.size, KL_PUT_DURABLE, err);
    kl_buf_free(&text);
    return rc;
}

static bool parse_files(const json_t *json, kl_manifest *out) {
    size_t index;
    const json_t *item;
    json_array_foreach(json, index, item) {
        kl_manifest_file file = {.size_bytes = (uint64_t)kl_json_get_integer(item, "bytes")};
        const char *name = kl_json_get_text(item, "name");
        if (strlen(name) >= sizeof file.name.text || *name != 'g' || strstr(name, "..")) return false;
        snprintf(file.name.text, sizeof file.name.text, "%s", name);
        if (!kl_list_push(&out->files, file)) return false;
    }
    return true;
}

static bool parse_extents(const json_t *json, kl_manifest *out) {
    size_t index;
    json_t *item;
    json_array_foreach(json, index, item) {
        int partition, file, whole;
        json_int_t offset, size, checksum;
        if (json_unpack(item, "[iibIII]", &partition, &file, &whole, &offset, &size, &checksum)) return false;
        kl_extent extent = {(uint32_t)partition, (uint32_t)file, whole,
                            (uint64_t)offset,    (uint64_t)size, (uint32_t)checksum};
        if (!kl_list_push(&out->extents, extent)) return false;
    }
    return true;
}

static bool parse_commit(const char *hex, kl_manifest *out) {
    for (; hex[0] && hex[1]; hex += 2)
        kl_write_u8(&out->commit, (uint8_t)strtoul((char[]){hex[0], hex[1], 0}, NULL, 16));
    kl_commit commit = {0};
    bool valid = out->commit.size && !out->commit.failed && kl_commit_read(kl_span_of(&out->commit), &commit);
    out->step = commit.step;
    kl_commit_free(&commit);
    return valid;
}

static kl_code parse(const kl_catalog *catalog, const kl_buf *text, const char *path, kl_manifest *out,
                     kl_error *err) {
    char opening[OPENING_BYTES + 1] = "";
    if (text->size > OPENING_BYTES)
        snprintf(opening, sizeof opening, OPENING,
                 kl_crc32c(0, text->data + OPENING_BYTES, text->size - OPENING_BYTES));
    if (!*opening || memcmp(opening, text->data, OPENING_BYTES) != 0)
        return kl_fail(err, KL_ECORRUPT, 0, "%s fails its checksum", path);
    json_t *json = json_loadb((const char *)text->data, text->size, 0, NULL);
    kl_code rc = KL_OK;
    out->depth = (uint32_t)kl_json_get_integer(json, "depth");
    if (kl_json_get_integer(json, "format") > FORMAT)
        rc = kl_fail(err, KL_EINVAL, 0, "%s was written by a newer Kilter: upgrade this one", path);
    else if (kl_json_get_id(json, "job") != catalog->job_id ||
             strcmp(kl_json_get_text(json, "spec"), catalog->spec->text) != 0)
        rc = kl_fail(err, KL_ECORRUPT, 0, "%s belongs to another job, or job.json or spec.json has changed",
                     path);
    else if (!parse_files(json_object_get(json, "files"), out) ||
             !parse_extents(json_object_get(json, "extents"), out) ||
             !parse_commit(kl_json_get_text(json, "commit"), out) || !is_complete(out, catalog->spec))
        rc = kl_fail(err, KL_ECORRUPT, 0, "%s makes no sense", path);
    json_decref(json);
    return rc;
}

kl_code kl_manifest_read(kl_storage *storage, const kl_catalog *catalog, const char *name, kl_manifest *out,
                         kl_error *err) {
    kl_path key = kl_manifest_key(name);
    kl_buf text = {0};
    *out = (kl_manifest){0};
    snprintf(out->name.text, sizeof out->name.text, "%s", name);
    kl_code rc = kl_storage_get(storage, key.text, (size_t)1 << 30, &text, err);
    if (!rc) rc = parse(catalog, &text, kl_storage_name(storage, key.text).text, out, err);
    kl_buf_free(&text);
    return rc;
}
