/* page.h: the page about a job: one HTML text that needs no other file, and the data that it shows. */
#ifndef KL_MONITOR_PAGE_H
#define KL_MONITOR_PAGE_H

#include "base/fs.h"
#include "storage/storage.h"

/* Returns what does not change: the job's `name` and, once a worker has declared it, its `settings`. The
 * caller owns it. It is NULL if memory runs out. */
json_t *kl_page_describe_job(kl_storage *storage);
/* If `history` is NULL, the page keeps the one that it has. The caller owns the result, which is NULL if
 * memory runs out. */
json_t *kl_page_data(json_t *job, json_t *status, json_t *history);
/* With `data` the page is a report, which shows just that. With NULL it is live, and asks its server. */
void kl_page_write(const json_t *data, kl_buf *out);

#endif
