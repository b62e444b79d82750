/* aws_config.h: settings from where AWS's own tools look: variables, then the profile in the shared files.
 * Any thread may call. A setting that is absent is "". */
#ifndef KL_STORAGE_AWS_CONFIG_H
#define KL_STORAGE_AWS_CONFIG_H

#include "base/fs.h"
#include "base/http.h"

/* The profile in use. */
const char *kl_aws_profile(void);
bool kl_aws_profile_exists(const char *profile);
/* The credentials file comes before the config file. A nested setting is named as in "s3.addressing_style".
 */
kl_path kl_aws_profile_setting(const char *profile, const char *name);
typedef enum { KL_AWS_CREDENTIALS_FILE, KL_AWS_CONFIG_FILE } kl_aws_file;
/* The profile's setting in that file alone. */
kl_path kl_aws_file_setting(kl_aws_file file, const char *profile, const char *name);
/* The variable, or else that setting of the profile in use. */
kl_path kl_aws_setting(const char *variable, const char *name);

/* It is us-east-1 by default. */
kl_path kl_aws_region(void);
/* Gives the URL of the service, "s3" or "sts", with no final slash. *is_custom says whether the user set it.
 */
kl_code kl_aws_endpoint(const char *service, const char *region, kl_path *url, bool *is_custom,
                        kl_error *err);
/* Opens a client that uses the user's proxy and authorities. The caller owns *out, which is NULL on failure.
 */
kl_code kl_aws_http_open(kl_http **out, kl_error *err);

#endif
