/* paddle_master.c: the master in Paddle's mode. */
#include "cli/paddle_flags.h"
#include "compat/queue/queue_master.h"
#include "compat/queue/secure_etcd.h"

enum { LEAST_TIMEOUT_MS = 500 }; /* This allows for a few heartbeats. */

static const kl_help help = {
    "master [flags], or kilter master -endpoints=URLS [flags]",
    "Runs Paddle's task queue, which assigns RecordIO chunks to trainers. A second master stands by.\n"
    "Flags take one dash or two. Under the name `master`, the port is 8080, and a flag that is absent is "
    "read\n"
    "from its variable, such as CHUNK_PER_TASK.\n",
    "  master -port=8080 -chunk-per-task=1 -task-timout-dur=16s -endpoints=http://etcd:2379\n",
};

typedef struct {
    kl_paddle_common common;
    const char *endpoints;
    int64_t ttl_s, failure_limit, chunks_per_task;
    uint64_t timeout_ms;
    int secure_etcd, discards;
} paddle_master_settings;

#define AT(field) offsetof(paddle_master_settings, field)

static const kl_flag flags[] = {
    {"endpoints", KL_FLAG_TEXT, AT(endpoints), "URLS",
     "etcd, as a comma list; end it with /NAME to share etcd between jobs; empty keeps the state in memory "
     "(default http://127.0.0.1:2379)",
     0, 0},
    {"ttl", KL_FLAG_INTEGER, AT(ttl_s), "SECONDS",
     "after which a standby replaces a silent master (default 60)", 0, 1e6},
    {"task-timout-dur", KL_FLAG_DURATION, AT(timeout_ms), "20m",
     "silence after which a trainer loses its task; a dead one does at once (default 20m)", 0, 0},
    {"task-timeout-max", KL_FLAG_INTEGER, AT(failure_limit), "N",
     "how often in a pass a task may prove unreadable; a lost trainer does not count (default 3)", -1e19, 0},
    {"failed-task", KL_FLAG_CHOICE, AT(discards), "stop|discard",
     "beyond that: stop the trainers with an error, or leave the task out of the pass (default stop)", 0, 0},
    {"chunk-per-task", KL_FLAG_INTEGER, AT(chunks_per_task), "N", "chunks in a task (default 10)", -1e19, 0},
    {"secure-etcd", KL_FLAG_CHOICE, AT(secure_etcd), "off|on",
     "for an etcd that is this job's alone, started with --name=kilter-sidecar: if it is open, empty it and "
     "make it ask for "
     "KILTER_ETCD_PASSWORD_FILE's password (default off)",
     0, 0},
    KL_PADDLE_COMMON_FLAGS(AT(common)),
    {0},
};

int kl_command_paddle_master(int argc, char **argv, bool legacy) {
    paddle_master_settings s = {.common.port = legacy ? "8080" : NULL,
                                .endpoints = "http://127.0.0.1:2379",
                                .ttl_s = 60,
                                .timeout_ms = (uint64_t)20 * 60000,
                                .failure_limit = 3,
                                .chunks_per_task = 10};
    int status;
    if (!kl_paddle_parse(&help, &(kl_flag_group){"Flags", flags, &s, NULL}, &s.common, legacy, argc, argv,
                         &status))
        return status;
    if (s.timeout_ms < LEAST_TIMEOUT_MS)
        kl_logf(&s.common.warning, "-task-timout-dur is raised to %dms, which a heartbeat needs",
                LEAST_TIMEOUT_MS);
    kl_queue_master_options options = {
        .endpoints = s.endpoints,
        .listen = s.common.listen,
        .advertise = s.common.advertise,
        .ttl_ms = (uint32_t)(s.ttl_s ? s.ttl_s : 60) * 1000,
        .timeout_ms = KL_MAX(s.timeout_ms, LEAST_TIMEOUT_MS),
        .failure_limit = (uint32_t)KL_MIN(KL_MAX(s.failure_limit, 0), INT32_MAX),
        .discards = s.discards,
        .chunks_per_task = (uint64_t)KL_MIN(KL_MAX(s.chunks_per_task, 1), INT32_MAX),
        .stop = kl_cli_catch_stop(),
        .info = s.common.info,
        .warning = s.common.warning};
    kl_error err;
    if (s.secure_etcd && kl_etcd_enable_auth(s.endpoints, options.stop, &options.warning, &err)) {
        kl_wrap(&err, "-secure-etcd");
        return kl_cli_fail(&err);
    }
    if (kl_queue_master_serve(&options, &err)) return kl_cli_fail(&err);
    return *options.stop ? 128 + *options.stop : KL_EXIT_DONE;
}
