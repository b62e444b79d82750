/* logs.c: `kilter logs`. */
#include <stdio.h>

#include "base/json.h"
#include "cli/k8s_job.h"
#include "job/job_dir.h"
#include "job/local_folder.h"

enum { BLOCK_BYTES = 1 << 20 };

static const kl_help help = {
    "kilter logs JOB [flags]",
    "Prints what a job's processes have printed, one after the other, each line with its source.\n"
    "JOB is a folder, s3://BUCKET/PATH or k8s://[NAMESPACE/]NAME. The job may have ended.\n",
    "  kilter logs job\n"
    "  kilter logs k8s://ranker --role worker --tail 20\n",
};

typedef struct {
    kl_kube_options kube;
    int role;
    uint32_t tail;
} logs_settings;

static const char *const roles[] = {NULL, "master", "pserver", "worker", "monitor"};

static const kl_flag flags[] = {
    {"role", KL_FLAG_CHOICE, offsetof(logs_settings, role), "all|master|pserver|worker|monitor",
     "whose output to print (default all)", 0, 0},
    {"tail", KL_FLAG_U32, offsetof(logs_settings, tail), "N", "only the last lines of each", 1, 0},
    KL_KUBE_FLAGS(offsetof(logs_settings, kube)),
    {0},
};

/* Returns where the text's last `lines` lines begin, which is 0 if it has no more than that. */
static size_t start_of_tail(const char *text, size_t size, uint32_t lines) {
    size_t at = size ? size - 1 : 0; /* A final newline begins no line. */
    while (at && (text[at - 1] != '\n' || --lines)) at--;
    return at;
}

static void print_lines(const char *source, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        const char *end = memchr(text + at, '\n', size - at);
        size_t length = end ? (size_t)(end - text) - at : size - at;
        kl_cli_print("[%s] %.*s", source, (int)length, text + at);
        at += length + 1;
    }
}

/* Reads ever more of the file's end, until that holds the lines. */
static kl_code find_tail(kl_storage *storage, const char *key, uint64_t size, uint32_t lines,
                         uint64_t *offset, kl_error *err) {
    for (uint64_t window = BLOCK_BYTES;; window *= 2) {
        kl_buf end = {0};
        uint64_t from = size - KL_MIN(size, window);
        kl_code rc = kl_storage_get_range(storage, key, from, size - from, &end, &(uint64_t){0}, err);
        *offset = from + start_of_tail((const char *)end.data, end.size, lines);
        kl_buf_free(&end);
        if (rc || !from || *offset > from) return rc;
    }
}

static kl_code print_file(kl_storage *storage, const char *source, uint32_t tail, kl_error *err) {
    kl_path key = kl_path_of("logs/%s.log", source);
    uint64_t offset = 0, size;
    kl_code rc = kl_storage_stat(storage, key.text, &size, err);
    if (!rc && tail) rc = find_tail(storage, key.text, size, tail, &offset, err);
    while (!rc && offset < size && !ferror(stdout)) {
        kl_buf block = {0};
        rc = kl_storage_get_range(storage, key.text, offset, BLOCK_BYTES, &block, &size, err);
        const uint8_t *last = block.size == BLOCK_BYTES ? memrchr(block.data, '\n', block.size) : NULL;
        size_t whole = last ? (size_t)(last - block.data) + 1 : block.size;
        print_lines(source, (const char *)block.data, whole);
        offset = whole ? offset + whole : size;
        kl_buf_free(&block);
    }
    return rc;
}

static kl_code print_files(const char *folder, const logs_settings *given, size_t *count, kl_error *err) {
    const char *role = roles[given->role];
    kl_storage storage;
    kl_strings names = {0};
    kl_code rc = kl_storage_open(&storage, folder, err);
    if (!rc) rc = kl_storage_list(&storage, "logs", &names, err);
    if (rc == KL_ENOTFOUND) rc = KL_OK;
    for (size_t i = 0; !rc && i < names.count; i++) {
        char *name = names.at[i], *suffix = strrchr(name, '.');
        if (!suffix || strcmp(suffix, ".log") != 0 || (role && strncmp(name, role, strlen(role)) != 0))
            continue;
        *suffix = 0;
        rc = print_file(&storage, name, given->tail, err);
        ++*count;
    }
    kl_strings_free(&names);
    return rc;
}

static kl_code print_folder(const char *folder, const logs_settings *given, kl_error *err) {
    kl_storage storage;
    size_t count = 0;
    kl_code rc = kl_storage_open(&storage, folder, err);
    /* The machine that runs a job in a bucket has its newest output. */
    if (!rc) rc = print_files(kl_job_local_folder(folder).text, given, &count, err);
    if (!rc && !count && kl_storage_is_remote(&storage)) rc = print_files(folder, given, &count, err);
    if (rc || count) return rc;
    rc = kl_job_dir_id(&storage, &(uint64_t){0}, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0, "%s holds no job: name the folder that was given as --out", folder);
    if (rc) return rc;
    return kl_fail(
        err, KL_ENOTFOUND, 0,
        "%s has no such output: kilter train and kilter run keep that of the master and of your own "
        "workers, and put it in a bucket when they end. Name a job on Kubernetes as k8s://NAME",
        folder);
}

static kl_code print_pods(const kl_job_client *remote, const logs_settings *given, kl_error *err) {
    json_t *pods, *pod;
    const char *name;
    size_t unread = 0;
    kl_code rc = kl_job_client_output(remote, roles[given->role], given->tail, &pods, err);
    json_object_foreach(pods, name, pod) {
        const char *text = kl_json_get_text(pod, "output");
        size_t size = strlen(text), from = given->tail ? start_of_tail(text, size, given->tail) : 0;
        print_lines(name, text + from, size - from);
        if (!json_object_get(pod, "error")) continue;
        kl_logf(&kl_cli_log, "%s", kl_json_get_text(pod, "error"));
        unread++;
    }
    if (!rc && !json_object_size(pods)) kl_logf(&kl_cli_log, "no such pod has printed anything yet");
    json_decref(pods);
    return rc || !unread ? rc
                         : kl_fail(err, KL_EFAILED, 0, "the output of %zu pods could not be read", unread);
}

static kl_code show(const kl_strings *operands, const logs_settings *given, kl_error *err) {
    if (operands->count != 1) return kl_fail(err, KL_EINVAL, 0, "name one job: kilter logs JOB");
    kl_path room;
    kl_job_client remote;
    kl_code rc = kl_cli_reach(operands->at[0], &given->kube, &room, &remote, err);
    if (!rc) rc = remote.kube ? print_pods(&remote, given, err) : print_folder(operands->at[0], given, err);
    kl_kube_close(remote.kube);
    return rc;
}

int kl_command_logs(int argc, char **argv) {
    logs_settings given = {0};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        show(&arguments.operands, &given, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
