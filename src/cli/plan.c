/* plan.c: `kilter plan`. */
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "cli/k8s_job.h"
#include "cli/role_flags.h"
#include "cli/train_flags.h"
#include "client/spec_check.h"
#include "job/job_dir.h"
#include "models/parent_options.h"
#include "models/trainer.h"
#include "placement/hosts.h"
#include "placement/plan_json.h"
#include "supervisor/job_status.h"

static const kl_help help = {
    "kilter plan DIR [--json], or kilter plan --hosts FILE (DIR | DATA... --model M) [flags]",
    "Shows where each tensor of a running or finished job lives, the bytes that a step puts on each link, "
    "the time\n"
    "of a step, and why. With --hosts it plans for those machines, and starts nothing: for the model of the "
    "job in\n"
    "DIR, or for a built-in one. What --json prints can be edited, and given to --strategy.\n",
    "  kilter plan job\n"
    "  kilter plan job --json > mine.json\n"
    "  kilter plan --hosts resource_spec.yml clicks.csv --model deepfm --label click\n",
};

typedef struct {
    bool json;
    const char *hosts, *strategy;
    kl_policy policy;
} plan_settings;

static const kl_flag flags[] = {
    {"json", KL_FLAG_SWITCH, offsetof(plan_settings, json), NULL, "print it as one line of JSON", 0, 0},
    {"hosts", KL_FLAG_TEXT, offsetof(plan_settings, hosts), "FILE",
     "an AutoDist resource file, or a list of hosts", 0, 0},
    {"workers", KL_FLAG_U32, offsetof(plan_settings, policy.workers), "N",
     "default: one for each GPU or slot of the hosts", 1, KL_MAX_WORKERS},
    {"servers", KL_FLAG_U32, offsetof(plan_settings, policy.servers), "N", "default: one on each host", 1,
     KL_MAX_SERVERS},
    KL_REPLICAS_FLAG(offsetof(plan_settings, policy.replicas)),
    KL_STRATEGY_FLAG(offsetof(plan_settings, strategy)),
    {0},
};

typedef struct {
    char text[24];
} size_text;

static size_text size_of(const json_t *object, const char *key) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double value = (double)kl_json_get_integer(object, key);
    size_t unit = 0;
    for (; value >= 999.5 && unit + 1 < KL_COUNT(units); unit++) value /= 1000;
    size_text out = {"grows"};
    if (json_is_integer(json_object_get(object, key)))
        snprintf(out.text, sizeof out.text, "%.3g %s", value, units[unit]);
    return out;
}

static void print_placement(const json_t *placement) {
    size_t index, n;
    const json_t *entry, *number;
    puts("");
    kl_cli_print("%-32s %9s  %s", "tensor or table", "size", "lives on");
    json_array_foreach(placement, index, entry) {
        kl_buf place = {0};
        kl_buf_printf(&place, "%s", kl_json_get_text(entry, "on"));
        json_array_foreach(json_object_get(entry, "numbers"), n, number)
            kl_buf_printf(&place, "%s%lld", n ? ", " : " ", json_integer_value(number));
        json_array_foreach(json_object_get(entry, "also_on_servers"), n, number)
            kl_buf_printf(&place, "%s%lld", n ? ", " : " and servers ", json_integer_value(number));
        kl_cli_print("%-32s %9s  %s", kl_json_get_text(entry, "name"), size_of(entry, "bytes").text,
                     kl_buf_text(&place));
        kl_buf_free(&place);
    }
}

static void print_plan(const json_t *plan) {
    kl_cli_print("strategy: %s, for %lld workers and %lld servers", kl_json_get_text(plan, "strategy"),
                 (long long)kl_json_get_integer(plan, "workers"),
                 (long long)kl_json_get_integer(plan, "servers"));
    kl_cli_print("reason:   %s", kl_json_get_text(plan, "reason"));
    if (json_is_number(json_object_get(plan, "predicted_step_seconds")))
        kl_cli_print("a step:   %.2f ms, of which %.2f ms on the network",
                     kl_json_get_real(plan, "predicted_step_seconds") * 1000,
                     kl_json_get_real(plan, "network_seconds") * 1000);
    if (*kl_json_get_text(plan, "assumed")) kl_cli_print("assumed:  %s", kl_json_get_text(plan, "assumed"));
    kl_cli_print("traffic:  the workers pull %s and push %s a step", size_of(plan, "pulled_bytes").text,
                 size_of(plan, "pushed_bytes").text);
    print_placement(json_object_get(plan, "placement"));
    size_t index;
    const json_t *link;
    if (json_array_size(json_object_get(plan, "links")) < 2) return;
    puts("");
    kl_cli_print("%-32s %9s  %9s", "link of host, in a step", "sends", "receives");
    json_array_foreach(json_object_get(plan, "links"), index, link)
        kl_cli_print("%-32s %9s  %9s", kl_json_get_text(link, "host"), size_of(link, "sent_bytes").text,
                     size_of(link, "received_bytes").text);
}

static kl_code read_plan(const char *folder, json_t **plan, kl_error *err) {
    kl_storage storage;
    json_t *status;
    if (kl_storage_open(&storage, folder, err) || kl_status_now(&storage, &status, err)) return err->code;
    json_decref(status);
    kl_code rc = kl_storage_get_json(&storage, KL_PLAN_FILE, plan, err);
    if (rc != KL_ENOTFOUND) return rc;
    return kl_fail(
        err, rc, 0,
        "the job in %s has no plan yet: the master makes one once a worker and the servers have joined",
        folder);
}

static bool add_hosts(kl_topology *cluster, const kl_hosts *hosts, const kl_policy *policy) {
    kl_host_assignment assignment = {0};
    bool fits =
        kl_hosts_assign(hosts, policy->workers, policy->pins_servers ? policy->servers : 0, &assignment);
    for (size_t i = 0; fits && i < assignment.workers.count + assignment.servers.count; i++) {
        bool is_worker = i < assignment.workers.count;
        const kl_host *host =
            &hosts->list.at[is_worker ? assignment.workers.at[i]
                                      : assignment.servers.at[i - assignment.workers.count]];
        fits = kl_topology_add(cluster, is_worker, host->address.host,
                               (host->gigabits > 0 ? host->gigabits : 1) * 1e9 / 8);
    }
    kl_host_assignment_free(&assignment);
    return fits;
}

static kl_code plan_for_hosts(const plan_settings *given, const kl_spec *spec, double keys_in_record,
                              json_t **plan, kl_error *err) {
    kl_strategy strategy = given->policy.strategy;
    kl_hosts hosts = {0};
    kl_map map = {0};
    kl_strategy_choice choice;
    kl_table_keys keys[KL_MAX_TABLES];
    for (size_t t = 0; t < spec->tables.count; t++)
        keys[t].looked_up = keys[t].pushed = keys_in_record * spec->job.batch_size;
    kl_topology cluster = {spec, keys, given->policy.replicas, given->policy.pins_servers, .pulled = 0};
    kl_code rc = kl_strategy_check(&strategy, spec, err);
    if (!rc) rc = kl_hosts_read(given->hosts, &hosts, err);
    bool chooses = strategy.kind == KL_AUTO, fits = !rc && add_hosts(&cluster, &hosts, &given->policy);
    if (fits && chooses &&
        (fits = kl_choose_strategy(&cluster, &(kl_cost_measurements){0}, KL_UNEVEN_PS, &choice)))
        strategy.kind = choice.kind;
    if (fits && kl_topology_place(&cluster, &strategy, &map))
        *plan =
            kl_plan_describe(&cluster, &map, &strategy, &(kl_cost_measurements){0}, chooses ? &choice : NULL);
    if (!rc && !*plan) rc = kl_fail_memory(err);
    kl_path tables = kl_path_of("; a record has %.3g keys of each table, all different", keys_in_record);
    if (!rc)
        json_object_set_new(
            *plan, "assumed",
            json_sprintf("computing takes no time; a link with no network_bandwidth carries 1 Gbit/s%s",
                         spec->tables.count ? tables.text : ""));
    kl_map_free(&map);
    kl_topology_free(&cluster);
    kl_hosts_free(&hosts);
    return rc;
}

static kl_code plan_folder(const plan_settings *given, const char *folder, json_t **plan, kl_error *err) {
    kl_spec *spec;
    kl_storage storage;
    if (kl_storage_open(&storage, folder, err) || kl_job_dir_read_spec(&storage, &spec, err))
        return err->code;
    if (!spec)
        return kl_fail(err, KL_EINVAL, 0,
                       "%s holds no job whose model is known: name a job's folder, or data and --model",
                       folder);
    kl_code rc = plan_for_hosts(given, spec, 1, plan, err);
    kl_spec_free(spec);
    return rc;
}

static kl_code plan_built_in(const plan_settings *given, kl_train_options *options, json_t **plan,
                             kl_error *err) {
    kl_trainer *trainer;
    kl_client *client = NULL;
    const kl_spec *spec;
    if (kl_parent_options_find(options, NULL, false, err) || kl_train_options_check(options, err) ||
        kl_trainer_open(options, NULL, false, &kl_cli_log, &trainer, err))
        return kl_error_code(err);
    kl_code rc = kl_trainer_declare(trainer, NULL, &client, err);
    if (!rc) rc = kl_client_spec(client, &spec, err);
    if (!rc) rc = plan_for_hosts(given, spec, kl_trainer_keys_in_record(trainer), plan, err);
    kl_client_close(client);
    kl_trainer_close(trainer);
    return rc;
}

static kl_code make_plan(plan_settings *given, kl_train_options *options, bool built_in, json_t **plan,
                         kl_error *err) {
    const kl_policy *policy = &given->policy;
    if (!given->hosts &&
        (built_in || given->strategy || policy->workers || policy->servers || policy->replicas))
        return kl_fail(err, KL_EINVAL, 0,
                       "those flags plan a job that has not run, and need --hosts to say on which machines");
    if (!built_in && options->paths.count != 1)
        return kl_fail(err, KL_EINVAL, 0, "name one job folder: kilter plan DIR");
    if (!built_in && kl_cli_need_folder(options->paths.at[0], err)) return err->code;
    if (!given->hosts) return read_plan(options->paths.at[0], plan, err);
    if (kl_policy_settle(&given->policy, given->strategy, err)) return err->code;
    return built_in ? plan_built_in(given, options, plan, err)
                    : plan_folder(given, options->paths.at[0], plan, err);
}

int kl_command_plan(int argc, char **argv) {
    plan_settings given = {0};
    kl_train_options options = kl_train_options_empty();
    kl_strings model_flags = {0};
    kl_flag_group groups[1 + KL_TRAIN_FLAG_GROUPS] = {{"Flags", flags, &given, NULL}};
    kl_train_flag_groups(&options, &model_flags, groups + 1);
    kl_arguments arguments;
    kl_error err;
    json_t *plan = NULL;
    int status;
    bool parsed = kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status);
    options.paths = arguments.operands;
    if (parsed && make_plan(&given, &options, model_flags.count, &plan, &err))
        status = kl_cli_fail(&err);
    else if (parsed && given.json)
        kl_cli_print_json(json_incref(plan));
    else if (parsed)
        print_plan(plan);
    json_decref(plan);
    kl_strategy_free(&given.policy.strategy);
    kl_strings_free(&model_flags);
    kl_train_options_free(&options);
    return status;
}
