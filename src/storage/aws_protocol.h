/* aws_protocol.h: the wire format of AWS's services: escaping, Signature Version 4, and the XML of replies.
 * No I/O.
 *
 * libcurl can sign too, but which URLs it signs wrongly differs from one of its versions to the next. */
#ifndef KL_STORAGE_AWS_PROTOCOL_H
#define KL_STORAGE_AWS_PROTOCOL_H

#include "base/codec.h"
#include "base/fs.h"

/* The key id is "" if there are no credentials. Only that may be shown. */
typedef struct {
    char key_id[256], secret[256], token[8192];
    uint64_t expires_wall_us; /* It is 0 if they do not say. */
    const char *source;       /* Where they came from, for messages. */
} kl_aws_credentials;

/* Appends the text with all but letters, digits and "-._~" as %XX. A path keeps its slashes. */
void kl_aws_escape(kl_buf *out, const char *text, bool is_path);
/* `pairs` has names and values in turn, sorted by name, and ends with NULL. A NULL value leaves its name out.
 */
void kl_aws_write_query(kl_buf *out, const char *const *pairs);

typedef struct {
    const char *method, *service, *region;
    const char *url; /* It has a path, and is written with the two functions above. */
    kl_span body;
    uint64_t wall_us;
} kl_aws_request;

/* `headers` holds "name:value" with names in lower case. This signs them all, and adds those that the
 * signature needs. Returns false if memory runs out. */
bool kl_aws_sign(const kl_aws_request *request, const kl_aws_credentials *credentials, kl_strings *headers);

/* Lends the content of the next element of that name, and moves `xml` past it. False if there is none. */
bool kl_xml_next(kl_span *xml, const char *name, kl_span *content);
/* Writes the text of the first element of that name, with its entities decoded. False, with the text empty,
 * if there is no such element or the text does not fit. */
bool kl_xml_text(kl_span xml, const char *name, char *text, size_t capacity);

#endif
