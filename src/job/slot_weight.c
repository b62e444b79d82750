#include "job/slot_weight.h"

#include <math.h>

/* A slot that is an update of its own needs no weight. An only slot thus keeps its gradient bit for bit. */
static bool is_alone(const kl_job *job) { return job->slots == 1 || job->async; }

float kl_slot_factor(const kl_job *job, kl_place place, double weight) {
    if (weight == KL_LOSS_IS_SUM || job->slots == 1) return 1;
    return (float)((is_alone(job) && weight ? place.count : weight) / place.step_records);
}

void kl_slot_totals_add(kl_slot_totals *totals, uint32_t records, double weight, double loss) {
    totals->records += records;
    if (weight == KL_LOSS_IS_SUM) {
        totals->sums++;
        totals->summed_loss += loss;
    } else if (weight) {
        totals->weight += weight;
        totals->weighted_loss += weight * loss;
    }
}

bool kl_slot_totals_agree(const kl_slot_totals *totals) { return !totals->sums || !totals->weight; }

double kl_slot_totals_scale(const kl_slot_totals *totals, const kl_job *job, uint32_t step_records) {
    return is_alone(job) || !totals->weight ? 1 : step_records / totals->weight;
}

bool kl_slot_totals_have_loss(const kl_slot_totals *totals) { return totals->sums || totals->weight; }

double kl_slot_totals_loss(const kl_slot_totals *totals) {
    if (!kl_slot_totals_have_loss(totals)) return NAN;
    return totals->sums ? totals->summed_loss : totals->weighted_loss / totals->weight;
}
