/* s3_request.h: one request to S3, signed, and repeated with growing pauses while it fails for a passing
 * reason. Any thread may call. Connections are kept between requests. */
#ifndef KL_STORAGE_S3_REQUEST_H
#define KL_STORAGE_S3_REQUEST_H

#include "storage/aws_protocol.h"
#include "storage/storage.h"

/* An object that was uploaded in parts has this header, by which its writer knows it after a lost reply. */
#define KL_S3_WRITER_HEADER "x-amz-meta-kilter-upload"

typedef struct {
    const char *method;
    const char *action;       /* The verb for messages, such as "read". */
    const char *key;          /* It is the storage's key. */
    bool is_for_bucket;       /* The request goes to the bucket itself, and the key is only for messages. */
    const char *const *query; /* These are pairs for kl_aws_write_query, or NULL. */
    const char *header;       /* This is one more, as "name:value" in lower case, or NULL. */
    kl_span body;
    const char *root;   /* A whole reply is one XML element of this name. It may be NULL. */
    size_t reply_bytes; /* The reply may be this much larger than one of XML. */
} kl_s3_request;

typedef struct {
    int status;
    uint32_t tries;
    kl_buf body;
    char etag[160], content_range[96], writer[32];
} kl_s3_reply;

/* The caller frees reply->body, also after a failure. A missing key or upload is KL_ENOTFOUND, a failed
 * condition KL_ECONFLICT, a missing bucket KL_EINVAL, any other refusal KL_EIO, and an outage
 * KL_EUNAVAILABLE. */
kl_code kl_s3_send(const kl_storage *storage, const kl_s3_request *request, kl_s3_reply *reply,
                   kl_error *err);
/* The bucket's name for a key of the storage. */
kl_path kl_s3_object_name(const kl_storage *storage, const char *key);

#endif
