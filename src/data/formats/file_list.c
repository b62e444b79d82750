#include "data/formats/file_list.h"

#include <errno.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/fs.h"
#include "base/hash.h"
#include "data/formats/bucket_files.h"
#include "data/formats/id_map.h"
#include "data/formats/shard_writer.h"

enum { DEEPEST_FOLDER = 16 };

typedef struct {
    kl_strings *files;
    struct stat avoided[2];
} walk;

static bool is_avoided(const walk *w, const struct stat *folder) {
    for (size_t i = 0; i < KL_COUNT(w->avoided); i++)
        if (w->avoided[i].st_ino == folder->st_ino && w->avoided[i].st_dev == folder->st_dev) return true;
    return false;
}

static bool is_job_folder(const char *path) {
    struct stat status;
    return !stat(kl_path_of("%s/job.json", path).text, &status) &&
           !stat(kl_path_of("%s/lock", path).text, &status);
}

static kl_code add(walk *w, const char *path, int depth, kl_error *err) {
    struct stat status;
    if (stat(path, &status))
        return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "open %s", path);
    if (!S_ISDIR(status.st_mode)) {
        if (kl_shard_check_complete(path, err)) return err->code;
        return kl_strings_add(w->files, path) ? KL_OK : kl_fail_memory(err);
    }
    if (depth && (is_avoided(w, &status) || is_job_folder(path))) return KL_OK;
    if (depth == DEEPEST_FOLDER)
        return kl_fail(err, KL_EDATA, 0, "%s is over %d folders deep: is there a loop of links?", path,
                       depth);
    kl_strings names = {0};
    const char *slash = path[strlen(path) - 1] == '/' ? "" : "/";
    kl_code rc = kl_fs_list(path, &names, err);
    for (size_t i = 0; !rc && i < names.count; i++)
        if (kl_is_table_history(kl_text_of(names.at[i])))
            rc = kl_fail(err, KL_EDATA, 0, KL_TABLE_WITH_HISTORY, path);
    for (size_t i = 0; !rc && i < names.count; i++)
        if (kl_is_data_name(names.at[i]))
            rc = add(w, kl_path_of("%s%s%s", path, slash, names.at[i]).text, depth + 1, err);
    kl_strings_free(&names);
    return rc;
}

static kl_code add_matches(walk *w, const char *pattern, kl_error *err) {
    glob_t found = {0};
    kl_strings sorted = {0}; /* The order of glob() itself depends on the locale. */
    kl_code rc = glob(pattern, GLOB_NOSORT | GLOB_BRACE, NULL, &found)
                     ? kl_fail(err, KL_ENOTFOUND, 0, "no file matches %s", pattern)
                     : KL_OK;
    for (size_t i = 0; !rc && i < found.gl_pathc; i++)
        if (!kl_strings_add(&sorted, found.gl_pathv[i])) rc = kl_fail_memory(err);
    kl_strings_sort(&sorted);
    for (size_t i = 0; !rc && i < sorted.count; i++) rc = add(w, sorted.at[i], 1, err);
    kl_strings_free(&sorted);
    globfree(&found);
    return rc;
}

static kl_code add_local(const char *path, const char *avoid, kl_strings *files, kl_error *err) {
    walk w = {.files = files};
    struct stat status;
    if (avoid) {
        const char *slash = strrchr(avoid, '/');
        if (!stat(avoid, &status)) w.avoided[0] = status;
        if (slash && !stat(kl_path_of("%.*s", (int)(slash - avoid), avoid).text, &status))
            w.avoided[1] = status;
    }
    bool pattern = stat(path, &status) && strpbrk(path, KL_PATTERN_MARKS);
    return pattern ? add_matches(&w, path, err) : add(&w, path, 0, err);
}

static kl_code add_anywhere(const char *path, const char *avoid, kl_strings *files, kl_error *err) {
    return (kl_is_bucket_url(path) ? kl_bucket_files_expand : add_local)(path, avoid, files, err);
}

/* Returns the first part of the path that is two stars and a slash, or NULL. */
static const char *find_any_depth(const char *path) {
    const char *found = strstr(path, "/**/");
    return !strncmp(path, "**/", 3) ? path : found ? found + 1 : NULL;
}

/* Says whether the pattern matches the file, or a folder above it, at any depth below `top`. */
static bool matches_below(const char *top, const char *pattern, const char *file) {
    for (; file && (top = strchr(top, '/')); top++)
        if ((file = strchr(file, '/'))) file++;
    while (file && fnmatch(pattern, file, FNM_PATHNAME | FNM_LEADING_DIR))
        if ((file = strchr(file, '/'))) file++;
    return file;
}

/* The folder is walked as any other, so what a writer left in _temporary stays out. */
static kl_code add_at_any_depth(const char *path, const char *stars, const char *avoid, kl_strings *files,
                                kl_error *err) {
    kl_path top = stars == path ? kl_path_of("./") : kl_path_of("%.*s", (int)(stars - path), path);
    kl_path pattern = kl_path_of("%s", stars[3] ? stars + 3 : "*");
    if (find_any_depth(pattern.text) || strchr(pattern.text, '{'))
        return kl_fail(err, KL_EINVAL, 0, "%s has braces or another ** after its **: give several patterns",
                       path);
    if (pattern.text[strlen(pattern.text) - 1] == '/') pattern = kl_path_of("%s*", pattern.text);
    kl_strings all = {0};
    size_t before = files->count;
    kl_code rc = add_anywhere(top.text, avoid, &all, err);
    for (size_t i = 0; !rc && i < all.count; i++)
        if (matches_below(top.text, pattern.text, all.at[i]) && !kl_strings_add(files, all.at[i]))
            rc = kl_fail_memory(err);
    kl_strings_free(&all);
    return rc || files->count > before ? rc : kl_fail(err, KL_ENOTFOUND, 0, "no file matches %s", path);
}

kl_code kl_files_expand(const char *path, const char *avoid, kl_strings *files, kl_error *err) {
    if (!strcmp(path, "-")) return kl_strings_add(files, path) ? KL_OK : kl_fail_memory(err);
    size_t before = files->count;
    const char *stars = find_any_depth(path);
    if (kl_path_or_bucket_check(path, err) ||
        (stars ? add_at_any_depth(path, stars, avoid, files, err) : add_anywhere(path, avoid, files, err)))
        return err->code;
    if (files->count == before && kl_is_bucket_url(path))
        return kl_fail(err, KL_ENOTFOUND, 0, "no data file is at or under %s", path);
    return files->count > before ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "%s holds no data files", path);
}

static uint64_t identity(const char *path) {
    if (kl_is_bucket_url(path)) return kl_hash(path, strlen(path), 0);
    struct stat status;
    return stat(path, &status) ? 0 : kl_derive(kl_mix(status.st_dev), status.st_ino);
}

kl_code kl_files_exclude(kl_strings *files, const char *const *paths, size_t path_count, kl_strings *removed,
                         kl_error *err) {
    kl_strings others = {0}, kept = {0};
    kl_id_map excluded = {0};
    bool ok = true;
    for (size_t i = 0; i < path_count; i++) {
        /* If a bucket could not be asked, training must not go on with files that are held out. */
        kl_code rc = kl_files_expand(paths[i], NULL, &others, err);
        if (rc != KL_ENOMEM && (!rc || rc == KL_ENOTFOUND || !kl_is_bucket_url(paths[i]))) continue;
        kl_strings_free(&others);
        return rc;
    }
    for (size_t i = 0; ok && i < others.count; i++) ok = kl_id_map_add(&excluded, identity(others.at[i]), 0);
    for (size_t i = 0; ok && others.count && i < files->count; i++)
        ok = kl_strings_add(kl_id_map_find(&excluded, identity(files->at[i])) >= 0 ? removed : &kept,
                            files->at[i]);
    if (ok && kept.count)
        KL_SWAP(*files, kept);
    else
        kl_strings_free(removed);
    kl_strings_free(&others);
    kl_strings_free(&kept);
    free(excluded.slots);
    return ok ? KL_OK : kl_fail_memory(err);
}

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec;
}

static kl_code examine_local(const char *path, kl_file_facts *facts, kl_error *err) {
    struct stat status = {0};
    if (strcmp(path, "-") != 0 && stat(path, &status)) return kl_fail(err, KL_EIO, errno, "open %s", path);
    if (!S_ISREG(status.st_mode))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s is a pipe or a device, and this data is read more than once: save it to a file",
                       path);
    uint64_t marks[] = {status.st_ino, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
    *facts = (kl_file_facts){(uint64_t)status.st_size, kl_hash(marks, sizeof marks, 0),
                             nanoseconds(status.st_ctim) / 1000};
    return KL_OK;
}

kl_code kl_files_check_regular(const kl_strings *files, kl_error *err) {
    for (size_t i = 0; i < files->count; i++)
        if (!kl_is_bucket_url(files->at[i]) && examine_local(files->at[i], &(kl_file_facts){0}, err))
            return err->code;
    return KL_OK;
}

kl_code kl_files_examine(const kl_strings *files, kl_file_facts **facts, kl_error *err) {
    if (!(*facts = calloc(files->count + 1, sizeof **facts))) return kl_fail_memory(err);
    for (size_t i = 0; i < files->count; i++)
        if (!kl_is_bucket_url(files->at[i]) && examine_local(files->at[i], &(*facts)[i], err))
            return err->code;
    return kl_bucket_files_examine(files, *facts, err);
}

kl_code kl_files_stamp(const kl_strings *files, uint64_t *stamp, uint64_t *changed_us, kl_error *err) {
    kl_file_facts *facts;
    kl_code rc = kl_files_examine(files, &facts, err);
    for (size_t i = 0; !rc && i < files->count; i++) {
        *stamp = kl_derive(kl_derive(*stamp, facts[i].version), facts[i].size_bytes);
        *changed_us = KL_MAX(*changed_us, facts[i].changed_us);
    }
    free(facts);
    return rc;
}
