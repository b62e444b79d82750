#include "monitor/diagnosis.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

static const double idle_cores = 0.02;
static const double patience_s = 5; /* a master reports every second, even if nothing happens */

double kl_seconds_left(const json_t *status) {
    double step = kl_json_get_real(status, "step"), total = kl_json_get_real(status, "total_steps"),
           speed = kl_json_get_real(status, "samples_per_second");
    if (step <= 0 || speed <= 0 || strcmp(kl_json_get_text(status, "state"), "running") != 0 ||
        json_object_get(status, "stalled_seconds"))
        return -1;
    return (total - step) * kl_json_get_real(status, "samples") / step / speed;
}

/* The first row whose words `waiting_for` has. `idle` is for a process that it names, if that uses no CPU. */
static const struct {
    const char *words, *advice, *idle;
} remedies[] = {
    {"a master",
     "if the master is frozen, kill it; if it is gone, start another. Its successor carries on from the "
     "servers",
     NULL},
    {"to declare the job",
     "start a worker; one that is running has not reached the master: unless it is still loading its "
     "libraries or data, read its output",
     NULL},
    {"workers to join",
     "start a worker, or ask for more with kilter scale; if one is frozen or cannot reach the master, kill "
     "it and start another",
     NULL},
    {"a worker to be free", "the workers are all held up in earlier work: read their output, or kill them",
     NULL},
    {"servers to join",
     "start a pserver; if one is frozen or cannot reach the master, kill it and start another", NULL},
    {"the disk", "free space in the job's folder, or mend its mount; saving is tried again by itself", NULL},
    {"the model file",
     "a large model takes a while; else check the free space and the mount of the job's folder", NULL},
    {"its checkpoint", "a large model takes a while; else check the job folder's mount on that server's host",
     NULL},
    {"to load its partitions",
     "a large model takes a while; else check the job folder's mount on that server's host", NULL},
    {"pserver ", "check that server's host and network, or kill it: the job recovers without it", NULL},
    {"worker ",
     "it is computing; if that should not take so long, kill it: its work goes to another, and nothing is "
     "lost",
     "it uses no CPU, so it waits for something, such as its data, a lock or a device: read its output, or "
     "kill "
     "it: its work goes to another, and nothing is lost"},
};

/* `name` starts with "PID," or "PID on HOST,". */
static bool is_idle(const json_t *status, const char *role, const char *name) {
    char *rest;
    int64_t pid = strtoll(name, &rest, 10);
    size_t i;
    const json_t *process;
    json_array_foreach(json_object_get(status, "processes"), i, process) {
        kl_path place = kl_path_of(" on %s,", kl_json_get_text(process, "host"));
        if (kl_json_get_integer(process, "pid") == pid && !strcmp(kl_json_get_text(process, "role"), role) &&
            (*rest == ',' || !strncmp(rest, place.text, strlen(place.text))))
            return json_object_get(process, "cpu") && kl_json_get_real(process, "cpu") < idle_cores;
    }
    return false;
}

const char *kl_stall_advice(const json_t *status) {
    const char *waiting = kl_json_get_text(status, "waiting_for");
    for (size_t i = 0; i < KL_COUNT(remedies); i++) {
        const char *found = strstr(waiting, remedies[i].words);
        if (!found) continue;
        bool idle = remedies[i].idle && is_idle(status, "worker", found + strlen(remedies[i].words));
        return idle ? remedies[i].idle : remedies[i].advice;
    }
    return "read the master's output";
}

void kl_diagnosis_note_silence(json_t *status, uint64_t wall_us) {
    const json_t *master = json_object_get(status, "master");
    double silent_s = ((double)wall_us - kl_json_get_real(master, "reported_us")) / 1e6;
    if (kl_json_get_id(master, "id") && silent_s > patience_s)
        json_object_set_new(status, "stalled_seconds", json_real(round(silent_s)));
    else
        json_object_del(status, "stalled_seconds");
}

void kl_diagnosis_add(json_t *status) {
    if (!kl_status_is_live(status)) {
        json_object_del(status, "stalled_seconds");
        json_object_set_new(status, "url", json_null());
    }
    double left_s = kl_seconds_left(status);
    if (left_s >= 0) json_object_set_new(status, "seconds_left", kl_json_real(round(left_s * 10) / 10));
    if (json_object_get(status, "stalled_seconds") || !strcmp(kl_json_get_text(status, "state"), "paused"))
        json_object_set_new(status, "advice", json_string(kl_stall_advice(status)));
}
