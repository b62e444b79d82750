/* pickle_text.h: decodes the strings of pickle protocols 0 to 2. Each function returns false if the text is
 * malformed. The result lies in row->scratch, whose capacity the caller has reserved so that it never moves.
 */
#ifndef KL_DATA_FORMATS_PICKLE_TEXT_H
#define KL_DATA_FORMATS_PICKLE_TEXT_H

#include "data/formats/binary_records.h"

bool kl_pickle_unquote(kl_text quoted, kl_row *row, kl_text *out);   /* from Python 2's repr */
bool kl_pickle_unescape(kl_text escaped, kl_row *row, kl_text *out); /* from raw-unicode-escape */
bool kl_pickle_narrow(kl_text utf8, kl_row *row, kl_text *out); /* from UTF-8 to the bytes that it spells */

#endif
