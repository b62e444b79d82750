/* report.c: `kilter report`. */
#include <stdio.h>
#include <string.h>

#include "cli/k8s_job.h"
#include "monitor/history.h"
#include "monitor/page.h"
#include "supervisor/job_status.h"

static const kl_help help = {
    "kilter report DIR [--out FILE]",
    "Writes a job's page, with its curves and events, as one HTML file that needs no server. The job may be "
    "running,\nstopped or finished.\n",
    "  kilter report job\n"
    "  kilter report job --out houses.html\n",
};

static const kl_flag flags[] = {
    {"out", KL_FLAG_TEXT, 0, "FILE", "where to write it, or - for standard output (default DIR/report.html)",
     0, 0},
    {0},
};

static kl_code compose(const char *folder, kl_buf *page, kl_error *err) {
    json_t *status, *history = NULL;
    kl_storage storage;
    if (kl_storage_open(&storage, folder, err) || kl_status_now(&storage, &status, err)) return err->code;
    kl_code rc = kl_history_read(folder, &history, err);
    json_object_del(status, "url");
    json_t *job = kl_page_describe_job(&storage), *data = kl_page_data(job, status, history);
    if (!rc && data) kl_page_write(data, page);
    if (!rc && (!data || page->failed)) rc = kl_fail_memory(err);
    if (rc == KL_ECORRUPT) kl_error_set(err, rc, 0, "%s: delete it, for a report with no curves", err->text);
    json_decref(data);
    json_decref(job);
    json_decref(history);
    json_decref(status);
    return rc;
}

static kl_code put_in_bucket(const char *folder, const kl_buf *page, kl_error *err) {
    kl_storage bucket;
    if (kl_storage_open(&bucket, folder, err) ||
        kl_storage_put(&bucket, "report.html", page->data, page->size, KL_PUT_REPORT, err))
        return kl_fail(err, err->code, 0, "%s; or name a local file with --out", err->text);
    kl_cli_print("%s", kl_storage_name(&bucket, "report.html").text);
    return KL_OK;
}

static kl_code report(const kl_strings *operands, const char *out, kl_error *err) {
    if (operands->count != 1) return kl_fail(err, KL_EINVAL, 0, "name one job folder: kilter report DIR");
    if (kl_cli_need_folder(operands->at[0], err)) return err->code;
    kl_path path = out ? kl_path_of("%s", out) : kl_path_of("%s/report.html", operands->at[0]);
    kl_buf page = {0};
    kl_code rc = compose(operands->at[0], &page, err);
    if (!rc && !strcmp(path.text, "-"))
        fwrite(page.data, 1, page.size, stdout);
    else if (!rc && kl_is_bucket_url(path.text))
        rc = put_in_bucket(operands->at[0], &page, err);
    else if (!rc && kl_fs_write(path.text, page.data, page.size, false, err))
        rc = kl_fail(err, KL_EIO, 0, "cannot write %s (%s): name another file with --out", path.text,
                     strerror(err->os_errno));
    else if (!rc)
        kl_cli_print("%s", path.text);
    kl_buf_free(&page);
    return rc;
}

int kl_command_report(int argc, char **argv) {
    const char *out = NULL;
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, (void *)&out, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        report(&arguments.operands, out, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
