#include "cli/paddle_flags.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "compat/go_flags.h"

enum { LEVEL_DEBUG = 1, LEVEL_WARNING = 3 }; /* These are positions among the choices of -log-level. */

bool kl_paddle_is_meant(const char *const *names, int argc, char **argv) {
    for (int at = 0; at < argc; at++)
        for (const char *const *name = names; *name; name++)
            if (kl_go_flag_is(argv[at], *name)) return true;
    return false;
}

static kl_code read_port(const char *text, kl_address *out, kl_error *err) {
    const char *colon = strrchr(text, ':'), *digits = colon ? colon + 1 : text;
    char *end, host[sizeof out->host];
    long port = strtol(digits, &end, 0);
    if (!*digits || *end || port < 0 || port > UINT16_MAX)
        return kl_fail(err, KL_EINVAL, 0, "-port: '%s' is not a port from 0 to 65535", digits);
    snprintf(host, sizeof host, "%.*s", colon ? (int)(colon - text) : 0, text);
    if (kl_address_parse(*host ? host : "0.0.0.0", out, err)) return kl_wrap(err, "-port");
    out->port = (int)port;
    return KL_OK;
}

static kl_code settle_addresses(kl_paddle_common *common, kl_error *err) {
    kl_address address = {.host = "127.0.0.1"};
    if (common->port && read_port(common->port, &address, err)) return kl_error_code(err);
    if (common->listen) {
        int port = address.port;
        if (kl_address_parse(common->listen, &address, err)) return kl_wrap(err, "-listen");
        if (!address.port) address.port = port;
    }
    common->listen_text = kl_address_format(&address);
    common->listen = common->listen_text.text;
    return KL_OK;
}

bool kl_paddle_parse(const kl_help *help, const kl_flag_group *group, kl_paddle_common *common, bool legacy,
                     int argc, char **argv, int *status) {
    kl_arguments arguments;
    kl_error err;
    kl_code rc = kl_go_flags_parse(group, legacy, argc, argv, &arguments, &err);
    if (!rc && !arguments.help) rc = settle_addresses(common, &err);
    bool parsed = !rc && !arguments.help;
    if (!parsed) kl_cli_print_help(stderr, help, group, 1);
    if (rc) kl_logf(&kl_cli_log, "%s", err.text);
    if (parsed && arguments.operands.count)
        kl_logf(&kl_cli_log, "flags end at '%s', so it and all after it are not used",
                arguments.operands.at[0]);
    kl_strings_free(&arguments.operands);
    common->info = common->log_level <= LEVEL_DEBUG ? kl_cli_log : (kl_log){0};
    common->warning = common->log_level <= LEVEL_WARNING ? kl_cli_log : (kl_log){0};
    *status = parsed ? KL_EXIT_DONE : KL_EXIT_USAGE;
    return parsed;
}
