/* page.c: `kilter page`. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/credential_helper.h"
#include "base/system_info.h"
#include "cli/k8s_job.h"
#include "job/job_dir.h"
#include "job/local_folder.h"
#include "operator/pod_templates.h"
#include "supervisor/job_status.h"

#define TOKEN_MARK "#token="
enum { ANSWER_MS = 1000, MOST_TOKEN_BYTES = 4096 };

static const kl_help help = {
    "kilter page JOB [flags]",
    "Prints a link to a running job's live page, with its token if it has one.\n"
    "For k8s://[NAMESPACE/]NAME it forwards a port of this machine with kubectl, until Ctrl-C.\n",
    "  kilter page job\n"
    "  kilter page k8s://ranker\n",
};

static const kl_flag flags[] = {KL_KUBE_FLAGS(0), {0}};

/* A browser sends no part of a URL after '#', so the token reaches no log. */
static void add_token(const char *folder, kl_buf *link) {
    kl_buf token = {0};
    if (kl_environment("KILTER_TOKEN"))
        kl_buf_printf(&token, "%s", kl_environment("KILTER_TOKEN"));
    else
        kl_fs_read(kl_path_of("%s/" KL_TOKEN_FILE, kl_job_local_folder(folder).text).text, MOST_TOKEN_BYTES,
                   &token, &(kl_error){0});
    if (token.size) kl_buf_printf(link, TOKEN_MARK);
    for (size_t i = 0; i < token.size && token.data[i] > ' '; i++)
        kl_buf_printf(link, token.data[i] < 0x80 && isalnum(token.data[i]) ? "%c" : "%%%02X", token.data[i]);
    kl_buf_free(&token);
}

static kl_code print_link(const char *folder, kl_error *err) {
    kl_storage storage;
    json_t *status;
    if (kl_storage_open(&storage, folder, err) || kl_status_within(&storage, ANSWER_MS, &status, err))
        return err->code;
    kl_buf link = {0};
    kl_code rc = KL_OK;
    if (kl_status_is_live(status) && *kl_json_get_text(status, "url")) {
        kl_buf_printf(&link, "%s", kl_json_get_text(status, "url"));
        add_token(folder, &link);
        kl_cli_print("%s", kl_buf_text(&link));
    } else {
        rc = kl_fail(err, KL_EFAILED, 0,
                     "the job is %s, and serves no page: kilter report %s writes it as a file",
                     kl_json_get_text(status, "state"), folder);
    }
    kl_buf_free(&link);
    json_decref(status);
    return rc;
}

/* Fills `argv` with a kubectl command for that cluster, and ends it with NULL. */
static bool kubectl(const kl_kube_options *kube, const char *namespace, const char *const *words,
                    kl_strings *argv) {
    bool fits = kl_argv_add(argv, "kubectl") && kl_argv_add(argv, "--namespace=%s", namespace) &&
                (!kube->kubeconfig || kl_argv_add(argv, "--kubeconfig=%s", kube->kubeconfig)) &&
                (!kube->context || kl_argv_add(argv, "--context=%s", kube->context));
    for (; fits && *words; words++) fits = kl_strings_add(argv, *words);
    return fits && kl_list_push(argv, NULL);
}

/* Only the pod can read the token, so this runs the same command there. */
static kl_code fetch_link(const kl_kube_options *kube, const char *namespace, const char *pod, kl_buf *link,
                          kl_error *err) {
    const char *const words[] = {"exec", pod, "--container=master", "--", "kilter", "page", NULL};
    kl_strings argv = {0};
    kl_code rc = kubectl(kube, namespace, words, &argv) ? KL_OK : kl_fail_memory(err);
    if (!rc && kl_credential_helper_run(&(kl_process_options){.argv = argv.at}, false, -1, link, err))
        rc = kl_wrap(err, "kubectl exec %s", pod);
    kl_write_u8(link, 0);
    kl_strings_free(&argv);
    return rc;
}

/* Prints the link once kubectl names its port, and then reads on, since it reports each connection. */
static void relay(int fd, const char *fragment) {
    static const char start[] = "Forwarding from 127.0.0.1:";
    FILE *output = fdopen(fd, "r");
    char line[256];
    while (output && fgets(line, sizeof line, output)) {
        if (strncmp(line, start, strlen(start)) != 0) continue;
        kl_cli_print("http://127.0.0.1:%lu/%.*s", strtoul(line + strlen(start), NULL, 10),
                     (int)strcspn(fragment, "\r\n"), fragment);
        fflush(stdout);
        kl_logf(&kl_cli_log, "the link works until Ctrl-C");
    }
    if (output)
        fclose(output);
    else
        close(fd);
}

static kl_code forward(const kl_kube_options *kube, const char *namespace, const char *pod,
                       const char *fragment, kl_error *err) {
    kl_path ports = kl_path_of(":%d", KL_POD_HTTP_PORT);
    const char *const words[] = {"port-forward", "--address=127.0.0.1", pod, ports.text, NULL};
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return kl_fail(err, KL_EIO, errno, "make a pipe");
    kl_strings argv = {0};
    pid_t pid;
    kl_code rc = kubectl(kube, namespace, words, &argv) ? KL_OK : kl_fail_memory(err);
    if (!rc)
        rc = kl_process_spawn(&(kl_process_options){.argv = argv.at,
                                                    .streams = {KL_NULL_STREAM, ends[1]},
                                                    .dies_with_us = true},
                              &pid, err);
    kl_strings_free(&argv);
    close(ends[1]);
    relay(ends[0], fragment);
    if (rc) return rc;
    kl_process_reap(pid);
    return kl_fail(err, KL_EFAILED, 0,
                   "kubectl no longer forwards to %s: if the job still runs, run this again", pod);
}

static kl_code open_on_cluster(const kl_job_client *remote, const kl_kube_options *kube, kl_error *err) {
    kl_path pod;
    if (kl_job_client_master(remote, &pod, err)) return err->code;
    if (!kl_is_runnable("kubectl")) return kl_fail(err, KL_EFAILED, 0, "this needs kubectl on the PATH");
    kl_buf link = {0};
    kl_code rc = fetch_link(kube, remote->namespace, pod.text, &link, err);
    const char *fragment = strstr(kl_buf_text(&link), TOKEN_MARK);
    if (!rc) rc = forward(kube, remote->namespace, pod.text, fragment ? fragment : "", err);
    kl_buf_free(&link);
    return rc;
}

static kl_code show(const kl_strings *operands, const kl_kube_options *kube, kl_error *err) {
    const char *job = operands->count ? operands->at[0] : kl_environment("KILTER_OUT");
    if (operands->count > 1 || !job) return kl_fail(err, KL_EINVAL, 0, "name one job: kilter page JOB");
    kl_path room;
    kl_job_client remote;
    kl_code rc = kl_cli_reach(job, kube, &room, &remote, err);
    if (!rc) rc = remote.kube ? open_on_cluster(&remote, kube, err) : print_link(job, err);
    kl_kube_close(remote.kube);
    return rc;
}

int kl_command_page(int argc, char **argv) {
    kl_kube_options kube = {0};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &kube, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        show(&arguments.operands, &kube, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
