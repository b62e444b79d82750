#include "placement/hosts.h"

#include <arpa/inet.h>
#include <errno.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/flags.h"
#include "base/fs.h"
#include "base/json.h"
#include "base/yaml.h"
#include "job/partition_map.h"

enum { MOST_BYTES = 4 << 20 };

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

void kl_hosts_free(kl_hosts *hosts) {
    free(hosts->list.at);
    json_decref(hosts->texts);
    *hosts = (kl_hosts){0};
}

/* Names reach ssh's command line, where a leading dash would make an option. */
static bool is_plain(const char *name, const char *allowed) {
    return *name && *name != '-' && !name[strspn(name, allowed)];
}

static kl_code read_address(const char *text, kl_address *out, kl_error *err) {
    if (kl_address_parse(text, out, err)) return err->code;
    if (strchr(out->host, ':') ? inet_pton(AF_INET6, out->host, &(struct in6_addr){0}) == 1
                               : is_plain(out->host, LETTERS ".-"))
        return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "'%s' is no host name or IP address", out->host);
}

static kl_code check_user(const char *user, kl_error *err) {
    if (!user || is_plain(user, LETTERS ".-@")) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "'%s' is no user name", user);
}

/* ---- A plain list ---- */

static kl_code add_entry(kl_hosts *hosts, const char *word, kl_error *err) {
    kl_host host = {.slots = 1};
    const char *at = strrchr(word, '@');
    if (at) {
        json_t *user = json_stringn_nocheck(word, (size_t)(at - word));
        if (json_array_append_new(hosts->texts, user)) return kl_fail_memory(err);
        host.ssh.user = json_string_value(user);
    }
    if (check_user(host.ssh.user, err) || read_address(at ? at + 1 : word, &host.address, err))
        return err->code;
    return kl_list_push(&hosts->list, host) ? KL_OK : kl_fail_memory(err);
}

static kl_code set_slots(kl_host *host, const char *word, kl_error *err) {
    char *end = NULL;
    long slots = host && !strncmp(word, "slots=", 6) ? strtol(word + 6, &end, 10) : 0;
    if (slots < 1 || slots > KL_MAX_HOSTS || *end)
        return kl_fail(err, KL_EINVAL, 0, "'%s' is not understood: write HOST slots=N, with N from 1 to %d",
                       word, KL_MAX_HOSTS);
    host->slots = (uint32_t)slots;
    return KL_OK;
}

static kl_code read_line(kl_hosts *hosts, char *line, kl_error *err) {
    size_t before = hosts->list.count;
    line[strcspn(line, "#")] = '\0';
    for (char *word; hosts->list.count <= KL_MAX_HOSTS && (word = strsep(&line, ", \t\r"));) {
        kl_host *last = hosts->list.count > before ? &hosts->list.at[hosts->list.count - 1] : NULL;
        if (*word && (strchr(word, '=') ? set_slots(last, word, err) : add_entry(hosts, word, err)))
            return err->code;
    }
    return KL_OK;
}

static kl_code read_plain(char *text, const char *name, kl_hosts *hosts, kl_error *err) {
    hosts->texts = json_array();
    size_t number = 1;
    for (char *line; (line = strsep(&text, "\n")); number++)
        if (read_line(hosts, line, err)) return kl_wrap(err, "%s:%zu", name, number);
    return KL_OK;
}

/* ---- AutoDist's resource file ---- */

typedef struct {
    const char *key, *wanted;
    unsigned types; /* This has a bit for each json_type that is allowed. */
} field;

#define TEXT "a text", 1U << JSON_STRING
#define LIST "a list", 1U << JSON_ARRAY
#define MAPPING "a mapping", 1U << JSON_OBJECT

static const field file_fields[] = {{"nodes", LIST}, {"ssh", MAPPING}, {0}};
static const field node_fields[] = {
    {"address", TEXT},
    {"gpus", LIST},
    {"cpus", LIST},
    {"chief", "true or false", 1U << JSON_TRUE | 1U << JSON_FALSE},
    {"ssh_config", TEXT},
    {"network_bandwidth", "a number", 1U << JSON_INTEGER | 1U << JSON_REAL},
    {0},
};
static const field ssh_fields[] = {
    {"username", TEXT},       {"port", "a whole number", 1U << JSON_INTEGER},
    {"key_file", TEXT},       {"python_venv", TEXT},
    {"shared_envs", MAPPING}, {0},
};

static kl_code refuse_key(const char *key, const field *fields, kl_error *err) {
    for (; fields->key; fields++)
        if (kl_edit_distance(key, fields->key) <= 2)
            return kl_fail(err, KL_EINVAL, 0, "unknown key '%s'; did you mean '%s'?", key, fields->key);
    return kl_fail(err, KL_EINVAL, 0, "unknown key '%s'", key);
}

/* An empty value stands for an absent one. */
static kl_code check_fields(json_t *object, const field *fields, kl_error *err) {
    if (!json_is_object(object)) return kl_fail(err, KL_EINVAL, 0, "a mapping is expected");
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        const field *known = fields;
        while (known->key && strcmp(known->key, key) != 0) known++;
        if (!known->key) return refuse_key(key, fields, err);
        if (!json_is_null(value) && !(known->types >> json_typeof(value) & 1))
            return kl_fail(err, KL_EINVAL, 0, "%s must be %s", key, known->wanted);
    }
    return KL_OK;
}

static const char *text_or_null(const json_t *object, const char *key) {
    const char *text = kl_json_get_text(object, key);
    return *text ? text : NULL;
}

/* Turns numbers into texts. */
static kl_code read_environment(json_t *variables, kl_error *err) {
    const char *name;
    json_t *value;
    json_object_foreach(variables, name, value) {
        if (!is_plain(name, LETTERS))
            return kl_fail(err, KL_EINVAL, 0, "shared_envs: '%s' is no variable's name", name);
        if (json_is_string(value)) continue;
        if (!json_is_integer(value))
            return kl_fail(err, KL_EINVAL, 0, "shared_envs: put the value of %s in quotes", name);
        if (json_object_iter_set_new(variables, json_object_key_to_iter(name),
                                     json_sprintf("%" JSON_INTEGER_FORMAT, json_integer_value(value))))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code read_ssh(json_t *group, kl_ssh *out, kl_error *err) {
    if (!group) return kl_fail(err, KL_EINVAL, 0, "there is no such group under ssh");
    json_t *variables = json_object_get(group, "shared_envs"), *port = json_object_get(group, "port");
    if (check_fields(group, ssh_fields, err) || read_environment(variables, err)) return err->code;
    if (json_is_integer(port) && (json_integer_value(port) < 1 || json_integer_value(port) > UINT16_MAX))
        return kl_fail(err, KL_EINVAL, 0, "port must be from 1 to 65535");
    *out = (kl_ssh){text_or_null(group, "username"), text_or_null(group, "key_file"),
                    (uint32_t)json_integer_value(port), text_or_null(group, "python_venv"),
                    json_is_object(variables) ? variables : NULL};
    return check_user(out->user, err);
}

static kl_code count_devices(const json_t *node, const char *key, uint32_t *count, kl_error *err) {
    const json_t *indices = json_object_get(node, key);
    for (*count = 0; *count < json_array_size(indices); ++*count) {
        const json_t *index = json_array_get(indices, *count);
        if (!json_is_integer(index) || json_integer_value(index) < 0)
            return kl_fail(err, KL_EINVAL, 0, "%s must list indices, such as [0, 1]", key);
    }
    return KL_OK;
}

static kl_code read_node(json_t *node, const json_t *groups, kl_host *host, kl_error *err) {
    if (check_fields(node, node_fields, err)) return err->code;
    const char *address = text_or_null(node, "address"), *group = text_or_null(node, "ssh_config");
    if (!address) return kl_fail(err, KL_EINVAL, 0, "address is missing");
    if (read_address(address, &host->address, err) || count_devices(node, "gpus", &host->gpus, err) ||
        count_devices(node, "cpus", &host->cpus, err))
        return err->code;
    host->gpu_indices = json_object_get(node, "gpus");
    const json_t *bandwidth = json_object_get(node, "network_bandwidth");
    host->gigabits = json_number_value(bandwidth);
    if (json_is_number(bandwidth) && !(host->gigabits > 0))
        return kl_fail(err, KL_EINVAL, 0, "network_bandwidth must be above 0, in gigabits a second");
    if (group && read_ssh(json_object_get(groups, group), &host->ssh, err))
        return kl_wrap(err, "ssh_config %s", group);
    return KL_OK;
}

static bool is_loopback(const char *host) {
    return !strcmp(host, "localhost") || !strcmp(host, "::1") || !strncmp(host, "127.", 4);
}

static kl_code check_addresses(const kl_hosts *hosts, kl_error *err) {
    for (size_t i = 1; i < hosts->list.count; i++) {
        const kl_address *address = &hosts->list.at[i].address;
        if (is_loopback(address->host) != is_loopback(hosts->list.at[0].address.host))
            return kl_fail(err, KL_EINVAL, 0,
                           "%s and %s cannot reach each other: replace the loopback address",
                           hosts->list.at[0].address.host, address->host);
        for (size_t j = 0; j < i; j++)
            if (!strcmp(address->host, hosts->list.at[j].address.host))
                return kl_fail(err, KL_EINVAL, 0, "two nodes have the address %s", address->host);
    }
    return KL_OK;
}

static kl_code read_nodes(json_t *file, kl_hosts *hosts, kl_error *err) {
    if (check_fields(file, file_fields, err)) return err->code;
    json_t *nodes = json_object_get(file, "nodes");
    size_t count = KL_MIN(json_array_size(nodes), KL_MAX_HOSTS + 1), chiefs = 0;
    for (size_t i = 0; i < count; i++) {
        json_t *node = json_array_get(nodes, i);
        kl_host host = {.slots = 1};
        if (read_node(node, json_object_get(file, "ssh"), &host, err)) return kl_wrap(err, "node %zu", i + 1);
        if (!kl_list_push(&hosts->list, host)) return kl_fail_memory(err);
        if (!json_is_true(json_object_get(node, "chief"))) continue;
        memmove(hosts->list.at + 1, hosts->list.at, i * sizeof host);
        hosts->list.at[0] = host;
        chiefs++;
    }
    if (count > 1 && chiefs != 1)
        return kl_fail(err, KL_EINVAL, 0, "one node must have `chief: true`, and %zu do", chiefs);
    return check_addresses(hosts, err);
}

static kl_code read_resources(kl_span text, const char *name, kl_hosts *hosts, kl_error *err) {
    if (kl_yaml_parse(text, name, &hosts->texts, err)) return err->code;
    if (json_array_size(hosts->texts) != 1)
        return kl_fail(err, KL_EINVAL, 0, "%s must hold one YAML document", name);
    return read_nodes(json_array_get(hosts->texts, 0), hosts, err) ? kl_wrap(err, "%s", name) : KL_OK;
}

/* ---- Either ---- */

/* A plain list has no braces, and no word that ends in a colon. */
static bool is_yaml(const char *text) {
    regex_t pattern;
    if (regcomp(&pattern, "^[^#]*([{]|[[:alpha:]\"'] *:([[:space:]]|$))", REG_EXTENDED | REG_NEWLINE))
        return false;
    bool found = !regexec(&pattern, text, 0, NULL, 0);
    regfree(&pattern);
    return found;
}

static kl_code check_count(const kl_hosts *hosts, const char *name, kl_error *err) {
    size_t slots = 0;
    for (size_t i = 0; i < hosts->list.count; i++) slots += hosts->list.at[i].slots;
    if (slots > KL_MAX_HOSTS)
        return kl_fail(err, KL_EINVAL, 0, "%s is over the limit of %d hosts and slots", name, KL_MAX_HOSTS);
    return slots ? KL_OK : kl_fail(err, KL_EINVAL, 0, "%s names no host", name);
}

kl_code kl_hosts_parse(kl_span text, const char *name, kl_hosts *out, kl_error *err) {
    *out = (kl_hosts){0};
    if (!text.size) return check_count(out, name, err);
    if (memchr(text.data, '\0', text.size))
        return kl_fail(err, KL_EINVAL, 0, "%s is not UTF-8 text: save it as that", name);
    char *copy = strndup((const char *)text.data, text.size);
    if (!copy) return kl_fail_memory(err);
    char *start = copy + (strncmp(copy, "\xef\xbb\xbf", 3) ? 0 : 3);
    kl_code rc = is_yaml(start) ? read_resources(text, name, out, err) : read_plain(start, name, out, err);
    free(copy);
    return rc ? rc : check_count(out, name, err);
}

static kl_code read_all(FILE *file, const char *path, kl_buf *out, kl_error *err) {
    kl_fs_read_stream(file, MOST_BYTES, out);
    if (ferror(file)) return kl_fail(err, KL_EINVAL, errno, "read %s", path);
    if (out->size > MOST_BYTES) return kl_fail(err, KL_EINVAL, 0, "%s is over the limit of 4 MiB", path);
    return out->failed ? kl_fail_memory(err) : KL_OK;
}

/* Returns whether `source` is itself a list of hosts. A single bare name is more likely a missing file. */
static bool is_list(const char *source) {
    return !strchr(source, '/') && (strpbrk(source, ",:@=") || !strcmp(source, "localhost") ||
                                    inet_pton(AF_INET, source, &(struct in_addr){0}) == 1);
}

kl_code kl_hosts_read(const char *source, kl_hosts *out, kl_error *err) {
    *out = (kl_hosts){0};
    FILE *file = fopen(source, "re");
    int cause = errno;
    if (!file && is_list(source)) return kl_hosts_parse(kl_span_of_text(source), "the list", out, err);
    if (!file)
        return kl_fail(err, KL_EINVAL, cause, "open %s%s", source,
                       strchr(source, '/') ? "" : " (to name one host, end it with a comma)");
    kl_buf text = {0};
    kl_code rc = read_all(file, source, &text, err);
    if (!rc) rc = kl_hosts_parse(kl_span_of(&text), source, out, err);
    kl_buf_free(&text);
    fclose(file);
    return rc;
}

/* ---- Which host each process starts on ---- */

static uint32_t places_of(const kl_host *host) { return host->gpus ? host->gpus : host->slots; }

bool kl_hosts_assign(const kl_hosts *hosts, uint32_t workers, uint32_t servers, kl_host_assignment *out) {
    size_t count = hosts->list.count;
    uint32_t places = 0, most = 1;
    for (size_t h = 0; h < count; h++) {
        places += places_of(&hosts->list.at[h]);
        most = KL_MAX(most, places_of(&hosts->list.at[h]));
    }
    bool fits = true;
    for (size_t turn = 0; fits && places && out->workers.count < (workers ? workers : places); turn++)
        if (turn / count % most < places_of(&hosts->list.at[turn % count]))
            fits = kl_list_push(&out->workers, turn % count);
    for (size_t s = 0; fits && count && s < (servers ? servers : KL_MIN(count, KL_MAX_SERVERS)); s++)
        fits = kl_list_push(&out->servers, s % count);
    return fits;
}

void kl_host_assignment_free(kl_host_assignment *assignment) {
    free(assignment->workers.at);
    free(assignment->servers.at);
}
