#include "monitor/stall_diagnosis.h"

#include <math.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

static const double patience_s = 5; /* A master reports every second, even if nothing happens. */

double kl_seconds_left(const json_t *status) {
    double step = kl_json_get_real(status, "step"), total = kl_json_get_real(status, "total_steps"),
           speed = kl_json_get_real(status, "samples_per_second");
    if (step <= 0 || speed <= 0 || strcmp(kl_json_get_text(status, "state"), "running") != 0 ||
        json_object_get(status, "stalled_seconds"))
        return -1;
    return (total - step) * kl_json_get_real(status, "samples") / step / speed;
}

const char *kl_wait_advice(kl_wait_reason reason) {
    static const char *const advice[] = {
        [KL_WAIT_MASTER] = "if the master is frozen, kill it; if it is gone, start another. Its successor "
                           "carries on from the servers",
        [KL_WAIT_DECLARATION] = "start a worker; one that is running has not reached the master: unless it "
                                "is still loading its libraries or data, read its output",
        [KL_WAIT_MORE_WORKERS] = "start a worker, or ask for more with kilter scale; if one is frozen or "
                                 "cannot reach the master, kill it and start another",
        [KL_WAIT_FREE_WORKER] =
            "the workers are all held up in earlier work: read their output, or kill them",
        [KL_WAIT_MORE_SERVERS] =
            "start a pserver; if one is frozen or cannot reach the master, kill it and start another",
        [KL_WAIT_DISK] = "free space in the job's folder, or mend its mount; saving is tried again by itself",
        [KL_WAIT_MODEL_FILE] =
            "a large model takes a while; else check the free space and the mount of the job's folder",
        [KL_WAIT_SERVER_DISK] =
            "a large model takes a while; else check the job folder's mount on that server's host",
        [KL_WAIT_SERVER_ANSWER] =
            "check that server's host and network, or kill it: the job recovers without it",
        [KL_WAIT_BUSY_WORKER] = "it is computing; if that should not take so long, kill it: its work goes to "
                                "another, and nothing is lost",
        [KL_WAIT_NEW_WORKER] = "it is on its first slots, where compiling or loading may take minutes: wait, "
                               "or read its output. A replacement would begin that again",
        [KL_WAIT_IDLE_WORKER] =
            "it uses no CPU, so it waits for something, such as its data, a lock or a device: "
            "read its output, or kill it: its work goes to another, and nothing is lost",
        [KL_WAIT_NOTHING] = "read the master's output",
    };
    return advice[reason];
}

void kl_diagnosis_note_silence(json_t *status, uint64_t wall_us) {
    const json_t *master = json_object_get(status, "master");
    double silent_s = ((double)wall_us - kl_json_get_real(master, "reported_us")) / 1e6;
    json_object_del(status, "stalled_seconds");
    json_object_del(status, "advice");
    if (!kl_json_get_id(master, "id") || silent_s <= patience_s) return;
    json_object_set_new(status, "stalled_seconds", json_real(round(silent_s)));
    json_object_set_new(status, "advice", json_string(kl_wait_advice(KL_WAIT_MASTER)));
}

void kl_diagnosis_add(json_t *status) {
    if (!kl_status_is_live(status)) {
        json_object_del(status, "stalled_seconds");
        json_object_del(status, "advice");
        json_object_set_new(status, "url", json_null());
    }
    double left_s = kl_seconds_left(status);
    if (left_s >= 0) json_object_set_new(status, "seconds_left", kl_json_real(round(left_s * 10) / 10));
}
