/* job_secret.h: what a process must have to talk to a job: its secret, and the choice of TLS. Any thread may
 * call. No error holds a secret. */
#ifndef KL_NET_JOB_SECRET_H
#define KL_NET_JOB_SECRET_H

#include "base/codec.h"

#define KL_SECRET_FILE "job.secret"

enum { KL_KEY_BYTES = 32, KL_SECRET_TEXT_BYTES = 2 * KL_KEY_BYTES + 1 };

/* AUTO encrypts every connection that leaves loopback, unless the peer has OFF. ON and OFF refuse each other.
 */
typedef enum { KL_TLS_AUTO, KL_TLS_ON, KL_TLS_OFF } kl_tls_mode;

/* A zeroed one has no secret, and talks only to others that have none. */
typedef struct {
    uint64_t job_id;           /* A caller may leave this 0, to accept whichever job is at the address. */
    uint8_t key[KL_KEY_BYTES]; /* This is derived from the secret. */
    bool has_secret;
    kl_tls_mode tls;
} kl_access;

/* Reads $KILTER_TLS and $KILTER_SECRET_FILE. If the second is not set, there is no secret. */
kl_code kl_access_from_environment(kl_access *out, kl_error *err);
/* Reads the same variables, but the secret defaults to the one in the job's folder. With `make`, that is
 * created if it is missing. */
kl_code kl_access_of_job(const char *folder, uint64_t job_id, bool make, kl_access *out, kl_error *err);
/* Reads the same variables, but the secret defaults to one for this user on this machine, which the first
 * process to need it creates. It is for processes that share no folder and no etcd. */
kl_code kl_access_of_user(kl_access *out, kl_error *err);

kl_code kl_secret_draw(char text[KL_SECRET_TEXT_BYTES], kl_error *err);
/* Writes a new secret to a file that only its owner can read, unless that file exists. */
kl_code kl_secret_make(const char *path, kl_error *err);
/* Computes the HMAC-SHA-256 of the purpose and the bytes. */
bool kl_key_derive(kl_span key, const char *purpose, kl_span bytes, uint8_t out[KL_KEY_BYTES]);
kl_code kl_access_set_secret(kl_access *access, kl_span secret, kl_error *err);

/* Whether a connection that closed for this cause will fail again until a setting is changed. If so, sets
 * `err` to KL_ECONFLICT with the remedy, for the caller to wrap in the name of the peer. */
bool kl_access_is_refusal(int cause, kl_error *err);

#endif
