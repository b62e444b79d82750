#include "base/shm.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/rlimits.h"
#include "base/util.h"

/* This is only address space. A server maps as much for each worker on its host, and has room for some 4,000.
 */
#define SHM_BYTES ((size_t)32 << 30)

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* glibc has named it since 2.35. */
#endif

typedef struct {
    size_t start, end;
    bool used; /* It has been used since the last trim, so it may have pages. */
} gap;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *_Atomic base;
static int descriptor = -1;
static KL_LIST(gap) gaps; /* The free ranges are sorted, and no two touch. */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void in_child(void) {
    if (base) close(descriptor);
    base = NULL;
    descriptor = -1;
    gaps.count = 0;
    unlock();
}

static void install(void) { pthread_atfork(lock, unlock, in_child); }

/* The file must be sealed against shrinking, or its owner could make a reader get SIGBUS. */
void *kl_shm_map(int fd, int protection, size_t *size_bytes) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (kl_rlimit_is_set(RLIMIT_AS) || seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file)) return NULL;
    *size_bytes = (size_t)file.st_size;
    void *memory = mmap(NULL, *size_bytes, protection, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, *size_bytes, MADV_DONTFORK);
    madvise(memory, *size_bytes, MADV_DONTDUMP);
    return memory;
}

static void make(void) {
    size_t size;
    int fd = kl_rlimit_is_set(RLIMIT_FSIZE) ? -1 : memfd_create("kilter", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return;
    gaps.count = 0;
    if (!ftruncate(fd, SHM_BYTES) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) &&
        kl_list_push(&gaps, (gap){.end = SHM_BYTES}))
        base = kl_shm_map(fd, PROT_READ | PROT_WRITE, &size);
    if (base)
        descriptor = fd;
    else
        close(fd);
}

int kl_shm_open(void) {
    pthread_once(&once, install);
    lock();
    if (!base) make();
    int fd = descriptor;
    unlock();
    return fd;
}

static size_t room_for(size_t size) { return sizeof(kl_blob) + size + (-size & (_Alignof(kl_blob) - 1)); }

/* If the list cannot grow, the range is leaked. */
static void add_gap(gap freed) {
    size_t at = 0;
    while (at < gaps.count && gaps.at[at].end < freed.start) at++;
    while (at < gaps.count && gaps.at[at].start <= freed.end) {
        freed.start = KL_MIN(freed.start, gaps.at[at].start);
        freed.end = KL_MAX(freed.end, gaps.at[at].end);
        kl_list_remove(&gaps, at);
    }
    if (!kl_list_reserve(&gaps, gaps.count + 1)) return;
    memmove(gaps.at + at + 1, gaps.at + at, (gaps.count++ - at) * sizeof *gaps.at);
    gaps.at[at] = freed;
}

static void dispose(kl_blob *blob) {
    size_t start = (size_t)((uint8_t *)blob - base);
    lock();
    add_gap((gap){start, start + room_for(blob->size), true});
    unlock();
}

kl_blob *kl_shm_blob(size_t size) {
    if (!base || size > SHM_BYTES) return kl_blob_new(size);
    kl_blob *blob = NULL;
    size_t room = room_for(size);
    lock();
    for (size_t i = 0; !blob && i < gaps.count; i++) {
        gap *first = &gaps.at[i];
        if (first->end - first->start < room) continue;
        blob = (kl_blob *)(base + first->start);
        first->start += room;
        if (first->start == first->end) kl_list_remove(&gaps, i);
    }
    unlock();
    if (!blob) return kl_blob_new(size);
    *blob = (kl_blob){.references = 1, .size = size, .dispose = dispose};
    return blob;
}

enum { PREFAULT_BYTES = 2 << 20 };

/* If the kernel is too old for this, the pages come when they are first written. */
static void prefault_part(void *context, uint32_t item, uint32_t thread_index) {
    (void)thread_index;
    kl_blob *blob = context;
    size_t lead = -(uintptr_t)blob->data % PREFAULT_BYTES;
    madvise(blob->data + lead + (size_t)item * PREFAULT_BYTES, PREFAULT_BYTES, MADV_POPULATE_WRITE);
}

void kl_shm_prefault(kl_blob *blob, kl_thread_pool *pool) {
    size_t parts = blob->size / PREFAULT_BYTES;
    if (parts > 1) kl_thread_pool_for(pool, (uint32_t)(parts - 1), blob->size, prefault_part, blob);
}

bool kl_shm_locate(const void *data, uint64_t *offset) {
    *offset = (uintptr_t)data - (uintptr_t)base;
    return base && *offset < SHM_BYTES;
}

void kl_shm_trim(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    lock();
    for (size_t i = 0; i < gaps.count; i++) {
        size_t start = (gaps.at[i].start + page - 1) / page * page, end = gaps.at[i].end / page * page;
        if (gaps.at[i].used && start < end) madvise(base + start, end - start, MADV_REMOVE);
        gaps.at[i].used = false;
    }
    unlock();
}
