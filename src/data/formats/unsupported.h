/* unsupported.h: recognises the formats that users bring and Kilter does not read. */
#ifndef KL_DATA_FORMATS_UNSUPPORTED_H
#define KL_DATA_FORMATS_UNSUPPORTED_H

#include "data/formats/text.h"

/* Fails if `head` starts such a file, naming the format and a remedy, or if it is not text at all. */
kl_code kl_refuse_unsupported(const char *path, kl_text head, kl_error *err);

#endif
