/* serve.c: `kilter serve`: answers requests for a saved model's predictions. */

#include "base/system_info.h"
#include "cli/k8s_job.h"
#include "serve/server.h"

static const kl_help help = {
    .usage = "kilter serve DIR [flags]",
    .about = "Serves a saved model by the Open Inference Protocol over HTTP, which the clients of KServe and "
             "Triton speak.\n"
             "DIR is a job's folder, or its model file. A newer model in the same place is taken up without "
             "a pause.\n"
             "If $KILTER_TOKEN is set, clients must send it. On SIGTERM it finishes the requests that have "
             "begun.\n",
    .examples =
        "  kilter serve job\n"
        "  KILTER_TOKEN=$(cat token) kilter serve models/current --listen 0.0.0.0:8000 --name clicks\n",
};

#define AT(field) offsetof(kl_model_server_config, field)

static const kl_flag serve_flags[] = {
    {"listen", KL_FLAG_TEXT, AT(listen), "HOST:PORT",
     "where to answer; port 0 takes any free one (default 127.0.0.1:8000)", 0, 0},
    {"name", KL_FLAG_TEXT, AT(name), "NAME", "the model's name in the routes (default model)", 0, 0},
    {"no-token", KL_FLAG_SWITCH, AT(no_token), NULL, "answer anyone, also beyond loopback", 0, 0},
    {"request-timeout", KL_FLAG_DURATION, AT(transfer_ms), "TIME",
     "how long a client may take to send a request, or to read its reply (default 10s)", 100, 3600000},
    {0},
};

static kl_code serve(const kl_strings *operands, kl_model_server_config *config, kl_error *err) {
    if (operands->count != 1) return kl_fail(err, KL_EINVAL, 0, "name one finished job: %s", help.usage);
    config->path = operands->at[0];
    const volatile sig_atomic_t *stop = kl_cli_catch_stop();
    kl_model_server *server;
    if (kl_cli_need_folder(config->path, err) || kl_model_server_open(config, &server, err))
        return kl_error_code(err);
    kl_cli_print("%s", kl_model_server_url(server));
    kl_code rc = kl_model_server_run(server, stop, err);
    kl_model_server_close(server);
    return rc;
}

int kl_command_serve(int argc, char **argv) {
    kl_model_server_config config = {.name = "model",
                                     .listen = "127.0.0.1:8000",
                                     .token = kl_environment("KILTER_TOKEN"),
                                     .transfer_ms = 10000,
                                     .log = kl_cli_log};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", serve_flags, &config, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        serve(&arguments.operands, &config, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
