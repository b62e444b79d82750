/* worker.c: `kilter worker`. */
#include "checkpoint/parent_choice.h"
#include "cli/common.h"
#include "cli/role_flags.h"
#include "cli/train_flags.h"
#include "data/dataset/pinned_data.h"
#include "models/parent_options.h"
#include "models/trainer.h"
#include "storage/outage.h"
#include "store/leader_watch.h"

static const kl_help help = {
    "kilter worker DATA... --model M --store URL [flags]",
    "Runs one worker of a built-in model until the job ends. Workers may come and go at any time; all must "
    "be given the\n"
    "same data and training flags. SIGTERM makes it finish its slots and leave.\n",
    "  kilter worker /shared/clicks.csv --model deepfm --label click --store etcd://etcd:2379/clicks\n"
    "  kilter worker houses.csv --model linear --out job\n",
};

static const kl_flag job_flags[] = {KL_STORE_FLAG(offsetof(kl_client_options, store)),
                                    KL_MEMBER_OUT_FLAG(offsetof(kl_client_options, folder)),
                                    KL_TLS_FLAG,
                                    KL_TRANSPORT_FLAG,
                                    {0}};

static kl_client *volatile working;

static void drain(int number) {
    (void)number;
    kl_client_drain(working); /* NOLINT(bugprone-signal-handler): it only sets a flag */
}

static kl_code work_until_drained(kl_trainer *trainer, kl_client *client, kl_error *err) {
    working = client;
    signal(SIGTERM, drain);
    kl_code rc = kl_trainer_work(trainer, client, err);
    signal(SIGTERM, SIG_DFL);
    return rc;
}

/* Missing files are an error unless the job is running, for then it has the records already. */
static kl_code find_folder(const kl_train_options *options, const kl_client_options *joining, kl_path *folder,
                           kl_error *err) {
    kl_error problem;
    bool unreadable = kl_train_options_check(options, &problem);
    if (unreadable && !joining->folder && joining->store)
        kl_logf(&kl_cli_log, "%s; asking the master whether its job has these records", problem.text);
    if (joining->folder)
        *folder = kl_path_of("%s", joining->folder);
    else if (kl_leader_watch_find_folder(joining->store, &kl_cli_log, folder, err))
        return kl_error_code(err);
    if (!unreadable || kl_pins_are_binding(folder->text)) return KL_OK;
    *err = problem;
    return kl_error_code(err);
}

/* The job's folder comes first, since it describes a parent that may have been deleted. */
static kl_code find_parent(kl_train_options *options, const kl_client_options *joining, kl_error *err) {
    kl_path found;
    if (!options->from && !kl_environment(KL_FROM_VARIABLE)) return KL_OK;
    if (!joining->folder && kl_leader_watch_find_folder(joining->store, &kl_cli_log, &found, err))
        return err->code;
    return kl_parent_options_find(options, joining->folder ? joining->folder : found.text, false, err);
}

static kl_code work(kl_train_options *options, const kl_client_options *joining, kl_error *err) {
    kl_path folder;
    kl_trainer *trainer;
    kl_outage_set_log(&kl_cli_log);
    if (kl_path_or_bucket_check(joining->folder, err)) return kl_wrap(err, "KILTER_OUT");
    if (find_parent(options, joining, err) || kl_train_flags_check(options, err) ||
        find_folder(options, joining, &folder, err) ||
        kl_trainer_open(options, folder.text, false, &kl_cli_log, &trainer, err))
        return kl_error_code(err);
    kl_client *client = NULL;
    kl_code rc = kl_trainer_declare(trainer, joining, &client, err);
    if (!rc) rc = work_until_drained(trainer, client, err);
    if (rc == KL_EDATA && client) kl_client_fail(client, err->text);
    kl_client_close(client);
    kl_trainer_close(trainer);
    return rc;
}

int kl_command_worker(int argc, char **argv) {
    kl_train_options options = kl_train_options_empty();
    kl_client_options joining = {
        .store = kl_environment("KILTER_STORE"), .folder = kl_environment("KILTER_OUT"), .log = kl_cli_log};
    kl_flag_group groups[KL_TRAIN_FLAG_GROUPS + 1] = {
        [KL_TRAIN_FLAG_GROUPS] = {"The job", job_flags, &joining, NULL}};
    kl_train_flag_groups(&options, NULL, groups);
    kl_arguments arguments;
    kl_error err;
    int status;
    bool parsed = kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status);
    options.paths = arguments.operands;
    if (parsed && work(&options, &joining, &err))
        status = err.code == KL_EDRAINED ? 128 + SIGTERM : kl_cli_fail(&err);
    kl_train_options_free(&options);
    return status;
}
