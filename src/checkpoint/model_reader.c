/* model_reader.c: kilter/model.h, on a mapping of the file. */
#include "checkpoint/model_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "checkpoint/model_download.h"
#include "checkpoint/model_integrity.h"
#include "job/dtype.h"
#include "job/job_dir.h"
#include "params/key_search.h"
#include "params/row_ops.h"
#include "params/sparse_rows.h"

struct kl_model {
    kl_path path;
    void *mapping;
    size_t mapped_bytes;
    bool detached;  /* The mapping is a copy, with no file behind it. */
    kl_reader data; /* This is all that follows the header. */
    json_t *header, *own;
};

/* Closes `fd`. */
static kl_code map_descriptor(kl_model *model, int fd, kl_error *err) {
    struct stat info;
    kl_code rc = KL_OK;
    if (!fstat(fd, &info) && info.st_size) {
        void *mapping = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
        if (mapping == MAP_FAILED)
            rc = kl_fail(err, KL_EIO, errno, "map %s", model->path.text);
        else
            model->mapping = mapping, model->mapped_bytes = (size_t)info.st_size;
    }
    close(fd);
    return rc;
}

static kl_code map_file(kl_model *model, const char *path, kl_error *err) {
    struct stat info;
    int fd;
    if (kl_is_bucket_url(path))
        return kl_model_download(path, &model->path, &fd, err) ? err->code : map_descriptor(model, fd, err);
    bool is_folder = !stat(path, &info) && S_ISDIR(info.st_mode);
    model->path = is_folder ? kl_path_of("%s/" KL_MODEL_FILE, path) : kl_path_of("%s", path);
    fd = open(model->path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && is_folder && errno == ENOENT)
        return kl_fail(err, KL_ENOTFOUND, 0, "%s has no " KL_MODEL_FILE ": its job has not finished", path);
    if (fd < 0)
        return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "open %s", model->path.text);
    return map_descriptor(model, fd, err);
}

static kl_code read_header(kl_model *model, kl_error *err) {
    model->data = (kl_reader){.at = model->mapping, .left = model->mapped_bytes};
    uint64_t length = kl_read_u64(&model->data);
    const uint8_t *text = length <= KL_LARGEST_MODEL_HEADER ? kl_read_bytes(&model->data, length) : NULL;
    if (text) model->header = json_loadb((const char *)text, length, 0, NULL);
    if (!json_is_object(model->header))
        return kl_fail(err, KL_ECORRUPT, 0, "%s is no safetensors file, or is damaged", model->path.text);
    model->own =
        json_loads(kl_json_get_text(json_object_get(model->header, "__metadata__"), "kilter"), 0, NULL);
    if (kl_json_get_integer(model->own, "format") > KL_MODEL_FORMAT)
        return kl_fail(err, KL_EINVAL, 0, "%s was written by a newer Kilter: upgrade this one",
                       model->path.text);
    return KL_OK;
}

kl_code kl_model_open_unverified(const char *path, kl_model **out, kl_error *err) {
    *out = NULL;
    if (kl_path_or_bucket_check(path, err)) return err->code;
    kl_model *model = calloc(1, sizeof *model);
    if (!model) return kl_fail_memory(err);
    if (map_file(model, path, err) || read_header(model, err)) {
        kl_model_close(model);
        return kl_error_code(err);
    }
    *out = model;
    return KL_OK;
}

/* A model is verified in its job's folder, also when it is named by its own path or through a link. */
static kl_code verify(const char *path, kl_error *err) {
    struct stat info;
    kl_path real;
    if (kl_is_bucket_url(path)) return KL_OK; /* It is verified as it is downloaded. */
    if (!realpath(path, real.text) || stat(real.text, &info)) return KL_OK; /* Opening it tells why. */
    if (!S_ISDIR(info.st_mode)) {
        char *name = strrchr(real.text, '/');
        if (strcmp(name, "/" KL_MODEL_FILE) != 0) return KL_OK;
        *name = '\0';
    } else if (access(kl_path_of("%s/" KL_MODEL_FILE, path).text, F_OK)) {
        return KL_OK;
    }
    kl_storage storage;
    if (kl_storage_open(&storage, S_ISDIR(info.st_mode) ? path : real.text, err)) return err->code;
    return kl_model_verify(&storage, err);
}

kl_code kl_model_open(const char *path, kl_model **out, kl_error *err) {
    *out = NULL;
    return verify(path, err) ? kl_error_code(err) : kl_model_open_unverified(path, out, err);
}

void kl_model_close(kl_model *model) {
    if (!model) return;
    if (model->mapping) munmap(model->mapping, model->mapped_bytes);
    json_decref(model->header);
    json_decref(model->own);
    free(model);
}

void kl_model_release_pages(const kl_model *model) {
    if (!model->detached) madvise(model->mapping, model->mapped_bytes, MADV_DONTNEED);
}

kl_code kl_model_detach(kl_model *model, kl_error *err) {
    size_t size = model->mapped_bytes;
    void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return kl_fail(err, KL_EIO, errno, "copy %s into memory", model->path.text);
    memcpy(copy, model->mapping, size);
    model->detached = mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, model->mapping) != MAP_FAILED;
    if (model->detached) return KL_OK;
    kl_error_set(err, KL_EIO, errno, "copy %s into memory", model->path.text);
    munmap(copy, size);
    return kl_error_code(err);
}

const char *kl_model_metadata(const kl_model *model, const char *name) {
    return json_string_value(json_object_get(json_object_get(model->header, "__metadata__"), name));
}

kl_code kl_model_find(const kl_model *model, const char *name, kl_model_tensor *out, kl_error *err) {
    const json_t *json = json_object_get(model->header, name),
                 *offsets = json_object_get(json, "data_offsets");
    *out = (kl_model_tensor){0};
    if (!offsets) return kl_fail(err, KL_ENOTFOUND, 0, "%s has no tensor '%s'", model->path.text, name);
    uint64_t begin = (uint64_t)json_integer_value(json_array_get(offsets, 0)), size;
    uint64_t end = (uint64_t)json_integer_value(json_array_get(offsets, 1));
    if (!kl_shape_from_json(json, &out->dtype, &out->rank, out->shape) ||
        !kl_shape_bytes(out->dtype, out->rank, out->shape, &size) || begin > end || end > model->data.left ||
        end - begin != size || (uintptr_t)(model->data.at + begin) % kl_dtype_bytes(out->dtype))
        return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged or cut short at tensor '%s'", model->path.text,
                       name);
    out->values = model->data.at + begin;
    out->size_bytes = size;
    return KL_OK;
}

kl_code kl_model_lookup(const kl_model *model, const char *table, uint32_t width, const uint64_t *keys,
                        size_t count, float *rows, kl_error *err) {
    const json_t *hashed = json_object_get(json_object_get(model->own, "tables"), table);
    kl_model_tensor sorted = {0}, saved;
    if ((hashed && kl_model_find(model, kl_path_of("%s.keys", table).text, &sorted, err)) ||
        kl_model_find(model, kl_path_of("%s%s", table, hashed ? ".rows" : "").text, &saved, err))
        return kl_error_code(err);
    size_t length = saved.shape[0];
    if (saved.dtype != KL_F32 || saved.rank != 2 || saved.shape[1] != width ||
        (hashed && (sorted.dtype != KL_U64 || sorted.size_bytes != length * sizeof(uint64_t))))
        return kl_fail(err, KL_EINVAL, 0, "'%s' in %s is no table of width %u", table, model->path.text,
                       width);

    uint64_t seed = kl_json_get_id(hashed, "seed");
    float scale = (float)kl_json_get_real(hashed, "init_scale");
    const uint64_t *known = sorted.values;
    size_t places[KL_SEARCHES];
    for (size_t i = 0; i < count; i++) {
        size_t n = hashed && i % KL_SEARCHES == 0 ? KL_MIN(count - i, KL_SEARCHES) : 0;
        if (n) kl_search(known, length, keys + i, n, places);
        for (size_t k = 0; k < n; k++) __builtin_prefetch((const float *)saved.values + places[k] * width);
        size_t at = hashed ? places[i % KL_SEARCHES] : keys[i];
        if (at < length && (!hashed || known[at] == keys[i]))
            kl_row_copy(rows + i * width, (const float *)saved.values + at * width, width);
        else if (hashed)
            kl_rows_initial(seed, scale, keys[i], width, rows + i * width);
        else
            return kl_fail(err, KL_EINVAL, 0, "'%s' has no row %zu: it has %zu", table, at, length);
    }
    return KL_OK;
}
