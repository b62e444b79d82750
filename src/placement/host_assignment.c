/* host_assignment.c: which host each process of a job starts on. */
#include <stdlib.h>

#include "job/partition_map.h"
#include "placement/hosts.h"

static uint32_t places_of(const kl_host *host) { return host->gpus ? host->gpus : host->slots; }

bool kl_hosts_assign(const kl_hosts *hosts, uint32_t workers, uint32_t servers, kl_host_assignment *out) {
    size_t count = hosts->list.count;
    uint32_t places = 0, most = 1;
    for (size_t h = 0; h < count; h++) {
        places += places_of(&hosts->list.at[h]);
        most = KL_MAX(most, places_of(&hosts->list.at[h]));
    }
    bool fits = true;
    for (size_t turn = 0; fits && places && out->workers.count < (workers ? workers : places); turn++)
        if (turn / count % most < places_of(&hosts->list.at[turn % count]))
            fits = kl_list_push(&out->workers, turn % count);
    for (size_t s = 0; fits && count && s < (servers ? servers : KL_MIN(count, KL_MAX_SERVERS)); s++)
        fits = kl_list_push(&out->servers, s % count);
    return fits;
}

void kl_host_assignment_free(kl_host_assignment *assignment) {
    free(assignment->workers.at);
    free(assignment->servers.at);
}
