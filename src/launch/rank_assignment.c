#include "launch/rank_assignment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

uint32_t kl_rank_assignment_taken(const kl_rank_assignment *assignment) {
    uint32_t taken = 0;
    for (size_t i = 0; i < assignment->count; i++) taken += *assignment->at[i].uid != '\0';
    return taken;
}

int kl_rank_assignment_rank_of(const kl_rank_assignment *assignment, const char *uid) {
    for (size_t i = 0; *uid && i < assignment->count; i++)
        if (!strcmp(assignment->at[i].uid, uid)) return (int)i;
    return -1;
}

bool kl_rank_assignment_equal(const kl_rank_assignment *a, const kl_rank_assignment *b) {
    for (size_t i = 0; a->count == b->count && i < a->count; i++)
        if (strcmp(a->at[i].uid, b->at[i].uid) != 0 || strcmp(a->at[i].ip, b->at[i].ip) != 0) return false;
    return a->count == b->count;
}

bool kl_rank_assignment_copy(kl_rank_assignment *to, const kl_rank_assignment *from) {
    if (!kl_list_reserve(to, from->count)) return false;
    for (to->count = 0; to->count < from->count; to->count++) to->at[to->count] = from->at[to->count];
    return true;
}

bool kl_rank_assignment_are_done(const kl_rank_assignment *assignment, const kl_pods *pods) {
    for (size_t i = 0; i < assignment->count; i++) {
        const kl_pod *holder = kl_pods_find(pods, assignment->at[i].uid);
        if (!holder || !kl_pod_is(holder, "Succeeded")) return false;
    }
    return assignment->count;
}

static int by_age(const void *a, const void *b) {
    const kl_pod *x = a, *y = b;
    int order = strcmp(x->created, y->created);
    return order ? order : strcmp(x->name, y->name);
}

static int by_address(const void *a, const void *b) {
    const kl_pod *x = a, *y = b;
    int order = strcmp(x->ip, y->ip);
    return order ? order : strcmp(x->name, y->name);
}

typedef struct {
    const kl_pods *pods;
    const kl_pod *newest; /* The newest of the live pods. */
    kl_rank_assignment *assignment;
    bool by_index;
    bool *has_rank;  /* Whether each pod has a rank. */
    kl_pod *waiting; /* It has room for all the pods. */
} assignment_state;

static bool is_done_in_this_run(const assignment_state *s, const kl_pod *pod) {
    return kl_pod_is(pod, "Succeeded") && s->newest &&
           !strcmp(kl_json_get_text(pod->owner, "uid"), kl_json_get_text(s->newest->owner, "uid"));
}

static void holder(kl_rank_holder *place, const kl_pod *pod) {
    snprintf(place->uid, sizeof place->uid, "%s", pod->uid);
    if (*pod->ip) snprintf(place->ip, sizeof place->ip, "%s", pod->ip);
}

static void keep_holders(assignment_state *s, const kl_rank_assignment *before) {
    kl_rank_assignment kept = {before->at, KL_MIN(before->count, s->assignment->count), 0};
    if (kl_rank_assignment_are_done(&kept, s->pods)) return;
    for (size_t i = 0; i < kept.count; i++) {
        const kl_pod *pod = kl_pods_find(s->pods, kept.at[i].uid);
        if (!pod || s->has_rank[pod - s->pods->list.at] || kl_pod_is(pod, "Terminating") ||
            kl_pod_is(pod, "Failed") || (kl_pod_is(pod, "Succeeded") && !is_done_in_this_run(s, pod)))
            continue;
        s->assignment->at[i] = kept.at[i];
        holder(&s->assignment->at[i], pod);
        s->has_rank[pod - s->pods->list.at] = true;
    }
}

/* Lists the pods that wait for a rank, oldest first, and returns their number. */
static size_t line_up(assignment_state *s, bool with_finished) {
    const kl_pod *pods = s->pods->list.at;
    size_t finished = 0, count = 0;
    for (size_t i = 0; i < s->pods->list.count; i++) finished += is_done_in_this_run(s, &pods[i]);
    with_finished &= finished < s->assignment->count;
    for (size_t i = 0; i < s->pods->list.count; i++)
        if (!s->has_rank[i] &&
            (kl_pod_is_live(&pods[i]) || (with_finished && *pods[i].ip && is_done_in_this_run(s, &pods[i]))))
            s->waiting[count++] = pods[i];
    qsort(s->waiting, count, sizeof(kl_pod), by_age);
    return count;
}

/* With a fixed number of ranks, a pod that asks for a rank gets that one or none. */
static void fill(assignment_state *s, size_t waiting, bool fixed) {
    kl_rank_holder *assignment = s->assignment->at;
    size_t others = 0;
    for (size_t i = 0; i < waiting; i++) {
        if (!s->by_index) s->waiting[i].index = KL_NO_INDEX;
        size_t index = (size_t)s->waiting[i].index;
        if (index < s->assignment->count && !*assignment[index].uid)
            holder(&assignment[index], &s->waiting[i]);
        else if (s->waiting[i].index == KL_NO_INDEX || !fixed)
            s->waiting[others++] = s->waiting[i];
    }
    others = KL_MIN(others, s->assignment->count - kl_rank_assignment_taken(s->assignment));
    qsort(s->waiting, others, sizeof(kl_pod), by_address);
    for (size_t rank = 0, next = 0; next < others; rank++)
        if (!*assignment[rank].uid) holder(&assignment[rank], &s->waiting[next++]);
}

static bool assign(const kl_rank_assignment *before, const kl_pods *pods, uint32_t count, bool by_index,
                   kl_rank_assignment *out) {
    size_t room = count ? count : KL_MAX_RANKS;
    assignment_state s = {pods,
                          NULL,
                          out,
                          by_index,
                          calloc(pods->list.count + 1, sizeof(bool)),
                          calloc(pods->list.count + 1, sizeof(kl_pod))};
    bool fits = s.has_rank && s.waiting && kl_list_reserve(out, room);
    if (fits) {
        memset(out->at, 0, room * sizeof(kl_rank_holder));
        out->count = room;
        for (size_t i = 0; i < pods->list.count; i++)
            if (kl_pod_is_live(&pods->list.at[i]) && (!s.newest || by_age(s.newest, &pods->list.at[i]) < 0))
                s.newest = &pods->list.at[i];
        if (before) keep_holders(&s, before);
        fill(&s, line_up(&s, !before && count), count);
        while (!count && out->count && !*out->at[out->count - 1].uid) out->count--;
    }
    free(s.has_rank);
    free(s.waiting);
    return fits;
}

bool kl_rank_assignment_assign(const kl_rank_assignment *before, const kl_pods *pods, uint32_t count,
                               kl_rank_assignment *out) {
    return assign(before, pods, count, true, out);
}

bool kl_rank_assignment_choose_oldest(const kl_pods *pods, uint32_t count, kl_rank_assignment *out) {
    return assign(&(kl_rank_assignment){0}, pods, count, false, out);
}
