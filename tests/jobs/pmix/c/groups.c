/* Scenarios for group construct, invite, join and leave. */
#include "harness.h"

static pmix_status_t fence_group(const char *name) {
    pmix_proc_t group = make_proc(name, PMIX_RANK_WILDCARD);
    return PMIx_Fence(&group, 1, NO_INFO);
}

/* Checks that the group has `size` members with the same context ID, runs a modex in it, and destructs it. */
static void check_and_destruct(const char *name, struct group group, size_t size) {
    OK(group.status);
    REQUIRE(group.size == size);
    pmix_proc_t wildcard = make_proc(name, PMIX_RANK_WILDCARD);
    put_and_commit(PMIX_GLOBAL, "context", group.context_id), put_and_commit(PMIX_GLOBAL, "rank", my_proc.rank);
    OK(PMIx_Fence(&wildcard, 1, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
    REQUIRE(get_number(wildcard, PMIX_JOB_SIZE, NO_INFO) == (long)size);
    for (size_t i = 0; i < size; i++) {
        REQUIRE(get_number(make_proc(name, i), "context", INFO_LIST(true_info(PMIX_OPTIONAL))) ==
                (long)group.context_id);
        REQUIRE(get_number(make_proc(name, i), "rank", INFO_LIST(true_info(PMIX_OPTIONAL))) == group.ranks[i]);
    }
    OK(PMIx_Group_destruct(name, NO_INFO));
}

static void construct_accepts_members_in_any_order(void) {
    pmix_proc_t rotated[RANK_COUNT];
    for (int i = 0; i < RANK_COUNT; i++) rotated[i] = all_procs[(my_proc.rank + i) % RANK_COUNT];
    check_and_destruct("g",
                       my_proc.rank ? construct_group("g", rotated, RANK_COUNT, NO_INFO)
                                    : construct_group("g", &job_wildcard, 1, NO_INFO),
                       RANK_COUNT);
}

static void disjoint_groups_can_share_name(void) {
    for (int stride = 1; stride <= 2; stride++) {
        struct group group =
            construct_group("g", (pmix_proc_t[]){my_proc, all_procs[my_proc.rank ^ stride]}, 2, NO_INFO);
        check_and_destruct("g", group, 2);
        barrier();
        REQUIRE(get_number(all_procs[my_proc.rank ^ 3], "context", INFO_LIST(true_info(PMIX_GET_REFRESH_CACHE))) !=
                (long)group.context_id);
        barrier();
    }
}

static void construct_rejects_invalid_arguments(void) {
    EXPECT(PMIX_ERR_NOT_A_MEMBER, construct_group("g", &all_procs[my_proc.rank ^ 1], 1, NO_INFO).status);
    EXPECT(PMIX_ERR_BAD_PARAM,
           construct_group("g", (pmix_proc_t[]){my_proc, make_proc(my_proc.nspace, RANK_COUNT)}, 2, NO_INFO).status);
    EXPECT(PMIX_ERR_NOT_FOUND,
           construct_group("g", (pmix_proc_t[]){my_proc, make_proc("nowhere", 0)}, 2, NO_INFO).status);
    EXPECT(PMIX_ERR_BAD_PARAM, construct_group("g", &my_proc, 1, INFO_LIST(size_info(PMIX_GROUP_INFO, 7))).status);
    OK(construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
    EXPECT(PMIX_ERR_EXISTS, construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
    OK(PMIx_Group_destruct("g", NO_INFO));
}

static void construct_honors_final_membership_order(void) {
    pmix_proc_t order[] = {all_procs[2], all_procs[0], all_procs[3], all_procs[1]};
    pmix_info_t directive = array_info(PMIX_GROUP_FINAL_MEMBERSHIP_ORDER, PMIX_PROC, order, RANK_COUNT);
    struct group group = construct_group("g", all_procs, RANK_COUNT, &directive, my_proc.rank == victim);
    for (int i = 0; i < RANK_COUNT; i++) REQUIRE(group.ranks[i] == order[i].rank);
    check_and_destruct("g", group, RANK_COUNT);
}

static void group_info_is_readable_after_destruct(void) {
    size_t context_ids[3];
    OK(PMIx_Put(PMIX_REMOTE, "uncommitted", &(pmix_value_t){.type = PMIX_SIZE, .data.size = my_proc.rank}));
    for (size_t i = 0; i < COUNT(context_ids); i++) {
        pmix_info_t shared = size_info(PMIX_GROUP_LOCAL_CID, 100 * i + my_proc.rank);
        context_ids[i] =
            construct_group("g", all_procs, RANK_COUNT, INFO_LIST(array_info(PMIX_GROUP_INFO, PMIX_INFO, &shared, 1)))
                .context_id;
        OK(PMIx_Group_destruct("g", NO_INFO));
    }
    for (size_t i = 0; i < COUNT(context_ids); i++)
        for (long rank = 0; rank < RANK_COUNT; rank++) {
            pmix_info_t qualifier = size_info(PMIX_GROUP_CONTEXT_ID, context_ids[i]);
            REQUIRE(get_number(all_procs[rank], PMIX_GROUP_LOCAL_CID, &qualifier, 1) == 100 * (long)i + rank);
            REQUIRE(get_number(all_procs[rank], "uncommitted", INFO_LIST(true_info(PMIX_OPTIONAL), qualifier)) == rank);
        }
}

static void kill_victim(void) {
    barrier();
    if (my_proc.rank == victim) sleep_briefly(), raise(SIGKILL);
}

static void construct_aborts_on_lost_member(void) {
    subscribe_to_event(PMIX_GROUP_MEMBER_FAILED);
    kill_victim();
    for (int attempt = 0; attempt < 3; attempt++)
        EXPECT(PMIX_GROUP_CONSTRUCT_ABORT, construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
    check_and_destruct(
        "g", construct_group("g", (pmix_proc_t[]){all_procs[peer1], all_procs[peer2], all_procs[peer3]}, 3, NO_INFO),
        3);
    finalize();
    REQUIRE(event_count == 0);
}

static void ft_construct_excludes_lost_member(void) {
    subscribe_to_event(PMIX_GROUP_MEMBER_FAILED), subscribe_to_event(PMIX_GROUP_MEMBERSHIP_UPDATE);
    kill_victim();
    struct group group = construct_group("g", all_procs, RANK_COUNT, INFO_LIST(true_info(PMIX_GROUP_FT_COLLECTIVE)));
    REQUIRE(!has_member(group, victim));
    check_and_destruct("g", group, 3);
    finalize();
    REQUIRE(event_count == 2 && wait_for_event(PMIX_GROUP_MEMBER_FAILED).affected == victim);
    REQUIRE(wait_for_event(PMIX_GROUP_MEMBERSHIP_UPDATE).group.size == 3);
}

static void destruct_does_not_wait_for_aborted_member(void) {
    subscribe_to_event(PMIX_GROUP_MEMBER_FAILED);
    kill_victim();
    struct group group = construct_group("g", all_procs, RANK_COUNT,
                                         INFO_LIST(bool_info(PMIX_GROUP_FT_COLLECTIVE, my_proc.rank != peer1),
                                                   bool_info(PMIX_GROUP_LEADER, my_proc.rank == peer2)));
    EXPECT(my_proc.rank == peer1 ? PMIX_GROUP_CONSTRUCT_ABORT : PMIX_SUCCESS, group.status);
    if (my_proc.rank != peer1) OK(PMIx_Group_destruct("g", NO_INFO));
    finalize();
    /* Only a declared leader is notified of the lost member. */
    REQUIRE(event_count == (my_proc.rank == peer2));
}

static void construct_can_be_retried_after_timeout(void) {
    if (my_proc.rank == victim) wait_for_step(peer1, "timed out");
    EXPECT(PMIX_ERR_TIMEOUT,
           construct_group("g", all_procs, RANK_COUNT, INFO_LIST(timeout_info(my_proc.rank == peer2))).status);
    signal_step("timed out");
    check_and_destruct("g", construct_group("g", all_procs, RANK_COUNT, NO_INFO), RANK_COUNT);
}

static void construct_includes_members_added_by_one_leader(void) {
    pmix_proc_t leaders[] = {all_procs[victim], all_procs[peer1]}, added[] = {all_procs[peer2], all_procs[peer3]};
    pmix_info_t add_members = array_info(PMIX_GROUP_ADD_MEMBERS, PMIX_PROC, added, 2);
    for (int round = 0; round < 3; round++) {
        if (my_proc.rank == (round ? peer2 : victim)) sleep_briefly();
        bool is_leader = my_proc.rank == victim || my_proc.rank == peer1;
        check_and_destruct("g",
                           is_leader ? construct_group("g", leaders, 2, &add_members, my_proc.rank == peer1)
                                     : construct_group("g", NULL, 0, NO_INFO),
                           RANK_COUNT);
    }
}

static struct group bootstrap_group(const char *name, pmix_info_t extra_directive) {
    if (my_proc.rank == victim) return construct_group(name, NULL, 0, &extra_directive, 1);
    pmix_info_t add_members = array_info(PMIX_GROUP_ADD_MEMBERS, PMIX_PROC, &all_procs[victim], my_proc.rank == peer2);
    return construct_group(name, &my_proc, 1,
                           INFO_LIST(size_info(PMIX_GROUP_BOOTSTRAP, 3), add_members, extra_directive));
}

static void bootstrap_constructs_group_of_leaders(void) {
    const char *names[] = {"a", "a", "b", "c", "d", "e"};
    for (size_t i = 0; i < COUNT(names); i++)
        check_and_destruct(names[i], bootstrap_group(names[i], timeout_info(0)), RANK_COUNT);
}

static void ft_bootstrap_excludes_lost_added_member(void) {
    kill_victim();
    check_and_destruct("g", bootstrap_group("g", true_info(PMIX_GROUP_FT_COLLECTIVE)), 3);
}

static void construct_by_name_times_out_if_not_added(void) {
    EXPECT(PMIX_ERR_TIMEOUT, construct_group("g", NULL, 0, INFO_LIST(timeout_info(1))).status);
}

static void construct_times_out_if_added_member_timed_out(void) {
    if (my_proc.rank == victim) {
        EXPECT(PMIX_ERR_TIMEOUT, construct_group("g", NULL, 0, INFO_LIST(timeout_info(1))).status);
        signal_step("timed out");
    } else if (my_proc.rank == peer2) {
        wait_for_step(victim, "timed out");
        pmix_info_t add_members = array_info(PMIX_GROUP_ADD_MEMBERS, PMIX_PROC, &all_procs[victim], 1);
        EXPECT(PMIX_ERR_TIMEOUT, construct_group("g", &my_proc, 1, &add_members, 1).status);
    }
    barrier();
}

static void leave_removes_member_and_raises_event(void) {
    subscribe_to_event(PMIX_GROUP_LEFT), subscribe_to_event(PMIX_GROUP_MEMBER_FAILED);
    OK(construct_group("g", all_procs, RANK_COUNT, INFO_LIST(true_info(PMIX_GROUP_NOTIFY_TERMINATION))).status);
    if (my_proc.rank == victim) {
        sleep_briefly();
        OK(PMIx_Group_leave("g", NO_INFO));
        EXPECT(PMIX_ERR_NOT_FOUND, fence_group("g"));
        raise(SIGKILL);
    }
    OK(fence_group("g"));
    struct event left = wait_for_event(PMIX_GROUP_LEFT);
    REQUIRE(left.affected == victim && strcmp(left.name, "g") == 0);
    REQUIRE(get_number(make_proc("g", PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NO_INFO) == 3);
    OK(PMIx_Group_destruct("g", NO_INFO));
    finalize();
    REQUIRE(event_count == 1);
}

static void name_is_reusable_after_all_members_leave(void) {
    for (int round = 0; round < 100; round++) {
        OK(construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
        OK(round % RANK_COUNT == (int)my_proc.rank ? PMIx_Group_destruct("g", NO_INFO)
                                                   : PMIx_Group_leave("g", NO_INFO));
    }
}

static void pending_fences_complete_after_leave(void) {
    pmix_proc_t pair[] = {all_procs[victim], all_procs[peer2]}, group = make_proc("g", PMIX_RANK_WILDCARD);
    if (my_proc.rank == victim || my_proc.rank == peer2) OK(construct_group("g", pair, 2, NO_INFO).status);
    if (my_proc.rank == victim) {
        wait_for_step(peer2, "called");
        OK(PMIx_Group_leave("g", NO_INFO));
    }
    if (my_proc.rank == peer2) {
        struct completion *calls[50];
        for (size_t i = 0; i < COUNT(calls); i++) calls[i] = new_completion();
        for (size_t i = 1; i < COUNT(calls); i++) OK(PMIx_Fence_nb(&group, 1, NO_INFO, on_complete, calls[i]));
        OK(PMIx_Group_destruct_nb("g", NO_INFO, on_complete, calls[0]));
        signal_step("called");
        for (size_t i = 0; i < COUNT(calls); i++) OK(wait_for_completion(calls[i]));
    }
    barrier();
}

static void finalize_during_construct_fails_destruct(void) {
    if (my_proc.rank == victim) {
        OK(PMIx_Group_construct_nb("g", all_procs, RANK_COUNT, NO_INFO, on_group, new_completion()));
        finalize();
        OK(PMIx_Init(NULL, NULL, 0));
        signal_step("reinitialized");
    } else {
        wait_for_step(victim, "reinitialized");
        OK(construct_group("g", all_procs, RANK_COUNT, NO_INFO).status);
        EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("g", NO_INFO));
    }
    barrier();
}

static void subscribe_to_invitation_events(void) {
    const pmix_status_t codes[] = {PMIX_GROUP_INVITED,       PMIX_GROUP_INVITE_ACCEPTED,    PMIX_GROUP_INVITE_DECLINED,
                                   PMIX_GROUP_INVITE_FAILED, PMIX_GROUP_CONSTRUCT_COMPLETE, PMIX_GROUP_CONSTRUCT_ABORT,
                                   PMIX_GROUP_LEADER_FAILED};
    for (size_t i = 0; i < COUNT(codes); i++) subscribe_to_event(codes[i]);
}

static struct group invite_to_group(const pmix_proc_t *procs, size_t size, const pmix_info_t *directives,
                                    size_t count) {
    pmix_info_t *results = NULL;
    size_t result_count = 0;
    pmix_status_t status = PMIx_Group_invite("g", procs, size, directives, count, &results, &result_count);
    return read_group_and_free(status, results, result_count);
}

static struct group join_group(pmix_group_opt_t response) {
    struct event invitation = wait_for_event(PMIX_GROUP_INVITED);
    struct completion *call = new_completion();
    OK(PMIx_Group_join_nb(invitation.name, &all_procs[invitation.source], response, NO_INFO, on_group, call));
    wait_for_completion(call);
    return call->group;
}

static void invite_succeeds_if_all_accept(void) {
    subscribe_to_invitation_events();
    struct group group =
        my_proc.rank == peer1 ? invite_to_group(all_procs, RANK_COUNT, NO_INFO) : join_group(PMIX_GROUP_ACCEPT);
    REQUIRE(wait_for_event(PMIX_GROUP_CONSTRUCT_COMPLETE).group.context_id == group.context_id);
    check_and_destruct("g", group, RANK_COUNT);
    while (my_proc.rank == peer1 && count_events(PMIX_GROUP_INVITE_ACCEPTED) < 3) usleep(1000);
}

static void invite_can_exclude_leader(void) {
    subscribe_to_invitation_events();
    if (my_proc.rank != victim) return check_and_destruct("g", join_group(PMIX_GROUP_ACCEPT), 3);
    REQUIRE(invite_to_group((pmix_proc_t[]){all_procs[peer1], all_procs[peer2], all_procs[peer3]}, 3, NO_INFO).size ==
            3);
    EXPECT(PMIX_ERR_NOT_FOUND, fence_group("g"));
}

static void invite_aborts_if_one_declines(void) {
    subscribe_to_invitation_events();
    struct group group = my_proc.rank == peer1
                             ? invite_to_group(all_procs, RANK_COUNT, NO_INFO)
                             : join_group(my_proc.rank == victim ? PMIX_GROUP_DECLINE : PMIX_GROUP_ACCEPT);
    EXPECT(my_proc.rank == victim ? PMIX_SUCCESS : PMIX_GROUP_CONSTRUCT_ABORT, group.status);
    wait_for_event(PMIX_GROUP_CONSTRUCT_ABORT);
    if (my_proc.rank == peer1) REQUIRE(wait_for_event(PMIX_GROUP_INVITE_DECLINED).source == victim);
    REQUIRE(count_events(PMIX_GROUP_INVITE_FAILED) == (my_proc.rank == peer1) &&
            !count_events(PMIX_GROUP_CONSTRUCT_COMPLETE));
}

static void optional_invite_tolerates_failure_and_decline(void) {
    subscribe_to_invitation_events();
    kill_victim();
    if (my_proc.rank == peer2) return (void)join_group(PMIX_GROUP_DECLINE);
    struct group group = my_proc.rank == peer1
                             ? invite_to_group(all_procs, RANK_COUNT, INFO_LIST(true_info(PMIX_GROUP_OPTIONAL)))
                             : join_group(PMIX_GROUP_ACCEPT);
    REQUIRE(count_events(PMIX_GROUP_INVITE_FAILED) == (my_proc.rank == peer1 ? 2 : 0));
    check_and_destruct("g", group, 2);
}

static void finalize_after_join_fails_destruct(void) {
    subscribe_to_event(PMIX_GROUP_INVITED);
    if (my_proc.rank == victim) {
        wait_for_event(PMIX_GROUP_INVITED);
        OK(PMIx_Group_join_nb("g", &all_procs[peer1], PMIX_GROUP_ACCEPT, NO_INFO, on_group, new_completion()));
        finalize();
        OK(PMIx_Init(NULL, NULL, 0));
        signal_step("reinitialized");
    } else {
        if (my_proc.rank == peer2) wait_for_step(victim, "reinitialized");
        OK((my_proc.rank == peer1 ? invite_to_group(all_procs, RANK_COUNT, NO_INFO) : join_group(PMIX_GROUP_ACCEPT))
               .status);
        EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Group_destruct("g", NO_INFO));
    }
    barrier();
}

/* The second invitation takes a shorter path than the outcome of the first, and may arrive before it. */
static void invite_succeeds_directly_after_aborted_invite(void) {
    subscribe_to_event(PMIX_GROUP_INVITED);
    size_t invitations = 0;
    for (int round = 0; round < 50; round++) {
        struct completion *first = new_completion();
        pmix_group_opt_t response = my_proc.rank == 1 ? PMIX_GROUP_DECLINE : PMIX_GROUP_ACCEPT;
        barrier();
        if (my_proc.rank == 0) {
            EXPECT(PMIX_GROUP_CONSTRUCT_ABORT, invite_to_group(all_procs, RANK_COUNT, NO_INFO).status);
            check_and_destruct("g", invite_to_group((pmix_proc_t[]){my_proc, all_procs[3]}, 2, NO_INFO), 2);
            continue;
        }
        for (invitations++; event_count < invitations;) usleep(100);
        OK(PMIx_Group_join_nb("g", &all_procs[0], response, NO_INFO, on_group, first));
        if (my_proc.rank == 3) {
            for (invitations++; event_count < invitations;) usleep(100);
            check_and_destruct("g", join_group(PMIX_GROUP_ACCEPT), 2);
        }
        EXPECT(my_proc.rank == 1 ? PMIX_SUCCESS : PMIX_GROUP_CONSTRUCT_ABORT, wait_for_completion(first));
    }
}

static void invite_times_out_on_unresponsive_invitee(void) {
    subscribe_to_invitation_events();
    if (my_proc.rank == peer1) {
        EXPECT(PMIX_GROUP_CONSTRUCT_ABORT,
               invite_to_group((pmix_proc_t[]){my_proc, all_procs[victim]}, 2, INFO_LIST(timeout_info(1))).status);
        REQUIRE(wait_for_event(PMIX_GROUP_INVITE_FAILED).affected == victim);
    } else if (my_proc.rank == victim) {
        wait_for_event(PMIX_GROUP_CONSTRUCT_ABORT);
        EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_join_nb("g", &all_procs[peer1], PMIX_GROUP_ACCEPT, NO_INFO, NULL, NULL));
    }
}

static void join_fails_on_lost_leader(void) {
    subscribe_to_invitation_events();
    if (my_proc.rank == victim) {
        OK(PMIx_Group_invite_nb("g", all_procs, RANK_COUNT, NO_INFO, on_group, new_completion()));
        wait_for_event(PMIX_GROUP_INVITE_ACCEPTED);
        raise(SIGKILL);
    }
    if (my_proc.rank == peer1) EXPECT(PMIX_GROUP_LEADER_FAILED, join_group(PMIX_GROUP_ACCEPT).status);
    REQUIRE(wait_for_event(PMIX_GROUP_LEADER_FAILED).affected == victim);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(construct_accepts_members_in_any_order, 4),
        SCENARIO(disjoint_groups_can_share_name, 4),
        SCENARIO(construct_rejects_invalid_arguments, 4),
        SCENARIO(construct_honors_final_membership_order, 4),
        SCENARIO(group_info_is_readable_after_destruct, 4),
        SCENARIO(construct_aborts_on_lost_member, 3),
        SCENARIO(ft_construct_excludes_lost_member, 3),
        SCENARIO(destruct_does_not_wait_for_aborted_member, 3),
        SCENARIO(construct_can_be_retried_after_timeout, 4),
        SCENARIO(construct_includes_members_added_by_one_leader, 4),
        SCENARIO(bootstrap_constructs_group_of_leaders, 4),
        SCENARIO(ft_bootstrap_excludes_lost_added_member, 3),
        SCENARIO(construct_by_name_times_out_if_not_added, 4),
        SCENARIO(construct_times_out_if_added_member_timed_out, 4),
        SCENARIO(leave_removes_member_and_raises_event, 3),
        SCENARIO(name_is_reusable_after_all_members_leave, 4),
        SCENARIO(pending_fences_complete_after_leave, 4),
        SCENARIO(finalize_during_construct_fails_destruct, 4),
        SCENARIO(invite_succeeds_if_all_accept, 4),
        SCENARIO(invite_can_exclude_leader, 4),
        SCENARIO(invite_aborts_if_one_declines, 4),
        SCENARIO(optional_invite_tolerates_failure_and_decline, 3),
        SCENARIO(finalize_after_join_fails_destruct, 4),
        SCENARIO(invite_succeeds_directly_after_aborted_invite, 4),
        SCENARIO(invite_times_out_on_unresponsive_invitee, 4),
        SCENARIO(join_fails_on_lost_leader, 3),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
