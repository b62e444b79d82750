/* fuzz.c: libFuzzer's entry point. FUZZ_TARGET names the target to run (see ./run). */
#include "fuzz.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "job/job_dir.h"

kl_path fuzz_write_file(int slot, kl_text bytes) {
    static int fds[2];
    if (!fds[slot]) fds[slot] = memfd_create("input", 0);
    if (ftruncate(fds[slot], 0) || pwrite(fds[slot], bytes.at, bytes.size, 0) != (ssize_t)bytes.size) abort();
    return kl_path_of("/proc/self/fd/%d", fds[slot]);
}

kl_storage fuzz_storage(void) {
    const char *folder = getenv("FUZZ_JOB");
    kl_storage storage;
    if (!folder || kl_storage_open(&storage, folder, &(kl_error){0})) abort();
    return storage;
}

const kl_catalog *fuzz_catalog(void) {
    static kl_catalog catalog;
    if (catalog.spec) return &catalog;
    kl_spec *spec = NULL;
    kl_error err;
    kl_storage storage = fuzz_storage();
    if (kl_job_dir_id(&storage, &catalog.job_id, &err) || kl_job_dir_read_spec(&storage, &spec, &err) ||
        !spec)
        abort();
    catalog.spec = spec;
    return &catalog;
}

const fuzz_target *fuzz_target_at(size_t index) {
    const fuzz_target *tables[] = {fuzz_data_targets, fuzz_wire_targets, fuzz_stored_targets,
                                   fuzz_inference_targets};
    for (size_t i = 0; i < KL_COUNT(tables); i++)
        for (const fuzz_target *target = tables[i]; target->name; target++)
            if (!index--) return target;
    return NULL;
}

static const fuzz_target *find_target(const char *name) {
    for (size_t i = 0; name && fuzz_target_at(i); i++)
        if (!strcmp(name, fuzz_target_at(i)->name)) return fuzz_target_at(i);
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static const fuzz_target *target;
    if (!target) target = find_target(getenv("FUZZ_TARGET"));
    assert(target);
    if (size) target->run((kl_text){(const char *)bytes + 1, size - 1}, bytes[0]);
    return 0;
}
