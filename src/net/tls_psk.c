#include "net/tls_psk.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum { RECORDS_PER_KEY = 1 << 16 };

struct kl_tls {
    SSL *ssl;
    uint8_t key[KL_KEY_BYTES];
    size_t record_count; /* At most this many have been written with the current key. */
    kl_span *input;      /* These two belong to the call in progress. */
    kl_buf *out;
};

static const uint8_t identity[] = {'k', 'i', 'l', 't', 'e', 'r'};
static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};

static SSL_CTX *context;
static BIO_METHOD *transport;

static int give_input(BIO *bio, char *bytes, size_t capacity, size_t *given) {
    kl_span *input = ((kl_tls *)BIO_get_data(bio))->input;
    BIO_clear_retry_flags(bio);
    *given = input ? KL_MIN(capacity, input->size) : 0;
    if (!*given) {
        BIO_set_retry_read(bio);
        return 0;
    }
    memcpy(bytes, input->data, *given);
    input->data += *given;
    input->size -= *given;
    return 1;
}

static int take_output(BIO *bio, const char *bytes, size_t n, size_t *taken) {
    kl_buf *out = ((kl_tls *)BIO_get_data(bio))->out;
    kl_write_bytes(out, bytes, n);
    *taken = n;
    return !out->failed;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* The listener accepts any identity, since the key belongs to this one connection. */
static int find_key(SSL *ssl, const unsigned char *name, size_t size, SSL_SESSION **session) {
    (void)name, (void)size;
    const kl_tls *tls = SSL_get_app_data(ssl);
    *session = SSL_SESSION_new();
    if (*session && SSL_SESSION_set1_master_key(*session, tls->key, sizeof tls->key) &&
        SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION))
        return 1;
    SSL_SESSION_free(*session);
    *session = NULL;
    return 0;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *size,
                     SSL_SESSION **session) {
    (void)digest;
    *name = identity;
    *size = sizeof identity;
    return find_key(ssl, NULL, 0, session);
}

static void start_openssl(void) {
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    transport = BIO_meth_new(BIO_TYPE_SOURCE_SINK | BIO_get_new_index(), "kilter");
    if (!made || !transport || !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256")) {
        SSL_CTX_free(made);
        return;
    }
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(made, offer_key);
    SSL_CTX_set_psk_find_session_callback(made, find_key);
    BIO_meth_set_read_ex(transport, give_input);
    BIO_meth_set_write_ex(transport, take_output);
    BIO_meth_set_ctrl(transport, control);
    context = made;
}

kl_tls *kl_tls_new(const uint8_t key[KL_KEY_BYTES], bool calling) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_openssl);
    kl_tls *tls = context ? calloc(1, sizeof *tls) : NULL;
    BIO *bio = tls && (tls->ssl = SSL_new(context)) ? BIO_new(transport) : NULL;
    if (!bio) {
        kl_tls_free(tls);
        return NULL;
    }
    memcpy(tls->key, key, sizeof tls->key);
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls->ssl, bio, bio);
    SSL_set_app_data(tls->ssl, tls);
    /* No authority is trusted, so a listener that shows a certificate in place of the key is refused. */
    if (calling) SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL);
    (calling ? SSL_set_connect_state : SSL_set_accept_state)(tls->ssl);
    return tls;
}

void kl_tls_free(kl_tls *tls) {
    if (tls) SSL_free(tls->ssl);
    free(tls);
}

bool kl_tls_is_ready(const kl_tls *tls) { return SSL_is_init_finished(tls->ssl); }

bool kl_tls_read(kl_tls *tls, kl_span *input, void *plain, size_t *size, kl_buf *out) {
    tls->input = input;
    tls->out = out;
    /* OpenSSL has one error queue for each thread, so the user's program may have left errors in it. */
    ERR_clear_error();
    if (SSL_read_ex(tls->ssl, plain, *size, size)) return true;
    *size = 0;
    bool waiting = SSL_get_error(tls->ssl, 0) == SSL_ERROR_WANT_READ;
    if (!waiting) ERR_clear_error();
    return waiting;
}

/* A key is changed well before the 2^24.5 records that RFC 8446 allows it. */
bool kl_tls_write(kl_tls *tls, kl_span plain, kl_buf *out) {
    size_t written;
    tls->input = NULL;
    tls->out = out;
    tls->record_count += plain.size / KL_TLS_RECORD_BYTES + 1;
    if (tls->record_count > RECORDS_PER_KEY && SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED))
        tls->record_count = 0;
    if (SSL_write_ex(tls->ssl, plain.data, plain.size, &written)) return true;
    ERR_clear_error();
    return false;
}
