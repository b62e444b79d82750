#include "net/shm_transport.h"

#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/shm.h"
#include "net/close_on_fork.h"
#include "net/unix_socket.h"

enum {
    MOST_LOANS = 32,
    LEAST_BYTES = 1 << 10, /* A smaller body is no slower through the socket. */
    /* A body that needs a larger copy goes through the socket, which needs none. */
    MOST_COPIED_BYTES = 1 << 28,
    MOST_PIECES = 1 << 20,
    ALIGNMENT = 8, /* A piece is as aligned as its offset in the body, up to this. */
};

/* It fits in one cache line, and so in one page. The borrower writes nothing but these fields. */
typedef struct {
    atomic_uchar accepted, out[MOST_LOANS];
} loan_table;

struct kl_lender_end {
    kl_blob *loan_table;
    int pipe;
    bool retired;
    uint32_t out; /* This has a bit for each entry of the table that is in use. */
    KL_LIST(kl_blob *) owners[MOST_LOANS];
};

typedef struct {
    const uint8_t *shm;
    size_t size_bytes;
    uint8_t *page; /* The page with the loan table is the only one that is mapped for writing. */
    loan_table *loan_table;
    int pipe;
} shm_view;

typedef struct {
    kl_blob *view;
    atomic_uchar *out;
} loan;

static loan_table *loan_table_of(const kl_lender_end *lender) {
    return (loan_table *)lender->loan_table->data;
}

static kl_lender_end *new_lender(kl_lenders *lenders, int passed[2], uint64_t *table_offset) {
    int shm = kl_shm_open(), ends[2];
    kl_lender_end *lender = shm < 0 ? NULL : calloc(1, sizeof *lender);
    if (!lender) return NULL;
    lender->loan_table = kl_shm_blob(sizeof(loan_table));
    if (!lender->loan_table || !kl_shm_locate(lender->loan_table->data, table_offset) ||
        !kl_list_reserve(lenders, lenders->count + 1) || pipe2(ends, O_CLOEXEC)) {
        kl_blob_release(lender->loan_table);
        free(lender);
        return NULL;
    }
    memset(lender->loan_table->data, 0, sizeof(loan_table));
    lender->pipe = ends[0];
    passed[0] = shm;
    passed[1] = ends[1];
    return lenders->at[lenders->count++] = lender;
}

bool kl_shm_transport_offer(kl_lenders *lenders, int socket, bool willing, kl_lender_end **out) {
    int passed[2] = {-1, -1};
    uint64_t table_offset = 0;
    *out = willing ? new_lender(lenders, passed, &table_offset) : NULL;
    bool sent = kl_unix_socket_send(socket, (kl_span){(uint8_t *)&table_offset, KL_OFFER_BYTES}, passed);
    if (*out) close(passed[1]);
    return sent;
}

static bool is_shareable(const kl_piece *piece, uint64_t at) {
    uint64_t offset;
    return piece->owner && kl_shm_locate(piece->data, &offset) && !((offset - at) % ALIGNMENT);
}

/* Returns the room needed for the pieces that must be copied. Given `copy` and `note`, it also copies them
 * and writes the note. */
static size_t lay_out(const kl_pieces *body, kl_blob *copy, kl_buf *note) {
    size_t used = 0;
    uint64_t at = 0, offset;
    for (const kl_piece *piece = body->at; piece < body->at + body->count; at += piece++->size) {
        void *data = piece->data;
        if (!is_shareable(piece, at)) {
            used += (at - used) % ALIGNMENT;
            if (copy) data = memcpy(copy->data + used, data, piece->size);
            used += piece->size;
        }
        if (!note) continue;
        kl_shm_locate(data, &offset);
        kl_write_u64(note, offset);
        kl_write_u64(note, piece->size);
    }
    return used;
}

bool kl_shm_transport_lend(kl_lender_end *lender, const kl_pieces *body, kl_buf *note) {
    if (!lender || lender->retired || lender->out == UINT32_MAX || !loan_table_of(lender)->accepted ||
        kl_pieces_size(body) < LEAST_BYTES || body->count > MOST_PIECES)
        return false;
    int index = __builtin_ctz(~lender->out);
    __typeof__(lender->owners[0]) *owners = &lender->owners[index];
    size_t copied_bytes = lay_out(body, NULL, NULL);
    if (copied_bytes > MOST_COPIED_BYTES || !kl_list_reserve(owners, body->count + 1)) return false;
    kl_blob *copy = kl_shm_blob(copied_bytes);
    bool shared = copy && kl_shm_locate(copy, &(uint64_t){0});
    if (shared) {
        kl_write_u64(note, (uint64_t)index);
        lay_out(body, copy, note);
    }
    if (!shared || note->failed) {
        kl_blob_release(copy);
        return false;
    }
    owners->at[owners->count++] = copy;
    for (size_t i = 0, at = 0; i < body->count; at += body->at[i++].size)
        if (is_shareable(&body->at[i], at)) owners->at[owners->count++] = kl_blob_keep(body->at[i].owner);
    lender->out |= 1U << index;
    loan_table_of(lender)->out[index] = true;
    return true;
}

void kl_shm_transport_retire(kl_lender_end *lender) {
    if (lender) lender->retired = true;
}

static void take_back(kl_lender_end *lender, bool all) {
    for (uint32_t rest = lender->out; rest; rest &= rest - 1) {
        int index = __builtin_ctz(rest);
        if (!all && loan_table_of(lender)->out[index]) continue;
        while (lender->owners[index].count)
            kl_blob_release(lender->owners[index].at[--lender->owners[index].count]);
        lender->out &= ~(1U << index);
    }
}

static void free_lender(kl_lender_end *lender) {
    for (size_t index = 0; index < MOST_LOANS; index++) free(lender->owners[index].at);
    close(lender->pipe);
    free(lender);
}

void kl_shm_transport_collect(kl_lenders *lenders, bool thorough) {
    for (size_t i = lenders->count; i--;) {
        kl_lender_end *lender = lenders->at[i];
        bool gone = thorough && lender->retired && poll(&(struct pollfd){.fd = lender->pipe}, 1, 0) > 0;
        take_back(lender, gone);
        if (!gone) continue;
        kl_blob_release(lender->loan_table);
        free_lender(lender);
        lenders->at[i] = lenders->at[--lenders->count];
    }
}

void kl_shm_transport_free(kl_lenders *lenders) {
    kl_shm_transport_collect(lenders, true);
    while (lenders->count) free_lender(lenders->at[--lenders->count]);
    free(lenders->at);
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static void close_view(kl_blob *blob) {
    const shm_view *view = (shm_view *)blob->data;
    if (view->shm) munmap((void *)view->shm, view->size_bytes);
    if (view->page != MAP_FAILED) munmap(view->page, page_bytes());
    kl_forking_release(view->pipe);
    close(view->pipe);
    free(blob);
}

static kl_blob *open_view(uint64_t table_offset, int shm, int pipe) {
    kl_blob *blob = kl_blob_new(sizeof(shm_view));
    if (!blob) {
        close(pipe);
        return NULL;
    }
    shm_view *view = (shm_view *)blob->data;
    *view = (shm_view){.page = MAP_FAILED, .pipe = pipe};
    blob->dispose = close_view;
    kl_forking_guard(pipe);
    view->shm = kl_shm_map(shm, PROT_READ, &view->size_bytes);
    size_t within = table_offset % page_bytes();
    if (view->shm && table_offset < view->size_bytes && within + sizeof(loan_table) <= page_bytes())
        view->page =
            mmap(NULL, page_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, shm, (off_t)(table_offset - within));
    if (view->page == MAP_FAILED) {
        kl_blob_release(blob);
        return NULL;
    }
    madvise(view->page, page_bytes(), MADV_DONTFORK);
    view->loan_table = (loan_table *)(view->page + within);
    view->loan_table->accepted = true;
    return blob;
}

kl_blob *kl_shm_transport_accept(const uint8_t offer[KL_OFFER_BYTES], int passed[2], bool willing) {
    uint64_t table_offset;
    memcpy(&table_offset, offer, sizeof table_offset);
    kl_blob *view = NULL;
    if (willing && passed[0] >= 0 && passed[1] >= 0)
        view = open_view(table_offset, passed[0], passed[1]);
    else if (passed[1] >= 0)
        close(passed[1]);
    if (passed[0] >= 0) close(passed[0]);
    passed[0] = passed[1] = -1;
    return view;
}

static void give_back(kl_blob *blob) {
    const loan *borrowed = (loan *)blob->data;
    *borrowed->out = false;
    kl_blob_release(borrowed->view);
    free(blob);
}

kl_blob *kl_shm_transport_borrow(kl_blob *view_blob, kl_span note, kl_pieces *body) {
    kl_reader in = kl_reader_of(note);
    uint64_t index = kl_read_u64(&in);
    kl_blob *blob = view_blob && !in.failed && index < MOST_LOANS ? kl_blob_new(sizeof(loan)) : NULL;
    if (!blob) return NULL;
    const shm_view *view = (shm_view *)view_blob->data;
    *(loan *)blob->data = (loan){kl_blob_keep(view_blob), &view->loan_table->out[index]};
    blob->dispose = give_back;
    /* This atomic load also makes the lender's writes to the pieces visible. */
    bool valid = view->loan_table->out[index];
    body->count = 0;
    for (uint64_t at = 0, size; valid && in.left; at += size) {
        uint64_t offset = kl_read_u64(&in);
        size = kl_read_u64(&in);
        valid = !in.failed && offset <= view->size_bytes && size <= view->size_bytes - offset &&
                !((offset - at) % ALIGNMENT) && kl_pieces_add(body, (void *)(view->shm + offset), size, blob);
    }
    if (valid && body->count) return blob;
    kl_blob_release(blob);
    return NULL;
}
