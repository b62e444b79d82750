/* paddle_master.h: Paddle's C API of the task queue. Link with -lkilter_paddle.
 *
 * Calls wait for the master, through its restarts. The cause of each -1 goes to standard error. One thread at
 * a time per client; a forked child makes its own. */
#ifndef KILTER_PADDLE_MASTER_H
#define KILTER_PADDLE_MASTER_H

#include "kilter/error.h"

#define PADDLE_MASTER_OK 0
#define PADDLE_MASTER_ERROR (-1)
#define PADDLE_SAVE_MODEL_OK 1
#define PADDLE_SAVE_MODEL_SKIP 0

typedef int paddle_master_client;

/* -1 for a malformed address. After timeout_s without a master the client says so, and goes on trying.
 * buf_size has no effect: records are read a chunk at a time. */
KL_API paddle_master_client paddle_new_etcd_master_client(const char *endpoints, int timeout_s, int buf_size);
KL_API paddle_master_client paddle_new_master_client(const char *addr, int buf_size);
/* An unfinished task returns to the queue. */
KL_API void paddle_release_master_client(paddle_master_client client);

KL_API int paddle_set_dataset(paddle_master_client client, char **paths, int count);
/* Not in Paddle: the pass that the job has reached, where a replacement trainer should start; or -1. */
KL_API int paddle_current_pass(paddle_master_client client);
KL_API void paddle_start_get_records(paddle_master_client client, int pass);
/* The record's length, -1 for an error, or -2 at the end of the pass. Release *record with mem_free; it is
 * NULL unless the length is above 0. A task is finished by the call after the one that gave its last record.
 * A task that keeps failing is an error, and so is a first pass that an earlier run has made. */
KL_API int paddle_next_record(paddle_master_client client, unsigned char **record);
KL_API void mem_free(void *memory);

/* 1 if this trainer is to save the model, and no other for block_ms; 0 if not; or -1. */
KL_API int paddle_request_save_model(paddle_master_client client, const char *trainer_id, int block_ms);

#endif
