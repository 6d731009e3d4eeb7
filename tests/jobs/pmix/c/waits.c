/* Calls that wait for another rank's key, or for a rank that they cannot name: when they end, and
 * when they must not. */
#include <pthread.h>

#include "harness.h"

/* Longer than the 2 s for which a Get waits for a key that is not expected. */
#define LATE_SECONDS 3

static void collect(void) { OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA)))); }

static pmix_status_t wait_for_name(const char *key) {
    pmix_pdata_t result = {0};
    strcpy(result.key, key);
    return PMIx_Lookup(&result, 1, INFO_LIST(make_info(PMIX_WAIT, &(int){0}, PMIX_INT)));
}

static void publish_name(const char *key) { OK(PMIx_Publish(INFO_LIST(size_info(key, 1)))); }

static void get_late_key(const pmix_info_t *directives, size_t count) {
    if (my_proc.rank == victim) {
        sleep(LATE_SECONDS);
        put_and_commit(PMIX_GLOBAL, "late", 7);
    } else {
        REQUIRE(get_number(all_procs[victim], "late", directives, count) == 7);
    }
    barrier();
}

static void get_waits_for_late_key_of_rank_that_has_committed(void) {
    put_and_commit(PMIX_GLOBAL, "early", 1);
    barrier();
    get_late_key(NO_INFO);
}

static void get_with_zero_timeout_waits_after_collecting_fence(void) {
    put_and_commit(PMIX_GLOBAL, "early", 1);
    collect();
    get_late_key(INFO_LIST(timeout_info(0)));
}

/* The owner stays outside PMIx, so that only the collecting fence can end the Get. */
static void get_fails_after_collecting_fence_if_commit_was_empty(void) {
    OK(PMIx_Commit());
    collect();
    if (my_proc.rank == peer1) {
        REQUIRE(get_number(all_procs[victim], "optional", NO_INFO) == PMIX_ERR_NOT_FOUND);
        signal_step("done");
    }
    while (get_number(all_procs[peer1], "done", INFO_LIST(timeout_info(1))) != 1) sleep_briefly();
    barrier();
}

/* The other two ranks keep making calls, so that the job is not deadlocked. */
static void get_fails_if_owner_waits_for_caller_in_collective(void) {
    pmix_proc_t pair[] = {all_procs[victim], all_procs[peer1]};
    if (my_proc.rank == peer1) {
        REQUIRE(get_number(all_procs[victim], "never", NO_INFO) == PMIX_ERR_NOT_FOUND);
        signal_step("done");
    }
    if (my_proc.rank == peer1 || my_proc.rank == victim) OK(PMIx_Fence(pair, 2, NO_INFO));
    wait_for_step(peer1, "done");
}

static void on_value(pmix_status_t status, pmix_value_t *value, void *data) {
    (void)value;
    on_complete(status, data);
}

static void get_keeps_waiting_if_caller_is_in_owners_collective(void) {
    struct completion *get = new_completion();
    if (my_proc.rank == peer1) OK(PMIx_Get_nb(&all_procs[victim], "after", NO_INFO, on_value, get));
    if (my_proc.rank == peer2) sleep(LATE_SECONDS + 1);
    barrier();
    if (my_proc.rank == victim) put_and_commit(PMIX_GLOBAL, "after", 1);
    if (my_proc.rank == peer1) OK(wait_for_completion(get));
    barrier();
}

static void gets_in_cycle_fail(void) {
    REQUIRE(get_number(all_procs[(my_proc.rank + 1) % RANK_COUNT], "never", NO_INFO) == PMIX_ERR_NOT_FOUND);
}

static void added_members_fail_if_leader_exits(void) {
    if (my_proc.rank != victim) EXPECT(PMIX_GROUP_CONSTRUCT_ABORT, construct_group("g", NULL, 0, NO_INFO).status);
}

static void lookup_fails_if_publisher_exits(void) {
    if (my_proc.rank != victim) EXPECT(PMIX_ERR_NOT_FOUND, wait_for_name("port"));
}

/* Only the lookup fails, and its caller then completes the fence. */
static void fence_survives_deadlock_with_lookup(void) {
    if (my_proc.rank == victim) EXPECT(PMIX_ERR_NOT_FOUND, wait_for_name("port"));
    barrier();
}

static void mismatched_collectives_time_out(void) {
    if (my_proc.rank == victim) EXPECT(PMIX_ERR_TIMEOUT, construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
    else EXPECT(PMIX_ERR_TIMEOUT, PMIx_Fence(NULL, 0, NO_INFO));
    /* A rank that exited before both had timed out would count as lost in the other collective. */
    signal_step("done");
    for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++) wait_for_step(rank, "done");
}

/* It publishes after the launcher has seen every rank blocked. */
static void *publish_later(void *unused) {
    sleep(9);
    publish_name("port");
    return unused;
}

static void lookup_keeps_waiting_if_any_rank_has_another_thread(void) {
    pthread_t thread;
    if (my_proc.rank == victim) REQUIRE(pthread_create(&thread, NULL, publish_later, NULL) == 0);
    OK(wait_for_name("port"));
    if (my_proc.rank == victim) pthread_join(thread, NULL);
    barrier();
}

/* Longer than the --node-timeout with which these scenarios run. */
static void sleep_past_node_timeout(void) { sleep(5); }

static void reported_failure_does_not_end_later_waits(void) {
    if (my_proc.rank == victim) raise(SIGKILL);
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, NO_INFO));
    if (my_proc.rank == peer1) {
        sleep_past_node_timeout();
        publish_name("port");
        pmix_info_t added = array_info(PMIX_GROUP_ADD_MEMBERS, PMIX_PROC, &all_procs[peer2], 1);
        OK(construct_group("g", &my_proc, 1, &added, 1).status);
    } else if (my_proc.rank == peer2) {
        OK(construct_group("g", NULL, 0, NO_INFO).status);
    } else {
        OK(wait_for_name("port"));
    }
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_GROUP_FT_COLLECTIVE))));
}

static void failure_ends_only_first_wait(void) {
    if (my_proc.rank == victim) raise(SIGKILL);
    if (my_proc.rank == peer1) {
        wait_for_step(peer2, "aborted");
        sleep_past_node_timeout();
        publish_name("port");
    } else if (my_proc.rank == peer2) {
        EXPECT(PMIX_ERR_LOST_CONNECTION, wait_for_name("port"));
        signal_step("aborted");
        OK(wait_for_name("port"));
    }
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_GROUP_FT_COLLECTIVE))));
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(get_waits_for_late_key_of_rank_that_has_committed, 4),
        SCENARIO(get_with_zero_timeout_waits_after_collecting_fence, 4),
        SCENARIO(get_fails_after_collecting_fence_if_commit_was_empty, 4),
        SCENARIO(get_fails_if_owner_waits_for_caller_in_collective, 4),
        SCENARIO(get_keeps_waiting_if_caller_is_in_owners_collective, 4),
        SCENARIO(gets_in_cycle_fail, 4),
        SCENARIO(added_members_fail_if_leader_exits, 4),
        SCENARIO(lookup_fails_if_publisher_exits, 4),
        SCENARIO(fence_survives_deadlock_with_lookup, 4),
        SCENARIO(mismatched_collectives_time_out, 4),
        SCENARIO(lookup_keeps_waiting_if_any_rank_has_another_thread, 4),
        SCENARIO(reported_failure_does_not_end_later_waits, 3),
        SCENARIO(failure_ends_only_first_wait, 3),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
