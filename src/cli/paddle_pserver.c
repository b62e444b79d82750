/* paddle_pserver.c: `pserver`, and `kilter pserver` with Paddle's flags. */
#include "cli/paddle_flags.h"
#include "compat/etcd/registry.h"
#include "compat/pserver/process.h"

static const kl_help help = {
    "pserver [flags], or kilter pserver -etcd-endpoint URLS|-index N [flags]",
    "Runs a parameter server for Paddle's client API. It applies each gradient on arrival, and saves on a "
    "timer.\n"
    "Under the name pserver, -port defaults to 0 (any free port, on all interfaces), and an absent flag is "
    "read\n"
    "from its variable: NUM_PSERVERS for -num-pservers.\n",
    "  pserver -num-pservers=2 -etcd-endpoint=http://etcd:2379 -checkpoint-path=/shared/checkpoints\n"
    "  kilter pserver -index=0 -port=127.0.0.1:8001\n",
};

typedef struct {
    kl_paddle_common common;
    kl_standalone_options server;
} options;

#define AT(field) offsetof(options, server.field)

enum { YEAR_S = 365 * 24 * 3600, DAY_S = 24 * 3600 };

static const kl_flag flags[] = {
    {"index", KL_FLAG_INTEGER, AT(index), "N", "be server N, from 0, and use no etcd (default -1: claim one)",
     INT32_MIN, KL_MAX_REGISTERED - 1},
    {"etcd-endpoint", KL_FLAG_TEXT, AT(endpoints), "URLS",
     "a comma list, which may end in /JOB (default http://127.0.0.1:2379)", 0, 0},
    {"etcd-timeout", KL_FLAG_DURATION, AT(dial_timeout_ms), "TIME",
     "how long to try etcd at the start before warning (default 5s)", 0, 0},
    {"dial-timeout", KL_FLAG_DURATION, AT(dial_timeout_ms), "TIME", "the same", 0, 0},
    {"etcd-ttl", KL_FLAG_INTEGER, AT(ttl_s), "SECONDS", "how long a dead server keeps its index (default 5)",
     1, DAY_S},
    {"num-pservers", KL_FLAG_INTEGER, AT(server_count), "N",
     "how many share the model, unless etcd has the number; extras stand by (default 1)", 1,
     KL_MAX_REGISTERED},
    {"checkpoint-path", KL_FLAG_TEXT, AT(folder), "DIR",
     "where to save (default /checkpoints/ under the name pserver, else ./checkpoints)", 0, 0},
    {"checkpoint-interval", KL_FLAG_DURATION, AT(checkpoint_interval_ms), "TIME",
     "between saves (default 600s)", 1, 1000.0 * YEAR_S},
    KL_PADDLE_COMMON_FLAGS(offsetof(options, common)),
    {0},
};

int kl_command_paddle_pserver(int argc, char **argv, bool legacy) {
    options o = {
        .common.port = legacy ? "0" : NULL,
        .server = {.index = -1,
                   .server_count = 1,
                   .ttl_s = 5,
                   .dial_timeout_ms = 5000,
                   .checkpoint_interval_ms = 600000},
    };
    int status;
    if (!kl_paddle_parse(&help, &(kl_flag_group){"Flags", flags, &o, NULL}, &o.common, legacy, argc, argv,
                         &status))
        return status;
    kl_standalone_options *server = &o.server;
    if (server->folder && !*server->folder) {
        kl_logf(&kl_cli_log, "-checkpoint-path is empty: name a folder");
        return KL_EXIT_USAGE;
    }
    if (server->index >= 0 && server->endpoints)
        kl_logf(&o.common.warning,
                "-etcd-endpoint is not used with -index: clients need this server's address");
    if (!server->endpoints) server->endpoints = "http://127.0.0.1:2379";
    server->folder_is_default = !server->folder;
    if (!server->folder) server->folder = legacy ? "/checkpoints/" : "checkpoints";
    server->listen = o.common.listen;
    server->advertise = o.common.advertise;
    server->info = o.common.info;
    server->warning = o.common.warning;
    server->stop = kl_cli_catch_stop();
    kl_error err;
    if (kl_standalone_serve(server, &err)) return kl_cli_fail(&err);
    return *server->stop ? 128 + *server->stop : KL_EXIT_DONE;
}
