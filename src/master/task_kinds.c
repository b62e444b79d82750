#include "master/task_kinds.h"

const kl_task_kind_row kl_task_kinds[KL_WORK_KINDS] = {
    [KL_INITIALISE] = {"for the initial weights", "sending the initial weights", false, KL_LATE_BY_TIMEOUT},
    [KL_TRAIN] = {"for its slots", "step", true, KL_LATE_BY_PACE},
    [KL_EVALUATE] = {"for the evaluation", "the evaluation of step", true, KL_LATE_BY_IDLENESS, true},
    [KL_SNAPSHOT] = {"for a snapshot", "the snapshot of step", true, KL_LATE_BY_TIMEOUT, false},
};

kl_path kl_task_name(kl_work work, int64_t step) {
    const kl_task_kind_row *kind = &kl_task_kinds[work];
    return kind->is_numbered ? kl_path_of("%s %lld", kind->name, (long long)step)
                             : kl_path_of("%s", kind->name);
}
