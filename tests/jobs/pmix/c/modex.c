/* Scenarios for Put, Commit, Fence and Get. */
#include <sys/wait.h>

#include "harness.h"

#define COLLECT INFO_LIST(true_info(PMIX_COLLECT_DATA))
#define LOCAL_ONLY INFO_LIST(true_info(PMIX_OPTIONAL))

static bool is_same_node(pmix_rank_t rank) {
    return get_number(all_procs[rank], PMIX_NODEID, NO_INFO) == get_number(my_proc, PMIX_NODEID, NO_INFO);
}

static pmix_value_t *get_typed_value(pmix_proc_t proc, const char *key, pmix_data_type_t type) {
    pmix_value_t *value = NULL;
    OK(PMIx_Get(&proc, key, LOCAL_ONLY, &value));
    REQUIRE(value->type == type);
    return value;
}

static void job_data_has_standard_types(void) {
    REQUIRE(get_typed_value(job_wildcard, PMIX_JOB_SIZE, PMIX_UINT32)->data.uint32 == RANK_COUNT);
    char peers[32] = "";
    unsigned local_count = 0;
    for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++) {
        const char *host = get_typed_value(all_procs[rank], PMIX_HOSTNAME, PMIX_STRING)->data.string;
        REQUIRE((strcmp(host, get_typed_value(my_proc, PMIX_HOSTNAME, PMIX_STRING)->data.string) == 0) ==
                is_same_node(rank));
        if (!is_same_node(rank)) continue;
        REQUIRE(get_typed_value(all_procs[rank], PMIX_LOCAL_RANK, PMIX_UINT16)->data.uint16 == local_count);
        sprintf(peers + strlen(peers), local_count++ ? ",%u" : "%u", rank);
    }
    REQUIRE(get_typed_value(job_wildcard, PMIX_LOCAL_SIZE, PMIX_UINT32)->data.uint32 == local_count);
    REQUIRE(strcmp(get_typed_value(job_wildcard, PMIX_LOCAL_PEERS, PMIX_STRING)->data.string, peers) == 0);
    REQUIRE(get_typed_value(my_proc, PMIX_APPNUM, PMIX_UINT32)->data.uint32 == 0);
    REQUIRE(get_number(all_procs[my_proc.rank ^ 3], "pmix.no.such.key", NO_INFO) == PMIX_ERR_NOT_FOUND);
    REQUIRE(get_number(make_proc(my_proc.nspace, RANK_COUNT), "key", NO_INFO) == PMIX_ERR_NOT_FOUND);
}

static void get_honors_put_scope(void) {
    put_and_commit(PMIX_LOCAL, "scoped", 1), put_and_commit(PMIX_REMOTE, "scoped", 2),
        put_and_commit(PMIX_INTERNAL, "internal", 3);
    put_and_commit(PMIX_LOCAL, "local", 4);
    OK(PMIx_Fence(NULL, 0, COLLECT));
    REQUIRE(get_number(my_proc, "internal", NO_INFO) == 3);
    for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++) {
        if (rank == my_proc.rank) continue;
        REQUIRE(get_number(all_procs[rank], "scoped", LOCAL_ONLY) == (is_same_node(rank) ? 1 : 2));
        REQUIRE(get_number(all_procs[rank], "local", LOCAL_ONLY) == (is_same_node(rank) ? 4 : PMIX_ERR_NOT_FOUND));
        REQUIRE(get_number(all_procs[rank], "internal", LOCAL_ONLY) == PMIX_ERR_NOT_FOUND);
    }
}

static size_t select_size(pmix_rank_t rank, int round) {
    return (size_t[]){0, 1, 3000, 40000, 300000}[(rank * 2 + round) % 5];
}

static long get_store_size(void) {
    long blocks = 0;
    char command[128];
    sprintf(command, "stat -Lc %%b $(find /proc/%d/fd -lname '*wireup-store*')", getpid());
    REQUIRE(fscanf(popen(command, "r"), "%ld", &blocks) == 1);
    return blocks * 512;
}

static void modex_omits_overwritten_values(void) {
    static char bytes[100000];
    for (int round = 0; my_proc.rank == victim && round < 50; round++) {
        bytes[0] = round;
        OK(PMIx_Put(PMIX_GLOBAL, "blob", &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, sizeof bytes}}));
    }
    OK(PMIx_Commit());
    OK(PMIx_Fence(NULL, 0, COLLECT));
    REQUIRE(get_typed_value(all_procs[victim], "blob", PMIX_BYTE_OBJECT)->data.bo.bytes[0] == 49);
    REQUIRE(is_same_node(victim) || get_store_size() < 25 * (long)sizeof bytes);
}

enum { BLOB_BYTES = 1 << 20 };

static void put_blob(const char *key, char first_byte) {
    static char bytes[BLOB_BYTES];
    bytes[0] = first_byte;
    OK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, sizeof bytes}}));
    OK(PMIx_Commit());
}

static void overlapping_fences_store_each_value_once(void) {
    struct completion *calls[40];
    put_blob("blob", my_proc.rank);
    // The victim is late, so that the other ranks have all their fences in flight.
    if (my_proc.rank == victim) wait_for_step(peer1, "called");
    for (size_t i = 0; i < COUNT(calls); i++)
        OK(PMIx_Fence_nb(NULL, 0, COLLECT, on_complete, calls[i] = new_completion()));
    if (my_proc.rank == peer1) signal_step("called");
    for (size_t i = 0; i < COUNT(calls); i++) OK(wait_for_completion(calls[i]));
    REQUIRE(get_typed_value(all_procs[peer2], "blob", PMIX_BYTE_OBJECT)->data.bo.bytes[0] == (char)peer2);
    REQUIRE(get_store_size() < 4 * RANK_COUNT * BLOB_BYTES);
}

static void direct_modex_omits_large_values_until_they_are_requested(void) {
    char key[32];
    for (int i = 0; my_proc.rank == victim && i < 16; i++) sprintf(key, "blob %d", i), put_blob(key, i);
    if (my_proc.rank == victim) signal_step("committed");
    wait_for_step(victim, "committed");
    REQUIRE(is_same_node(victim) || get_store_size() < 8 * BLOB_BYTES);
    barrier();
    for (int i = 15; i >= 0; i--) {
        pmix_value_t *value;
        sprintf(key, "blob %d", i);
        OK(PMIx_Get(&all_procs[victim], key, NO_INFO, &value));
        REQUIRE(value->data.bo.bytes[0] == i);
    }
    barrier();
}

static void global_put_replaces_remote_put_in_group_context(void) {
    struct group group = construct_group("g", all_procs, RANK_COUNT, NO_INFO);
    OK(group.status);
    put_and_commit(PMIX_REMOTE, "key", 1), put_and_commit(PMIX_GLOBAL, "key", 2);
    OK(PMIx_Fence(NULL, 0, COLLECT));
    for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++)
        REQUIRE(get_number(all_procs[rank], "key", INFO_LIST(size_info(PMIX_GROUP_CONTEXT_ID, group.context_id))) == 2);
    OK(PMIx_Group_destruct("g", NO_INFO));
}

static void get_returns_latest_put_of_any_size(void) {
    static char bytes[300000];
    for (int round = 0; round < 5; round++) {
        memset(bytes, my_proc.rank * 8 + round, sizeof bytes);
        OK(PMIx_Put(PMIX_GLOBAL, "blob",
                    &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, select_size(my_proc.rank, round)}}));
        OK(PMIx_Commit());
        OK(PMIx_Fence(NULL, 0, COLLECT));
        for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++) {
            pmix_byte_object_t actual = get_typed_value(all_procs[rank], "blob", PMIX_BYTE_OBJECT)->data.bo;
            memset(bytes, rank * 8 + round, sizeof bytes);
            REQUIRE(actual.size == select_size(rank, round) &&
                    (!actual.size || memcmp(actual.bytes, bytes, actual.size) == 0));
        }
        barrier();
    }
}

static void subset_fence_collects_all_keys(void) {
    char key[32];
    for (int k = 0; k < 2000; k++) sprintf(key, "key %d", k), put_and_commit(PMIX_GLOBAL, key, k + my_proc.rank);
    for (pmix_rank_t stride = 1; stride < RANK_COUNT; stride++) {
        pmix_proc_t pair[] = {my_proc, all_procs[my_proc.rank ^ stride]};
        OK(PMIx_Fence(pair, 2, COLLECT));
        for (int k = 0; k < 2000; k++)
            sprintf(key, "key %d", k), REQUIRE(get_number(pair[1], key, LOCAL_ONLY) == k + pair[1].rank);
    }
    EXPECT(PMIX_ERR_NOT_A_MEMBER, PMIx_Fence(&all_procs[my_proc.rank ^ 1], 1, NO_INFO));
}

static void on_value(pmix_status_t status, pmix_value_t *value, void *data) {
    if (value) ((struct completion *)data)->group.context_id = value->data.size;
    on_complete(status, data);
}

static void get_fetches_value_by_direct_modex(void) {
    struct completion *call = new_completion();
    pmix_proc_t next = all_procs[(my_proc.rank + 1) % RANK_COUNT];
    OK(PMIx_Get_nb(&next, "late", INFO_LIST(timeout_info(100)), on_value, call));
    REQUIRE(get_number(next, "late", INFO_LIST(true_info(PMIX_IMMEDIATE))) == PMIX_ERR_NOT_FOUND);
    barrier();
    put_and_commit(PMIX_GLOBAL, "late", my_proc.rank);
    OK(wait_for_completion(call));
    REQUIRE(call->group.context_id == next.rank);
    barrier();
    put_and_commit(PMIX_GLOBAL, "late", 99);
    barrier();
    REQUIRE(get_number(next, "late", INFO_LIST(true_info(PMIX_GET_REFRESH_CACHE))) == 99);
    barrier();
}

static void get_of_missing_key_does_not_hang(void) {
    put_and_commit(PMIX_GLOBAL, "other", 1);
    pmix_info_t timeout = timeout_info(1);
    bool has_timeout = my_proc.rank % 2;
    REQUIRE(get_number(all_procs[my_proc.rank ^ 3], "never", &timeout, has_timeout) ==
            (has_timeout ? PMIX_ERR_TIMEOUT : PMIX_ERR_NOT_FOUND));
    barrier();
}

static void fence_and_get_fail_on_lost_rank(void) {
    barrier();
    if (my_proc.rank == victim) sleep_briefly(), raise(SIGKILL);
    REQUIRE(get_number(all_procs[victim], "never", NO_INFO) == PMIX_ERR_NOT_FOUND);
    for (int round = 0; round < 3; round++) EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, COLLECT));
    OK(PMIx_Fence((pmix_proc_t[]){all_procs[peer1], all_procs[peer2], all_procs[peer3]}, 3, NO_INFO));
}

static void clean_exit_fails_fence_without_event(void) {
    REQUIRE(PMIx_Register_event_handler(NULL, 0, NO_INFO, record_event, NULL, NULL) >= 0);
    if (my_proc.rank == victim) return;
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, NO_INFO));
    finalize();
    REQUIRE(event_count == 0);
}

static void fence_times_out_on_all_ranks(void) {
    if (my_proc.rank == victim) wait_for_step(peer1, "timed out");
    EXPECT(PMIX_ERR_TIMEOUT, PMIx_Fence(NULL, 0, INFO_LIST(timeout_info(my_proc.rank == peer2))));
    signal_step("timed out");
    barrier();
}

static void concurrent_fences_complete_in_order(void) {
    struct completion *calls[200];
    for (size_t i = 0; i < COUNT(calls); i++) {
        put_and_commit(PMIX_GLOBAL, "round", i);
        OK(PMIx_Fence_nb(NULL, 0, COLLECT, on_complete, calls[i] = new_completion()));
    }
    for (size_t i = 0; i < COUNT(calls); i++) {
        OK(wait_for_completion(calls[i]));
        REQUIRE(get_number(all_procs[my_proc.rank ^ 3], "round", LOCAL_ONLY) >= (long)i);
    }
}

static void fence_sequence_continues_across_finalize(void) {
    for (int session = 0; session < 5; session++) {
        barrier();
        for (pmix_rank_t cycle = 0; cycle < my_proc.rank; cycle++) {
            finalize();
            OK(PMIx_Init(NULL, NULL, 0));
        }
    }
}

static void *cycle_groups(void *name) {
    for (int round = 0; round < 100; round++) {
        OK(construct_group(name, all_procs, RANK_COUNT, NO_INFO).status);
        put_and_commit(PMIX_GLOBAL, name, round);
        pmix_proc_t group = make_proc(name, PMIX_RANK_WILDCARD);
        OK(PMIx_Fence(&group, 1, COLLECT));
        REQUIRE(get_number(all_procs[my_proc.rank ^ 3], name, LOCAL_ONLY) == round);
        OK(PMIx_Group_destruct(name, NO_INFO));
    }
    return NULL;
}

static void threads_and_forked_children_do_not_interfere(void) {
    char *names[] = {"a", "b", "c"};
    pthread_t threads[COUNT(names)];
    pid_t child = fork();
    if (child == 0) _exit(PMIx_Finalize(NULL, 0));
    int status = -1;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    for (size_t i = 0; i < COUNT(names); i++) pthread_create(&threads[i], NULL, cycle_groups, names[i]);
    REQUIRE(system("true") == 0);
    for (size_t i = 0; i < COUNT(names); i++) pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(job_data_has_standard_types, 4),
        SCENARIO(get_honors_put_scope, 4),
        SCENARIO(get_returns_latest_put_of_any_size, 4),
        SCENARIO(modex_omits_overwritten_values, 4),
        SCENARIO(overlapping_fences_store_each_value_once, 4),
        SCENARIO(direct_modex_omits_large_values_until_they_are_requested, 4),
        SCENARIO(global_put_replaces_remote_put_in_group_context, 4),
        SCENARIO(subset_fence_collects_all_keys, 4),
        SCENARIO(get_fetches_value_by_direct_modex, 4),
        SCENARIO(get_of_missing_key_does_not_hang, 4),
        SCENARIO(fence_and_get_fail_on_lost_rank, 3),
        SCENARIO(clean_exit_fails_fence_without_event, 4),
        SCENARIO(fence_times_out_on_all_ranks, 4),
        SCENARIO(concurrent_fences_complete_in_order, 4),
        SCENARIO(fence_sequence_continues_across_finalize, 4),
        SCENARIO(threads_and_forked_children_do_not_interfere, 4),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
