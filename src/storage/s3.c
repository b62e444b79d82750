/* A small object is one PUT, and a larger one a multipart upload, of which one part at a time is in memory.
 */
#include "storage/s3.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "storage/s3_request.h"

/* The parts of an upload whose process was killed stay, unseen and charged for, until it is aborted. Some
 * servers list uploads only for an exact key, so each upload first leaves its key in a marker here. */
#define MARKERS "uploads"

/* An upload has at most 10,000 parts, so they double in size as it grows, which allows for S3's largest
 * object. */
enum { FIRST_PART_BYTES = 8 << 20, PARTS_PER_DOUBLING = 1000 };

typedef struct {
    kl_upload upload;
    kl_path key;
    kl_buf part;        /* These bytes have not been sent yet. */
    kl_buf parts;       /* This is the XML that lists the parts that have. */
    uint32_t count;     /* It is their number. */
    char writer[17];    /* It names the marker, and is empty until there is one. */
    char id[1024];      /* It is empty unless an upload in parts is open. */
    bool may_have_twin; /* The request that opened it was repeated, and so may have opened another too. */
} s3_upload;

/* This is for a request whose reply says nothing more. */
static kl_code send_only(const kl_storage *storage, const kl_s3_request *request, kl_error *err) {
    kl_s3_reply reply;
    kl_code rc = kl_s3_send(storage, request, &reply, err);
    kl_buf_free(&reply.body);
    return rc;
}

/* The reply to a HEAD could not say why it failed, so even the size is found by getting a byte. */
static kl_code send_get(const kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                        kl_s3_reply *reply, kl_error *err) {
    uint64_t last = offset + KL_MIN(KL_MAX(most_bytes, 1) - 1, (uint64_t)INT64_MAX - 1 - offset);
    kl_path range = kl_path_of("range:bytes=%" PRIu64 "-%" PRIu64, offset, last);
    kl_s3_request request = {"GET", "read", key, .header = range.text, .reply_bytes = most_bytes};
    return kl_s3_send(storage, &request, reply, err);
}

/* Returns whether the reply holds exactly the bytes that were asked for. */
static bool check_range(const kl_s3_reply *reply, uint64_t offset, size_t most_bytes, uint64_t *size_bytes) {
    const char *slash = strchr(reply->content_range, '/');
    *size_bytes = slash ? strtoull(slash + 1, NULL, 10) : reply->body.size;
    uint64_t first =
        slash ? strtoull(reply->content_range + strcspn(reply->content_range, " "), NULL, 10) : 0;
    return first == offset && offset <= *size_bytes &&
           reply->body.size >= KL_MIN(most_bytes, *size_bytes - offset);
}

/* A listing and a header may quote the same tag differently. */
static uint64_t version_of(const char *etag) {
    etag += *etag == '"';
    return *etag ? kl_hash(etag, strcspn(etag, "\""), 0) : 0;
}

static kl_code s3_get_versioned(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                                kl_buf *out, uint64_t *size_bytes, uint64_t *version, kl_error *err) {
    if (offset >= INT64_MAX) offset = most_bytes = 0;
    kl_s3_reply reply;
    kl_code rc = send_get(storage, key, offset, most_bytes, &reply, err);
    *version = version_of(reply.etag);
    if (reply.status == 416) { /* The range starts at or after the object's end. */
        *size_bytes = 0;
        rc = offset ? s3_get_versioned(storage, key, 0, 0, out, size_bytes, version, err) : KL_OK;
    } else if (!rc && !check_range(&reply, offset, most_bytes, size_bytes)) {
        rc = kl_fail(err, KL_EIO, 0, "read %s: the server sent another range than it was asked for",
                     kl_storage_name(storage, key).text);
    } else if (!rc && most_bytes) {
        kl_write_bytes(out, reply.body.data, KL_MIN(reply.body.size, most_bytes));
        if (out->failed) rc = kl_fail_memory(err);
    }
    kl_buf_free(&reply.body);
    return rc;
}

static kl_code s3_get(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes, kl_buf *out,
                      uint64_t *size_bytes, kl_error *err) {
    return s3_get_versioned(storage, key, offset, most_bytes, out, size_bytes, &(uint64_t){0}, err);
}

/* Appends a kl_object for each such element of a listing, with the key cut to what follows `top`. */
static bool add_objects(kl_span xml, const char *element, const char *field, const char *top,
                        kl_buf *objects) {
    char name[8 * 1024], size[32], etag[256]; /* Each of a key's 1,024 bytes may be written as an entity. */
    for (kl_span item; kl_xml_next(&xml, element, &item);) {
        if (!kl_xml_text(item, field, name, sizeof name) || strncmp(name, top, strlen(top)) != 0) continue;
        kl_xml_text(item, "Size", size, sizeof size);
        kl_xml_text(item, "ETag", etag, sizeof etag);
        kl_object object = {strdup(name + strlen(top)), strtoull(size, NULL, 10), version_of(etag)};
        if (object.key) kl_write_bytes(objects, &object, sizeof object);
        if (object.key && !objects->failed) continue;
        free(object.key);
        return false;
    }
    return true;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const kl_object *)a)->key, ((const kl_object *)b)->key);
}

/* With a delimiter, the keys that have one after `start` are given only up to it, and once. */
static kl_code list_pages(kl_storage *storage, const char *start, const char *delimiter, kl_objects *out,
                          kl_error *err) {
    kl_path top = kl_s3_object_name(storage, ""), whole = kl_s3_object_name(storage, start), next = {""};
    kl_buf objects = {0};
    kl_code rc;
    do {
        const char *query[] = {"continuation-token",
                               *next.text ? next.text : NULL,
                               "delimiter",
                               delimiter,
                               "list-type",
                               "2",
                               "prefix",
                               whole.text,
                               NULL};
        kl_s3_reply reply;
        rc = kl_s3_send(
            storage, &(kl_s3_request){"GET", "list", start, true, .query = query, .root = "ListBucketResult"},
            &reply, err);
        kl_span xml = kl_span_of(&reply.body);
        char is_cut[8];
        kl_path asked = next;
        kl_xml_text(xml, "NextContinuationToken", next.text, sizeof next.text);
        /* A page that is cut names a new place to go on from. The same one again would never end. */
        bool is_listing = kl_xml_text(xml, "IsTruncated", is_cut, sizeof is_cut) &&
                          (strcmp(is_cut, "true") != 0 || (*next.text && strcmp(next.text, asked.text) != 0));
        if (rc == KL_ENOTFOUND || (!rc && !is_listing))
            rc = kl_fail(err, KL_EIO, 0, "list %s: the reply is not S3's: check AWS_ENDPOINT_URL",
                         kl_storage_name(storage, start).text);
        if (!rc && (!add_objects(xml, "Contents", "Key", top.text, &objects) ||
                    !add_objects(xml, "CommonPrefixes", "Prefix", top.text, &objects)))
            rc = kl_fail_memory(err);
        if (strcmp(is_cut, "true") != 0) *next.text = '\0';
        kl_buf_free(&reply.body);
    } while (!rc && *next.text);
    *out = (kl_objects){(kl_object *)(void *)objects.data, objects.size / sizeof(kl_object)};
    if (out->count) qsort(out->at, out->count, sizeof *out->at, compare_keys);
    return rc;
}

static kl_code s3_walk(kl_storage *storage, const char *start, kl_objects *out, kl_error *err) {
    return list_pages(storage, start, NULL, out, err);
}

/* One name may be both an object and a prefix. */
static void sort_distinct(kl_strings *names) {
    kl_strings_sort(names);
    size_t kept = 0;
    for (size_t i = 0; i < names->count; i++) {
        if (kept && !strcmp(names->at[i], names->at[kept - 1]))
            free(names->at[i]);
        else
            names->at[kept++] = names->at[i];
    }
    if (kept) names->at[names->count = kept] = NULL;
}

/* An empty name is that of a folder that a console made. */
static kl_code s3_list(kl_storage *storage, const char *prefix, kl_strings *names, kl_error *err) {
    kl_path start = kl_path_of("%s%s", prefix, *prefix ? "/" : "");
    kl_objects objects;
    kl_code rc = list_pages(storage, start.text, "/", &objects, err);
    for (size_t i = 0; !rc && i < objects.count; i++) {
        char *name = objects.at[i].key + strnlen(objects.at[i].key, strlen(start.text));
        name[strcspn(name, "/")] = '\0';
        if (*name && !kl_strings_add(names, name)) rc = kl_fail_memory(err);
    }
    kl_objects_free(&objects);
    sort_distinct(names);
    return rc;
}

static kl_code s3_remove(kl_storage *storage, const char *key, kl_error *err) {
    kl_code rc = send_only(storage, &(kl_s3_request){"DELETE", "delete", .key = key}, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

static kl_code s3_begin_put(kl_storage *storage, const char *key, kl_upload **out, kl_error *err) {
    s3_upload *put = calloc(1, sizeof *put);
    if (!put) return kl_fail_memory(err);
    put->upload.storage = storage;
    put->key = kl_path_of("%s", key);
    *out = &put->upload;
    return KL_OK;
}

static kl_path marker_key(const char *writer) { return kl_path_of(MARKERS "/%s", writer); }

static kl_code open_parts(s3_upload *put, kl_error *err) {
    kl_storage *storage = put->upload.storage;
    snprintf(put->writer, sizeof put->writer, "%016" PRIx64, kl_random_id());
    kl_path marker = marker_key(put->writer), header = kl_path_of(KL_S3_WRITER_HEADER ":%s", put->writer);
    if (send_only(storage,
                  &(kl_s3_request){"PUT", "write", marker.text, .body = kl_span_of_text(put->key.text)}, err))
        return err->code;
    kl_s3_reply reply;
    kl_s3_request request = {"POST",
                             "write",
                             put->key.text,
                             .query = (const char *[]){"uploads", "", NULL},
                             .header = header.text,
                             .root = "InitiateMultipartUploadResult"};
    kl_code rc = kl_s3_send(storage, &request, &reply, err);
    put->may_have_twin = rc || reply.tries > 1;
    if (!rc && !kl_xml_text(kl_span_of(&reply.body), "UploadId", put->id, sizeof put->id))
        rc = kl_fail(err, KL_EIO, 0, "write %s: the server gave the upload no id",
                     kl_storage_name(storage, put->key.text).text);
    kl_buf_free(&reply.body);
    return rc;
}

static kl_code send_part(s3_upload *put, kl_error *err) {
    if (!*put->id && open_parts(put, err)) return err->code;
    kl_path number = kl_path_of("%u", put->count + 1);
    const char *query[] = {"partNumber", number.text, "uploadId", put->id, NULL};
    kl_s3_request request = {"PUT", "write", put->key.text, .query = query, .body = kl_span_of(&put->part)};
    kl_s3_reply reply;
    kl_code rc = kl_s3_send(put->upload.storage, &request, &reply, err);
    kl_buf_free(&reply.body);
    if (rc) return rc == KL_ENOTFOUND ? kl_fail(err, KL_EIO, 0, "%s: its upload was aborted", err->text) : rc;
    if (!put->count) kl_buf_printf(&put->parts, "<CompleteMultipartUpload>");
    kl_buf_printf(&put->parts, "<Part><PartNumber>%u</PartNumber><ETag>%s</ETag></Part>", ++put->count,
                  reply.etag);
    put->part.size = 0;
    return KL_OK;
}

static kl_code s3_write(kl_upload *upload, const void *bytes, size_t n, kl_error *err) {
    s3_upload *put = (s3_upload *)upload;
    for (const uint8_t *at = bytes; n;) {
        size_t room = ((size_t)FIRST_PART_BYTES << put->count / PARTS_PER_DOUBLING) - put->part.size;
        if (!room && send_part(put, err)) return err->code;
        size_t taken = KL_MIN(n, room);
        kl_write_bytes(&put->part, at, taken);
        if (put->part.failed) return kl_fail_memory(err);
        at += taken;
        n -= taken;
    }
    return KL_OK;
}

static bool is_own_object(const s3_upload *put) {
    kl_s3_reply reply;
    bool is_own = !send_get(put->upload.storage, put->key.text, 0, 0, &reply, &(kl_error){0}) &&
                  !strcmp(reply.writer, put->writer);
    kl_buf_free(&reply.body);
    return is_own;
}

/* A completion that is repeated after a lost reply finds the upload gone, and the object there. */
static kl_code complete_parts(s3_upload *put, const char *condition, kl_error *err) {
    if (put->part.size && send_part(put, err)) return err->code;
    kl_buf_printf(&put->parts, "</CompleteMultipartUpload>");
    if (put->parts.failed) return kl_fail_memory(err);
    kl_s3_request request = {"POST",
                             "write",
                             put->key.text,
                             .query = (const char *[]){"uploadId", put->id, NULL},
                             .header = condition,
                             .body = kl_span_of(&put->parts),
                             .root = "CompleteMultipartUploadResult"};
    kl_code rc = send_only(put->upload.storage, &request, err);
    if (rc && rc != KL_EUNAVAILABLE && is_own_object(put)) rc = KL_OK;
    if (!rc) *put->id = '\0';
    return rc == KL_ENOTFOUND ? kl_fail(err, KL_EIO, 0, "%s: its upload was aborted", err->text) : rc;
}

static kl_code s3_commit(kl_upload *upload, kl_put_mode mode, kl_error *err) {
    s3_upload *put = (s3_upload *)upload;
    const char *condition = mode == KL_PUT_IF_ABSENT ? "if-none-match:*" : NULL;
    if (put->count) return complete_parts(put, condition, err);
    kl_s3_request request = {"PUT", "write", put->key.text, .header = condition,
                             .body = kl_span_of(&put->part)};
    kl_code rc = send_only(upload->storage, &request, err);
    return rc == KL_ENOTFOUND ? kl_fail(err, KL_EIO, 0, "%s: check AWS_ENDPOINT_URL", err->text) : rc;
}

static kl_code abort_upload(const kl_storage *storage, const char *key, const char *id, kl_error *err) {
    const char *query[] = {"uploadId", id, NULL};
    kl_code rc =
        send_only(storage, &(kl_s3_request){"DELETE", "abort an upload to", key, .query = query}, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

/* Whatever cannot be removed now keeps its marker, and waits for s3_abort_uploads. */
static void s3_end_put(kl_upload *upload) {
    s3_upload *put = (s3_upload *)upload;
    kl_storage storage = kl_storage_impatient(upload->storage, NULL);
    kl_error ignored;
    bool is_closed = !*put->id || !abort_upload(&storage, put->key.text, put->id, &ignored);
    if (*put->writer && is_closed && !put->may_have_twin)
        s3_remove(&storage, marker_key(put->writer).text, &ignored);
    kl_buf_free(&put->part);
    kl_buf_free(&put->parts);
    free(put);
}

static kl_code abort_uploads_to(const kl_storage *storage, const char *key, kl_error *err) {
    kl_path name = kl_s3_object_name(storage, key), found, id;
    const char *query[] = {"prefix", name.text, "uploads", "", NULL};
    kl_s3_reply reply;
    kl_code rc = kl_s3_send(storage,
                            &(kl_s3_request){"GET", "list the uploads to", key, true, .query = query,
                                             .root = "ListMultipartUploadsResult"},
                            &reply, err);
    for (kl_span xml = kl_span_of(&reply.body), item; !rc && kl_xml_next(&xml, "Upload", &item);)
        if (kl_xml_text(item, "Key", found.text, sizeof found.text) && !strcmp(found.text, name.text) &&
            kl_xml_text(item, "UploadId", id.text, sizeof id.text))
            rc = abort_upload(storage, key, id.text, err);
    kl_buf_free(&reply.body);
    return rc;
}

static kl_code s3_abort_uploads(kl_storage *storage, kl_error *err) {
    kl_strings writers = {0};
    kl_code rc = s3_list(storage, MARKERS, &writers, err);
    for (size_t i = 0; !rc && i < writers.count; i++) {
        const char *writer = writers.at[i];
        if (strspn(writer, "0123456789abcdef") != 16 || writer[16]) continue; /* It is the user's. */
        kl_buf key = {0};
        rc = s3_get(storage, marker_key(writer).text, 0, PATH_MAX, &key, &(uint64_t){0}, err);
        kl_buf_printf(&key, "%s", "");
        if (!rc) rc = abort_uploads_to(storage, kl_buf_text(&key), err);
        if (!rc || rc == KL_ENOTFOUND) rc = s3_remove(storage, marker_key(writer).text, err);
        kl_buf_free(&key);
    }
    kl_strings_free(&writers);
    return rc;
}

kl_code kl_s3_open(kl_storage *storage, const char *url, kl_error *err) {
    static const kl_storage_backend s3 = {.is_remote = true,
                                          .get = s3_get,
                                          .list = s3_list,
                                          .remove = s3_remove,
                                          .begin_put = s3_begin_put,
                                          .write = s3_write,
                                          .commit = s3_commit,
                                          .end_put = s3_end_put,
                                          .get_versioned = s3_get_versioned,
                                          .walk = s3_walk,
                                          .abort_uploads = s3_abort_uploads};
    *storage = (kl_storage){.backend = &s3, .url = kl_path_of("%s", url)};
    char *bucket = storage->url.text + strlen(KL_S3_SCHEME);
    for (size_t n = strlen(bucket); n && bucket[n - 1] == '/';) bucket[--n] = '\0';
    size_t length = strspn(bucket, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_");
    /* The URL is not repeated, since people put keys before the bucket's name. */
    if (!length || length > 255 || (bucket[length] && bucket[length] != '/'))
        return kl_fail(err, KL_EINVAL, 0,
                       "write a bucket as s3://BUCKET/PATH, with no host, port or key: those come from "
                       "AWS_ENDPOINT_URL and the other AWS_ variables");
    kl_path parts = kl_path_of("%s/", bucket + length);
    if (strstr(parts.text, "//") || strstr(parts.text, "/./") || strstr(parts.text, "/../"))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s has an empty part, '.' or '..', which a bucket would take as a name", url);
    return KL_OK;
}
