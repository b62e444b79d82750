/* pserver.c: `kilter pserver`. */
#include "cli/paddle_flags.h"
#include "cli/role_commands.h"
#include "cli/role_flags.h"
#include "net/http_server.h"
#include "pserver/process.h"

static const kl_help help = {
    "kilter pserver --store URL [flags]",
    "Runs a parameter server, which holds part of a job's model until the job ends. Servers beyond the "
    "master's\n"
    "--servers are spares. SIGTERM makes it hand its partitions over first.\nGiven Paddle's flags it is "
    "Paddle's pserver: see kilter pserver -index=0 -h.\n",
    "  kilter pserver --store etcd://etcd:2379/clicks --listen 0.0.0.0\n"
    "  kilter pserver --out job\n",
};

typedef struct {
    kl_pserver_options role;
    const char *http;
} pserver_settings;

#define AT(field) offsetof(pserver_settings, role.field)

static const kl_flag flags[] = {
    KL_STORE_FLAG(AT(store)),
    KL_MEMBER_OUT_FLAG(AT(folder)),
    KL_SERVER_MEMORY_FLAG(AT(memory_bytes)),
    KL_LISTEN_FLAG(AT(listen)),
    KL_ADVERTISE_FLAG(AT(advertise)),
    KL_TLS_FLAG,
    KL_TRANSPORT_FLAG,
    KL_HTTP_FLAG(offsetof(pserver_settings, http), "/healthz and /readyz (default: nowhere)"),
    {0},
};

static const char *const paddle_flags[] = {
    "port",     "index",        "etcd-endpoint",   "etcd-timeout",        "dial-timeout",
    "etcd-ttl", "num-pservers", "checkpoint-path", "checkpoint-interval", "log-level",
    NULL};

static kl_code serve(pserver_settings *given, kl_error *err) {
    static atomic_bool ready;
    kl_http_server *server = NULL;
    if (kl_path_or_bucket_check(given->role.folder, err)) return kl_wrap(err, "KILTER_OUT");
    if (given->http &&
        kl_http_server_open(&(kl_http_server_config){.listen = given->http, .ready = &ready}, &server, err))
        return kl_wrap(err, "--http");
    given->role.ready = &ready;
    kl_code rc = kl_pserver_serve(&given->role, err);
    kl_http_server_close(server);
    return rc;
}

kl_code kl_pserver_check_flags(const kl_strings *words, kl_error *err) {
    pserver_settings given = {0};
    return kl_role_parse_flags(&(kl_flag_group){"Flags", flags, &given, NULL}, words, err);
}

int kl_command_pserver(int argc, char **argv) {
    if (kl_paddle_is_meant(paddle_flags, argc, argv)) return kl_command_paddle_pserver(argc, argv, false);
    pserver_settings given = {.role = {.store = kl_environment("KILTER_STORE"),
                                       .folder = kl_environment("KILTER_OUT"),
                                       .log = kl_cli_log}};
    int status;
    if (!kl_cli_parse_flags(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, argc, argv, &status))
        return status;
    kl_error err;
    given.role.stop = kl_cli_catch_stop();
    if (serve(&given, &err)) return kl_cli_fail(&err);
    return kl_role_exit_status(given.role.stop);
}
