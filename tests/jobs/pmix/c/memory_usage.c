/* Measures a job's memory and CPU usage as the kernel reports them. $AGENT must hold the agent's pid.
 *
 *   memory_usage rounds N     prints, for this rank and then its agent, the growth of the private memory over N
 *                             construct/destruct rounds, and the shared memory before and after them, in KiB
 *   memory_usage spawns N     prints the same over N spawns, each with a connect, a modex and a group
 *   memory_usage subsets      prints the same for rank 0, over a fence of each set of it and three other ranks
 *   memory_usage wait         prints the CPU microseconds of both while rank 0 is one second late for a fence
 *   memory_usage modex BYTES  prints the agent's private and shared KiB after one modex */
#include <time.h>

#include "harness.h"

static long read_status_kib(const char *pid, const char *field) {
    char line[256];
    long value = -1;
    snprintf(line, sizeof line, "/proc/%s/status", pid);
    FILE *status = fopen(line, "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0) value = atol(line + strlen(field));
    fclose(status);
    return value;
}

struct usage {
    long private_kib, shared_kib;
};
static struct usage baselines[2];

/* `index` is 0 for this rank and 1 for its agent. */
static struct usage read_usage(int index) {
    const char *pid = index ? getenv("AGENT") : "self";
    return (struct usage){read_status_kib(pid, "RssAnon:"), read_status_kib(pid, "RssShmem:")};
}

static void record_baselines(void) { baselines[0] = read_usage(0), baselines[1] = read_usage(1); }

static void print_growth(void) {
    struct usage now[] = {read_usage(0), read_usage(1)};
    for (int i = 0; i < 2; i++)
        printf("%ld %ld %ld\n", now[i].private_kib - baselines[i].private_kib, baselines[i].shared_kib, now[i].shared_kib);
}

static long read_cpu_us(pid_t pid) {
    clockid_t clock;
    struct timespec used;
    REQUIRE(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &used) == 0);
    return used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

static void cycle_groups(long from, long to) {
    char name[32];
    for (long round = from; round < to; round++) {
        snprintf(name, sizeof name, "group %ld", round);
        OK(construct_group(name, &job_wildcard, 1, NO_INFO).status);
        OK(PMIx_Group_destruct(name, NO_INFO));
    }
}

/* The parent and its child exchange a value. */
static void exchange_with(const char *namespace) {
    static char bytes[2000];
    pmix_proc_t peer = make_proc(namespace, 0), procs[] = {my_proc, peer};
    pmix_value_t *value;
    OK(PMIx_Put(PMIX_GLOBAL, "blob", &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, sizeof bytes}}));
    OK(PMIx_Commit());
    OK(PMIx_Connect(procs, COUNT(procs), NO_INFO));
    OK(PMIx_Fence(procs, COUNT(procs), INFO_LIST(true_info(PMIX_COLLECT_DATA))));
    OK(PMIx_Get(&peer, "blob", NO_INFO, &value));
    PMIX_VALUE_RELEASE(value);
    /* Open MPI stores each peer's locality, and never calls PMIx_Disconnect. */
    OK(PMIx_Store_internal(&peer, "locality", &(pmix_value_t){.type = PMIX_UINT16}));
    OK(construct_group("pair", procs, COUNT(procs), NO_INFO).status);
    OK(PMIx_Group_destruct("pair", NO_INFO));
}

static void fence_subsets(pmix_rank_t size) {
    for (pmix_rank_t first = 1; first < size; first++)
        for (pmix_rank_t second = first + 1; second < size; second++)
            for (pmix_rank_t third = second + 1; third < size; third++) {
                pmix_proc_t procs[] = {job_wildcard, job_wildcard, job_wildcard, job_wildcard};
                procs[0].rank = 0, procs[1].rank = first, procs[2].rank = second, procs[3].rank = third;
                pmix_rank_t rank = my_proc.rank;
                if (rank == 0 || rank == first || rank == second || rank == third)
                    OK(PMIx_Fence(procs, COUNT(procs), NO_INFO));
            }
}

static void spawn_children(char *program, long count) {
    pmix_app_t app = {.cmd = program, .argv = (char *[]){program, "child", NULL}, .maxprocs = 1};
    pmix_nspace_t namespace;
    for (long round = 0; round < count; round++) {
        OK(PMIx_Spawn(NO_INFO, &app, 1, namespace));
        exchange_with(namespace);
    }
}

int main(int argc, char **argv) {
    const char *agent = getenv("AGENT");
    long amount = argc > 2 ? atol(argv[2]) : 0;
    OK(PMIx_Init(&my_proc, NULL, 0));
    job_wildcard = make_proc(my_proc.nspace, PMIX_RANK_WILDCARD);
    if (strcmp(argv[1], "rounds") == 0) {
        cycle_groups(-2000, 0);
        record_baselines();
        cycle_groups(0, amount);
        print_growth();
    } else if (strcmp(argv[1], "spawns") == 0) {
        spawn_children(argv[0], 1000);
        record_baselines();
        spawn_children(argv[0], amount);
        print_growth();
    } else if (strcmp(argv[1], "subsets") == 0) {
        pmix_rank_t size = get_number(job_wildcard, PMIX_JOB_SIZE, NO_INFO);
        fence_subsets(size / 2), barrier();
        record_baselines();
        fence_subsets(size);
        if (my_proc.rank == 0) print_growth();
    } else if (strcmp(argv[1], "child") == 0) {
        pmix_value_t *parent;
        OK(PMIx_Get(&my_proc, PMIX_PARENT_ID, NO_INFO, &parent));
        exchange_with(parent->data.proc->nspace);
    } else if (strcmp(argv[1], "wait") == 0) {
        barrier();
        long before[] = {read_cpu_us(getpid()), read_cpu_us(atoi(agent))};
        if (my_proc.rank == 0) sleep(1);
        barrier();
        printf("%ld %ld\n", read_cpu_us(getpid()) - before[0], read_cpu_us(atoi(agent)) - before[1]);
    } else {
        OK(PMIx_Put(PMIX_GLOBAL, "blob",
                    &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {calloc(1, amount), amount}}));
        OK(PMIx_Commit());
        OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
        for (int i = 0; i < 3; i++) barrier();
        if (my_proc.rank == 0)
            printf("%ld %ld\n", read_status_kib(agent, "RssAnon:"), read_status_kib(agent, "RssShmem:"));
    }
    barrier();
    finalize();
    return 0;
}
