/* One scenario for each rule in the manual page of PMIx_Group_destruct. */
#include "harness.h"

#define NOTIFY PMIX_GROUP_NOTIFY_TERMINATION

static void construct_with_all_ranks(const char *name, const pmix_info_t *directives, size_t count) {
    OK(construct_group(name, all_procs, RANK_COUNT, directives, count).status);
}

static void construct_and_kill_victim(const pmix_info_t *directives, size_t count) {
    subscribe_to_event(PMIX_GROUP_MEMBER_FAILED);
    construct_with_all_ranks("g", directives, count);
    barrier();
    if (my_proc.rank == victim) sleep_briefly(), raise(SIGKILL);
}

static void expect_failure_events(size_t count) {
    finalize();
    REQUIRE(event_count == count);
    REQUIRE(count == 0 || (events[0].affected == victim && strcmp(events[0].name, "g") == 0));
}

static void destruct_waits_for_every_member(void) {
    construct_with_all_ranks("g", NO_INFO);
    if (my_proc.rank == victim) sleep_briefly(), signal_step("called");
    OK(PMIx_Group_destruct("g", NO_INFO));
    /* A refresh does not wait for the key. */
    REQUIRE(get_number(all_procs[victim], "called", INFO_LIST(true_info(PMIX_GET_REFRESH_CACHE))) == 1);
    barrier();
}

static void destruct_frees_name_but_not_context_id(void) {
    size_t context_ids[50];
    for (size_t i = 0; i < COUNT(context_ids); i++) {
        context_ids[i] =
            construct_group("g", all_procs, RANK_COUNT, INFO_LIST(true_info(PMIX_GROUP_ASSIGN_CONTEXT_ID))).context_id;
        for (size_t k = 0; k < i; k++) REQUIRE(context_ids[k] != context_ids[i]);
        OK(PMIx_Group_destruct("g", NO_INFO));
        EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("g", NO_INFO));
    }
}

static void concurrent_destructs_complete_in_any_order(void) {
    enum { GROUPS = 600 };
    static char names[GROUPS][16];
    static struct completion *calls[GROUPS];
    const int strides[RANK_COUNT] = {1, 7, 11, GROUPS - 1};
    for (int i = 0; i < GROUPS; i++) {
        int g = i * strides[my_proc.rank] % GROUPS;
        snprintf(names[g], sizeof names[g], "g%d", g);
        OK(PMIx_Group_construct_nb(names[g], all_procs, RANK_COUNT, NO_INFO, on_group, calls[g] = new_completion()));
    }
    for (int g = 0; g < GROUPS; g++) OK(wait_for_completion(calls[g]));
    for (int i = 0; i < GROUPS; i++) {
        int g = i * strides[RANK_COUNT - 1 - my_proc.rank] % GROUPS;
        OK(PMIx_Group_destruct_nb(names[g], NO_INFO, on_complete, calls[g] = new_completion()));
    }
    for (int g = 0; g < GROUPS; g++) OK(wait_for_completion(calls[g]));
}

static void destruct_fails_on_lost_member_by_default(void) {
    construct_and_kill_victim(NO_INFO);
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("g", NO_INFO));
    EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("g", NO_INFO));
    expect_failure_events(0);
}

static void destruct_inherits_notify_termination_from_construct(void) {
    construct_and_kill_victim(INFO_LIST(true_info(NOTIFY)));
    OK(PMIx_Group_destruct("g", NO_INFO));
    expect_failure_events(1);
}

static void destruct_directive_overrides_notify_termination(void) {
    bool notify = my_proc.rank % 2;
    construct_and_kill_victim(INFO_LIST(bool_info(NOTIFY, !notify)));
    EXPECT(notify ? PMIX_SUCCESS : PMIX_ERR_LOST_CONNECTION,
           PMIx_Group_destruct("g", INFO_LIST(bool_info(NOTIFY, notify))));
    expect_failure_events(notify);
}

static void destruct_reports_member_lost_before_call(void) {
    subscribe_to_event(PMIX_EVENT_PROC_TERMINATED);
    construct_and_kill_victim(NO_INFO);
    wait_for_event(PMIX_EVENT_PROC_TERMINATED);
    struct completion *call = new_completion();
    OK(PMIx_Group_destruct_nb("g", INFO_LIST(true_info(NOTIFY)), on_complete, call));
    OK(wait_for_completion(call));
    /* The event is delivered before the callback. */
    REQUIRE(count_events(PMIX_GROUP_MEMBER_FAILED) == 1);
}

static void destruct_reports_each_lost_member(void) {
    construct_and_kill_victim(INFO_LIST(true_info(NOTIFY)));
    if (my_proc.rank == peer1) _exit(0);
    OK(PMIx_Group_destruct("g", NO_INFO));
    finalize();
    REQUIRE(event_count == 2 && (1 << events[0].affected | 1 << events[1].affected) == (1 << victim | 1 << peer1));
}

static void finalized_member_is_lost_to_group_but_not_job(void) {
    subscribe_to_event(PMIX_GROUP_MEMBER_FAILED);
    construct_with_all_ranks("g", INFO_LIST(true_info(NOTIFY)));
    if (my_proc.rank == victim) {
        finalize();
        OK(PMIx_Init(NULL, NULL, 0));
        EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("g", NO_INFO));
    } else {
        OK(PMIx_Group_destruct("g", NO_INFO));
    }
    barrier();
    expect_failure_events(my_proc.rank != victim);
}

/* If each destruct took one second, this scenario would exceed the job's timeout. */
static void finalized_member_delays_at_most_one_destruct(void) {
    char names[150][16];
    for (int g = 0; g < (int)COUNT(names); g++)
        sprintf(names[g], "g%d", g), construct_with_all_ranks(names[g], NO_INFO);
    if (my_proc.rank == victim) return;
    for (size_t g = 0; g < COUNT(names); g++) EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct(names[g], NO_INFO));
}

static void finalize_during_destruct_fails_next_attempt(void) {
    construct_with_all_ranks("g", NO_INFO);
    if (my_proc.rank == victim) {
        OK(PMIx_Group_destruct_nb("g", NO_INFO, on_complete, new_completion()));
        finalize();
        OK(PMIx_Init(NULL, NULL, 0));
        signal_step("reinitialized");
    } else {
        wait_for_step(victim, "reinitialized");
        if (my_proc.rank == peer2) wait_for_step(peer1, "timed out");
        EXPECT(PMIX_ERR_TIMEOUT, PMIx_Group_destruct("g", INFO_LIST(timeout_info(1))));
        signal_step("timed out");
        EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("g", NO_INFO));
    }
    barrier();
}

static void destruct_times_out_on_all_ranks_and_keeps_group(void) {
    construct_with_all_ranks("g", NO_INFO);
    if (my_proc.rank == victim) wait_for_step(peer1, "timed out");
    /* One caller's timeout applies to all callers, and may have any integer type. */
    pmix_info_t timeout = make_info(PMIX_TIMEOUT, &(uint8_t){1}, PMIX_UINT8);
    EXPECT(PMIX_ERR_TIMEOUT, PMIx_Group_destruct("g", &timeout, my_proc.rank == peer2));
    signal_step("timed out");
    pmix_proc_t group = make_proc("g", PMIX_RANK_WILDCARD);
    OK(PMIx_Fence(&group, 1, NO_INFO));
    OK(PMIx_Group_destruct("g", INFO_LIST(timeout_info(100))));
}

static void destruct_times_out_on_stopped_member(void) {
    construct_with_all_ranks("g", NO_INFO);
    if (my_proc.rank == victim) {
        /* The child sends SIGCONT repeatedly, because the parent may stop after the first signal. */
        pid_t child = fork();
        while (child == 0) sleep(2), kill(getppid(), SIGCONT);
        raise(SIGSTOP);
        kill(child, SIGKILL);
        wait_for_step(peer1, "timed out");
    }
    EXPECT(PMIX_ERR_TIMEOUT, PMIx_Group_destruct("g", INFO_LIST(timeout_info(1), true_info(NOTIFY))));
    signal_step("timed out");
    OK(PMIx_Group_destruct("g", NO_INFO));
}

static void invalid_destruct_fails_without_callback(void) {
    char long_name[PMIX_MAX_NSLEN + 2] = {0};
    struct completion *unused_call = new_completion();
    memset(long_name, 'x', PMIX_MAX_NSLEN + 1);
    const char *invalid_names[] = {NULL, "", long_name};
    for (size_t i = 0; i < COUNT(invalid_names); i++) {
        EXPECT(PMIX_ERR_BAD_PARAM, PMIx_Group_destruct(invalid_names[i], NO_INFO));
        EXPECT(PMIX_ERR_BAD_PARAM, PMIx_Group_destruct_nb(invalid_names[i], NO_INFO, on_complete, unused_call));
    }
    long_name[PMIX_MAX_NSLEN] = 0;
    EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct_nb(long_name, NO_INFO, on_complete, unused_call));
    construct_with_all_ranks(long_name, NO_INFO);
    EXPECT(PMIX_ERR_BAD_PARAM, PMIx_Group_destruct(long_name, INFO_LIST(make_info(PMIX_TIMEOUT, "soon", PMIX_STRING))));
    EXPECT(PMIX_ERR_NOT_SUPPORTED,
           PMIx_Group_destruct(long_name, INFO_LIST(mark_required(true_info("no.such.thing")))));
    OK(PMIx_Group_destruct(long_name, INFO_LIST(true_info("no.such.thing"))));
    finalize();
    EXPECT(PMIX_ERR_INIT, PMIx_Group_destruct("g", NO_INFO));
    EXPECT(PMIX_ERR_INIT, PMIx_Group_destruct_nb("g", NO_INFO, on_complete, unused_call));
    REQUIRE(unused_call->call_count == 0);
}

static void destruct_nb_callback_waits_for_every_member(void) {
    construct_with_all_ranks("g", NO_INFO);
    struct completion *call = new_completion();
    if (my_proc.rank == victim)
        for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++)
            if (rank != victim) wait_for_step(rank, "still waiting");
    OK(PMIx_Group_destruct_nb("g", NO_INFO, on_complete, call));
    if (my_proc.rank != victim) {
        sleep_briefly();
        REQUIRE(call->call_count == 0);
        EXPECT(PMIX_ERR_RESOURCE_BUSY, PMIx_Group_destruct("g", NO_INFO));
        signal_step("still waiting");
    }
    OK(wait_for_completion(call));
    finalize();
    REQUIRE(call->call_count == 1);
}

static void destruct_from_callback(pmix_status_t status, void *data) {
    OK(status);
    EXPECT(PMIX_ERR_WOULD_BLOCK, PMIx_Group_destruct("h", NO_INFO));
    OK(PMIx_Group_destruct_nb("h", NO_INFO, on_complete, data));
}

static void callback_can_call_destruct_nb_but_not_destruct(void) {
    construct_with_all_ranks("g", NO_INFO), construct_with_all_ranks("h", NO_INFO);
    struct completion *call = new_completion();
    OK(PMIx_Group_destruct_nb("g", NO_INFO, destruct_from_callback, call));
    OK(wait_for_completion(call));
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(destruct_waits_for_every_member, 4),
        SCENARIO(destruct_frees_name_but_not_context_id, 4),
        SCENARIO(concurrent_destructs_complete_in_any_order, 4),
        SCENARIO(destruct_fails_on_lost_member_by_default, 3),
        SCENARIO(destruct_inherits_notify_termination_from_construct, 3),
        SCENARIO(destruct_directive_overrides_notify_termination, 3),
        SCENARIO(destruct_reports_member_lost_before_call, 3),
        SCENARIO(destruct_reports_each_lost_member, 2),
        SCENARIO(finalized_member_is_lost_to_group_but_not_job, 4),
        SCENARIO(finalized_member_delays_at_most_one_destruct, 4),
        SCENARIO(finalize_during_destruct_fails_next_attempt, 4),
        SCENARIO(destruct_times_out_on_all_ranks_and_keeps_group, 4),
        SCENARIO(destruct_times_out_on_stopped_member, 4),
        SCENARIO(invalid_destruct_fails_without_callback, 4),
        SCENARIO(destruct_nb_callback_waits_for_every_member, 4),
        SCENARIO(callback_can_call_destruct_nb_but_not_destruct, 4),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
