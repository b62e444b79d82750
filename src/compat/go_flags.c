#include "compat/go_flags.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_FLAGS = 32 };

bool kl_go_flag_is(const char *argument, const char *name) {
    if (*argument != '-') return false;
    argument += argument[1] == '-' ? 2 : 1;
    return strcspn(argument, "=") == strlen(name) && !strncmp(argument, name, strlen(name));
}

static kl_code set(const kl_flag_group *group, const kl_flag *flag, const char *text, kl_error *err) {
    if (flag->kind != KL_FLAG_TEXT || !text || *text) return kl_flag_set(group, flag, text, err);
    *(const char **)((char *)group->target + flag->offset) = text;
    return KL_OK;
}

static kl_code set_from_environment(const kl_flag_group *group, const kl_flag *flag, kl_error *err) {
    kl_path name = kl_flag_variable("", flag->name);
    /* Such a flag has a variable of its own. */
    const char *text = flag->kind == KL_FLAG_VARIABLE ? NULL : getenv(name.text);
    return text && set(group, flag, text, err) ? kl_wrap(err, "the variable %s", name.text) : KL_OK;
}

static kl_code refuse(const kl_flag_group *group, const char *argument, kl_error *err) {
    const char *bare = argument + strspn(argument, "-");
    kl_path name = kl_path_of("%.*s", (int)strcspn(bare, "="), bare);
    for (const kl_flag *flag = group->flags; flag->name; flag++)
        if (kl_edit_distance(name.text, flag->name) <= 2)
            return kl_fail(err, KL_EINVAL, 0, "unknown flag %.*s; did you mean -%s?",
                           (int)strcspn(argument, "="), argument, flag->name);
    return kl_fail(err, KL_EINVAL, 0, "unknown flag %.*s", (int)strcspn(argument, "="), argument);
}

kl_code kl_go_flags_parse(const kl_flag_group *group, bool environment, int argc, char **argv,
                          kl_arguments *out, kl_error *err) {
    bool given[MAX_FLAGS] = {0};
    int at = 0;
    *out = (kl_arguments){0};
    while (at < argc && argv[at][0] == '-' && argv[at][1]) {
        const char *argument = argv[at++], *equals = strchr(argument, '=');
        if (!strcmp(argument, "--")) break;
        out->help = kl_go_flag_is(argument, "h") || kl_go_flag_is(argument, "help");
        if (out->help) return KL_OK;
        const kl_flag *flag = group->flags;
        while (flag->name && !kl_go_flag_is(argument, flag->name)) flag++;
        if (!flag->name) return refuse(group, argument, err);
        const char *text = equals ? equals + 1 : at < argc ? argv[at++] : NULL;
        if (set(group, flag, text, err)) return kl_error_code(err);
        for (size_t i = 0; i < MAX_FLAGS && group->flags[i].name; i++)
            given[i] |= group->flags[i].offset == flag->offset;
    }
    for (; at < argc; at++)
        if (!kl_strings_add(&out->operands, argv[at])) return kl_fail_memory(err);
    for (size_t i = 0; environment && i < MAX_FLAGS && group->flags[i].name; i++)
        if (!given[i] && set_from_environment(group, &group->flags[i], err)) return kl_error_code(err);
    return KL_OK;
}
