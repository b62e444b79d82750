#include "pserver/process.h"

#include <unistd.h>

#include "base/flags.h"
#include "base/hash.h"
#include "base/system_info.h"
#include "job/job_dir.h"
#include "pserver/server.h"
#include "store/leader_watch.h"

enum { BATCH_BYTES = 4 << 20 };

static kl_code run(kl_pserver *server, kl_loop *loop, kl_leader_watch *leader_watch, kl_storage *storage,
                   const kl_pserver_options *options, kl_error *err) {
    kl_link *link = kl_pserver_link(server);
    kl_leader_state state;
    while (!link->ended && !(options->quit && *options->quit)) {
        kl_loop_turn(loop, kl_pserver_machine(server));
        *options->ready = link->welcomed;
        if (*options->stop || (options->drain && *options->drain)) kl_pserver_drain(server);
        if (!kl_leader_watch_poll(leader_watch, &state)) continue;
        /* Once a master has welcomed it, the server belongs to that job for good. */
        if (!link->hello.term) {
            *storage = state.storage;
            kl_job_dir_guard(storage, state.leader.job_id);
        }
        kl_pserver_follow(server, &state.leader);
        if (state.done || state.err.code) kl_link_end(link, state.done ? NULL : &state.err);
    }
    *err = link->outcome;
    return err->code == KL_EDRAINED ? KL_OK : err->code;
}

/* Leaves *bytes alone if the variable is not set. */
static kl_code read_memory(uint64_t *bytes, kl_error *err) {
    static const kl_flag flag = {"server-memory", KL_FLAG_SIZE, 0, "SIZE", "", 1, 0};
    const char *text = kl_environment(KL_SERVER_MEMORY_VARIABLE);
    if (text && kl_flag_set(&(kl_flag_group){.target = bytes}, &flag, text, err))
        return kl_wrap(err, KL_SERVER_MEMORY_VARIABLE);
    return KL_OK;
}

kl_code kl_pserver_serve(const kl_pserver_options *options, kl_error *err) {
    uint64_t given_bytes = options->memory_bytes;
    if (!given_bytes && read_memory(&given_bytes, err)) return err->code;
    uint64_t memory_bytes = given_bytes ? given_bytes : kl_default_server_memory();
    char address[KL_ADDRESS_BYTES];
    kl_host_name host = kl_this_host();
    kl_pserver_config config = {
        .hello = {.id = kl_random_id(),
                  .launch = kl_this_launch(),
                  .pid = (uint32_t)getpid(),
                  .host = host.text,
                  .address = address,
                  .host_worker = options->host_worker},
        .memory_bytes = memory_bytes,
        .staging_bytes = memory_bytes / 4,
        .batch_bytes = BATCH_BYTES,
        .shares_memory = !given_bytes,
    };
    kl_loop *loop;
    kl_leader_watch *leader_watch = NULL;
    kl_pserver *server = NULL;
    kl_storage storage;
    kl_code rc = kl_loop_open(&options->log, &loop, err);
    if (!rc) kl_loop_set_storage(loop, &storage);
    if (!rc) rc = kl_loop_listen(loop, options->listen, options->advertise, address, sizeof address, err);
    if (!rc)
        rc = kl_leader_watch_open(options->store, options->folder, config.hello.id, loop, &options->log,
                                  &leader_watch, err);
    if (!rc) server = kl_pserver_new(kl_loop_io(loop), &config);
    if (!rc) rc = server ? run(server, loop, leader_watch, &storage, options, err) : kl_fail_memory(err);
    kl_leader_watch_close(leader_watch);
    kl_loop_close(loop);
    kl_pserver_free(server);
    return rc;
}
