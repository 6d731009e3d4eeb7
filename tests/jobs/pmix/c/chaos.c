/* Repeats construct, modex and destruct while ranks and agents are killed, and prints a hash of the results on this
 * rank. All survivors must print the same line.
 *
 *   chaos SEED [ROUNDS]
 *
 * SEED selects the victims and when they are killed. Seed 0 selects none, and the job ends at the first externally
 * caused failure. If $AGENT holds the pid of its agent, a victim may kill the agent instead of itself. Halfway
 * through ROUNDS, the job waits for the end of its standard input. */
#include <time.h>

#include "harness.h"

static double get_time_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

struct fault_plan {
    bool is_victim, kills_agent;
    useconds_t delay_us;
};

/* Every rank computes the same plan for `rank`. The last rank is never a victim. */
static struct fault_plan plan_fault(unsigned seed, uint32_t rank, uint32_t size) {
    unsigned state = seed * 7919 + rank * 104729;
    rand_r(&state);
    bool is_victim = seed && rank + 1 < size && (rank == seed % (size - 1) || rand_r(&state) % 5 == 0);
    return (struct fault_plan){is_victim, rand_r(&state) % 3 == 0, rand_r(&state) % 4000};
}

static void *inject_fault(void *plan_data) {
    struct fault_plan *fault_plan = plan_data;
    usleep(fault_plan->delay_us);
    printf("killed %.3f\n", get_time_ms());
    kill(fault_plan->kills_agent && getenv("AGENT") ? atoi(getenv("AGENT")) : getpid(), SIGKILL);
    return NULL;
}

static uint64_t result_hash = 14695981039346656037u;
static void hash_result(uint64_t result) { result_hash = (result_hash ^ result) * 1099511628211u; }

/* Returns whether the fence completed with no member lost. */
static bool run_fence(pmix_proc_t wildcard, const pmix_info_t *directives, size_t count) {
    pmix_status_t status = PMIx_Fence(&wildcard, 1, directives, count);
    REQUIRE(status == PMIX_SUCCESS || status == PMIX_ERR_LOST_CONNECTION);
    hash_result(status);
    return status == PMIX_SUCCESS;
}

/* Returns the group that was constructed. */
static struct group run_round(unsigned seed, int round) {
    static char bytes[50000];
    struct group group =
        construct_group("g", &job_wildcard, 1,
                        INFO_LIST(true_info(PMIX_GROUP_FT_COLLECTIVE), true_info(PMIX_GROUP_NOTIFY_TERMINATION)));
    OK(group.status);
    hash_result(group.context_id);
    for (size_t i = 0; i < group.size; i++) hash_result(group.ranks[i]);

    size_t size = (seed + round) % 3 ? 8 : sizeof bytes;
    memset(bytes, round + my_proc.rank, size);
    OK(PMIx_Put(PMIX_GLOBAL, "blob", &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, size}}));
    OK(PMIx_Commit());
    bool collected = run_fence(make_proc("g", PMIX_RANK_WILDCARD), INFO_LIST(true_info(PMIX_COLLECT_DATA)));
    for (size_t i = 0; collected && i < group.size; i++) {
        pmix_proc_t member = make_proc("g", i);
        pmix_value_t *value = NULL;
        OK(PMIx_Get(&member, "blob", INFO_LIST(true_info(PMIX_OPTIONAL)), &value));
        REQUIRE(value->data.bo.size == size && value->data.bo.bytes[size - 1] == (char)(round + group.ranks[i]));
        PMIX_VALUE_RELEASE(value);
    }
    OK(PMIx_Group_destruct("g", NO_INFO));
    return group;
}

static void count_failure(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t details[], size_t count,
                          pmix_info_t results[], size_t result_count,
                          pmix_event_notification_cbfunc_fn_t complete_event, void *data) {
    (void)id, (void)code, (void)source, (void)results, (void)result_count;
    event_count = event_count * 31 + find_value(details, count, PMIX_EVENT_AFFECTED_PROC)->data.proc->rank + 1;
    complete_event(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

int main(int argc, char **argv) {
    unsigned seed = atoi(argv[1]);
    int rounds = argc > 2 ? atoi(argv[2]) : 0;
    setlinebuf(stdout);
    OK(PMIx_Init(&my_proc, NULL, 0));
    job_wildcard = make_proc(my_proc.nspace, PMIX_RANK_WILDCARD);
    uint32_t size = get_number(job_wildcard, PMIX_JOB_SIZE, NO_INFO);
    PMIx_Register_event_handler(&(pmix_status_t){PMIX_GROUP_MEMBER_FAILED}, 1, NO_INFO, count_failure, NULL, NULL);
    /* A victim may leave this fence and kill its agent before other nodes have the outcome. */
    run_fence(job_wildcard, NO_INFO);
    if (my_proc.rank == 0) puts("started");

    struct fault_plan own_plan = plan_fault(seed, my_proc.rank, size);
    pthread_t injector;
    if (own_plan.is_victim) pthread_create(&injector, NULL, inject_fault, &own_plan);
    size_t last_size = size;
    for (int round = 0;; round++) {
        if (rounds && round == rounds / 2 && my_proc.rank == 0) getchar();
        struct group group = run_round(seed, round);
        if (group.size < last_size) printf("detected %.3f\n", get_time_ms());
        last_size = group.size;
        bool has_pending_faults = seed == 0 && last_size == size;
        for (size_t i = 0; i < group.size; i++) has_pending_faults |= plan_fault(seed, group.ranks[i], size).is_victim;
        if (rounds ? round + 1 == rounds : !has_pending_faults) break;
        /* The round count is unbounded, so limit the rate at which the store grows. */
        if (seed == 0 && !rounds) usleep(5000);
    }
    finalize();
    printf("survived %zu %016lx %zx\n", last_size, result_hash, (size_t)event_count);
    return 0;
}
