#include "operator/metrics.h"

static const char *const phases[KL_JOB_PHASES] = {"Pending", "Running", "Succeeded", "Failed"};

void kl_operator_metrics_count(kl_operator_metrics *metrics, const kl_elastic_job *jobs, size_t count) {
    uint64_t in_phase[KL_JOB_PHASES] = {0}, running = 0, wanted = 0;
    for (const kl_elastic_job *job = jobs; job < jobs + count; job++) {
        for (int i = 0; i < KL_JOB_PHASES; i++) in_phase[i] += kl_is_at(job->status, "phase", phases[i]);
        running += (uint64_t)kl_integer_at(job->status, "runningWorkers");
        wanted += (uint64_t)kl_integer_at(job->status, "wantedWorkers");
    }
    for (int i = 0; i < KL_JOB_PHASES; i++) metrics->jobs[i] = in_phase[i];
    metrics->running_workers = running;
    metrics->wanted_workers = wanted;
    metrics->rounds++;
}

static void begin(kl_buf *out, const char *name, const char *help) {
    kl_buf_printf(out, "# HELP kilter_operator_%s %s\n# TYPE kilter_operator_%s %s\n", name, help, name,
                  strstr(name, "_total") ? "counter" : "gauge");
}

static void write_one(kl_buf *out, const char *name, const char *help, unsigned long long value) {
    begin(out, name, help);
    kl_buf_printf(out, "kilter_operator_%s %llu\n", name, value);
}

void kl_operator_metrics_write(const kl_operator_metrics *metrics, kl_buf *out) {
    begin(out, "jobs", "TrainingJobs in each phase.");
    for (int i = 0; i < KL_JOB_PHASES; i++)
        kl_buf_printf(out, "kilter_operator_jobs{phase=\"%s\"} %llu\n", phases[i],
                      (unsigned long long)metrics->jobs[i]);
    write_one(out, "running_workers", "Workers that run, in all jobs.", metrics->running_workers);
    write_one(out, "wanted_workers", "Workers that Kubernetes has been asked for.", metrics->wanted_workers);
    write_one(out, "rounds_total", "Passes over all the jobs.", metrics->rounds);
    write_one(out, "failed_writes_total", "Times that a job's objects were refused.", metrics->failed_writes);
    write_one(out, "replaced_pods_total", "Lost pods that were released for replacement.",
              metrics->replaced_pods);
}
