/* Scenarios for the state that the library reuses or drops: the identity of successive fences over a subset, and
 * namespaces that have ended. */
#include "harness.h"

static char *program;

static pmix_status_t fence_subset(const pmix_info_t *directives, size_t count) {
    return PMIx_Fence((pmix_proc_t[]){all_procs[victim], all_procs[peer1], all_procs[peer2]}, 3, directives, count);
}

static struct completion *start_subset_fence(const pmix_info_t *directives, size_t count) {
    struct completion *call = new_completion();
    pmix_proc_t procs[] = {all_procs[victim], all_procs[peer1], all_procs[peer2]};
    OK(PMIx_Fence_nb(procs, COUNT(procs), directives, count, on_complete, call));
    return call;
}

static void overlapping_subset_fences_complete_in_order(void) {
    enum { FENCE_COUNT = 200 };
    struct completion *calls[FENCE_COUNT];
    pmix_info_t collect = true_info(PMIX_COLLECT_DATA);
    for (size_t i = 0; i < FENCE_COUNT && my_proc.rank != peer3; i++) {
        if (my_proc.rank == peer2) put_and_commit(PMIX_GLOBAL, "entered", i + 1);
        calls[i] = start_subset_fence(&collect, 1);
        if (my_proc.rank == peer2) OK(wait_for_completion(calls[i]));
    }
    for (size_t i = 0; i < FENCE_COUNT && (my_proc.rank == victim || my_proc.rank == peer1); i++) {
        OK(wait_for_completion(calls[i]));
        REQUIRE(get_number(all_procs[peer2], "entered", INFO_LIST(true_info(PMIX_OPTIONAL))) > (long)i);
    }
    barrier();
}

static void subset_fence_times_out_behind_earlier_fence(void) {
    if (my_proc.rank == victim) {
        struct completion *first = start_subset_fence(NO_INFO);
        EXPECT(PMIX_ERR_TIMEOUT, fence_subset(INFO_LIST(timeout_info(1))));
        REQUIRE(first->call_count == 0);
        signal_step("timed out");
        OK(wait_for_completion(first));
    } else if (my_proc.rank != peer3) {
        wait_for_step(victim, "timed out");
        OK(fence_subset(NO_INFO));
        EXPECT(PMIX_ERR_TIMEOUT, fence_subset(NO_INFO));
    }
    if (my_proc.rank != peer3) OK(fence_subset(NO_INFO));
    barrier();
}

static void wait_until_stopped(pid_t pid) {
    char command[80];
    sprintf(command, "until grep -q '^State:.T' /proc/%d/status; do sleep 0.01; done", pid);
    REQUIRE(system(command) == 0);
}

/* On one node, the stopped rank stays in the shared-memory barrier of the first fence, while the others finalize
 * and initialize again. */
static void rank_stopped_in_subset_fence_does_not_enter_next_fence(void) {
    if (my_proc.rank == peer1) {
        put_and_commit(PMIX_GLOBAL, "pid", getpid());
        struct completion *first = start_subset_fence(NO_INFO);
        raise(SIGSTOP);
        EXPECT(PMIX_ERR_TIMEOUT, wait_for_completion(first));
        EXPECT(PMIX_ERR_TIMEOUT, fence_subset(NO_INFO));
    } else if (my_proc.rank != peer3) {
        pid_t pid = get_number(all_procs[peer1], "pid", INFO_LIST(timeout_info(0)));
        if (my_proc.rank == victim) wait_until_stopped(pid);
        if (my_proc.rank == peer2) wait_for_step(victim, "timed out");
        EXPECT(PMIX_ERR_TIMEOUT, fence_subset(INFO_LIST(timeout_info(1))));
        signal_step("timed out");
        finalize();
        OK(PMIx_Init(NULL, NO_INFO));
        EXPECT(PMIX_ERR_TIMEOUT, fence_subset(INFO_LIST(timeout_info(1))));
        if (my_proc.rank == victim) REQUIRE(kill(pid, SIGCONT) == 0);
    }
    if (my_proc.rank != peer3) OK(fence_subset(NO_INFO));
    barrier();
}

/* Returns the child's rank, once the child has ended. */
static pmix_proc_t run_child(char *mode) {
    pmix_app_t app = {.cmd = program, .argv = (char *[]){program, "child", mode, NULL}, .maxprocs = 1};
    pmix_proc_t child = make_proc("", 0);
    size_t ended_count = count_events(PMIX_EVENT_JOB_END);
    OK(PMIx_Spawn(INFO_LIST(true_info(PMIX_NOTIFY_COMPLETION)), &app, 1, child.nspace));
    if (strcmp(mode, "join") == 0) OK(construct_group("held", (pmix_proc_t[]){my_proc, child}, 2, NO_INFO).status);
    if (strcmp(mode, "added") == 0) {
        pmix_data_array_t added = {PMIX_PROC, 1, &child};
        OK(construct_group("enlarged", &my_proc, 1, INFO_LIST(make_info(PMIX_GROUP_ADD_MEMBERS, &added, PMIX_DATA_ARRAY))).status);
    }
    while (count_events(PMIX_EVENT_JOB_END) == ended_count) usleep(100);
    return child;
}

static void run_child_main(const char *mode) {
    pmix_value_t *parent;
    OK(PMIx_Init(&my_proc, NULL, 0));
    OK(PMIx_Get(&my_proc, PMIX_PARENT_ID, NO_INFO, &parent));
    put_and_commit(PMIX_GLOBAL, "result", 7);
    if (strcmp(mode, "join") == 0)
        OK(construct_group("held", (pmix_proc_t[]){*parent->data.proc, my_proc}, 2, NO_INFO).status);
    if (strcmp(mode, "added") == 0) OK(construct_group("enlarged", NULL, 0, NO_INFO).status);
    pmix_info_t persistence = make_info(PMIX_PERSISTENCE, &(pmix_persistence_t){PMIX_PERSIST_SESSION}, PMIX_PERSIST);
    if (strcmp(mode, "publish") == 0) OK(PMIx_Publish(INFO_LIST(size_info("published", 7), persistence)));
    finalize();
}

static bool is_known(pmix_proc_t proc) { return get_number(proc, PMIX_JOB_SIZE, NO_INFO) == 1; }

/* Spawns namespaces until `proc` has expired. The last 64 of them must stay readable. */
static void spawn_until_expired(pmix_proc_t proc) {
    enum { RETAINED_COUNT = 64, MAX_SPAWNS = 1000 };
    static pmix_proc_t children[MAX_SPAWNS];
    for (int count = 0; is_known(proc); count++) {
        REQUIRE(count < MAX_SPAWNS);
        children[count] = run_child("plain");
        REQUIRE(get_number(children[count < RETAINED_COUNT ? 0 : count - RETAINED_COUNT + 1], "result", NO_INFO) == 7);
    }
}

static void ended_namespace_expires_unless_in_use(void) {
    if (my_proc.rank == victim) {
        subscribe_to_event(PMIX_EVENT_JOB_END);
        pmix_proc_t member = run_child("join"), added = run_child("added");
        pmix_proc_t publisher = run_child("publish"), unused = run_child("plain");
        pmix_value_t *directory;
        OK(PMIx_Get(&unused, PMIX_NSDIR, NO_INFO, &directory));
        REQUIRE(access(directory->data.string, F_OK) == 0);
        spawn_until_expired(unused);
        EXPECT(PMIX_ERR_NOT_FOUND, get_number(unused, "result", NO_INFO));
        EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Fence((pmix_proc_t[]){my_proc, unused}, 2, NO_INFO));
        while (access(directory->data.string, F_OK) == 0) usleep(1000);

        pmix_pdata_t data = {.key = "published"};
        OK(PMIx_Lookup(&data, 1, NO_INFO));
        REQUIRE(strcmp(data.proc.nspace, publisher.nspace) == 0);
        REQUIRE(get_number(make_proc("held", 1), "result", NO_INFO) == 7);
        EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("held", NO_INFO));
        spawn_until_expired(member);
        REQUIRE(is_known(publisher) && is_known(added));
        EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("enlarged", NO_INFO));
    }
    barrier();
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {
        SCENARIO(overlapping_subset_fences_complete_in_order, 4),
        SCENARIO(subset_fence_times_out_behind_earlier_fence, 4),
        SCENARIO(rank_stopped_in_subset_fence_does_not_enter_next_fence, 4),
        SCENARIO(ended_namespace_expires_unless_in_use, 4),
    };
    program = argv[0];
    if (argc > 2 && strcmp(argv[1], "child") == 0) return run_child_main(argv[2]), 0;
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
