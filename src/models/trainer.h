/* trainer.h: the built-in models, as a worker. It uses the job only through kilter/client.h. */
#ifndef KL_MODELS_TRAINER_H
#define KL_MODELS_TRAINER_H

#include <jansson.h>

#include "base/bytes.h"
#include "data/formats/copy_permissions.h"
#include "kilter/client.h"
#include "models/train_options.h"

typedef struct kl_trainer kl_trainer;

/* Refuses flags that are wrong or do not go together. It looks at no file. */
kl_code kl_train_flags_check(const kl_train_options *options, kl_error *err);
/* Refuses what can be refused before anything is written: those flags, and missing files. */
kl_code kl_train_options_check(const kl_train_options *options, kl_error *err);
/* Finds who may read all the training, validation and test data, and so who may read a job's `folder`. */
kl_code kl_train_permissions(const kl_train_options *options, const char *folder, kl_permissions *out,
                             kl_error *err);

/* Indexes the data, or finds its index in the job's `folder`, and settles the defaults. `options` must
 * outlive the trainer. With `verify`, as in the command that starts a job, it also checks the test data and
 * tells `log` how the data was understood. */
kl_code kl_trainer_open(const kl_train_options *options, const char *folder, bool verify, const kl_log *log,
                        kl_trainer **out, kl_error *err);
void kl_trainer_close(kl_trainer *trainer); /* accepts NULL */

/* Pins this trainer's records for the rest of the run, whatever happens to the files. Call it once the job
 * has accepted them, as kl_trainer_work does. */
kl_code kl_trainer_pin_data(kl_trainer *trainer, kl_error *err);

/* Opens a client and declares the job on it. The caller closes *out before the trainer. */
kl_code kl_trainer_declare(kl_trainer *trainer, const kl_client_options *options, kl_client **out,
                           kl_error *err);
/* Returns the mean number of table keys in a record. */
double kl_trainer_keys_in_record(const kl_trainer *trainer);
/* Works until the job ends. */
kl_code kl_trainer_work(kl_trainer *trainer, kl_client *client, kl_error *err);

/* Sets "train", "valid" and "test" in `result` from the finished model. KL_EFAILED, naming --lr, if it has
 * diverged.
 */
kl_code kl_trainer_measure(kl_trainer *trainer, const char *model_path, json_t *result, kl_error *err);
/* Appends the files and records of a slot, in one line for a person. */
void kl_trainer_describe_slot(kl_trainer *trainer, uint64_t step, uint32_t stride, uint32_t slot,
                              kl_buf *out);

#endif
