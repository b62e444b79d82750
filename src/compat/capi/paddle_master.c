#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/fs.h"
#include "compat/capi/handles.h"
#include "kilter/paddle_master.h"
#include "kilter/queue.h"

enum { END_OF_PASS = -2 };

typedef struct {
    kl_queue *queue;
    int pass; /* This is -1 until a pass is started. */
    bool over;
    bool is_in_run;    /* It has had a task, or is known to have joined its own run late. */
    kl_reader records; /* This is what is left of the current chunk. */
} master_client;

static kl_handles clients;

static int refuse(const char *cause) {
    kl_logf(&kl_paddle_log, "%s", cause);
    return PADDLE_MASTER_ERROR;
}

static paddle_master_client open_client(kl_queue_options options) {
    kl_error err;
    kl_queue *queue;
    options.log = kl_paddle_log;
    if (kl_queue_open(&options, &queue, &err)) return kl_paddle_fail(&err);
    master_client *c = malloc(sizeof *c);
    if (c) *c = (master_client){.queue = queue, .pass = -1};
    int handle = c ? kl_handle_add(&clients, c) : -1;
    if (handle >= 0) return handle;
    kl_queue_close(queue);
    free(c);
    return refuse("out of memory");
}

paddle_master_client paddle_new_etcd_master_client(const char *endpoints, int timeout_s, int buf_size) {
    (void)buf_size;
    return open_client(
        (kl_queue_options){.endpoints = endpoints ? endpoints : "",
                           .complaint_ms = (uint32_t)KL_MIN(KL_MAX(timeout_s, 0), 1000000) * 1000});
}

paddle_master_client paddle_new_master_client(const char *addr, int buf_size) {
    (void)buf_size;
    /* In Go, ":8080" means this machine. */
    kl_path address = kl_path_of("%s%s", addr && *addr == ':' ? "127.0.0.1" : "", addr ? addr : "");
    return open_client((kl_queue_options){.address = address.text});
}

void paddle_release_master_client(paddle_master_client client) {
    master_client *c = kl_handle_take(&clients, client);
    if (c) kl_queue_close(c->queue);
    free(c);
}

int paddle_set_dataset(paddle_master_client client, char **paths, int count) {
    master_client *c = kl_handle_get(&clients, client);
    kl_error err;
    if (!c) return PADDLE_MASTER_ERROR;
    if (kl_queue_set_dataset(c->queue, (const char *const *)paths, paths && count > 0 ? (size_t)count : 0,
                             &err))
        return kl_paddle_fail(&err);
    return PADDLE_MASTER_OK;
}

int paddle_current_pass(paddle_master_client client) {
    master_client *c = kl_handle_get(&clients, client);
    kl_error err;
    uint32_t pass;
    if (!c) return PADDLE_MASTER_ERROR;
    return kl_queue_pass(c->queue, &pass, &err) ? kl_paddle_fail(&err) : (int)pass;
}

void paddle_start_get_records(paddle_master_client client, int pass) {
    master_client *c = kl_handle_get(&clients, client);
    if (!c) return;
    kl_queue_give_back(c->queue, NULL);
    *c = (master_client){.queue = c->queue, .pass = pass, .is_in_run = c->is_in_run};
}

static kl_code fill(master_client *c, kl_error *err) {
    while (!c->records.left && !c->over) {
        const void *bytes;
        size_t size;
        bool got = true;
        if (kl_queue_read(c->queue, &bytes, &size, err)) return err->code;
        c->records = (kl_reader){.at = bytes, .left = size};
        if (!size && kl_queue_next_task(c->queue, (uint32_t)c->pass, &got, err)) return err->code;
        if (!got && !c->is_in_run && kl_queue_check_run(c->queue, false, err)) return err->code;
        c->is_in_run = true;
        c->over = !got;
    }
    return KL_OK;
}

int paddle_next_record(paddle_master_client client, unsigned char **record) {
    master_client *c = kl_handle_get(&clients, client);
    kl_error err;
    *record = NULL;
    if (!c) return PADDLE_MASTER_ERROR;
    if (c->pass < 0) return refuse("call paddle_start_get_records first, with a pass from 0");
    if (fill(c, &err)) return kl_paddle_fail(&err);
    if (c->over) return END_OF_PASS;
    kl_reader rest = c->records;
    uint32_t size = kl_read_u32(&rest);
    const uint8_t *bytes = kl_read_bytes(&rest, size);
    if (size) {
        if (!(*record = malloc((size_t)size + 1))) return refuse("out of memory");
        memcpy(*record, bytes, size);
        (*record)[size] = '\0'; /* Some callers treat a record as a C string. */
    }
    c->records = rest;
    return (int)size;
}

void mem_free(void *memory) { free(memory); }

int paddle_request_save_model(paddle_master_client client, const char *trainer_id, int block_ms) {
    master_client *c = kl_handle_get(&clients, client);
    kl_error err;
    bool granted;
    if (!c) return PADDLE_MASTER_ERROR;
    if (kl_queue_request_save(c->queue, trainer_id, (uint32_t)KL_MAX(block_ms, 0), &granted, &err))
        return kl_paddle_fail(&err);
    return granted ? PADDLE_SAVE_MODEL_OK : PADDLE_SAVE_MODEL_SKIP;
}
