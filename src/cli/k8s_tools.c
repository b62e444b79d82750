/* k8s_tools.c: `kilter k8s`, and the same under the name k8s_tools. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fs.h"
#include "cli/k8s_job.h"
#include "launch/env_settings.h"
#include "launch/rank_store.h"
#include "net/address.h"

enum { TICK_MS = 500, REMARK_MS = 5000, ASK_MS = 60 * 1000, WAIT_MS = 30 * 60 * 1000 };

static const kl_help help = {
    "kilter k8s SUBCOMMAND [arguments] [flags]",
    "Asks Kubernetes about a job's pods, as k8s_tools.py did. The namespace is $NAMESPACE, else the pod's or "
    "the\n"
    "kubeconfig's. Entry r of a list is rank r, and a replacement pod inherits a vacated rank.\n"
    "\nSubcommands:\n"
    "  fetch_ips SELECTOR                   the addresses of the running pods\n"
    "  fetch_ips_string SELECTOR PHASE      of those in a phase, or Terminating\n"
    "  fetch_endpoints SELECTOR PORT        of the running pods, with the port\n"
    "  fetch_id SELECTOR                    this pod's rank\n"
    "  count_pods_by_phase SELECTOR PHASE   how many are in that phase\n"
    "  wait_pods_running SELECTOR N         waits until at least N run\n"
    "  wait_containers_ready SELECTOR       waits until all their containers are ready\n"
    "  fetch_pserver_ips                    fetch_ips for paddle-job-pserver=$PADDLE_JOB_NAME\n"
    "  fetch_master_ip                      the one master of that job; also fetch_master_ips\n"
    "  fetch_trainer_id                     fetch_id for paddle-job=$PADDLE_JOB_NAME\n",
    "  kilter k8s wait_pods_running job-name=train 4\n"
    "  kilter k8s fetch_endpoints job-name=train 2222\n",
};

typedef struct {
    kl_kube_options kube;
    uint64_t timeout_ms;
} k8s_settings;

static const kl_flag flags[] = {
    {"timeout", KL_FLAG_DURATION, offsetof(k8s_settings, timeout_ms), "30m",
     "how long to keep trying; 0 is for ever (default 30m for a wait, else 1m)", 0, 0},
    KL_KUBE_FLAGS(offsetof(k8s_settings, kube)),
    {0},
};

typedef struct {
    kl_pod_watch watch;
    kl_rank_store ranks;
    const char *phase;
    uint32_t number; /* This is the port, or the count to wait for. */
    uint64_t remarked_ms;
} query;

/* ---- The answers. Each is given the pods anew until it no longer says KL_EAGAIN. ---- */

static void print_entry(const query *q, const char *ip, size_t *printed) {
    kl_address address = {.port = (int)q->number};
    snprintf(address.host, sizeof address.host, "%s", ip);
    printf("%s%s", (*printed)++ ? "," : "", q->number ? kl_address_format(&address).text : ip);
}

static kl_code print_by_rank(query *q, kl_error *err) {
    q->ranks.only_looks = true;
    if (kl_rank_store_settle(&q->ranks, &q->watch.pods, err)) return err->code;
    size_t printed = 0;
    for (size_t i = 0; i < q->ranks.assignment.count; i++) {
        const kl_pod *pod = kl_pods_find(&q->watch.pods, q->ranks.assignment.at[i].uid);
        if (pod && kl_pod_is_live(pod)) print_entry(q, pod->ip, &printed);
    }
    putchar('\n');
    return KL_OK;
}

static kl_code print_addresses(query *q, kl_error *err) {
    const kl_pods *pods = &q->watch.pods;
    if (!strcmp(q->phase, "Running") && pods->list.count <= KL_MAX_RANKS) return print_by_rank(q, err);
    kl_strings ips = {0};
    bool fits = true;
    for (size_t i = 0; i < pods->list.count; i++)
        if (kl_pod_is(&pods->list.at[i], q->phase) && *pods->list.at[i].ip)
            fits &= kl_strings_add(&ips, pods->list.at[i].ip);
    kl_strings_sort(&ips);
    for (size_t printed = 0; fits && printed < ips.count;) print_entry(q, ips.at[printed], &printed);
    if (fits) putchar('\n');
    kl_strings_free(&ips);
    return fits ? KL_OK : kl_fail_memory(err);
}

static kl_code print_rank(query *q, kl_error *err) {
    const kl_pod *self = kl_pods_find_self(&q->watch.pods);
    bool runs = self && kl_pod_is_live(self);
    if (runs && kl_rank_store_settle(&q->ranks, &q->watch.pods, err)) return err->code;
    int rank = runs ? kl_rank_assignment_rank_of(&q->ranks.assignment, self->uid) : -1;
    if (rank < 0)
        return kl_fail(err, KL_EAGAIN, 0,
                       "this pod is not among the running pods with %s: check its labels, or set POD_NAME",
                       q->watch.selector);
    printf("%d\n", rank);
    return KL_OK;
}

static kl_code print_master(query *q, kl_error *err) {
    if (!kl_rank_assignment_choose_oldest(&q->watch.pods, 1, &q->ranks.assignment))
        return kl_fail_memory(err);
    puts(q->ranks.assignment.at[0].ip);
    return KL_OK;
}

static kl_code print_count(query *q, kl_error *err) {
    (void)err;
    printf("%u\n", kl_pods_count(&q->watch.pods, q->phase));
    return KL_OK;
}

/* Prints the same lines as k8s_tools.py did, and as often, although nothing sleeps here. */
static kl_code keep_waiting(query *q, const char *line, const char *lack, bool must_be_ready, kl_error *err) {
    if (!q->remarked_ms || kl_now_ms() - q->remarked_ms >= REMARK_MS) {
        kl_cli_print("%s sleep for 5 seconds...", line);
        fflush(stdout);
        q->remarked_ms = kl_now_ms();
    }
    return kl_fail(err, KL_EAGAIN, 0, "%s pods with %s are %s%s", lack, q->watch.selector,
                   must_be_ready ? "ready" : "running",
                   kl_pods_describe_trouble(&q->watch.pods, must_be_ready).text);
}

static kl_code check_running(query *q, kl_error *err) {
    uint32_t count = kl_pods_count(&q->watch.pods, "Running");
    if (count >= q->number) return KL_OK;
    return keep_waiting(q, kl_path_of("current cnt: %u", count).text,
                        kl_path_of("%u of %u", count, q->number).text, false, err);
}

static kl_code check_ready(query *q, kl_error *err) {
    for (size_t i = 0; i < q->watch.pods.list.count; i++)
        if (!kl_pod_is_ready(&q->watch.pods.list.at[i]))
            return keep_waiting(q, "not all containers ready,", "not all", true, err);
    return KL_OK;
}

/* ---- The command line ---- */

typedef enum { NOTHING, IGNORED, PHASE, PORT, COUNT } argument_kind;

typedef struct {
    const char *name;
    /* If no selector is given, pods are selected by this label with the value $PADDLE_JOB_NAME. */
    const char *label;
    argument_kind argument;
    kl_code (*answer)(query *, kl_error *);
} subcommand;

static const subcommand subcommands[] = {
    {"fetch_ips", NULL, IGNORED, print_addresses},
    {"fetch_ips_string", NULL, PHASE, print_addresses},
    {"fetch_endpoints", NULL, PORT, print_addresses},
    {"fetch_id", NULL, NOTHING, print_rank},
    {"count_pods_by_phase", NULL, PHASE, print_count},
    {"wait_pods_running", NULL, COUNT, check_running},
    {"wait_containers_ready", NULL, NOTHING, check_ready},
    {"fetch_pserver_ips", "paddle-job-pserver", NOTHING, print_addresses},
    {"fetch_master_ip", "paddle-job-master", NOTHING, print_master},
    {"fetch_master_ips", "paddle-job-master", NOTHING, print_master},
    {"fetch_trainer_id", "paddle-job", NOTHING, print_rank},
};

static kl_code choose(const char *name, const subcommand **out, kl_error *err) {
    kl_error_set(err, KL_EINVAL, 0, "unknown subcommand '%s'; --help lists them", name);
    for (*out = subcommands; *out < subcommands + KL_COUNT(subcommands); ++*out) {
        if (!strcmp(name, (*out)->name)) return KL_OK;
        if (kl_edit_distance(name, (*out)->name) <= 2)
            kl_error_set(err, KL_EINVAL, 0, "unknown subcommand '%s'; did you mean '%s'?", name,
                         (*out)->name);
    }
    return KL_EINVAL;
}

static kl_code read_argument(argument_kind kind, const char *text, query *q, kl_error *err) {
    static const char *const phases[] = {"Pending", "Running", "Succeeded",
                                         "Failed",  "Unknown", "Terminating"};
    if (kind == PORT || kind == COUNT) {
        char *end;
        long number = strtol(text, &end, 10), least = kind == PORT,
             most = kind == PORT ? UINT16_MAX : INT32_MAX;
        q->number = (uint32_t)number;
        if (*text && !*end && number >= least && number <= most) return KL_OK;
        return kl_fail(err, KL_EINVAL, 0, "'%s' is not %s", text,
                       kind == PORT ? "a port" : "a number of pods");
    }
    q->phase = text;
    for (size_t i = 0; i < KL_COUNT(phases); i++)
        if (!strcmp(text, phases[i])) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "'%s' is not one of Pending, Running, Succeeded, Failed, Unknown and Terminating", text);
}

static kl_code read_words(const subcommand *does, const kl_strings *words, kl_path *selector, query *q,
                          kl_error *err) {
    static const char *const usages[] = {
        [NOTHING] = "", [IGNORED] = "", [PHASE] = " PHASE", [PORT] = " PORT", [COUNT] = " N"};
    if (does->label && words->count == 1) {
        *selector = kl_path_of("%s=%s", does->label, kl_variable_or("PADDLE_JOB_NAME", ""));
        return kl_variables_require((const char *[]){"PADDLE_JOB_NAME", NULL}, err);
    }
    size_t wanted = *usages[does->argument] ? 3 : 2;
    if (words->count < wanted || (words->count > wanted && does->argument != IGNORED))
        return kl_fail(err, KL_EINVAL, 0, "the usage is: %s SELECTOR%s", does->name, usages[does->argument]);
    *selector = kl_path_of("%s", words->at[1]);
    return wanted == 3 ? read_argument(does->argument, words->at[2], q, err) : KL_OK;
}

/* It lists first, and watches only if it has to wait. */
static kl_code answer(const subcommand *does, query *q, uint64_t timeout_ms, kl_error *err) {
    uint64_t since_ms = kl_now_ms();
    kl_pod_watch *watch = &q->watch;
    bool warned = false;
    for (kl_code rc = kl_pods_list(watch->kube, watch->selector, &watch->pods, err);;) {
        if (!rc) rc = does->answer(q, err);
        if (rc != KL_EAGAIN && rc != KL_EUNAVAILABLE) return rc;
        if (timeout_ms && kl_now_ms() - since_ms >= timeout_ms)
            return kl_fail(err, KL_EUNAVAILABLE, 0, "gave up after %g s (--timeout): %s",
                           (double)timeout_ms / 1000, err->text);
        if (rc == KL_EUNAVAILABLE && !warned) kl_logf(&kl_cli_log, "%s; still trying", err->text);
        warned |= rc == KL_EUNAVAILABLE;
        if (watch->informer || watch->poll_ms)
            poll(&(struct pollfd){.fd = kl_pod_watch_fd(watch), .events = POLLIN}, 1, TICK_MS);
        kl_error cause;
        rc = kl_pod_watch_update(watch, &cause);
        if (rc && rc != KL_EAGAIN) *err = cause;
    }
}

static int ask(const k8s_settings *given, const kl_strings *words) {
    const subcommand *does;
    kl_path selector;
    query q = {.phase = "Running"};
    kl_kube *kube;
    kl_error err;
    if (choose(words->count ? words->at[0] : "", &does, &err) || read_words(does, words, &selector, &q, &err))
        return kl_cli_fail(&err);
    if (does->answer == check_running)
        kl_cli_print("label selector: %s, desired: %u", selector.text, q.number);
    if (does->answer == check_ready)
        kl_cli_print("label selector: %s, wait all containers ready", selector.text);
    fflush(stdout);
    uint64_t timeout_ms = given->timeout_ms != UINT64_MAX  ? given->timeout_ms
                          : strncmp(does->name, "wait", 4) ? ASK_MS
                                                           : WAIT_MS;
    kl_kube_options options = given->kube;
    options.patience_ms = (uint32_t)KL_MIN(timeout_ms, REMARK_MS);
    kl_code rc = kl_kube_open(&options, -1, &kube, &err);
    q.watch = (kl_pod_watch){kube, selector.text, .log = &kl_cli_log};
    q.ranks = (kl_rank_store){kube, selector.text, .log = &kl_cli_log};
    if (!rc) rc = answer(does, &q, timeout_ms, &err);
    if (rc) kl_logf(&kl_cli_log, "%s", err.text);
    kl_pod_watch_close(&q.watch);
    kl_rank_store_free(&q.ranks);
    kl_kube_close(kube);
    return rc ? KL_EXIT_FAILED : KL_EXIT_DONE;
}

int kl_command_k8s(int argc, char **argv) {
    k8s_settings given = {.timeout_ms = UINT64_MAX};
    kl_arguments arguments;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, 1, argc, argv, &arguments,
                     &status))
        status = ask(&given, &arguments.operands);
    kl_strings_free(&arguments.operands);
    return status;
}
