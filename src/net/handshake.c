#include "net/handshake.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <string.h>
#include <unistd.h>

#include "net/framing.h"

/* These are the offsets of a greeting's fields. */
enum { TLS_AT = 4, LOOPBACK_AT = 5, JOB_AT = 8, NONCE_AT = 16 };

static const uint8_t magic[TLS_AT] = {'K', 'L', 'A', KL_PROTOCOL_VERSION};

int kl_handshake_begin(kl_handshake *shake, const kl_access *access, bool calling, bool on_loopback,
                       kl_buf *out) {
    *shake = (kl_handshake){.access = *access, .calling = calling};
    uint8_t *own = shake->greetings[calling];
    memcpy(own, magic, sizeof magic);
    own[TLS_AT] = (uint8_t)access->tls;
    own[LOOPBACK_AT] = on_loopback;
    memcpy(own + JOB_AT, &access->job_id, sizeof access->job_id);
    if (getentropy(own + NONCE_AT, KL_GREETING_BYTES - NONCE_AT)) return EIO;
    if (calling) kl_write_bytes(out, own, KL_GREETING_BYTES);
    return EAGAIN;
}

static bool derive(const kl_handshake *shake, const char *purpose, uint8_t out[KL_KEY_BYTES]) {
    return kl_key_derive((kl_span){shake->access.key, KL_KEY_BYTES}, purpose,
                         (kl_span){(const uint8_t *)shake->greetings, sizeof shake->greetings}, out);
}

static bool make_proof(const kl_handshake *shake, bool of_caller, uint8_t out[KL_KEY_BYTES]) {
    return derive(shake, of_caller ? "kilter caller" : "kilter listener", out);
}

static bool write_proof(const kl_handshake *shake, kl_buf *out) {
    uint8_t *proof = kl_buf_extend(out, KL_KEY_BYTES);
    return proof && make_proof(shake, shake->calling, proof);
}

static int take_greeting(kl_handshake *shake, kl_buf *out) {
    static const uint8_t any_job[NONCE_AT - JOB_AT];
    const uint8_t *listener = shake->greetings[0], *caller = shake->greetings[1];
    if (shake->greetings[!shake->calling][TLS_AT] > KL_TLS_OFF) return EPROTO;
    if (!shake->calling) kl_write_bytes(out, listener, KL_GREETING_BYTES);
    if (memcmp(caller + JOB_AT, any_job, sizeof any_job) != 0 &&
        memcmp(caller + JOB_AT, listener + JOB_AT, sizeof any_job) != 0)
        return ESTALE;
    return !shake->calling || write_proof(shake, out) ? EAGAIN : ENOMEM;
}

static bool either_has(const kl_handshake *shake, size_t at, uint8_t value) {
    return shake->greetings[0][at] == value || shake->greetings[1][at] == value;
}

/* A caller with the wrong secret gets zeros in place of our proof. So it learns why it was refused, but has
 * nothing against which to test guesses. */
static int take_proof(kl_handshake *shake, kl_buf *out) {
    uint8_t expected[KL_KEY_BYTES];
    if (!make_proof(shake, !shake->calling, expected)) return ENOMEM;
    if (CRYPTO_memcmp(expected, shake->proof, KL_KEY_BYTES)) {
        if (!shake->calling) kl_write_bytes(out, (uint8_t[KL_KEY_BYTES]){0}, KL_KEY_BYTES);
        return EKEYREJECTED;
    }
    if (!shake->calling && !write_proof(shake, out)) return ENOMEM;
    bool demanded = either_has(shake, TLS_AT, KL_TLS_ON), forbidden = either_has(shake, TLS_AT, KL_TLS_OFF);
    if (demanded && forbidden) return EPROTONOSUPPORT;
    shake->encrypted = demanded || (!forbidden && either_has(shake, LOOPBACK_AT, false));
    return !shake->encrypted || derive(shake, "kilter tls", shake->tls_key) ? 0 : ENOMEM;
}

int kl_handshake_take(kl_handshake *shake, kl_span *input, kl_buf *out) {
    int outcome = EAGAIN;
    while (outcome == EAGAIN && input->size) {
        size_t at = shake->taken_bytes++;
        uint8_t byte = *input->data++;
        input->size--;
        if (at < sizeof magic && byte != magic[at]) return EPROTO;
        if (at < KL_GREETING_BYTES)
            shake->greetings[!shake->calling][at] = byte;
        else
            shake->proof[at - KL_GREETING_BYTES] = byte;
        if (at + 1 == KL_GREETING_BYTES) outcome = take_greeting(shake, out);
        if (at + 1 == KL_GREETING_BYTES + KL_KEY_BYTES) outcome = take_proof(shake, out);
    }
    return outcome;
}
