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

static void enter(kl_agent_connection *conn, kl_agent_connection_state state) {
    conn->state = state;
    conn->since_ms = kl_now_ms();
}

void kl_agent_connection_break(kl_agent_connection *conn, const char *fmt, ...) {
    if (conn->state == KL_AGENT_CONNECTION_BROKEN) return;
    va_list args;
    va_start(args, fmt);
    vsnprintf(conn->trouble, sizeof conn->trouble, fmt, args);
    va_end(args);
    enter(conn, KL_AGENT_CONNECTION_BROKEN);
}

static void take_hello(kl_agent_connection *conn, kl_span hello) {
    char version[32] = "", address[64] = "";
    conn->name = (kl_host_name){""};
    kl_path text = kl_path_of("%.*s", (int)hello.size, (const char *)hello.data);
    (void)sscanf(text.text, "%31s %63s %63[^\n]", version, address, conn->name.text);
    kl_error ignored;
    if (conn->is_here)
        conn->address = (kl_address){0};
    else if (kl_address_parse(address, &conn->address, &ignored) || !kl_address_is_numeric(&conn->address))
        conn->address = conn->host->address;
    conn->address.port = 0;
    enter(conn, KL_AGENT_CONNECTION_GREETED);
    if (strcmp(version, kl_version()) != 0)
        kl_agent_connection_break(conn, "it has Kilter %s, and this is %s: install the same on every host",
                                  version, kl_version());
}

static void take_ready(kl_agent_connection *conn) {
    enter(conn, KL_AGENT_CONNECTION_UP);
    if (unlink(kl_path_of(KL_MARK_PATH, conn->config->folder, (unsigned long long)conn->mark).text))
        kl_agent_connection_break(conn,
                                  "its %s is not the one here: --out must be a folder that all hosts share",
                                  conn->config->folder);
}

/* Takes a line that ssh or the host's shell wrote to standard error. Until the agent runs only the last line
 * is kept, since login banners come there too. */
static void take_complaint(kl_agent_connection *conn, kl_span line) {
    while (line.size && line.data[line.size - 1] == '\r') line.size--;
    if (!line.size) return;
    snprintf(conn->last_said, sizeof conn->last_said, "%.*s", (int)line.size, (const char *)line.data);
    if (conn->state == KL_AGENT_CONNECTION_UP)
        kl_logf(&conn->config->log, "host %s: %s", conn->host->address.host, conn->last_said);
}

static void take_line(void *context, const char *label, int stream, kl_span line) {
    (void)label;
    kl_agent_connection *conn = context;
    kl_agent_message message;
    if (stream == 2) take_complaint(conn, line);
    if (stream == 2 || !kl_agent_message_parse(line, &message)) return;
    conn->heard_ms = kl_now_ms();
    if (message.launch)
        conn->config->on_message(conn->config->context, conn, &message);
    else if (message.kind == KL_AGENT_MESSAGE_HELLO && conn->state == KL_AGENT_CONNECTION_DIALLING)
        take_hello(conn, message.text);
    else if (message.kind == KL_AGENT_MESSAGE_READY && conn->state == KL_AGENT_CONNECTION_SETTING_UP)
        take_ready(conn);
    else if (message.kind == KL_AGENT_MESSAGE_REFUSAL)
        kl_agent_connection_break(conn, "%.*s", (int)message.text.size, (const char *)message.text.data);
}

kl_code kl_agent_connection_init(kl_agent_connection *conn, const kl_agent_connection_config *config,
                                 const kl_host *host, const char *program, kl_error *err) {
    *conn = (kl_agent_connection){.config = config, .host = host, .is_here = kl_ssh_is_needless(host)};
    if (kl_child_init(&conn->ssh, "", NULL, take_line, conn, err)) return err->code;
    conn->ssh.has_input = true;
    return kl_ssh_command(host, conn->is_here, program, &conn->command) ? KL_OK : kl_fail_memory(err);
}

void kl_agent_connection_free(kl_agent_connection *conn) {
    kl_child_free(&conn->ssh);
    kl_strings_free(&conn->command);
    kl_buf_free(&conn->outbox);
}

void kl_agent_connection_dial(kl_agent_connection *conn) {
    kl_error err;
    *conn->last_said = '\0';
    enter(conn, KL_AGENT_CONNECTION_DIALLING);
    if (kl_child_start(&conn->ssh, conn->command.at, &(kl_strings){0}, conn->config->watchdog, &err))
        kl_agent_connection_break(conn, "%s", err.text);
}

void kl_agent_connection_tell(kl_agent_connection *conn, kl_agent_message message) {
    kl_agent_message_put(&conn->outbox, &message, KL_AGENT_MESSAGE_DOWN);
    /* The next kl_agent_connection_tend notices a failure. */
    (void)kl_agent_messages_flush(&conn->outbox, conn->ssh.input_fd);
}

void kl_agent_connection_join(kl_agent_connection *conn) {
    conn->mark = kl_random_id();
    enter(conn, KL_AGENT_CONNECTION_SETTING_UP);
    kl_agent_connection_tell(conn, (kl_agent_message){KL_AGENT_MESSAGE_JOIN, conn->mark,
                                                      .text = kl_span_of_text(conn->config->folder)});
}

/* The clock is read before the pipe, so that a pause of this process does not count as the host's silence. */
void kl_agent_connection_tend(kl_agent_connection *conn) {
    if (conn->state == KL_AGENT_CONNECTION_DOWN || conn->state == KL_AGENT_CONNECTION_BROKEN) return;
    uint64_t now_ms = kl_now_ms();
    if (now_ms >= conn->beat_ms) {
        conn->beat_ms = now_ms + KL_AGENT_MESSAGE_BEAT_MS;
        if (conn->state != KL_AGENT_CONNECTION_DIALLING && !conn->outbox.size)
            kl_agent_connection_tell(conn, (kl_agent_message){.kind = KL_AGENT_MESSAGE_BEAT});
    }
    if (!kl_agent_messages_flush(&conn->outbox, conn->ssh.input_fd) && conn->outbox.failed)
        kl_agent_connection_break(conn, "out of memory");
    bool is_up = conn->state == KL_AGENT_CONNECTION_UP;
    uint64_t patience_ms = is_up ? conn->config->timeout_ms : ANSWER_MS;
    if (now_ms <= KL_MAX(conn->heard_ms, conn->since_ms) + patience_ms) return;
    kl_child_read(&conn->ssh);
    if (now_ms > KL_MAX(conn->heard_ms, conn->since_ms) + patience_ms)
        kl_agent_connection_break(conn, "it has been silent for %g s%s%s", (double)patience_ms / 1000,
                                  *conn->last_said && !is_up ? " after: " : "", is_up ? "" : conn->last_said);
}

void kl_agent_connection_ended(kl_agent_connection *conn) {
    kl_child_ended(&conn->ssh, conn->config->watchdog);
    kl_child_release_held(&conn->ssh);
    bool is_login = conn->state == KL_AGENT_CONNECTION_DIALLING &&
                    (strstr(conn->last_said, "Permission denied (") || strstr(conn->last_said, "Host key"));
    if (conn->state != KL_AGENT_CONNECTION_DIALLING)
        kl_agent_connection_break(conn, "the connection has ended");
    else
        kl_agent_connection_break(
            conn, "%s%s", *conn->last_said ? conn->last_said : "its shell has ended without starting Kilter",
            is_login ? " (ssh must get in without asking anything: try it by hand)" : "");
}

void kl_agent_connection_drop(kl_agent_connection *conn) {
    if (conn->ssh.running) kl_child_ended(&conn->ssh, conn->config->watchdog);
    kl_child_release_held(&conn->ssh);
    kl_buf_free(&conn->outbox);
    enter(conn, KL_AGENT_CONNECTION_DOWN);
}

void kl_agent_connection_hang_up(kl_agent_connection *conn) {
    if (conn->state == KL_AGENT_CONNECTION_DOWN || conn->state == KL_AGENT_CONNECTION_DIALLING ||
        conn->state == KL_AGENT_CONNECTION_BROKEN)
        kl_agent_connection_drop(conn);
    else
        kl_close_fd(&conn->ssh.input_fd);
}
