#include "storage/aws_config.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/system_info.h"

static kl_path file_path(const char *variable, const char *name) {
    const char *given = kl_environment(variable), *home = kl_environment("HOME");
    if (given && strncmp(given, "~/", 2) != 0) return kl_path_of("%s", given);
    if (!home) return (kl_path){""};
    return given ? kl_path_of("%s%s", home, given + 1) : kl_path_of("%s/.aws/%s", home, name);
}

static char *trim(char *text) {
    while (isspace((unsigned char)*text)) text++;
    for (size_t n = strlen(text); n && isspace((unsigned char)text[n - 1]);) text[--n] = '\0';
    return text;
}

/* `title` is what stands between the brackets, such as `profile dev` or `profile "my team"`. */
static bool is_section(char *title, const char *kind, const char *name) {
    title = trim(title);
    if (!*kind || (!strcmp(kind, "profile") && !strcmp(title, "default"))) return !strcmp(title, name);
    size_t length = strlen(kind);
    if (strncmp(title, kind, length) != 0 || !isblank((unsigned char)title[length])) return false;
    title = trim(title + length);
    return !strcmp(title, name) || !strcmp(title, kl_path_of("\"%s\"", name).text);
}

/* Returns whether the file has the section, and leaves `value` alone unless that has the setting. A setting
 * with no value opens a group, to which the lines that are indented further belong. */
static bool read_setting(const char *path, const char *kind, const char *section, const char *name,
                         kl_path *value) {
    FILE *file = fopen(path, "re");
    char *line = NULL, group[128] = "";
    size_t capacity = 0, group_indent = 0;
    bool inside = false, has_section = false;
    while (file && getline(&line, &capacity, file) >= 0) {
        size_t indent = strspn(line, " \t");
        char *text = trim(line), *equals = strpbrk(text, "=:");
        if (*text == '[') {
            text[strcspn(text, "]")] = *group = '\0';
            has_section |= inside = is_section(text + 1, kind, section);
        } else if (inside && equals && *text != '#' && *text != ';') {
            *equals = '\0';
            const char *key = trim(text), *found = trim(equals + 1);
            if (indent <= group_indent) *group = '\0';
            if (!strcasecmp(kl_path_of("%s%s", group, key).text, name)) *value = kl_path_of("%s", found);
            if (*group || *found) continue;
            snprintf(group, sizeof group, "%s.", key);
            group_indent = indent;
        }
    }
    free(line);
    if (file) fclose(file);
    return has_section;
}

static bool read_profile_in(kl_aws_file file, const char *profile, const char *name, kl_path *value) {
    if (file == KL_AWS_CONFIG_FILE)
        return read_setting(file_path("AWS_CONFIG_FILE", "config").text, "profile", profile, name, value);
    return read_setting(file_path("AWS_SHARED_CREDENTIALS_FILE", "credentials").text, "", profile, name,
                        value);
}

static bool read_profile(const char *profile, const char *name, kl_path *value) {
    bool in_config = read_profile_in(KL_AWS_CONFIG_FILE, profile, name, value);
    return read_profile_in(KL_AWS_CREDENTIALS_FILE, profile, name, value) || in_config;
}

const char *kl_aws_profile(void) {
    const char *name = kl_environment("AWS_PROFILE");
    if (!name) name = kl_environment("AWS_DEFAULT_PROFILE");
    return name ? name : "default";
}

bool kl_aws_profile_exists(const char *profile) { return read_profile(profile, "", &(kl_path){""}); }

kl_path kl_aws_profile_setting(const char *profile, const char *name) {
    kl_path value = {""};
    read_profile(profile, name, &value);
    return value;
}

kl_path kl_aws_file_setting(kl_aws_file file, const char *profile, const char *name) {
    kl_path value = {""};
    read_profile_in(file, profile, name, &value);
    return value;
}

kl_path kl_aws_setting(const char *variable, const char *name) {
    const char *value = kl_environment(variable);
    return value ? kl_path_of("%s", value) : kl_aws_profile_setting(kl_aws_profile(), name);
}

kl_path kl_aws_region(void) {
    kl_path region =
        kl_aws_setting(kl_environment("AWS_REGION") ? "AWS_REGION" : "AWS_DEFAULT_REGION", "region");
    return *region.text ? region : kl_path_of("us-east-1");
}

static kl_path custom_endpoint(const char *service) {
    kl_path ignores =
        kl_aws_setting("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls");
    if (!strcasecmp(ignores.text, "true")) return (kl_path){""};
    kl_path variable = kl_path_of("AWS_ENDPOINT_URL_%s", service);
    for (char *c = variable.text; *c; c++) *c = (char)toupper((unsigned char)*c);
    const char *given = kl_environment(kl_environment(variable.text) ? variable.text : "AWS_ENDPOINT_URL");
    if (given) return kl_path_of("%s", given);
    kl_path url = kl_aws_profile_setting(kl_aws_profile(), "endpoint_url"),
            services = kl_aws_profile_setting(kl_aws_profile(), "services");
    if (*services.text)
        read_setting(file_path("AWS_CONFIG_FILE", "config").text, "services", services.text,
                     kl_path_of("%s.endpoint_url", service).text, &url);
    return url;
}

kl_code kl_aws_endpoint(const char *service, const char *region, kl_path *url, bool *is_custom,
                        kl_error *err) {
    /* The region becomes part of a host's name, and of a header. */
    if (region[strspn(region, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_")])
        return kl_fail(err, KL_EINVAL, 0, "'%.80s' is no region: set AWS_REGION to one such as eu-west-1",
                       region);
    *url = custom_endpoint(service);
    *is_custom = *url->text;
    if (!*is_custom)
        *url = kl_path_of("https://%s.%s.amazonaws.com%s", service, region,
                          strncmp(region, "cn-", 3) ? "" : ".cn");
    for (size_t n = strlen(url->text); n && url->text[n - 1] == '/';) url->text[--n] = '\0';
    bool has_scheme = !strncmp(url->text, "http://", 7) || !strncmp(url->text, "https://", 8);
    if (has_scheme && !strpbrk(url->text, "@?# \r\n")) return KL_OK;
    /* The URL is not repeated, since it may hold a password. */
    return kl_fail(
        err, KL_EINVAL, 0,
        "AWS_ENDPOINT_URL, or the profile's endpoint_url, must be http[s]://HOST[:PORT], with no user "
        "name or password");
}

kl_code kl_aws_http_open(kl_http **out, kl_error *err) {
    kl_path bundle = kl_aws_setting("AWS_CA_BUNDLE", "ca_bundle");
    kl_http_tls tls = {.authority.file = *bundle.text ? bundle.text : NULL};
    if (kl_http_open(-1, out, err)) return err->code;
    if (!kl_http_set_proxy(*out, NULL, err) && !kl_http_set_tls(*out, &tls, err)) return KL_OK;
    kl_http_close(*out);
    *out = NULL;
    return kl_error_code(err);
}
