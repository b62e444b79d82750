#include "proto/master_link.h"

#include "proto/rule_switches.h"

enum { RETRY_US = 100000 };

void kl_link_init(kl_link *link, kl_io *io, const kl_hello *hello) {
    *link = (kl_link){.io = io, .hello = *hello, .timeout_us = (uint64_t)KL_DEFAULT_TIMEOUT_MS * 1000};
}

static void end_for_shortage(kl_link *link) {
    kl_error cause;
    kl_error_set(&cause, KL_EIO, link->io->shortage, "a connection of this %s failed",
                 kl_role_name((kl_role)link->hello.role));
    kl_link_end(link, &cause);
}

static void dial(kl_link *link) {
    if (link->conn || link->ended || !link->leader.id || link->io->now_us < link->retry_us) return;
    link->conn = link->io->connect(link->io, link->leader.address);
    link->heard_us = link->io->now_us;
    link->retry_us = link->io->now_us + RETRY_US;
    link->hello.job_id = link->leader.job_id;
    if (link->conn) kl_send(link->io, link->conn, &(kl_message){KL_HELLO, .hello = link->hello}, NULL);
}

void kl_link_closed(kl_link *link) {
    link->conn = NULL;
    link->welcomed = false;
    dial(link);
}

void kl_link_drop(kl_link *link) {
    if (link->conn) link->io->close(link->io, link->conn);
    kl_link_closed(link);
}

/* Even a leader with a lower term gets a HELLO. Its store must have been wiped, and the HELLO tells it which
 * term to exceed. */
kl_link_event kl_link_follow(kl_link *link, const kl_leader *leader) {
    if (leader->id == link->leader.id && leader->term == link->leader.term) return KL_LINK_NOTHING;
    if (link->hello.term && leader->job_id != link->hello.job_id) {
        kl_error cause;
        kl_error_set(&cause, KL_ECONFLICT, 0, "another job has taken this one's name in the store");
        kl_link_end(link, &cause);
    }
    link->leader = *leader;
    link->retry_us = 0;
    kl_link_drop(link);
    return KL_LINK_LOST;
}

static bool take_welcome(kl_link *link, const kl_message *message) {
    uint32_t term = kl_generation_term(message->generation);
    bool outdated = term < link->hello.term ||
                    (term == link->hello.term && message->welcome.master_id != link->hello.master_id);
    if (outdated && kl_obeys(link->io, KL_RULE_TERM)) return false;
    link->hello.term = term;
    link->hello.master_id = message->welcome.master_id;
    link->timeout_us = (uint64_t)message->welcome.timeout_ms * 1000;
    link->welcomed = true;
    return true;
}

kl_link_event kl_link_receive(kl_link *link, const kl_frame *frame, kl_message *message) {
    link->heard_us = link->io->now_us;
    if (link->ended) return KL_LINK_NOTHING;
    bool valid = kl_message_read(frame->head, message);
    if (valid && message->type == KL_END) {
        kl_error cause;
        if (message->outcome.code)
            kl_error_set(&cause, (kl_code)message->outcome.code, 0, "%s", message->outcome.text);
        kl_link_end(link, message->outcome.code ? &cause : NULL);
        return KL_LINK_LOST;
    }
    if (valid && link->welcomed) return message->type == KL_HEARTBEAT ? KL_LINK_NOTHING : KL_LINK_ORDER;
    if (valid && message->type == KL_WELCOME && take_welcome(link, message)) return KL_LINK_NOTHING;
    kl_link_drop(link);
    return KL_LINK_LOST;
}

void kl_link_leave(kl_link *link, uint64_t patience_us) {
    if (link->hello.leaving) return;
    link->hello.leaving = true;
    link->parting_us = patience_us;
    if (link->conn) kl_send(link->io, link->conn, &(kl_message){.type = KL_LEAVE}, NULL);
}

kl_link_event kl_link_tick(kl_link *link) {
    if (link->io->shortage) end_for_shortage(link);
    if (link->welcomed) {
        link->welcomed_us = link->io->now_us;
    } else if (link->hello.leaving && link->io->now_us - link->welcomed_us >= link->parting_us) {
        kl_error cause;
        kl_error_set(&cause, KL_EDRAINED, 0, "told to leave, with no master to hand over to");
        kl_link_end(link, &cause);
    }
    dial(link);
    if (!link->conn || link->io->now_us - KL_MAX(link->heard_us, link->conn->moved_us) < link->timeout_us)
        return KL_LINK_NOTHING;
    kl_link_drop(link);
    return KL_LINK_LOST;
}

void kl_link_send(kl_link *link, const kl_message *message) {
    if (link->welcomed) kl_send(link->io, link->conn, message, NULL);
}

void kl_link_end(kl_link *link, const kl_error *cause) {
    if (link->ended) return;
    link->ended = true;
    link->outcome = cause ? *cause : (kl_error){0};
}

void kl_link_abort(kl_link *link, const kl_error *cause) {
    if (!link->ended) kl_link_send(link, &(kl_message){KL_ABORT, .outcome = {cause->code, cause->text}});
    kl_link_end(link, cause);
}

kl_conn *kl_link_attach(const kl_link *link, const kl_holder *server) {
    kl_conn *conn = link->io->connect(link->io, server->address);
    if (conn)
        kl_send(link->io, conn, &(kl_message){KL_ATTACH, .attach = {link->hello.job_id, server->id}}, NULL);
    return conn;
}
