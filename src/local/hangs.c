#include "local/hangs.h"

#include <signal.h>
#include <string.h>

#include "base/json.h"

enum {
    TERMINAL_STAND_INS = 2, /* One worker may have met a prompt that the next will not. */
    ABSENT_TIMEOUTS = 10,
};

static bool is_live_worker(const kl_post *post) { return post->role == KL_WORKER && post->child.running; }

static uint64_t hang_ms(const kl_crew *crew) { return KL_HANG_TIMEOUTS * crew->plan->timeout_ms; }

static bool has_worker_left(const kl_crew *crew) {
    for (size_t i = 0; i < crew->posts.count; i++) {
        const kl_post *post = crew->posts.at[i];
        if (post->role == KL_WORKER && (post->released || (post->child.running && !post->parting)))
            return true;
    }
    return false;
}

/* Only the foreground group may use the terminal, and each worker has a group of its own. */
kl_code kl_hangs_check_terminal(kl_hangs *hangs, kl_crew *crew, kl_error *err) {
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        int number = is_live_worker(post) && !post->parting ? kl_post_stop_signal(post) : 0;
        if (number != SIGTTIN && number != SIGTTOU) continue;
        kl_error_set(
            err, KL_EFAILED, 0,
            "%s was stopped (%s) for using the terminal, as a prompt or a debugger does. Workers have no "
            "terminal: give the answer in a file or an environment variable, or log in beforehand",
            kl_post_name(post).text, number == SIGTTIN ? "SIGTTIN" : "SIGTTOU");
        post->parting = true;
        post->abandoned = ++hangs->terminal_stops > TERMINAL_STAND_INS;
        kl_post_signal(post, SIGKILL, true);
        if (post->abandoned && !has_worker_left(crew)) return err->code;
        kl_logf(&crew->plan->log, "%s", err->text);
    }
    return KL_OK;
}

/* A wrapper may hide a worker's launch, so nobody is named while the master has as many as were started. */
void kl_hangs_name_absent(kl_crew *crew, const json_t *status, uint64_t now_ms) {
    const json_t *process;
    size_t index, joined = 0;
    json_array_foreach(json_object_get(status, "processes"), index, process) joined +=
        !strcmp(kl_json_get_text(process, "role"), "worker");
    if (!joined || joined >= kl_crew_count_alive(crew, KL_WORKER)) return;
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (!is_live_worker(post) || post->joined || post->named_absent || now_ms < post->started_ms)
            continue;
        if (now_ms - post->started_ms < ABSENT_TIMEOUTS * crew->plan->timeout_ms) continue;
        post->named_absent = true;
        kl_logf(
            &crew->plan->log,
            "%s has not joined after %.0f s, and the job goes on without it: unless it is still loading its "
            "libraries or data, read its output",
            kl_post_name(post).text, (double)(now_ms - post->started_ms) / 1000);
    }
}

/* Or it would be waited for for ever. One that is at work after training may only have been paused. */
static void end_if_frozen(const kl_crew *crew, kl_post *post, uint64_t now_ms) {
    if (!kl_post_stop_signal(post)) {
        post->frozen_ms = 0;
        return;
    }
    if (!post->frozen_ms) post->frozen_ms = now_ms;
    if (post->child.finished && now_ms - post->frozen_ms < hang_ms(crew)) return;
    if (post->child.finished)
        kl_logf(&crew->plan->log, "%s stays stopped by a signal, so it is ended", kl_post_name(post).text);
    kl_post_signal(post, SIGKILL, true);
}

/* Until one worker has got through and exited, a slow one may be the only hope for the rest of the script. */
void kl_hangs_end_leftovers(kl_hangs *hangs, kl_crew *crew, uint64_t now_ms) {
    if (!hangs->done_ms) hangs->done_ms = now_ms;
    for (size_t i = 0; !hangs->released_ms && i < crew->posts.count; i++)
        if (crew->posts.at[i]->released && crew->posts.at[i]->child.finished) hangs->released_ms = now_ms;
    bool overdue = hangs->released_ms && now_ms - hangs->released_ms >= hang_ms(crew);
    for (size_t i = 0; i < crew->posts.count; i++) {
        kl_post *post = crew->posts.at[i];
        if (is_live_worker(post) && !post->child.finished) {
            post->overdue = overdue;
            kl_post_signal_unless_finished(crew, post, overdue ? SIGKILL : 0);
        }
        end_if_frozen(crew, post, now_ms);
    }
}

/* One that was started after the end is waited for, so a script that hangs each time gets one stand-in. */
bool kl_hangs_needs_last_worker(const kl_hangs *hangs, const kl_crew *crew, uint64_t now_ms) {
    if (kl_crew_count_released(crew, KL_WORKER)) return false;
    bool overdue = hangs->done_ms && now_ms - hangs->done_ms >= hang_ms(crew);
    for (size_t i = 0; i < crew->posts.count; i++) {
        const kl_post *post = crew->posts.at[i];
        if (is_live_worker(post) && (post->child.finished || post->is_last_worker || !overdue)) return false;
    }
    return true;
}
