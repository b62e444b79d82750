/* placement.h: which servers should hold the model, under the strategy in use.
 *
 * Servers are of two kinds, which are counted and numbered apart: dedicated processes, and `hosted` servers,
 * which a worker runs inside itself when it is asked to. The functions that count or place
 * servers need the spec. */
#ifndef KL_MASTER_PLACEMENT_H
#define KL_MASTER_PLACEMENT_H

#include "master/context.h"

typedef struct {
    kl_context *ctx;
    kl_strategy strategy; /* The user's, or the one that `auto` has chosen. */
    bool uses_dedicated, uses_hosted;
} kl_placer;

/* Continues with the strategy that `auto` chose under the last master, if the control record has one. */
void kl_placer_recall(kl_placer *placer);
/* Puts the wanted size in the control record. Returns whether the number of servers has changed. */
bool kl_placer_resize(kl_placer *placer, kl_size size);
/* Changes the strategy, or confirms it once the spec is known. Fails the job if the strategy does not suit
 * it. */
void kl_placer_adopt(kl_placer *placer, kl_strategy_kind kind);
/* Whether the user chose the number of dedicated servers, on the command line or with `kilter scale`. */
bool kl_placer_servers_are_pinned(const kl_placer *placer);
uint32_t kl_placer_servers_wanted(const kl_placer *placer, bool hosted);
bool kl_placer_lacks_servers(const kl_placer *placer, bool hosted);
/* Whether loading a model should wait for more workers, as the first few may lack the memory to host it. */
bool kl_placer_awaits_hosts(const kl_placer *placer);
/* Asks as many workers to run a server as the strategy wants. */
void kl_placer_recruit_hosts(kl_placer *placer);

bool kl_placer_can_place(const kl_placer *placer);
/* Makes the map that the job should have with the present servers, provided that kl_placer_can_place. It
 * reuses the memory of *goal, and returns false if memory runs out. */
bool kl_placer_place(kl_placer *placer, kl_map *goal);
kl_holder kl_holder_of(const kl_member *server);

#endif
