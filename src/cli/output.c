#include "cli/output.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/thread.h"
#include "base/util.h"

/* The thread may hold as much again, which it is writing. */
enum { MOST_QUEUED_BYTES = 8 << 20 };

typedef struct {
    int fd;
    kl_thread thread;

    pthread_mutex_t mutex; /* over the rest */
    pthread_cond_t changed;
    kl_buf waiting;
    size_t dropped_lines;
    bool closing;
} queue;

static queue queues[] = {
    {.fd = STDOUT_FILENO, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
    {.fd = STDERR_FILENO, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
};
/* NULL for a stream that is written directly. Streams that lead to one place share a queue, to keep their
 * order.
 */
static queue *stdout_queue, *stderr_queue;
static const kl_log *warnings;
static atomic_bool stdout_is_incomplete;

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

static void *write_queue(void *context) {
    queue *q = context;
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&q->mutex);
        while (!q->waiting.size && !q->closing) pthread_cond_wait(&q->changed, &q->mutex);
        kl_buf batch = q->waiting;
        q->waiting = (kl_buf){0};
        closing = q->closing;
        pthread_mutex_unlock(&q->mutex);
        bool written = write_all(q->fd, batch.data, batch.size) && !batch.failed;
        if (!written && q->fd == STDOUT_FILENO) stdout_is_incomplete = true;
        kl_buf_free(&batch);
    }
    return NULL;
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
    bool full = q->waiting.size >= MOST_QUEUED_BYTES;
    if (full) drop_oldest(q);
    size_t dropped_lines = q->dropped_lines;
    pthread_mutex_unlock(&q->mutex);
    if (full)
        kl_logf(
            warnings,
            "warning: the output is not being read, so %zu lines have been left out; a job's folder keeps "
            "its workers' output in logs/",
            dropped_lines);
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
        if (stream == stdout) stdout_is_incomplete = true;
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
    return !fflush(stdout) && !ferror(stdout) && !stdout_is_incomplete;
}
