/* operator.c: `kilter operator`. */
#include "cli/k8s_job.h"
#include "cli/role_flags.h"
#include "monitor/prometheus.h"
#include "net/http_server.h"
#include "operator/controller.h"
#include "operator/monitor_pod.h"
#include "supervisor/job_status.h"
#include "supervisor/scale.h"

#define DEFAULT_MAX_LOAD 0.97
enum { ANSWER_MS = 1000 };

static const kl_help help = {
    "kilter operator [flags]",
    "Runs a Kubernetes cluster's TrainingJobs, and shares the cluster among those with a range of workers.\n"
    "The Helm chart in deploy/chart runs it in a pod. Jobs go on, and finish, while it is away.\n",
    "  kilter operator --max-load 0.8\n"
    "  kilter operator --namespace research --kubeconfig admin.conf\n",
};

typedef struct {
    kl_kube_options kube;
    kl_controller_options controller;
    const char *http, *monitor;
} operator_settings;

#define AT(field) offsetof(operator_settings, field)

static const kl_flag flags[] = {
    {"namespace", KL_FLAG_TEXT, AT(controller.namespace), "NAME",
     "see only this one, and give each job its most workers (default: the whole cluster)", 0, 0},
    {"max-load", KL_FLAG_REAL, AT(controller.max_load), "X",
     "the part of the cluster's CPU and memory that jobs may grow to fill (default 0.97)", 0.01, 1},
    KL_KUBE_FLAGS(AT(kube)),
    KL_HTTP_FLAG(AT(http), "/metrics, /healthz and /readyz (default: nowhere)"),
    {"monitor", KL_FLAG_TEXT, AT(monitor), "JOB", "be that job's monitor instead; its manifests run this", 0,
     0},
    {0},
};

/* On a busy cluster the handshake with the master can take longer than `kilter status` would wait. */
static kl_code read_status(kl_storage *storage, json_t **out, kl_error *err) {
    return kl_status_within(storage, ANSWER_MS, out, err);
}

static kl_code ask_for_servers(kl_storage *storage, uint32_t servers, kl_error *err) {
    return kl_scale_job(storage, (kl_size){.workers = KL_UNCHANGED, .servers = servers}, err);
}

static kl_code monitor(kl_kube *kube, const operator_settings *given, kl_error *err) {
    const char *namespace = given->controller.namespace;
    kl_monitor_options options = {.name = given->monitor,
                                  .namespace = namespace ? namespace : kl_kube_namespace(kube),
                                  .read_status = read_status,
                                  .ask_for_servers = ask_for_servers,
                                  .stop = given->controller.stop,
                                  .log = &kl_cli_log};
    return kl_monitor_run(kube, &options, err);
}

static void serve_metrics(void *metrics, const kl_http_request *request, kl_http_reply *reply) {
    if (strcmp(request->path, "/metrics") != 0) return;
    reply->status = 200;
    reply->type = KL_METRICS_TYPE;
    kl_operator_metrics_write(metrics, &reply->body);
}

static kl_code operate(kl_kube *kube, operator_settings *given, kl_error *err) {
    static atomic_bool ready;
    static kl_operator_metrics metrics;
    kl_http_server *server = NULL;
    kl_http_server_config http = {
        .listen = given->http, .ready = &ready, .handle = serve_metrics, .context = &metrics};
    if (given->http && kl_http_server_open(&http, &server, err)) return kl_wrap(err, "--http");
    given->controller.ready = &ready;
    given->controller.metrics = &metrics;
    kl_code rc = kl_controller_run(kube, &given->controller, err);
    kl_http_server_close(server);
    return rc;
}

static kl_code run(operator_settings *given, kl_error *err) {
    kl_controller_options *options = &given->controller;
    if (options->max_load && (options->namespace || given->monitor))
        return kl_fail(err, KL_EINVAL, 0, "--max-load is for an operator of the whole cluster");
    if (given->http && given->monitor) return kl_fail(err, KL_EINVAL, 0, "--monitor takes no --http");
    if (!options->max_load) options->max_load = DEFAULT_MAX_LOAD;
    kl_kube *kube;
    if (kl_kube_open(&given->kube, -1, &kube, err)) return err->code;
    kl_code rc = given->monitor ? monitor(kube, given, err) : operate(kube, given, err);
    kl_kube_close(kube);
    return rc;
}

int kl_command_operator(int argc, char **argv) {
    operator_settings given = {.controller.log = &kl_cli_log};
    int status;
    if (!kl_cli_parse_flags(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, argc, argv, &status))
        return status;
    const volatile sig_atomic_t *stop = given.controller.stop = kl_cli_catch_stop();
    kl_error err;
    if (run(&given, &err)) return kl_cli_fail(&err);
    return *stop ? 128 + *stop : KL_EXIT_DONE;
}
