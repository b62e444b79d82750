#include "launch/framework_env.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/system_info.h"
#include "net/address_probe.h"

#define set kl_command_line_change

/* The cluster as one member sees it. Each pod counts as a node of its own. */
typedef struct {
    const kl_framework_options *options;
    const kl_membership *members;
    const kl_address *chief, *self;
    bool is_worker;
    int rank, workers, servers;
    int local_rank, local_size, node, nodes; /* These count only the workers. */
} view;

static void count_nodes(view *v) {
    const kl_address *workers = v->chief;
    for (int i = 0; i < v->workers; i++) {
        int first = v->members->in_pods ? i : 0;
        while (strcmp(workers[first].host, workers[i].host) != 0) first++;
        bool ours = v->members->in_pods ? i == v->rank : !strcmp(workers[i].host, v->self->host);
        if (ours && first == i) v->node = v->nodes;
        v->nodes += first == i;
        v->local_rank += ours && i < v->rank;
        v->local_size += ours;
    }
}

static void set_plain(const view *v, kl_command_line *p) {
    set(p, "KILTER_ROLE=%s", v->is_worker ? "worker" : "server");
    set(p, "KILTER_RANK=%d", v->rank);
    kl_membership_export(v->members, KL_TASK_TYPE_WORKERS, KL_OWN_PORT, "KILTER_WORKER_ADDRESSES", p);
    kl_membership_export(v->members, KL_TASK_TYPE_SERVERS, KL_OWN_PORT, "KILTER_SERVER_ADDRESSES", p);
}

static void set_torch(const view *v, kl_command_line *p) {
    set(p, "MASTER_ADDR=%s", v->chief->host);
    set(p, "MASTER_PORT=%d", v->chief->port);
    set(p, "RANK=%d", v->rank);
    set(p, "WORLD_SIZE=%d", v->workers);
    set(p, "LOCAL_RANK=%d", v->local_rank);
    set(p, "LOCAL_WORLD_SIZE=%d", v->local_size);
    set(p, "GROUP_RANK=%d", v->node);
    set(p, "GROUP_WORLD_SIZE=%d", v->nodes);
    set(p, "ROLE_NAME=default");
    set(p, "ROLE_RANK=%d", v->rank);
    set(p, "ROLE_WORLD_SIZE=%d", v->workers);
    set(p, "TORCHELASTIC_RESTART_COUNT=%u", v->members->generation);
    /* With this, rank 0 hosts PyTorch's store. */
    set(p, "TORCHELASTIC_USE_AGENT_STORE=False");
    kl_command_line_default(p, "TORCHELASTIC_MAX_RESTARTS", "0");
    kl_command_line_default(p, "TORCHELASTIC_RUN_ID", "none");
    kl_command_line_default(p, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    /* These are for a command that is torchrun itself. */
    set(p, "PET_MASTER_ADDR=%s", v->chief->host);
    set(p, "PET_MASTER_PORT=%d", v->chief->port);
    set(p, "PET_NNODES=%d", v->workers);
    set(p, "PET_NODE_RANK=%d", v->rank);
}

static const char *tensorflow_type_of(const view *v, kl_task_type task_type, int rank) {
    if (task_type == KL_TASK_TYPE_SERVERS) return "ps";
    if (v->options->chief && !rank) return "chief";
    return v->options->evaluator && rank == v->workers - 1 ? "evaluator" : "worker";
}

static void set_tensorflow(const view *v, kl_command_line *p) {
    json_t *cluster = json_object(), *task = NULL;
    for (kl_task_type task_type = KL_TASK_TYPE_WORKERS; task_type <= KL_TASK_TYPE_SERVERS; task_type++)
        for (int rank = 0; rank < (int)v->members->task_types[task_type].count; rank++) {
            const kl_address *member = &v->members->task_types[task_type].at[rank];
            const char *type = tensorflow_type_of(v, task_type, rank);
            if (!json_object_get(cluster, type)) json_object_set_new(cluster, type, json_array());
            json_t *list = json_object_get(cluster, type);
            if (member == v->self)
                task = json_pack("{ss si}", "type", type, "index", (int)json_array_size(list));
            p->failed |= json_array_append_new(list, json_string(kl_address_format(member).text)) != 0;
        }
    json_t *config = json_pack("{so so}", "cluster", cluster, "task", task);
    char *text = json_dumps(config, JSON_COMPACT);
    p->failed |= !text;
    if (text) set(p, "TF_CONFIG=%s", text);
    free(text);
    json_decref(config);
}

static void set_paddle_collective(const view *v, kl_command_line *p) {
    set(p, "PADDLE_PSERVERS_IP_PORT_LIST");
    set(p, "PADDLE_TRAINING_ROLE=TRAINER");
    set(p, "PADDLE_MASTER=%s", kl_address_format(v->chief).text);
    set(p, "MASTER_ADDR=%s", v->chief->host);
    set(p, "MASTER_PORT=%d", v->chief->port);
    set(p, "PADDLE_GLOBAL_SIZE=%d", v->workers);
    set(p, "PADDLE_GLOBAL_RANK=%d", v->rank);
    set(p, "PADDLE_LOCAL_SIZE=%d", v->local_size);
    set(p, "PADDLE_LOCAL_RANK=%d", v->local_rank);
    set(p, "PADDLE_RANK_IN_NODE=%d", v->local_rank);
    set(p, "PADDLE_NNODES=%d", v->nodes);
    if (access("/dev/nvidiactl", F_OK) && access("/dev/kfd", F_OK))
        kl_command_line_default(p, "PADDLE_DISTRI_BACKEND", "gloo");
    else if (!kl_environment("FLAGS_selected_gpus"))
        set(p, "FLAGS_selected_gpus=%d", v->local_rank);
}

/* Without gloo, fleet's barriers do nothing. The trainers meet at the first server, on the port that Paddle's
 * own launcher takes. Paddle cannot read an IPv6 address there. */
static void set_paddle_servers(const view *v, kl_command_line *p) {
    const char *first = v->members->task_types[KL_TASK_TYPE_SERVERS].at->host;
    kl_membership_export(v->members, KL_TASK_TYPE_SERVERS, KL_OWN_PORT, "PADDLE_PSERVERS_IP_PORT_LIST", p);
    if (strchr(first, ':')) return;
    kl_command_line_default(p, "PADDLE_WITH_GLOO", "1");
    kl_command_line_default(p, "PADDLE_GLOO_RENDEZVOUS", "3");
    kl_command_line_default(p, "PADDLE_GLOO_HTTP_ENDPOINT", kl_path_of("%s:6767", first).text);
}

static void set_paddle(const view *v, kl_command_line *p) {
    const char *role = v->is_worker ? "TRAINER" : "PSERVER";
    set(p, "TRAINING_ROLE=%s", role);
    set(p, "PADDLE_ROLE=%s", role);
    set(p, "POD_IP=%s", v->self->host);
    set(p, "PADDLE_PORT=%d", v->self->port);
    set(p, "PADDLE_CURRENT_ENDPOINT=%s", kl_address_format(v->self).text);
    set(p, "PADDLE_TRAINERS_NUM=%d", v->workers);
    kl_membership_export(v->members, KL_TASK_TYPE_WORKERS, KL_OWN_PORT, "PADDLE_TRAINER_ENDPOINTS", p);
    if (v->is_worker) set(p, "PADDLE_TRAINER_ID=%d", v->rank);
    (v->servers ? set_paddle_servers : set_paddle_collective)(v, p);
}

static void set_jax(const view *v, kl_command_line *p) {
    set(p, "JAX_COORDINATOR_ADDRESS=%s", kl_address_format(v->chief).text);
    set(p, "JAX_NUM_PROCESSES=%d", v->workers);
    set(p, "JAX_PROCESS_ID=%d", v->rank);
}

static void set_adaptdl(const view *v, kl_command_line *p) {
    set(p, "ADAPTDL_REPLICA_RANK=%d", v->rank);
    set(p, "ADAPTDL_NUM_REPLICAS=%d", v->workers);
    set(p, "ADAPTDL_NUM_RESTARTS=%u", v->members->generation);
    set(p, "ADAPTDL_MASTER_ADDR=%s", v->chief->host);
    set(p, "ADAPTDL_MASTER_PORT=%d", v->chief->port);
    if (v->options->folder) set(p, "ADAPTDL_CHECKPOINT_PATH=%s", v->options->folder);
    /* The variables that AdaptDL's scheduler has set are left alone. */
    if (!v->options->selectors[0] && !v->options->lists[0]) return;
    set(p, "ADAPTDL_NUM_NODES=%d", v->nodes);
    /* This unsets the URL, which would override the address. */
    set(p, "ADAPTDL_SUPERVISOR_URL");
}

static void add_role(const view *v, const char *role, kl_command_line *p) {
    p->is_kilter = true;
    kl_command_line_add(p, "kilter");
    kl_command_line_add(p, "%s", role);
    kl_command_line_add(p, "--out=%s", v->options->folder);
    kl_command_line_add(p, "--listen=%s", kl_listening_address(v->chief).host);
}

/* The chief runs the master and the server beside its worker. */
static void set_kilter(const view *v, kl_launch_plan *plan) {
    set(plan->programs, "KILTER_OUT=%s", v->options->folder);
    if (v->rank) {
        if (!kl_environment("KILTER_STORE"))
            set(plan->programs, "KILTER_STORE=relay://%s", kl_address_format(v->chief).text);
        return;
    }
    add_role(v, "master", &plan->programs[1]);
    kl_command_line_add(&plan->programs[1], "--workers=%d", v->workers);
    add_role(v, "pserver", &plan->programs[2]);
}

bool kl_framework_env_lists_members(int framework) {
    return framework == KL_NO_FRAMEWORK || framework == KL_TENSORFLOW || framework == KL_PADDLE;
}

void kl_framework_env_apply(const kl_framework_options *options, const kl_membership *members,
                            kl_launch_plan *plan) {
    view v = {options,
              members,
              .chief = members->task_types[KL_TASK_TYPE_WORKERS].at,
              .self = &members->task_types[members->task_type].at[members->rank],
              .is_worker = members->task_type == KL_TASK_TYPE_WORKERS,
              .rank = members->rank,
              .workers = (int)members->task_types[KL_TASK_TYPE_WORKERS].count,
              .servers = (int)members->task_types[KL_TASK_TYPE_SERVERS].count};
    count_nodes(&v);
    /* A collective cannot take in a replacement, even if it has never been told that member's address. */
    if (options->framework != KL_KILTER) plan->peers_digest = kl_membership_digest(members);
    switch (options->framework) {
    case KL_TORCH: set_torch(&v, plan->programs); break;
    case KL_TENSORFLOW: set_tensorflow(&v, plan->programs); break;
    case KL_PADDLE: set_paddle(&v, plan->programs); break;
    case KL_JAX: set_jax(&v, plan->programs); break;
    case KL_ADAPTDL: set_adaptdl(&v, plan->programs); break;
    case KL_KILTER: set_kilter(&v, plan); break;
    default: set_plain(&v, plan->programs);
    }
}
