#include "compat/pod_scripts/train_list.h"

#include <string.h>

#include "base/fs.h"

enum { MOST_BYTES = 1 << 30 };

kl_code kl_train_list_read(const char *path, uint32_t trainers, kl_strings *lines, kl_error *err) {
    kl_buf text = {0};
    kl_code rc = kl_fs_read(path, MOST_BYTES, &text, err);
    if (!rc && text.size && memchr(text.data, '\0', text.size))
        rc = kl_fail(err, KL_EINVAL, 0, "%s is not UTF-8 text: save it as that", path);
    kl_write_u8(&text, '\0');
    if (!rc && text.failed) rc = kl_fail_memory(err);
    char *rest = rc ? NULL : (char *)text.data;
    if (rest && !strncmp(rest, "\xef\xbb\xbf", 3)) rest += 3;
    for (char *line; !rc && (line = strsep(&rest, "\r\n"));)
        if (line[strspn(line, " \t")] && !kl_strings_add(lines, line)) rc = kl_fail_memory(err);
    kl_buf_free(&text);
    if (rc && rc != KL_ENOMEM) return kl_fail(err, KL_EINVAL, 0, "TRAIN_LIST: %s", err->text);
    if (rc || lines->count >= trainers) return rc;
    return kl_fail(err, KL_EINVAL, 0, "file count less than trainers: %s names %zu files for %u trainers",
                   path, lines->count, trainers);
}

kl_code kl_train_list_write(const kl_strings *lines, uint32_t rank, uint32_t trainers, const char *path,
                            kl_error *err) {
    kl_buf text = {0};
    for (size_t i = lines->count * rank / trainers; i < lines->count * (rank + 1) / trainers; i++)
        kl_buf_printf(&text, "%s\n", lines->at[i]);
    kl_code rc = text.failed ? kl_fail_memory(err) : kl_fs_write(path, text.data, text.size, false, err);
    kl_buf_free(&text);
    return rc;
}
