#include "data/formats/bucket_files.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/future.h"

enum { MOST_REQUESTS = 32, MOST_ALTERNATIVES = 10000 };

kl_code kl_bucket_open(const char *url, kl_storage *bucket, const char **key, kl_error *err) {
    const char *name = url + strlen(KL_S3_SCHEME), *end = name + strcspn(name, "/");
    *key = end + (*end == '/');
    return kl_storage_open(bucket, kl_path_of("%.*s", (int)(end - url), url).text, err);
}

/* ---- Patterns ---- */

/* Returns the comma or the closing brace that ends the alternative at `at`, or NULL. */
static const char *alternative_end(const char *at) {
    for (int depth = 0; *at; at++) {
        if (*at == '\\' && at[1])
            at++;
        else if (!depth && (*at == ',' || *at == '}'))
            return at;
        else
            depth += (*at == '{') - (*at == '}');
    }
    return NULL;
}

/* Adds the patterns that `pattern` stands for, since fnmatch does not know braces. */
static kl_code expand_braces(const char *pattern, kl_strings *out, kl_error *err) {
    const char *open = pattern;
    while (*open && *open != '{') open += 1 + (*open == '\\' && open[1]);
    const char *close = *open ? alternative_end(open + 1) : NULL;
    while (close && *close == ',') close = alternative_end(close + 1);
    if (out->count == MOST_ALTERNATIVES)
        return kl_fail(err, KL_EINVAL, 0, "the braces of a pattern stand for over %d names",
                       MOST_ALTERNATIVES);
    if (!close) return kl_strings_add(out, pattern) ? KL_OK : kl_fail_memory(err);
    for (const char *at = open + 1, *end; at <= close; at = end + 1) {
        end = alternative_end(at);
        kl_buf one = {0};
        kl_buf_printf(&one, "%.*s%.*s%s", (int)(open - pattern), pattern, (int)(end - at), at, close + 1);
        kl_code rc = one.failed ? kl_fail_memory(err) : expand_braces(kl_buf_text(&one), out, err);
        kl_buf_free(&one);
        if (rc) return rc;
    }
    return KL_OK;
}

/* Returns the length of the file or folder at the start of `key` that the pattern matches, or -1. */
static ptrdiff_t match_pattern(const char *pattern, const char *key) {
    const char *end = key;
    for (const char *slash = pattern; (slash = strchr(slash, '/')); slash++) {
        if (!(end = strchr(end, '/'))) return -1;
        end++;
    }
    if (*pattern && pattern[strlen(pattern) - 1] != '/') end += strcspn(end, "/");
    kl_path start = kl_path_of("%.*s", (int)(end - key), key);
    return fnmatch(pattern, start.text, FNM_PATHNAME | FNM_PERIOD) ? -1 : end - key;
}

static ptrdiff_t match_literally(const char *path, const char *key) {
    size_t n = strlen(path);
    return !strncmp(key, path, n) && (!n || path[n - 1] == '/' || !key[n] || key[n] == '/') ? (ptrdiff_t)n
                                                                                            : -1;
}

/* ---- Listing ---- */

typedef struct {
    const char *key;
    size_t named; /* So much of the key is what the user named, and the rest lies in that folder. */
} match;

typedef struct {
    kl_storage bucket;
    kl_objects objects;
    kl_id_map avoided; /* It has the hashes of folders' keys. */
    bool is_pattern;
    KL_LIST(match) matches;
} listing;

static uint64_t folder_hash(const char *key, const char *slash) {
    return kl_hash(key, (size_t)(slash - key), 0);
}

static int compare_key(const void *key, const void *object) {
    return strcmp(key, ((const kl_object *)object)->key);
}

static bool has_sibling(const listing *l, const char *key, const char *slash, const char *name) {
    kl_path sibling = kl_path_of("%.*s/%s", (int)(slash - key), key, name);
    return bsearch(sibling.text, l->objects.at, l->objects.count, sizeof *l->objects.at, compare_key);
}

static bool avoid_job_folders(listing *l, const char *avoid) {
    bool ok = true;
    kl_path top = kl_storage_name(&l->bucket, "");
    if (avoid && kl_text_starts(kl_text_of(avoid), top.text)) {
        const char *key = avoid + strlen(top.text), *slash = strrchr(key, '/');
        ok = kl_id_map_add(&l->avoided, folder_hash(key, key + strlen(key)), 0) &&
             (!slash || kl_id_map_add(&l->avoided, folder_hash(key, slash), 0));
    }
    for (size_t i = 0; ok && i < l->objects.count; i++) {
        const char *key = l->objects.at[i].key, *slash = strrchr(key, '/');
        if (slash && !strcmp(slash, "/job.json") &&
            (has_sibling(l, key, slash, "job.secret") || has_sibling(l, key, slash, "spec.json")))
            ok = kl_id_map_add(&l->avoided, folder_hash(key, slash), 0);
    }
    return ok;
}

/* Consoles and Hadoop stand for a folder by an empty object. */
static bool is_folder_marker(const char *key) {
    size_t n = strlen(key);
    return !n || key[n - 1] == '/' || (n >= 9 && !strcmp(key + n - 9, "_$folder$"));
}

static kl_code consider(listing *l, const kl_object *object, size_t named, kl_error *err) {
    const char *key = object->key, *name = key + named + (named && key[named] == '/');
    if (is_folder_marker(key)) return KL_OK;
    for (bool first = true; *name; first = false) {
        size_t size = strcspn(name, "/");
        if (name > key && (l->is_pattern || !first) &&
            kl_id_map_find(&l->avoided, folder_hash(key, name - 1)) >= 0)
            return KL_OK;
        if (kl_is_table_history((kl_text){name, size}))
            return kl_fail(err, KL_EDATA, 0, KL_TABLE_WITH_HISTORY,
                           kl_path_of("%s/%.*s", l->bucket.url.text, (int)(name - key), key).text);
        if (!kl_is_data_name(name)) return KL_OK;
        name += size + (name[size] == '/');
    }
    return kl_list_push(&l->matches, (match){key, named}) ? KL_OK : kl_fail_memory(err);
}

/* This is the order of a walk through folders: what the user named by bytes, and the rest name by name. */
static int in_walk_order(const void *left, const void *right) {
    const match *a = left, *b = right;
    int order = memcmp(a->key, b->key, KL_MIN(a->named, b->named));
    if (order || a->named != b->named) return order ? order : KL_COMPARE(a->named, b->named);
    const uint8_t *x = (const uint8_t *)a->key, *y = (const uint8_t *)b->key;
    while (*x && *x == *y) x++, y++;
    return KL_COMPARE(*x == '/' ? 1 : *x ? *x + 1 : 0, *y == '/' ? 1 : *y ? *y + 1 : 0);
}

static kl_code collect(listing *l, const char *path, kl_error *err) {
    for (size_t i = 0; i < l->objects.count; i++) {
        ptrdiff_t named = (l->is_pattern ? match_pattern : match_literally)(path, l->objects.at[i].key);
        if (named >= 0 && consider(l, &l->objects.at[i], (size_t)named, err)) return err->code;
    }
    return KL_OK;
}

/* As on a disk, a name that exists is no pattern. */
static kl_code find_matches(listing *l, const char *path, const char *avoid, kl_error *err) {
    size_t plain = strcspn(path, KL_PATTERN_MARKS);
    bool add_slash = plain && !path[plain] && path[plain - 1] != '/';
    if (path[plain]) plain = KL_MIN(plain, strcspn(path, "\\"));
    if (kl_storage_walk(&l->bucket, kl_path_of("%.*s%s", (int)plain, path, add_slash ? "/" : "").text,
                        &l->objects, err))
        return err->code;
    if (!avoid_job_folders(l, avoid)) return kl_fail_memory(err);
    if (collect(l, path, err)) return err->code;
    if (l->matches.count || !path[plain]) return KL_OK;
    l->is_pattern = true;
    kl_strings patterns = {0};
    kl_code rc = expand_braces(path, &patterns, err);
    for (size_t i = 0; !rc && i < patterns.count; i++) rc = collect(l, patterns.at[i], err);
    kl_strings_free(&patterns);
    return rc;
}

/* One object is read without a listing, which a reader may not be allowed. Where only some prefixes may be
 * listed, asking for an object that is absent is refused, so a refusal does not rule out a folder. */
kl_code kl_bucket_files_expand(const char *url, const char *avoid, kl_strings *files, kl_error *err) {
    listing l = {0};
    const char *path;
    if (kl_bucket_open(url, &l.bucket, &path, err)) return err->code;
    uint64_t size_bytes = 0;
    kl_error as_file = {.code = KL_ENOTFOUND};
    bool is_file = !is_folder_marker(path) && !strpbrk(path, KL_PATTERN_MARKS) &&
                   !kl_storage_stat(&l.bucket, path, &size_bytes, &as_file);
    if (!is_file && as_file.code == KL_EUNAVAILABLE) return (*err = as_file).code;
    kl_code rc = is_file && size_bytes ? KL_OK : find_matches(&l, path, avoid, err);
    if (is_file && !l.matches.count) rc = kl_strings_add(files, url) ? KL_OK : kl_fail_memory(err);
    if (!is_file && !l.matches.count && as_file.code != KL_ENOTFOUND) rc = (*err = as_file).code;
    if (l.matches.count) qsort(l.matches.at, l.matches.count, sizeof(match), in_walk_order);
    for (size_t i = 0; !rc && i < l.matches.count; i++)
        if (!kl_strings_add(files, kl_storage_name(&l.bucket, l.matches.at[i].key).text))
            rc = kl_fail_memory(err);
    free(l.matches.at);
    free(l.avoided.slots);
    kl_objects_free(&l.objects);
    return rc;
}

/* ---- Facts ---- */

typedef struct {
    const char *url;
    kl_file_facts *facts;
    kl_future future;
} examination;

static kl_code examine(void *context, kl_error *err) {
    const examination *e = context;
    kl_storage bucket;
    const char *key;
    *e->facts = (kl_file_facts){0};
    if (kl_bucket_open(e->url, &bucket, &key, err)) return err->code;
    return kl_storage_get_versioned(&bucket, key, 0, 0, &(kl_buf){0}, &e->facts->size_bytes,
                                    &e->facts->version, err);
}

kl_code kl_bucket_files_examine(const kl_strings *files, kl_file_facts *facts, kl_error *err) {
    examination *ring = calloc(MOST_REQUESTS, sizeof *ring);
    if (!ring) return kl_fail_memory(err);
    kl_code rc = KL_OK;
    for (size_t i = 0; i < files->count + MOST_REQUESTS; i++) {
        examination *e = &ring[i % MOST_REQUESTS];
        if (kl_future_wait(&e->future, rc ? NULL : err)) rc = err->code;
        if (rc || i >= files->count || !kl_is_bucket_url(files->at[i])) continue;
        *e = (examination){.url = files->at[i], .facts = &facts[i]};
        kl_future_start(&e->future, examine, e);
    }
    free(ring);
    return rc;
}
