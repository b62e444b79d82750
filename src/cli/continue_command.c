#include "cli/continue_command.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job/job_dir.h"

static void add_word(kl_buf *text, const char *word) {
    bool is_plain = *word;
    for (const char *at = word; *at; at++)
        is_plain &= isalnum((unsigned char)*at) || strchr("%+,-./:=@_", *at);
    kl_buf_printf(text, is_plain ? " " : " '");
    for (; *word; word++) kl_buf_printf(text, *word == '\'' ? "'\\%c'" : "%c", *word);
    if (!is_plain) kl_buf_printf(text, "'");
}

static bool exists(const char *folder) {
    kl_storage bucket;
    kl_error ignored;
    if (!kl_is_bucket_url(folder)) return !access(folder, F_OK);
    return !kl_storage_open(&bucket, folder, &ignored) && !kl_job_dir_id(&bucket, &(uint64_t){0}, &ignored);
}

static kl_path unused_folder(const char *out) {
    int length = (int)strlen(out);
    while (length > 1 && out[length - 1] == '/') length--;
    for (int number = 2;; number++) {
        kl_path folder = kl_path_of("%.*s-%d", length, out, number);
        if (!exists(folder.text)) return folder;
    }
}

/* Gives how many words the flag takes up if `word` is that flag, and otherwise 0. */
static int words_of(const char *word, const char *flag) {
    size_t length = strlen(flag);
    if (strncmp(word, flag, length) != 0) return 0;
    return word[length] == '=' ? 1 : word[length] ? 0 : 2;
}

void kl_continue_command(const kl_continuation *typed, kl_buf *text) {
    int at = 0;
    kl_buf_printf(text, "kilter %s", typed->subcommand);
    while (at < typed->argc && strcmp(typed->argv[at], "--") != 0) {
        const char *word = typed->argv[at];
        int replaced = words_of(word, "--out") + words_of(word, "--from") +
                       (typed->epochs ? words_of(word, "--epochs") : 0) +
                       (typed->max_steps ? words_of(word, "--max-steps") : 0);
        if (!replaced) add_word(text, word);
        at += replaced ? replaced : 1;
    }
    if (typed->epochs) kl_buf_printf(text, " --epochs %" PRIu64, typed->epochs);
    if (typed->max_steps) kl_buf_printf(text, " --max-steps %" PRIu64, typed->max_steps);
    add_word(text, "--from");
    add_word(text, typed->out);
    add_word(text, "--out");
    add_word(text, unused_folder(typed->out).text);
    for (; at < typed->argc; at++) add_word(text, typed->argv[at]);
}
