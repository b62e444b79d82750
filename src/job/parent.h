/* parent.h: what a job's spec says of the job or model file that it starts from, and what it takes from it.
 *
 * The spec's "parent" section, which docs/formats.md describes, identifies the parent and repeats its
 * declarations. So a child can be declared again, and resumed, after its parent has been deleted. */
#ifndef KL_JOB_PARENT_H
#define KL_JOB_PARENT_H

#include "job/spec.h"

/* Borrows the section, or gives NULL if the job has no parent. */
json_t *kl_spec_parent(const kl_spec *spec);
/* Copies the section into a spec that is not sealed, and sets the job's earlier steps and epochs by it. */
kl_code kl_spec_set_parent(kl_spec *spec, const json_t *parent, kl_error *err);

/* Along one axis of a matrix, `count` places from `to` on take the parent's from `from` on. */
typedef struct {
    uint64_t to, from, count;
} kl_index_run;

typedef KL_LIST(kl_index_run) kl_index_runs;

/* The next two do nothing in a job with no parent. This exempts a tensor or table from the parent. */
kl_code kl_spec_start_afresh(kl_spec *spec, const char *name, kl_error *err);
/* Lets a matrix have another length than the parent's along `axis`. What no run covers starts at 0. */
kl_code kl_spec_remap(kl_spec *spec, const char *name, uint32_t axis, const kl_index_runs *runs,
                      kl_error *err);
/* Reads that back into the empty `runs`, which the caller frees. *axis is -1 if the tensor is taken whole. */
kl_code kl_spec_remapping(const kl_spec *spec, const char *name, int *axis, kl_index_runs *runs,
                          kl_error *err);

/* KL_EINVAL, naming the parent and the first difference, unless the declared model can start from it. */
kl_code kl_spec_check_parent(const kl_spec *spec, kl_error *err);

/* Whether a tensor or table starts from the parent's, in place of the values of step 0. */
bool kl_spec_inherits(const kl_spec *spec, const char *name);
/* Whether the parent also has optimizer state for it, and of the kind that `group` keeps. */
bool kl_spec_inherits_state(const kl_spec *spec, const char *name, uint32_t group);
/* Gives the name under which the parent stores it, which differs if it is an alias there. */
const char *kl_spec_name_in_parent(const kl_spec *spec, const char *name);
/* Gives how often the optimizer had run on a table before this job. */
uint64_t kl_spec_earlier_updates(const kl_spec *spec, const kl_table_config *table);
/* Sets *seed, and returns true, if a table's unseen rows are drawn as in the parent. */
bool kl_spec_inherited_seed(const kl_spec *spec, const kl_table_config *table, uint64_t *seed);

/* Whether the parent has had a whole epoch of this job's records, as far as the setting "data" shows, or else
 * the fingerprints that kilter.torch takes of a data set. */
bool kl_spec_repeats_parent(const kl_spec *spec);

/* Lists the job's ancestors for its result, the parent first. The caller owns the list, which is NULL if out
 * of memory. */
json_t *kl_spec_lineage(const kl_spec *spec);

#endif
