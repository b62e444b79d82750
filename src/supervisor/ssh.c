#include "supervisor/ssh.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "net/address_probe.h"

/* The script is passed to sh as a quoted word, so the login shell may be of any kind. The prelude must see no
 * arguments, and must neither read our messages nor write among the agent's. */
static const char script[] =
    "k=$1 p=$2; set --; eval \"$p\" </dev/null >&2 || exit; test -x \"$k\" || k=$(command -v kilter) || "
    "{ echo \"kilter is not on its PATH, nor at the same path as here: install it there\" >&2; exit 127; }; "
    "exec \"$k\" agent";

static const char *const options[] = {
    "-T",
    "-x",
    "-oBatchMode=yes", /* With this, ssh fails where it would ask a question. */
    "-oConnectTimeout=10",
    /* An existing shared connection is used, but none is made that would die with the job. */
    "-oControlMaster=no",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
};

bool kl_ssh_is_needless(const kl_host *host) {
    const struct passwd *self = getpwuid(geteuid());
    bool is_us = !host->ssh.user || (self && !strcmp(self->pw_name, host->ssh.user));
    return is_us && !host->address.port && (!host->ssh.port || host->ssh.port == 22) &&
           kl_is_this_machine(&host->address);
}

/* Outside the quotes, a backslash escapes in sh, csh and fish alike. */
static void quote(kl_buf *out, const char *word) {
    kl_buf_printf(out, " '");
    for (; *word; word++) kl_buf_printf(out, strchr("'\\!", *word) ? "'\\%c'" : "%c", *word);
    kl_buf_printf(out, "'");
}

static bool add_option(kl_strings *argv, const char *flag, const char *value) {
    return !value || (kl_strings_add(argv, flag) && kl_strings_add(argv, value));
}

bool kl_ssh_command(const kl_host *host, bool needless, const char *program, kl_strings *argv) {
    const kl_ssh *ssh = &host->ssh;
    const char *words[] = {ssh->prelude ? "bash" : "sh",    "-c", script, "kilter", program,
                           ssh->prelude ? ssh->prelude : ""};
    bool fits = true;
    if (needless) {
        for (size_t i = 0; i < KL_COUNT(words); i++) fits &= kl_strings_add(argv, words[i]);
        return fits;
    }
    kl_buf command = {0};
    kl_buf_printf(&command, "exec");
    for (size_t i = 0; i < KL_COUNT(words); i++) quote(&command, words[i]);
    uint32_t port = host->address.port ? (uint32_t)host->address.port : ssh->port;
    fits = kl_strings_add(argv, "ssh");
    for (size_t i = 0; i < KL_COUNT(options); i++) fits &= kl_strings_add(argv, options[i]);
    fits = fits && add_option(argv, "-p", port ? kl_path_of("%u", port).text : NULL) &&
           add_option(argv, "-l", ssh->user) && add_option(argv, "-i", ssh->key_file) &&
           add_option(argv, "--", host->address.host) && !command.failed &&
           kl_strings_add(argv, (char *)command.data);
    kl_buf_free(&command);
    return fits;
}
