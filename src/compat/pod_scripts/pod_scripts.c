#include "compat/pod_scripts/pod_scripts.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/flags.h"
#include "base/fs.h"
#include "base/restart_state.h"
#include "base/system_info.h"
#include "compat/pod_scripts/train_list.h"
#include "launch/env_settings.h"
#include "launch/rank_assignment.h"

#define REQUIRE(err, ...) kl_variables_require((const char *const[]){__VA_ARGS__, NULL}, err)

enum { ETCD_PORT = 2379, MASTER_PORT = 8080 };

typedef struct script script;

typedef struct {
    const char *name, *argument, *about;
    kl_code (*configure)(script *, kl_error *); /* This checks the variables, or is NULL. */
    void (*compose)(const script *, const kl_membership *, kl_launch_plan *);
} script_command;

struct script {
    kl_launch_recipe recipe; /* This comes first, so that its pointer can be cast to the script. */
    const script_command *command;
    const kl_launch_options *options;
    kl_pod_search search;
    char selectors[KL_TASK_TYPES][128];
    uint32_t port; /* This is 0 if it is not set. */
    const char *package;
    bool writes_id;
    kl_strings train_list;
    kl_restart_state restart_state;
};

static const char *value_of(const char *name) { return kl_variable_or(name, ""); }

/* ---- Reading the variables ---- */

/* Adds a kind of pod to look for. `count` names the variable with their number. It is NULL for the one
 * master, and for pods that are listed without waiting for them. */
static kl_code add_task_type(script *s, kl_task_type task_type, int kind, const char *count, kl_error *err) {
    static const char *const labels[][KL_TASK_TYPES] = {
        {"paddle-job", "paddle-job-pserver", "paddle-job-master"}, {"tf-job-trainer", "tf-job-pserver"}};
    bool tf = !strcmp(s->command->name, "start_tf"),
         is_ours = s->search.is_member && s->search.task_type == task_type;
    const char *variable = tf ? "JOB_NAME" : "PADDLE_JOB_NAME", *job = value_of(variable);
    uint32_t size = 1;
    if (REQUIRE(err, variable, count) ||
        (count && kl_variable_number(count, is_ours, KL_MAX_RANKS, &size, err)))
        return err->code;
    if (strlen(job) > 63 || strpbrk(job, ",=!() "))
        return kl_fail(err, KL_EINVAL, 0, "%s is '%s', which cannot be a label's value", variable, job);
    if (!size) return KL_OK;
    snprintf(s->selectors[task_type], sizeof s->selectors[task_type], "%s=%s", labels[tf][task_type], job);
    s->search.task_types[task_type].selector = s->selectors[task_type];
    s->search.task_types[task_type].kind = kind;
    s->search.task_types[task_type].count = size;
    return KL_OK;
}

static void join(script *s, kl_task_type task_type, uint32_t max_failed) {
    s->search.is_member = true;
    s->search.task_type = task_type;
    s->search.max_failed = max_failed;
}

static kl_code read_port(script *s, const char *name, kl_error *err) {
    return kl_variable_number(name, 0, UINT16_MAX, &s->port, err);
}

static kl_code read_package(script *s, kl_error *err) {
    s->package = value_of("TRAINER_PACKAGE");
    if (!access(kl_path_of("%s/", s->package).text, X_OK)) return KL_OK;
    return kl_fail(err, KL_EINVAL, errno, "cannot enter TRAINER_PACKAGE, %s", s->package);
}

static kl_code require_paddle(kl_error *err) {
    return kl_is_runnable("paddle") ? KL_OK : kl_fail(err, KL_EINVAL, 0, "there is no `paddle` on the PATH");
}

/* ---- Making the command ---- */

static void buffer_by_line(kl_command_line *p) {
    kl_command_line_default(p, "PYTHONUNBUFFERED", "1");
    if (!kl_is_runnable("stdbuf")) return;
    kl_command_line_add(p, "stdbuf");
    kl_command_line_add(p, "-oL");
}

/* With `takes_arguments`, later words of the command line are appended to $ENTRY unchanged. */
static void run_entry(kl_command_line *p, bool takes_arguments) {
    const char *entry = value_of("ENTRY");
    int length = (int)strlen(entry);
    while (takes_arguments && length && isspace((unsigned char)entry[length - 1])) length--;
    buffer_by_line(p);
    kl_command_line_add(p, "sh");
    kl_command_line_add(p, "-c");
    kl_command_line_add(p, "%.*s%s", length, entry, takes_arguments ? " \"$@\"" : "");
    if (takes_arguments) kl_command_line_add(p, "sh");
}

static void enter_package(const script *s, kl_command_line *p) {
    const char *others = value_of("PYTHONPATH");
    kl_command_line_change(p, "PYTHONPATH=%s%s%s", s->package, *others ? ":" : "", others);
    p->folder = s->package;
}

/* Runs the image's own /usr/bin/NAME if there is one, and otherwise this binary under that name. */
static void run_role(const char *name, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    plan->explains_failure = true;
    kl_path path = kl_path_of("/usr/bin/%s", name);
    p->is_kilter = !kl_is_runnable(path.text);
    kl_command_line_add(p, "%s", p->is_kilter ? name : path.text);
}

/* A flag without a value takes it from the variable PADDLE_INIT_<FLAG>. */
static void run_paddle(const char *verb, const char *const *flags, kl_command_line *p) {
    buffer_by_line(p);
    kl_command_line_add(p, "paddle");
    kl_command_line_add(p, "%s", verb);
    for (; *flags; flags++) {
        if (strchr(*flags, '='))
            kl_command_line_add(p, "--%s", *flags);
        else
            kl_command_line_add(p, "--%s=%s", *flags,
                                value_of(kl_flag_variable("PADDLE_INIT_", *flags).text));
    }
}

static void await_task_type(const kl_membership *m, kl_task_type task_type, uint32_t port,
                            kl_launch_plan *plan) {
    for (size_t i = 0; port && i < m->task_types[task_type].count; i++) {
        kl_address member = m->task_types[task_type].at[i];
        member.port = (int)port;
        plan->programs->failed |= !kl_list_push(&plan->awaited, member);
    }
}

static void use_master(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    /* Such a master empties its etcd while it sets the password, and listens only after that. */
    if (!strcmp(value_of("SECURE_ETCD"), "on")) await_task_type(m, KL_TASK_TYPE_MASTER, MASTER_PORT, plan);
    kl_membership_export(m, KL_TASK_TYPE_MASTER, KL_NO_PORT, "MASTER_IP", p);
    kl_command_line_change(p, KL_RESTART_STATE_VARIABLE "=%s", s->restart_state.path);
}

/* ---- The subcommands ---- */

static void compose_master(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    static const char *const flags[] = {"-port=8080", "-chunk-per-task=1", "-task-timout-dur=16s",
                                        "-endpoints=http://127.0.0.1:2379"};
    (void)s, (void)m;
    run_role("master", plan);
    for (size_t i = 0; i < KL_COUNT(flags); i++) kl_command_line_add(plan->programs, "%s", flags[i]);
}

static kl_code configure_new_pserver(script *s, kl_error *err) {
    if (REQUIRE(err, "PADDLE_JOB_NAME", "PADDLE_INIT_PORT", "PSERVERS") ||
        read_port(s, "PADDLE_INIT_PORT", err) ||
        kl_variable_number("PSERVERS", 1, KL_MAX_RANKS, &(uint32_t){0}, err) ||
        add_task_type(s, KL_TASK_TYPE_MASTER, KL_COUNTED, NULL, err))
        return err->code;
    return kl_restart_state_open(&s->restart_state, err);
}

static void compose_new_pserver(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    kl_address etcd = m->task_types[KL_TASK_TYPE_MASTER].at[0];
    etcd.port = ETCD_PORT;
    use_master(s, m, plan);
    run_role("pserver", plan);
    kl_command_line_add(p, "-port=%u", s->port);
    kl_command_line_add(p, "-num-pservers=%s", value_of("PSERVERS"));
    kl_command_line_add(p, "-log-level=debug");
    kl_command_line_add(p, "-etcd-endpoint=http://%s", kl_address_format(&etcd).text);
}

static kl_code configure_new_trainer(script *s, kl_error *err) {
    join(s, KL_TASK_TYPE_WORKERS, 0);
    if (REQUIRE(err, "PADDLE_JOB_NAME", "TRAINERS", "PSERVERS", "TRAINER_PACKAGE", "ENTRY") ||
        kl_variable_number("TRAINERS", 0, INT32_MAX, &s->search.max_failed, err) ||
        read_port(s, "PADDLE_INIT_PORT", err) || read_package(s, err) ||
        add_task_type(s, KL_TASK_TYPE_WORKERS, KL_SNAPSHOT, NULL, err) ||
        add_task_type(s, KL_TASK_TYPE_SERVERS, KL_COUNTED, "PSERVERS", err) ||
        add_task_type(s, KL_TASK_TYPE_MASTER, KL_COUNTED, NULL, err))
        return err->code;
    return kl_restart_state_open(&s->restart_state, err);
}

static void compose_new_trainer(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    await_task_type(m, KL_TASK_TYPE_MASTER, ETCD_PORT, plan);
    await_task_type(m, KL_TASK_TYPE_SERVERS, s->port, plan);
    use_master(s, m, plan);
    /* This lets the master tell a trainer that is late for the last pass from one of a later run. */
    if (*m->owner_uid) kl_command_line_default(p, "KILTER_RUN_ID", m->owner_uid);
    kl_membership_export(m, KL_TASK_TYPE_MASTER, KL_NO_PORT, "ETCD_IP", p);
    kl_command_line_change(p, "PADDLE_INIT_TRAINER_ID=%d", m->rank);
    enter_package(s, p);
    run_entry(p, false);
}

static kl_code configure_pserver(script *s, kl_error *err) {
    if (REQUIRE(err, "PADDLE_INIT_PORT", "PADDLE_INIT_PORTS_NUM", "PADDLE_INIT_PORTS_NUM_FOR_SPARSE",
                "PADDLE_INIT_NUM_GRADIENT_SERVERS") ||
        read_port(s, "PADDLE_INIT_PORT", err))
        return err->code;
    return require_paddle(err);
}

static void compose_pserver(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    static const char *const flags[] = {"use_gpu=0",
                                        "port",
                                        "ports_num",
                                        "ports_num_for_sparse",
                                        "nics",
                                        "comment=paddle_process_k8s",
                                        "num_gradient_servers",
                                        NULL};
    (void)s, (void)m;
    run_paddle("pserver", flags, plan->programs);
}

static kl_code configure_trainer(script *s, kl_error *err) {
    join(s, KL_TASK_TYPE_WORKERS, 0);
    s->writes_id = true;
    if (REQUIRE(err, "PADDLE_JOB_NAME", "TRAINERS", "PSERVERS", "TRAINER_PACKAGE",
                "PADDLE_INIT_NUM_GRADIENT_SERVERS") ||
        read_port(s, "PADDLE_INIT_PORT", err) || read_package(s, err) ||
        add_task_type(s, KL_TASK_TYPE_WORKERS, KL_RANKED, "TRAINERS", err))
        return err->code;
    return add_task_type(s, KL_TASK_TYPE_SERVERS, KL_RANKED, "PSERVERS", err);
}

static void compose_trainer(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    await_task_type(m, KL_TASK_TYPE_SERVERS, s->port, plan);
    kl_membership_export(m, KL_TASK_TYPE_SERVERS, KL_NO_PORT, "PADDLE_INIT_PSERVERS", plan->programs);
    kl_command_line_change(plan->programs, "PADDLE_INIT_TRAINER_ID=%d", m->rank);
    enter_package(s, plan->programs);
}

static kl_code configure_v1(script *s, kl_error *err) {
    uint32_t count = 0;
    if (configure_trainer(s, err) ||
        REQUIRE(err, "TRAIN_LIST", "TOPOLOGY", "OUTPUT", "PADDLE_INIT_PORT", "PADDLE_INIT_PORTS_NUM",
                "PADDLE_INIT_PORTS_NUM_FOR_SPARSE", "PADDLE_INIT_NUM_PASSES", "PADDLE_INIT_TRAINER_COUNT",
                "PADDLE_INIT_USE_GPU") ||
        kl_variable_number("PADDLE_INIT_NUM_GRADIENT_SERVERS", 1, KL_MAX_RANKS, &count, err) ||
        require_paddle(err))
        return err->code;
    if (count != s->search.task_types[KL_TASK_TYPE_WORKERS].count)
        return kl_fail(
            err, KL_EINVAL, 0,
            "PADDLE_INIT_NUM_GRADIENT_SERVERS must equal TRAINERS, or the files cannot be shared out");
    const char *list = value_of("TRAIN_LIST");
    return kl_train_list_read(*list == '/' ? list : kl_path_of("%s/%s", s->package, list).text, count,
                              &s->train_list, err);
}

static void compose_v1(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    static const char *const flags[] = {
        "port",       "nics",          "ports_num",       "ports_num_for_sparse",
        "num_passes", "trainer_count", "saving_period=1", "log_period=20",
        "local=0",    "rdma_tcp=tcp",  "use_gpu",         "num_gradient_servers",
        NULL};
    kl_command_line *p = plan->programs;
    compose_trainer(s, m, plan);
    run_paddle("train", flags, p);
    kl_command_line_add(p, "--config=%s", value_of("TOPOLOGY"));
    kl_command_line_add(p, "--save_dir=%s", value_of("OUTPUT"));
    kl_command_line_add(p, "--trainer_id=%d", m->rank);
    kl_membership_export(m, KL_TASK_TYPE_SERVERS, KL_NO_PORT, "--pservers", p);
}

static kl_code configure_v2(script *s, kl_error *err) {
    return configure_trainer(s, err) ? err->code : REQUIRE(err, "ENTRY");
}

static void compose_v2(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    compose_trainer(s, m, plan);
    run_entry(plan->programs, false);
}

/* The last version of Paddle's script put PADDLE_ before these names. Both forms are accepted. */
static const char *fluid_variable(const char *late) {
    const char *early = late + strlen("PADDLE_");
    bool is_late = !kl_environment("TRAINING_ROLE") || !kl_environment(early);
    return is_late && kl_environment(late) ? late : early;
}

static bool has_role(const char *role) {
    return !strcmp(value_of(fluid_variable("PADDLE_TRAINING_ROLE")), role);
}

static kl_code add_fluid_task_type(script *s, kl_task_type task_type, bool awaited, kl_error *err) {
    const char *count =
        fluid_variable(task_type == KL_TASK_TYPE_WORKERS ? "PADDLE_TRAINERS" : "PADDLE_PSERVERS");
    return add_task_type(s, task_type, awaited ? KL_RANKED : KL_SNAPSHOT, awaited ? count : NULL, err);
}

static kl_code configure_fluid(script *s, kl_error *err) {
    bool trains = has_role("TRAINER") || has_role("WORKER");
    join(s, trains ? KL_TASK_TYPE_WORKERS : KL_TASK_TYPE_SERVERS, trains ? 1 : KL_NO_LIMIT);
    if (REQUIRE(err, "PADDLE_JOB_NAME", fluid_variable("PADDLE_TRAINING_ROLE"), "ENTRY") ||
        add_fluid_task_type(s, KL_TASK_TYPE_WORKERS, trains, err))
        return err->code;
    return add_fluid_task_type(s, KL_TASK_TYPE_SERVERS, has_role("TRAINER") || has_role("PSERVER"), err);
}

static void compose_fluid(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    (void)s;
    kl_membership_export(m, KL_TASK_TYPE_SERVERS, KL_NO_PORT, "PADDLE_INIT_PSERVERS", p);
    kl_membership_export(m, KL_TASK_TYPE_SERVERS, KL_NO_PORT, "PADDLE_PSERVER_IPS", p);
    kl_membership_export(m, KL_TASK_TYPE_WORKERS, KL_NO_PORT, "PADDLE_WORKERS", p);
    kl_membership_export(m, KL_TASK_TYPE_WORKERS, KL_NO_PORT, "PADDLE_TRAINER_IPS", p);
    kl_command_line_change(p, "PADDLE_INIT_TRAINER_ID=%d", m->rank);
    kl_command_line_change(p, "PADDLE_TRAINER_ID=%d", m->rank);
    run_entry(p, false);
}

static kl_code configure_benchmark(script *s, kl_error *err) {
    join(s, has_role("TRAINER") ? KL_TASK_TYPE_WORKERS : KL_TASK_TYPE_SERVERS, 1);
    if (REQUIRE(err, "PADDLE_JOB_NAME", fluid_variable("PADDLE_TRAINING_ROLE"), "TF_WORKER_PORT", "ENTRY") ||
        kl_variable_number("TF_WORKER_PORT", 1, UINT16_MAX, &s->port, err) ||
        add_fluid_task_type(s, KL_TASK_TYPE_WORKERS, true, err))
        return err->code;
    return add_fluid_task_type(s, KL_TASK_TYPE_SERVERS, true, err);
}

static void compose_benchmark(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_membership_export(m, KL_TASK_TYPE_WORKERS, (int)s->port, "TF_WORKER_EPS", plan->programs);
    kl_command_line_change(plan->programs, "TF_ROLE=%s",
                           m->task_type == KL_TASK_TYPE_WORKERS ? "worker" : "ps");
    compose_fluid(s, m, plan);
}

static kl_code configure_tf(script *s, kl_error *err) {
    bool works = !strcmp(value_of("TF_JOB_NAME"), "worker");
    join(s, works ? KL_TASK_TYPE_WORKERS : KL_TASK_TYPE_SERVERS, KL_NO_LIMIT);
    if (REQUIRE(err, "JOB_NAME", "TF_JOB_NAME", "PSERVERS_NUM", "TRAINERS_NUM", "PORT", "TRAINER_PACKAGE",
                "ENTRY", works ? "BATCH_SIZE" : NULL) ||
        kl_variable_number("PORT", 1, UINT16_MAX, &s->port, err) || read_package(s, err) ||
        add_task_type(s, KL_TASK_TYPE_WORKERS, KL_RANKED, "TRAINERS_NUM", err))
        return err->code;
    return add_task_type(s, KL_TASK_TYPE_SERVERS, KL_RANKED, "PSERVERS_NUM", err);
}

static void compose_tf(const script *s, const kl_membership *m, kl_launch_plan *plan) {
    kl_command_line *p = plan->programs;
    p->folder = s->package;
    run_entry(p, true);
    kl_membership_export(m, KL_TASK_TYPE_SERVERS, (int)s->port, "--ps_hosts", p);
    kl_membership_export(m, KL_TASK_TYPE_WORKERS, (int)s->port, "--worker_hosts", p);
    kl_command_line_add(p, "--job_name=%s", value_of("TF_JOB_NAME"));
    kl_command_line_add(p, "--task_index=%d", m->rank);
    if (m->task_type == KL_TASK_TYPE_WORKERS)
        kl_command_line_add(p, "--batch_size=%s", value_of("BATCH_SIZE"));
}

static const script_command subcommands[] = {
    {"start_master", "", "the task queue of a fault-tolerant Paddle job", NULL, compose_master},
    {"start_new_pserver", "", "a server of such a job", configure_new_pserver, compose_new_pserver},
    {"start_new_trainer", "", "a trainer of such a job", configure_new_trainer, compose_new_trainer},
    {"start_pserver", "", "`paddle pserver`", configure_pserver, compose_pserver},
    {"start_trainer", "v1", "`paddle train`, on this trainer's share of the files", configure_v1, compose_v1},
    {"start_trainer", "v2", "a trainer that uses Paddle's v2 API", configure_v2, compose_v2},
    {"start_fluid", "", "a trainer or server of Paddle Fluid", configure_fluid, compose_fluid},
    {"start_tf_benchmark_process", "", "the same for TensorFlow's benchmark", configure_benchmark,
     compose_benchmark},
    {"start_tf", "", "a worker or server of TensorFlow, as tf_k8s ran it", configure_tf, compose_tf},
};

/* ---- As a recipe ---- */

static kl_code find(kl_launch_recipe *recipe, int cancel_fd, kl_finder **out, kl_error *err) {
    const script *s = (script *)recipe;
    bool has_peers = s->search.is_member || s->search.task_types[KL_TASK_TYPE_MASTER].selector;
    return has_peers ? kl_find_in_pods(&s->search, cancel_fd, s->options->log, out, err) : KL_OK;
}

static kl_code compose(kl_launch_recipe *recipe, kl_membership *members, kl_launch_plan *plan,
                       kl_error *err) {
    const script *s = (script *)recipe;
    s->command->compose(s, members, plan);
    return plan->programs->failed ? kl_fail_memory(err) : KL_OK;
}

/* Few programs read these files, so a pod that may not write them only gets a warning. */
static void write_note(const script *s, const char *name, kl_path line) {
    kl_error err;
    if (kl_fs_write(kl_path_of("%s/%s", s->options->state_folder, name).text, line.text, strlen(line.text),
                    false, &err))
        kl_logf(s->options->log, "%s; --state-dir names another folder", err.text);
}

static kl_code prepare(kl_launch_recipe *recipe, const kl_membership *members, kl_error *err) {
    const script *s = (script *)recipe;
    if (s->writes_id) {
        write_note(s, "trainer_id", kl_path_of("%d\n", members->rank));
        write_note(s, "trainer_count", kl_path_of("%s\n", value_of("PADDLE_INIT_NUM_GRADIENT_SERVERS")));
    }
    if (s->train_list.count &&
        kl_train_list_write(&s->train_list, (uint32_t)members->rank,
                            s->search.task_types[KL_TASK_TYPE_WORKERS].count,
                            kl_path_of("%s/train.list", s->options->state_folder).text, err))
        return kl_wrap(err, "--state-dir");
    return KL_OK;
}

static void close_script(kl_launch_recipe *recipe) {
    script *s = (script *)recipe;
    kl_strings_free(&s->train_list);
    kl_restart_state_close(&s->restart_state);
    free(s);
}

void kl_scripts_describe(kl_buf *out) {
    for (const script_command *one = subcommands; one < subcommands + KL_COUNT(subcommands); one++)
        kl_buf_printf(out, "  %-27s %s\n", kl_path_of("%s %s", one->name, one->argument).text, one->about);
}

static kl_code choose(const kl_strings *words, const script_command **out, kl_error *err) {
    const char *name = words->at[0], *argument = words->count > 1 ? words->at[1] : "";
    kl_error_set(err, KL_EINVAL, 0, "unknown subcommand '%s'; --help lists them, and a command goes after --",
                 name);
    for (*out = subcommands; *out < subcommands + KL_COUNT(subcommands); ++*out) {
        size_t distance = kl_edit_distance(name, (*out)->name);
        if (!distance && !strcmp(argument, (*out)->argument) && words->count <= 2) return KL_OK;
        if (!distance)
            kl_error_set(err, KL_EINVAL, 0, "%s takes %s", name,
                         *(*out)->argument ? "v1 or v2" : "no argument");
        else if (distance <= 2)
            kl_error_set(err, KL_EINVAL, 0, "unknown subcommand '%s'; did you mean '%s'?", name,
                         (*out)->name);
    }
    return KL_EINVAL;
}

kl_code kl_script_recipe(const kl_strings *words, const kl_launch_options *options, uint32_t *max_failed,
                         kl_launch_recipe **out, kl_error *err) {
    const script_command *command;
    *out = NULL;
    if (choose(words, &command, err)) return KL_EINVAL;
    script *s = malloc(sizeof *s);
    if (!s) return kl_fail_memory(err);
    *s = (script){{find, compose, prepare, close_script}, command, options, .search.max_failed = KL_NO_LIMIT};
    if (command->configure && command->configure(s, err)) {
        close_script(&s->recipe);
        return kl_wrap(err, "%s", command->name);
    }
    if (options->max_failed != KL_NO_LIMIT) s->search.max_failed = options->max_failed;
    *max_failed = s->search.max_failed;
    *out = &s->recipe;
    return KL_OK;
}
