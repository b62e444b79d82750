#include "storage/aws_protocol.h"

#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <time.h>
#include <utf8proc.h>

#include "base/argv.h"

void kl_aws_escape(kl_buf *out, const char *text, bool is_path) {
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        bool is_plain = ((*c | 32) >= 'a' && (*c | 32) <= 'z') || (*c >= '0' && *c <= '9') ||
                        strchr(is_path ? "-._~/" : "-._~", *c);
        kl_buf_printf(out, is_plain ? "%c" : "%%%02X", *c);
    }
}

void kl_aws_write_query(kl_buf *out, const char *const *pairs) {
    for (const char *separator = ""; *pairs; pairs += 2) {
        if (!pairs[1]) continue;
        kl_buf_printf(out, "%s%s=", separator, pairs[0]);
        kl_aws_escape(out, pairs[1], false);
        separator = "&";
    }
}

typedef struct {
    char text[2 * SHA256_DIGEST_LENGTH + 1];
} hex_digest;

static hex_digest hex_of(const uint8_t digest[SHA256_DIGEST_LENGTH]) {
    hex_digest hex;
    for (size_t i = 0; i < SHA256_DIGEST_LENGTH; i++) snprintf(hex.text + 2 * i, 3, "%02x", digest[i]);
    return hex;
}

static hex_digest sha256_of(kl_span bytes) {
    uint8_t digest[SHA256_DIGEST_LENGTH] = {0};
    SHA256(bytes.data, bytes.size, digest);
    return hex_of(digest);
}

/* Each text is signed with the result for the one before it. */
static bool sign_in_turn(const char *secret, const char *const *texts, hex_digest *signature) {
    kl_path first = kl_path_of("AWS4%s", secret);
    kl_span key = kl_span_of_text(first.text);
    uint8_t digests[2][SHA256_DIGEST_LENGTH];
    for (size_t i = 0; texts[i]; i++) {
        if (!HMAC(EVP_sha256(), key.data, (int)key.size, (const uint8_t *)texts[i], strlen(texts[i]),
                  digests[i % 2], NULL))
            return false;
        key = (kl_span){digests[i % 2], SHA256_DIGEST_LENGTH};
    }
    *signature = hex_of(key.data);
    return true;
}

static void write_canonical_request(const kl_aws_request *request, const char *path,
                                    const kl_strings *headers, const char *body_sha256, kl_buf *names,
                                    kl_buf *out) {
    int path_length = (int)strcspn(path, "?");
    kl_buf_printf(out, "%s\n%.*s\n%s\n", request->method, path_length, path,
                  path[path_length] ? path + path_length + 1 : "");
    for (size_t i = 0; i < headers->count; i++) {
        kl_buf_printf(out, "%s\n", headers->at[i]);
        kl_buf_printf(names, "%s%.*s", i ? ";" : "", (int)strcspn(headers->at[i], ":"), headers->at[i]);
    }
    kl_buf_printf(out, "\n%s\n%s", kl_buf_text(names), body_sha256);
}

bool kl_aws_sign(const kl_aws_request *request, const kl_aws_credentials *credentials, kl_strings *headers) {
    /* The user's program may exit while our threads still use OpenSSL. */
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    struct tm utc;
    char day[16], moment[32];
    gmtime_r(&(time_t){(time_t)(request->wall_us / 1000000)}, &utc);
    strftime(day, sizeof day, "%Y%m%d", &utc);
    strftime(moment, sizeof moment, "%Y%m%dT%H%M%SZ", &utc);
    const char *host = strchr(request->url, '/') + 2, *path = strchr(host, '/');
    hex_digest body = sha256_of(request->body), signature;
    if (!kl_argv_add(headers, "host:%.*s", (int)(path - host), host) ||
        !kl_argv_add(headers, "x-amz-content-sha256:%s", body.text) ||
        !kl_argv_add(headers, "x-amz-date:%s", moment) ||
        (*credentials->token && !kl_argv_add(headers, "x-amz-security-token:%s", credentials->token)))
        return false;
    kl_strings_sort(headers);
    kl_buf names = {0}, canonical = {0};
    write_canonical_request(request, path, headers, body.text, &names, &canonical);
    kl_path scope = kl_path_of("%s/%s/%s/aws4_request", day, request->region, request->service),
            summary = kl_path_of("AWS4-HMAC-SHA256\n%s\n%s\n%s", moment, scope.text,
                                 sha256_of(kl_span_of(&canonical)).text);
    const char *texts[] = {day, request->region, request->service, "aws4_request", summary.text, NULL};
    bool is_signed =
        !names.failed && !canonical.failed && sign_in_turn(credentials->secret, texts, &signature) &&
        kl_argv_add(headers,
                    "authorization:AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                    credentials->key_id, scope.text, kl_buf_text(&names), signature.text);
    kl_buf_free(&names);
    kl_buf_free(&canonical);
    return is_signed;
}

/* Moves `xml` past the next such tag, and gives what came before it. */
static bool skip_tag(kl_span *xml, const char *slash, const char *name, kl_span *before) {
    char tag[64];
    size_t length = (size_t)snprintf(tag, sizeof tag, "<%s%s>", slash, name);
    const uint8_t *found = xml->size ? memmem(xml->data, xml->size, tag, length) : NULL;
    if (!found) return false;
    *before = (kl_span){xml->data, (size_t)(found - xml->data)};
    *xml = (kl_span){found + length, xml->size - before->size - length};
    return true;
}

/* Text cannot hold a bare '<', and the elements that are read have no attributes, so a search finds them. */
bool kl_xml_next(kl_span *xml, const char *name, kl_span *content) {
    return skip_tag(xml, "", name, content) && skip_tag(xml, "/", name, content);
}

/* Returns the character that the entity at *at stands for, and moves past it. A lone '&' stands for itself.
 */
static int32_t read_entity(const char **at) {
    static const char *const names[] = {"&amp;&", "&lt;<", "&gt;>", "&quot;\"", "&apos;'"};
    for (size_t i = 0; i < KL_COUNT(names); i++) {
        size_t length = strlen(names[i]) - 1;
        if (strncmp(*at, names[i], length) != 0) continue;
        *at += length;
        return names[i][length];
    }
    char *end = NULL;
    bool is_hex = (*at)[1] == '#' && (*at)[2] == 'x';
    unsigned long number = (*at)[1] == '#' ? strtoul(*at + 2 + is_hex, &end, is_hex ? 16 : 10) : 0;
    if (!number || number > 0x10ffff || *end != ';') return *(*at)++;
    *at = end + 1;
    return (int32_t)number;
}

/* An entity is longer than its character, so the text is decoded in place. */
bool kl_xml_text(kl_span xml, const char *name, char *text, size_t capacity) {
    kl_span content;
    *text = '\0';
    if (!kl_xml_next(&xml, name, &content) || content.size >= capacity) return false;
    memcpy(text, content.data, content.size);
    text[content.size] = '\0';
    char *out = text;
    for (const char *at = text; *at;) {
        if (*at == '&')
            out += utf8proc_encode_char(read_entity(&at), (uint8_t *)out);
        else
            *out++ = *at++;
    }
    *out = '\0';
    return true;
}
