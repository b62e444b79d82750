#include "net/loop_state.h"

#include "base/clock.h"

enum { LONGEST_GAP_US = 5 * KL_TICK_US, WARNING_INTERVAL_US = 10000000 };

/* A gap much longer than a tick means that this process was frozen or busy. The clock skips it, or else the
 * machine would take its peers to have been silent. */
void kl_loop_read_clock(kl_loop_state *loop) {
    uint64_t real_us = kl_now_us();
    uint64_t longest_us = loop->resting ? KL_RESTING_TICK_US + KL_TICK_US : LONGEST_GAP_US;
    loop->io.now_us += KL_MIN(real_us - loop->real_us, longest_us);
    loop->real_us = real_us;
    loop->had_event = true;
    loop->io.wall_us = kl_wall_us();
}

void kl_loop_set_resting(kl_loop_state *loop, bool resting) {
    loop->resting = resting;
    uv_timer_set_repeat(&loop->timer, (resting ? KL_RESTING_TICK_US : KL_TICK_US) / 1000);
    uv_timer_again(&loop->timer);
}

void kl_loop_note_activity(kl_loop_state *loop) {
    if (loop->ticking) return;
    loop->active_us = loop->io.now_us;
    if (loop->resting) kl_loop_set_resting(loop, false);
}

void kl_loop_warn(kl_loop_state *loop, const kl_error *problem) {
    if (loop->io.now_us < loop->next_warning_us) return;
    loop->next_warning_us = loop->io.now_us + WARNING_INTERVAL_US;
    kl_logf(&loop->io.log, "%s", problem->text);
}
