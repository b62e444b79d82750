#include "cli/output_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/system_info.h"
#include "base/thread.h"
#include "base/util.h"

/* The thread may hold as much again, which it is writing. */
enum { MOST_QUEUED_BYTES = 8 << 20, SPILL_READ_BYTES = 1 << 16 };

typedef struct {
    int fd;
    kl_thread thread;

    pthread_mutex_t mutex; /* It guards the fields below. */
    pthread_cond_t changed;
    /* An unnamed file, whose bytes from `spill_start` to `spill_end` go out before `waiting`. It is open only
     * while it has some. */
    int spill_fd;
    off_t spill_start, spill_end;
    kl_buf waiting;
    size_t dropped_lines;
    bool closing;
} queue;

static queue queues[] = {
    {.fd = STDOUT_FILENO, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
    {.fd = STDERR_FILENO, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
};
/* Each is NULL if its stream is written directly. Streams that lead to one place share a queue, to keep their
 * order. */
static queue *stdout_queue, *stderr_queue;
static const kl_log *warnings;
static atomic_bool output_is_incomplete;

static bool write_all(int fd, const uint8_t *bytes, size_t size) {
    while (size) {
        ssize_t written = write(fd, bytes, size);
        if (written >= 0) {
            bytes += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) { /* Another process has made the descriptor non-blocking. */
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

static kl_buf take_spilled(queue *q) {
    uint8_t bytes[SPILL_READ_BYTES];
    size_t wanted = (size_t)KL_MIN(q->spill_end - q->spill_start, (off_t)sizeof bytes);
    ssize_t size = pread(q->spill_fd, bytes, wanted, q->spill_start);
    kl_buf batch = {0};
    if (size > 0) {
        kl_write_bytes(&batch, bytes, (size_t)size);
        q->spill_start += size;
    } else {
        output_is_incomplete = true;
    }
    if (size <= 0 || q->spill_start == q->spill_end) {
        close(q->spill_fd);
        q->spill_start = q->spill_end = 0;
    }
    return batch;
}

static void *write_queue(void *context) {
    queue *q = context;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&q->mutex);
        while (!q->waiting.size && !q->spill_end && !q->closing) pthread_cond_wait(&q->changed, &q->mutex);
        kl_buf batch = {0};
        if (q->spill_end) {
            batch = take_spilled(q);
        } else {
            KL_SWAP(batch, q->waiting);
            closing = q->closing;
        }
        pthread_mutex_unlock(&q->mutex);
        bool written = write_all(q->fd, batch.data, batch.size) && !batch.failed;
        if (!written && q->fd == STDOUT_FILENO) output_is_incomplete = true;
        kl_buf_free(&batch);
    }
    return NULL;
}

static kl_code spill(queue *q, kl_error *err) {
    const char *folder = kl_environment("TMPDIR") ? kl_environment("TMPDIR") : "/tmp";
    if (!q->spill_end) {
        kl_path path = kl_path_of("%s/kilter-output-XXXXXX", folder);
        q->spill_fd = mkostemp(path.text, O_CLOEXEC);
        if (q->spill_fd < 0) return kl_fail(err, KL_EIO, errno, "make a file in %s", folder);
        unlink(path.text);
    }
    if (lseek(q->spill_fd, q->spill_end, SEEK_SET) < 0 ||
        !write_all(q->spill_fd, q->waiting.data, q->waiting.size)) {
        kl_error_set(err, KL_EIO, errno, "write a file in %s", folder);
        if (!q->spill_end) close(q->spill_fd);
        return KL_EIO;
    }
    q->spill_end += (off_t)q->waiting.size;
    q->waiting.size = 0;
    return KL_OK;
}

/* Drops whole lines, until at most half of the bytes are left. */
static void drop_oldest(queue *q) {
    uint8_t *kept = q->waiting.data, *end = kept + q->waiting.size;
    for (; end - kept > MOST_QUEUED_BYTES / 2; q->dropped_lines++) {
        uint8_t *newline = memchr(kept, '\n', (size_t)(end - kept));
        kept = newline ? newline + 1 : end;
    }
    q->waiting.size = (size_t)(end - kept);
    memmove(q->waiting.data, kept, q->waiting.size);
}

/* The warning may go to the same queue, so it is written without the lock. It gives the total, since an
 * earlier one may have been dropped too. */
static void make_room(queue *q) {
    pthread_mutex_lock(&q->mutex);
    kl_error err;
    bool must_drop = q->waiting.size >= MOST_QUEUED_BYTES && spill(q, &err);
    if (must_drop) drop_oldest(q);
    size_t dropped_lines = q->dropped_lines;
    pthread_mutex_unlock(&q->mutex);
    if (!must_drop) return;
    output_is_incomplete = true;
    kl_logf(warnings,
            "the output is not being read and cannot be kept (%s), so %zu lines have been left out: set "
            "TMPDIR to a "
            "folder with room. A job's folder keeps its workers' output in logs/",
            err.text, dropped_lines);
}

static void enqueue(queue *q, const kl_buf *text) {
    make_room(q);
    pthread_mutex_lock(&q->mutex);
    kl_write_bytes(&q->waiting, text->data, text->size);
    pthread_cond_signal(&q->changed);
    pthread_mutex_unlock(&q->mutex);
}

void kl_output_write(FILE *stream, kl_buf *text) {
    queue *q = stream == stdout ? stdout_queue : stderr_queue;
    if (text->failed) {
        if (stream == stdout) output_is_incomplete = true;
    } else if (q) {
        enqueue(q, text);
    } else if (text->size) {
        fwrite(text->data, 1, text->size, stream);
        fflush(stream);
    }
    kl_buf_free(text);
}

/* A file has no reader to wait for. It is written directly, so that nothing is ever dropped from it. */
static bool can_block(int fd, struct stat *info) { return !fstat(fd, info) && !S_ISREG(info->st_mode); }

static kl_code start_queue(queue *q, queue **out, kl_error *err) {
    if (kl_thread_start(&q->thread, write_queue, q, err)) return err->code;
    *out = q;
    return KL_OK;
}

kl_code kl_output_start_queues(const kl_log *log, kl_error *err) {
    struct stat output = {0}, errors = {0};
    warnings = log;
    if (can_block(STDOUT_FILENO, &output) && start_queue(&queues[0], &stdout_queue, err)) return err->code;
    if (!can_block(STDERR_FILENO, &errors)) return KL_OK;
    if (output.st_dev != errors.st_dev || output.st_ino != errors.st_ino)
        return start_queue(&queues[1], &stderr_queue, err);
    stderr_queue = stdout_queue;
    return KL_OK;
}

bool kl_output_finish(void) {
    /* The command's work is over, so whoever tires of waiting for the reader may end it. */
    if (stdout_queue || stderr_queue) {
        signal(SIGINT, SIG_DFL);
        signal(SIGTERM, SIG_DFL);
    }
    for (queue *q = queues; q < queues + KL_COUNT(queues); q++) {
        pthread_mutex_lock(&q->mutex);
        q->closing = true;
        pthread_cond_signal(&q->changed);
        pthread_mutex_unlock(&q->mutex);
        kl_thread_join(&q->thread);
    }
    stdout_queue = stderr_queue = NULL;
    return !fflush(stdout) && !ferror(stdout) && !output_is_incomplete;
}
