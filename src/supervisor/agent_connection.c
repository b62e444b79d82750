#include "supervisor/agent_connection.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/hash.h"
#include "supervisor/ssh.h"

enum { ANSWER_MS = 30000 }; /* A host has this long to log in, and as long again to check the setup. */

static void enter(kl_agent_connection *r, kl_agent_connection_state state) {
    r->state = state;
    r->since_ms = kl_now_ms();
}

void kl_agent_connection_break(kl_agent_connection *r, const char *fmt, ...) {
    if (r->state == KL_AGENT_CONNECTION_BROKEN) return;
    va_list args;
    va_start(args, fmt);
    vsnprintf(r->trouble, sizeof r->trouble, fmt, args);
    va_end(args);
    enter(r, KL_AGENT_CONNECTION_BROKEN);
}

static void take_hello(kl_agent_connection *r, kl_span hello) {
    char version[32] = "", address[64] = "";
    r->name = (kl_host_name){""};
    kl_path text = kl_path_of("%.*s", (int)hello.size, (const char *)hello.data);
    (void)sscanf(text.text, "%31s %63s %63[^\n]", version, address, r->name.text);
    kl_error ignored;
    if (r->is_here)
        r->address = (kl_address){0};
    else if (kl_address_parse(address, &r->address, &ignored) || !kl_address_is_numeric(&r->address))
        r->address = r->host->address;
    r->address.port = 0;
    enter(r, KL_AGENT_CONNECTION_GREETED);
    if (strcmp(version, kl_version()) != 0)
        kl_agent_connection_break(r, "it has Kilter %s, and this is %s: install the same on every host",
                                  version, kl_version());
}

static void take_ready(kl_agent_connection *r) {
    enter(r, KL_AGENT_CONNECTION_UP);
    if (unlink(kl_path_of(KL_MARK_PATH, r->config->folder, (unsigned long long)r->mark).text))
        kl_agent_connection_break(
            r, "its %s is not the one here: --out must be a folder that all hosts share", r->config->folder);
}

/* Takes a line that ssh or the host's shell wrote to standard error. Until the agent runs only the last line is kept, since login banners come there too. */
static void take_complaint(kl_agent_connection *r, kl_span line) {
    while (line.size && line.data[line.size - 1] == '\r') line.size--;
    if (!line.size) return;
    snprintf(r->last_said, sizeof r->last_said, "%.*s", (int)line.size, (const char *)line.data);
    if (r->state == KL_AGENT_CONNECTION_UP)
        kl_logf(&r->config->log, "host %s: %s", r->host->address.host, r->last_said);
}

static void take_line(void *context, const char *label, int stream, kl_span line) {
    (void)label;
    kl_agent_connection *r = context;
    kl_agent_message message;
    if (stream == 2) take_complaint(r, line);
    if (stream == 2 || !kl_agent_message_parse(line, &message)) return;
    r->heard_ms = kl_now_ms();
    if (message.launch)
        r->config->on_message(r->config->context, r, &message);
    else if (message.kind == KL_AGENT_MESSAGE_HELLO && r->state == KL_AGENT_CONNECTION_DIALLING)
        take_hello(r, message.text);
    else if (message.kind == KL_AGENT_MESSAGE_READY && r->state == KL_AGENT_CONNECTION_BRIEFED)
        take_ready(r);
    else if (message.kind == KL_AGENT_MESSAGE_REFUSAL)
        kl_agent_connection_break(r, "%.*s", (int)message.text.size, (const char *)message.text.data);
}

kl_code kl_agent_connection_init(kl_agent_connection *r, const kl_agent_connection_config *config,
                                 const kl_host *host, const char *program, kl_error *err) {
    *r = (kl_agent_connection){.config = config, .host = host, .is_here = kl_ssh_is_needless(host)};
    if (kl_child_init(&r->ssh, "", NULL, take_line, r, err)) return err->code;
    r->ssh.has_input = true;
    return kl_ssh_command(host, r->is_here, program, &r->command) ? KL_OK : kl_fail_memory(err);
}

void kl_agent_connection_free(kl_agent_connection *r) {
    kl_child_free(&r->ssh);
    kl_strings_free(&r->command);
    kl_buf_free(&r->outbox);
}

void kl_agent_connection_dial(kl_agent_connection *r) {
    kl_error err;
    *r->last_said = '\0';
    enter(r, KL_AGENT_CONNECTION_DIALLING);
    if (kl_child_start(&r->ssh, r->command.at, &(kl_strings){0}, r->config->watchdog, &err))
        kl_agent_connection_break(r, "%s", err.text);
}

void kl_agent_connection_tell(kl_agent_connection *r, kl_agent_message message) {
    kl_agent_message_put(&r->outbox, &message, KL_AGENT_MESSAGE_DOWN);
    /* The next kl_agent_connection_tend notices a failure. */
    (void)kl_agent_messages_flush(&r->outbox, r->ssh.input_fd);
}

void kl_agent_connection_join(kl_agent_connection *r) {
    r->mark = kl_random_id();
    enter(r, KL_AGENT_CONNECTION_BRIEFED);
    kl_agent_connection_tell(r, (kl_agent_message){KL_AGENT_MESSAGE_JOIN, r->mark,
                                                   .text = kl_agent_message_text(r->config->folder)});
}

/* The time is taken before the last reading, so that a pause of our own is not blamed on the host. */
void kl_agent_connection_tend(kl_agent_connection *r) {
    if (r->state == KL_AGENT_CONNECTION_DOWN || r->state == KL_AGENT_CONNECTION_BROKEN) return;
    uint64_t now_ms = kl_now_ms();
    if (now_ms >= r->beat_ms) {
        r->beat_ms = now_ms + KL_AGENT_MESSAGE_BEAT_MS;
        if (r->state != KL_AGENT_CONNECTION_DIALLING && !r->outbox.size)
            kl_agent_connection_tell(r, (kl_agent_message){.kind = KL_AGENT_MESSAGE_BEAT});
    }
    if (!kl_agent_messages_flush(&r->outbox, r->ssh.input_fd) && r->outbox.failed)
        kl_agent_connection_break(r, "out of memory");
    bool is_up = r->state == KL_AGENT_CONNECTION_UP;
    uint64_t patience_ms = is_up ? r->config->timeout_ms : ANSWER_MS;
    if (now_ms <= KL_MAX(r->heard_ms, r->since_ms) + patience_ms) return;
    kl_child_read(&r->ssh);
    if (now_ms > KL_MAX(r->heard_ms, r->since_ms) + patience_ms)
        kl_agent_connection_break(r, "it has been silent for %g s%s%s", (double)patience_ms / 1000,
                                  *r->last_said && !is_up ? " after: " : "", is_up ? "" : r->last_said);
}

void kl_agent_connection_ended(kl_agent_connection *r) {
    kl_child_ended(&r->ssh, r->config->watchdog);
    kl_child_release_held(&r->ssh);
    bool is_login = r->state == KL_AGENT_CONNECTION_DIALLING &&
                    (strstr(r->last_said, "Permission denied (") || strstr(r->last_said, "Host key"));
    if (r->state != KL_AGENT_CONNECTION_DIALLING)
        kl_agent_connection_break(r, "the connection has ended");
    else
        kl_agent_connection_break(
            r, "%s%s", *r->last_said ? r->last_said : "its shell has ended without starting Kilter",
            is_login ? " (ssh must get in without asking anything: try it by hand)" : "");
}

void kl_agent_connection_drop(kl_agent_connection *r) {
    if (r->ssh.running) kl_child_ended(&r->ssh, r->config->watchdog);
    kl_child_release_held(&r->ssh);
    kl_buf_free(&r->outbox);
    enter(r, KL_AGENT_CONNECTION_DOWN);
}

void kl_agent_connection_hang_up(kl_agent_connection *r) {
    if (r->state == KL_AGENT_CONNECTION_DOWN || r->state == KL_AGENT_CONNECTION_DIALLING ||
        r->state == KL_AGENT_CONNECTION_BROKEN)
        kl_agent_connection_drop(r);
    else
        kl_close_fd(&r->ssh.input_fd);
}
