#include "storage/aws_credential_sources.h"

#include <arpa/inet.h>
#include <ctype.h>

#include "base/clock.h"
#include "base/credential_helper.h"
#include "base/json.h"
#include "base/system_info.h"
#include "storage/aws_config.h"

enum { REPLY_MS = 10000, INSTANCE_REPLY_MS = 1000, MOST_TOKEN_BYTES = 1 << 16, MOST_ROLES = 8 };

/* A key goes into a header, so it must be one printable word. */
static bool copy_word(char *to, size_t capacity, const char *from) {
    size_t length = from ? strlen(from) : 0;
    while (length && isspace((unsigned char)from[length - 1]))
        length--; /* A Secret often ends in a newline. */
    for (size_t i = 0; i < length; i++)
        if (from[i] <= ' ' || from[i] > '~') return false;
    snprintf(to, capacity, "%.*s", (int)length, length ? from : "");
    return length < capacity;
}

static kl_code set_keys(kl_aws_credentials *out, const char *key_id, const char *secret, const char *token,
                        const char *expires, kl_error *err) {
    if (!copy_word(out->key_id, sizeof out->key_id, key_id) ||
        !copy_word(out->secret, sizeof out->secret, secret) ||
        !copy_word(out->token, sizeof out->token, token))
        return kl_fail(err, KL_EINVAL, 0,
                       "a key is too long, or has a blank or a character that is not ASCII");
    if (!*out->key_id || !*out->secret)
        return kl_fail(err, KL_EINVAL, 0, "the %s is missing",
                       *out->key_id ? "secret access key" : "access key id");
    if (!kl_wall_us_parse(expires, &out->expires_wall_us)) out->expires_wall_us = 0;
    return KL_OK;
}

static kl_code set_keys_from_json(kl_aws_credentials *out, const kl_buf *text, const char *token_field,
                                  kl_error *err) {
    json_t *json = json_loadb((const char *)text->data, text->size, 0, NULL);
    kl_code rc =
        json ? set_keys(out, kl_json_get_text(json, "AccessKeyId"), kl_json_get_text(json, "SecretAccessKey"),
                        kl_json_get_text(json, token_field), kl_json_get_text(json, "Expiration"), err)
             : kl_fail(err, KL_EINVAL, 0, "what it gave is not JSON");
    json_decref(json);
    return rc;
}

/* Reads a token without the blanks at its end. Its file is replaced as it expires, so it is read at each use.
 */
static kl_code read_token(const char *path, kl_buf *token, kl_error *err) {
    if (kl_fs_read(path, MOST_TOKEN_BYTES, token, err)) return kl_fail(err, KL_EINVAL, 0, "%s", err->text);
    while (token->size && isspace(token->data[token->size - 1])) token->size--;
    kl_buf_printf(token, "%s", "");
    return KL_OK;
}

/* Replaces `reply`. A status other than 200 is an error, with STS's own words if there are any. */
static kl_code ask(kl_http *http, const char *method, const char *url, const char *const *headers,
                   const char *body, uint32_t patience_ms, kl_buf *reply, kl_error *err) {
    kl_buf_free(reply);
    if (kl_http_begin(http, method, url, headers, body, err)) return err->code;
    if (kl_http_read_all(http, kl_now_ms() + patience_ms, &(kl_reader){0}, err))
        return kl_fail(err, kl_http_is_misconfigured(http) ? KL_EINVAL : KL_EUNAVAILABLE, 0, "%s", err->text);
    kl_http_take_reply(http, reply);
    kl_buf_printf(reply, "%s", "");
    int status = kl_http_status(http);
    if (status == 200) return KL_OK;
    char code[64], message[512];
    kl_xml_text(kl_span_of(reply), "Code", code, sizeof code);
    kl_xml_text(kl_span_of(reply), "Message", message, sizeof message);
    bool may_pass = status >= 500 || status == 429 || !strcmp(code, "Throttling") ||
                    !strcmp(code, "IDPCommunicationError");
    return kl_fail(err, may_pass ? KL_EUNAVAILABLE : KL_EINVAL, 0, "it answered with HTTP %d%s%s", status,
                   *message ? ": " : "", message);
}

static const char *or_default(const char *text, const char *otherwise) {
    return text && *text ? text : otherwise;
}

static kl_code from_variables(kl_aws_credentials *out, kl_error *err) {
    out->source = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    return set_keys(out, kl_environment("AWS_ACCESS_KEY_ID"), kl_environment("AWS_SECRET_ACCESS_KEY"),
                    or_default(kl_environment("AWS_SESSION_TOKEN"), kl_environment("AWS_SECURITY_TOKEN")), "",
                    err);
}

/* Sends the form to STS, signed by the credentials in *out if there are any, and replaces them. */
static kl_code ask_sts(const char *const *fields, kl_aws_credentials *out, kl_error *err) {
    kl_path region = kl_aws_region(), endpoint;
    if (kl_aws_endpoint("sts", region.text, &endpoint, &(bool){false}, err)) return err->code;
    kl_path url = kl_path_of("%s/", endpoint.text);
    kl_buf form = {0}, reply = {0};
    kl_strings headers = {0};
    kl_http *http = NULL;
    kl_aws_write_query(&form, fields);
    kl_aws_request request = {"POST", "sts", region.text, url.text, kl_span_of(&form), kl_wall_us()};
    bool fits = !form.failed && kl_strings_add(&headers, "content-type:application/x-www-form-urlencoded") &&
                (!*out->key_id || kl_aws_sign(&request, out, &headers));
    kl_code rc = fits ? kl_aws_http_open(&http, err) : kl_fail_memory(err);
    if (!rc && ask(http, "POST", url.text, (const char *const *)headers.at, kl_buf_text(&form), REPLY_MS,
                   &reply, err))
        rc = kl_wrap(err, "%s", endpoint.text);
    kl_aws_credentials given;
    char expires[64];
    kl_xml_text(kl_span_of(&reply), "AccessKeyId", given.key_id, sizeof given.key_id);
    kl_xml_text(kl_span_of(&reply), "SecretAccessKey", given.secret, sizeof given.secret);
    kl_xml_text(kl_span_of(&reply), "SessionToken", given.token, sizeof given.token);
    kl_xml_text(kl_span_of(&reply), "Expiration", expires, sizeof expires);
    if (!rc) rc = set_keys(out, given.key_id, given.secret, given.token, expires, err);
    kl_http_close(http);
    kl_strings_free(&headers);
    kl_buf_free(&form);
    kl_buf_free(&reply);
    return rc;
}

static kl_code from_web_identity(const char *token_file, const char *role, const char *session,
                                 kl_aws_credentials *out, kl_error *err) {
    out->source = "the web identity";
    if (!*role) return kl_fail(err, KL_EINVAL, 0, "its token's file is set, but AWS_ROLE_ARN is not");
    kl_buf token = {0};
    kl_code rc = read_token(token_file, &token, err);
    const char *fields[] = {"Action",           "AssumeRoleWithWebIdentity",   "RoleArn", role,
                            "RoleSessionName",  or_default(session, "kilter"), "Version", "2011-06-15",
                            "WebIdentityToken", kl_buf_text(&token),           NULL};
    if (!rc) rc = ask_sts(fields, out, err);
    kl_buf_free(&token);
    return rc;
}

static kl_code from_process(char *command, kl_aws_credentials *out, kl_error *err) {
    out->source = "the profile's credential_process";
    kl_buf output = {0};
    kl_process_options options = {.argv = (char *[]){"/bin/sh", "-c", command, NULL}};
    kl_code rc = kl_credential_helper_run(&options, false, -1, &output, err);
    if (!rc) rc = set_keys_from_json(out, &output, "SessionToken", err);
    json_t *json = rc ? NULL : json_loadb((const char *)output.data, output.size, 0, NULL);
    if (!rc && kl_json_get_integer(json, "Version") != 1)
        rc = kl_fail(err, KL_EINVAL, 0, "what it gave lacks \"Version\": 1");
    json_decref(json);
    kl_buf_free(&output);
    return rc;
}

/* Without TLS, the token may go only to this machine or to the agents of ECS and EKS. */
static bool is_container_endpoint(const char *url) {
    static const char *const hosts[] = {"localhost", "169.254.170.2", "169.254.170.23", "[::1]",
                                        "[fd00:ec2::23]"};
    if (strncmp(url, "http://", 7) != 0) return !strncmp(url, "https://", 8);
    const char *start = url + 7;
    kl_path host =
        kl_path_of("%.*s", (int)(*start == '[' ? strcspn(start, "]") + 1 : strcspn(start, ":/")), start);
    struct in_addr address;
    bool is_listed = inet_pton(AF_INET, host.text, &address) == 1 && ntohl(address.s_addr) >> 24 == 127;
    for (size_t i = 0; i < KL_COUNT(hosts); i++) is_listed |= !strcmp(host.text, hosts[i]);
    return is_listed && !memchr(start, '@', strcspn(start, "/"));
}

static kl_path container_url(void) {
    const char *path = kl_environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    return path ? kl_path_of("http://169.254.170.2%s", path)
                : kl_path_of("%s", or_default(kl_environment("AWS_CONTAINER_CREDENTIALS_FULL_URI"), ""));
}

static kl_code from_container(kl_aws_credentials *out, kl_error *err) {
    out->source = "the container's endpoint";
    kl_path url = container_url();
    if (!is_container_endpoint(url.text))
        return kl_fail(
            err, KL_EINVAL, 0,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI must use https, or name this machine or the agent of ECS "
            "or EKS");
    const char *file = kl_environment("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    kl_buf token = {0}, header = {0}, reply = {0};
    kl_http *http = NULL;
    kl_code rc = file ? read_token(file, &token, err) : KL_OK;
    const char *text =
        file ? kl_buf_text(&token) : or_default(kl_environment("AWS_CONTAINER_AUTHORIZATION_TOKEN"), "");
    if (!rc && strpbrk(text, "\r\n")) rc = kl_fail(err, KL_EINVAL, 0, "its token has more than one line");
    kl_buf_printf(&header, "Authorization:%s", text); /* libcurl leaves out a header that has no value. */
    if (!rc) rc = kl_http_open(-1, &http, err);
    if (!rc)
        rc = ask(http, "GET", url.text, (const char *[]){kl_buf_text(&header), NULL}, NULL, REPLY_MS, &reply,
                 err);
    if (!rc) rc = set_keys_from_json(out, &reply, "Token", err);
    kl_http_close(http);
    kl_buf_free(&token);
    kl_buf_free(&header);
    kl_buf_free(&reply);
    return rc;
}

static kl_path instance_endpoint(void) {
    kl_path url = kl_aws_setting("AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint"),
            mode = kl_aws_setting("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                  "ec2_metadata_service_endpoint_mode");
    size_t length = strlen(url.text);
    if (length) return kl_path_of("%.*s", (int)(length - (url.text[length - 1] == '/')), url.text);
    return kl_path_of(strcasecmp(mode.text, "IPv6") ? "http://169.254.169.254" : "http://[fd00:ec2::254]");
}

/* This is version 2 of the metadata service, which every instance has. If it gives no token or names no role,
 * this machine has no such credentials. */
static kl_code ask_instance(kl_http *http, kl_buf *reply, kl_aws_credentials *out, kl_error *err) {
    kl_path endpoint = instance_endpoint(),
            roles = kl_path_of("%s/latest/meta-data/iam/security-credentials/", endpoint.text);
    const char *lifetime[] = {"X-aws-ec2-metadata-token-ttl-seconds: 60", NULL};
    kl_code rc = ask(http, "PUT", kl_path_of("%s/latest/api/token", endpoint.text).text, lifetime, "",
                     INSTANCE_REPLY_MS, reply, err);
    if (rc) return rc == KL_EUNAVAILABLE && kl_http_status(http) ? rc : KL_OK;
    const char *text = kl_buf_text(reply);
    kl_path token = kl_path_of("X-aws-ec2-metadata-token: %.*s", (int)strcspn(text, "\r\n"), text);
    const char *headers[] = {token.text, NULL};
    rc = ask(http, "GET", roles.text, headers, NULL, REPLY_MS, reply, err);
    if (rc) return rc == KL_EUNAVAILABLE ? rc : KL_OK;
    text = kl_buf_text(reply);
    kl_path role = kl_path_of("%s%.*s", roles.text, (int)strcspn(text, "\r\n"), text);
    if (ask(http, "GET", role.text, headers, NULL, REPLY_MS, reply, err)) return err->code;
    return set_keys_from_json(out, reply, "Token", err);
}

static kl_code from_instance(kl_aws_credentials *out, kl_error *err) {
    out->source = "the instance's role";
    if (!strcasecmp(or_default(kl_environment("AWS_EC2_METADATA_DISABLED"), ""), "true")) return KL_OK;
    kl_http *http;
    kl_buf reply = {0};
    kl_code rc = kl_http_open(-1, &http, err);
    if (!rc) rc = ask_instance(http, &reply, out, err);
    kl_http_close(http);
    kl_buf_free(&reply);
    return rc;
}

static kl_code refuse_login(const char *profile, kl_error *err) {
    return kl_fail(err, KL_EINVAL, 0,
                   "'%s' needs a sign-in, which Kilter leaves to the AWS CLI: use another profile, with "
                   "credential_process = aws configure export-credentials --profile %s --format process",
                   profile, profile);
}

/* The parts come from one file, since a token that is left in the other belongs to other keys. */
static kl_code from_file(kl_aws_file file, const char *profile, kl_aws_credentials *out, kl_error *err) {
    kl_path key_id = kl_aws_file_setting(file, profile, "aws_access_key_id"),
            token = kl_aws_file_setting(file, profile, "aws_session_token");
    if (!*key_id.text) return KL_OK;
    if (!*token.text) token = kl_aws_file_setting(file, profile, "aws_security_token");
    return set_keys(out, key_id.text, kl_aws_file_setting(file, profile, "aws_secret_access_key").text,
                    token.text, "", err);
}

/* Leaves the key id empty if the profile has neither keys nor a program that prints them. */
static kl_code from_profile_keys(const char *profile, kl_aws_credentials *out, kl_error *err) {
    kl_path command = kl_aws_profile_setting(profile, "credential_process");
    kl_code rc = from_file(KL_AWS_CREDENTIALS_FILE, profile, out, err);
    if (rc || *out->key_id) return rc;
    rc = *command.text ? from_process(command.text, out, err)
                       : from_file(KL_AWS_CONFIG_FILE, profile, out, err);
    if (rc || *out->key_id) return rc;
    bool has_login = *kl_aws_profile_setting(profile, "sso_session").text ||
                     *kl_aws_profile_setting(profile, "sso_start_url").text ||
                     *kl_aws_profile_setting(profile, "login_session").text;
    return has_login ? refuse_login(profile, err) : KL_OK;
}

static kl_code assume_role(const char *profile, const char *role, kl_aws_credentials *out, kl_error *err) {
    out->source = "the profile's role";
    if (!*out->key_id)
        return kl_fail(err, KL_EINVAL, 0,
                       "'%s' has role_arn, but its source_profile or credential_source gives no keys",
                       profile);
    kl_path seconds = kl_aws_profile_setting(profile, "duration_seconds"),
            external_id = kl_aws_profile_setting(profile, "external_id"),
            session = kl_aws_profile_setting(profile, "role_session_name");
    const char *fields[] = {"Action",
                            "AssumeRole",
                            "DurationSeconds",
                            or_default(seconds.text, NULL),
                            "ExternalId",
                            or_default(external_id.text, NULL),
                            "RoleArn",
                            role,
                            "RoleSessionName",
                            or_default(session.text, "kilter"),
                            "Version",
                            "2011-06-15",
                            NULL};
    return ask_sts(fields, out, err);
}

static bool is_missing(const char *profile) {
    return strcmp(profile, "default") != 0 && !kl_aws_profile_exists(profile);
}

static kl_code from_profile(const char *profile, int depth, kl_aws_credentials *out, kl_error *err) {
    out->source = "the profile";
    if (depth ? !kl_aws_profile_exists(profile) : is_missing(profile))
        return kl_fail(err, KL_EINVAL, 0, "AWS's config and credentials files have no profile '%s'", profile);
    if (depth > MOST_ROLES)
        return kl_fail(err, KL_EINVAL, 0, "source_profile goes round in a circle at '%s'", profile);
    kl_path role = kl_aws_profile_setting(profile, "role_arn");
    /* A profile that is another's source gives its own keys, even if it names a role too. */
    if (!*role.text || (depth && *kl_aws_profile_setting(profile, "aws_access_key_id").text))
        return from_profile_keys(profile, out, err);
    if (*kl_aws_profile_setting(profile, "mfa_serial").text) return refuse_login(profile, err);
    kl_path token_file = kl_aws_profile_setting(profile, "web_identity_token_file"),
            parent = kl_aws_profile_setting(profile, "source_profile"),
            source = kl_aws_profile_setting(profile, "credential_source");
    if (*token_file.text)
        return from_web_identity(token_file.text, role.text,
                                 kl_aws_profile_setting(profile, "role_session_name").text, out, err);
    if (*parent.text && *source.text)
        return kl_fail(err, KL_EINVAL, 0, "'%s' has both source_profile and credential_source: keep one",
                       profile);
    kl_code rc = *parent.text                           ? from_profile(parent.text, depth + 1, out, err)
                 : !strcmp(source.text, "Environment")  ? from_variables(out, err)
                 : !strcmp(source.text, "EcsContainer") ? from_container(out, err)
                 : !strcmp(source.text, "Ec2InstanceMetadata") ? from_instance(out, err)
                                                               : KL_OK;
    return rc ? rc : assume_role(profile, role.text, out, err);
}

/* This is the order of botocore, and so of the AWS CLI. A profile's role comes before the web identity, since
 * EKS sets the variables of that in every pod of an account, also in one that is meant to take another role.
 */
static kl_code from_first_source(kl_aws_credentials *out, kl_error *err) {
    if (kl_environment("AWS_ACCESS_KEY_ID")) return from_variables(out, err);
    const char *profile = kl_aws_profile();
    bool assumes_role = *kl_aws_profile_setting(profile, "role_arn").text &&
                        !*kl_aws_profile_setting(profile, "web_identity_token_file").text;
    kl_path token_file = kl_aws_setting("AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    if (*token_file.text && !assumes_role && !is_missing(profile))
        return from_web_identity(token_file.text, kl_aws_setting("AWS_ROLE_ARN", "role_arn").text,
                                 kl_aws_setting("AWS_ROLE_SESSION_NAME", "role_session_name").text, out, err);
    kl_code rc = from_profile(profile, 0, out, err);
    if (rc || *out->key_id) return rc;
    return *container_url().text ? from_container(out, err) : from_instance(out, err);
}

kl_code kl_aws_credentials_fetch(kl_aws_credentials *out, kl_error *err) {
    *out = (kl_aws_credentials){0};
    return from_first_source(out, err) ? kl_wrap(err, "credentials from %s", out->source) : KL_OK;
}
