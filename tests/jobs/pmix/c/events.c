/* Scenarios for event handlers and notification. */
#include "harness.h"

enum { PING = PMIX_EXTERNAL_ERR_BASE - 1, PONG = PING - 1, LAST = PING - 2 };

static void notify_event(pmix_status_t code, pmix_data_range_t range, const pmix_info_t *details, size_t count) {
    OK(PMIx_Notify_event(code, &my_proc, range, details, count, NULL, NULL));
}

/* Events from one sender arrive in order, so this one implies that all earlier ones have arrived. */
static void flush_events_from(pmix_rank_t sender) {
    subscribe_to_event(LAST);
    if (my_proc.rank == sender) notify_event(LAST, PMIX_RANGE_GLOBAL, NO_INFO);
    wait_for_event(LAST);
}

static void notify_delivers_only_within_range(void) {
    const pmix_data_range_t ranges[] = {PMIX_RANGE_PROC_LOCAL, PMIX_RANGE_LOCAL, PMIX_RANGE_NAMESPACE,
                                        PMIX_RANGE_CUSTOM};
    bool is_same_node =
        get_number(all_procs[victim], PMIX_NODEID, NO_INFO) == get_number(my_proc, PMIX_NODEID, NO_INFO);
    const bool is_recipient[] = {my_proc.rank == victim, is_same_node, true, my_proc.rank == peer2};
    for (size_t i = 0; i < COUNT(ranges); i++) {
        subscribe_to_event(LAST - 1 - i);
        if (my_proc.rank == victim)
            notify_event(LAST - 1 - i, ranges[i],
                         INFO_LIST(array_info(PMIX_EVENT_CUSTOM_RANGE, PMIX_PROC, &all_procs[peer2], 1)));
    }
    flush_events_from(victim);
    for (size_t i = 0; i < COUNT(ranges); i++) REQUIRE(count_events(LAST - 1 - i) == is_recipient[i]);
    REQUIRE(events[0].source == victim);
}

static char call_order[32];
static struct {
    pmix_event_notification_cbfunc_fn_t complete_event;
    void *data;
    sem_t ready;
} deferred;

/* Appends the handler's return object, a letter, to `call_order`. 'h' defers completion, and 'x' ends the handler
 * chain. */
static void record_handler_call(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t details[],
                                size_t count, pmix_info_t results[], size_t result_count,
                                pmix_event_notification_cbfunc_fn_t complete_event, void *data) {
    (void)id, (void)code, (void)source;
    const char *letter = find_value(details, count, PMIX_EVENT_RETURN_OBJECT)->data.ptr;
    if (strchr(call_order, 'h')) REQUIRE(find_value(results, result_count, "forwarded")->data.size == 7);
    strcat(call_order, letter);
    if (*letter == 'h')
        return deferred.complete_event = complete_event, deferred.data = data, (void)sem_post(&deferred.ready);
    complete_event(*letter == 'x' ? PMIX_EVENT_ACTION_COMPLETE : PMIX_SUCCESS, NULL, 0, NULL, NULL, data);
}

static pmix_status_t register_handler(const char *letter, size_t code_count, pmix_info_t directive) {
    return PMIx_Register_event_handler(code_count ? (pmix_status_t[]){PING, PONG} : NULL, code_count,
                                       INFO_LIST(make_info(PMIX_EVENT_HDLR_NAME, letter, PMIX_STRING),
                                                 make_info(PMIX_EVENT_RETURN_OBJECT, letter, PMIX_POINTER), directive),
                                       record_handler_call, NULL, NULL);
}

static void handlers_run_in_requested_order(void) {
    pmix_info_t append = true_info(PMIX_EVENT_HDLR_APPEND);
    register_handler("9", 1, true_info(PMIX_EVENT_HDLR_LAST)), register_handler("8", 0, append),
        register_handler("7", 2, append);
    register_handler("6", 1, true_info(PMIX_EVENT_HDLR_LAST_IN_CATEGORY)), register_handler("4", 1, append);
    register_handler("5", 1, make_info(PMIX_EVENT_HDLR_AFTER, "4", PMIX_STRING)),
        register_handler("3", 1, make_info(PMIX_EVENT_HDLR_BEFORE, "4", PMIX_STRING));
    register_handler("1", 1, true_info(PMIX_EVENT_HDLR_FIRST_IN_CATEGORY)),
        register_handler("2", 1, true_info(PMIX_EVENT_HDLR_PREPEND));
    register_handler("0", 0, true_info(PMIX_EVENT_HDLR_FIRST));
    EXPECT(PMIX_ERR_EVENT_REGISTRATION, register_handler("!", 1, true_info(PMIX_EVENT_HDLR_FIRST)));
    EXPECT(PMIX_ERR_EVENT_REGISTRATION,
           register_handler("!", 1, make_info(PMIX_EVENT_HDLR_AFTER, "nobody", PMIX_STRING)));
    notify_event(PING, PMIX_RANGE_PROC_LOCAL, NO_INFO);
    notify_event(PONG, PMIX_RANGE_PROC_LOCAL, INFO_LIST(true_info(PMIX_EVENT_NON_DEFAULT)));
    finalize();
    /* PING runs all ten handlers, and PONG only handler 7. */
    REQUIRE(strcmp(call_order, "01234567897") == 0);
}

static void deferred_handler_completion_forwards_results(void) {
    sem_init(&deferred.ready, 0, 0);
    pmix_info_t append = true_info(PMIX_EVENT_HDLR_APPEND);
    register_handler("h", 1, append), register_handler("x", 1, append), register_handler("!", 1, append);
    notify_event(PING, PMIX_RANGE_PROC_LOCAL, NO_INFO);
    sem_wait(&deferred.ready);
    REQUIRE(strcmp(call_order, "h") == 0);
    struct completion *consumed = new_completion();
    pmix_info_t result = size_info("forwarded", 7);
    deferred.complete_event(PMIX_EVENT_PARTIAL_ACTION_TAKEN, &result, 1, on_complete, consumed, deferred.data);
    finalize();
    REQUIRE(strcmp(call_order, "hx") == 0 && consumed->call_count == 1);
}

static void handlers_honor_filter_oneshot_and_deregistration(void) {
    pmix_status_t handler_id = register_handler("g", 1, true_info(PMIX_EVENT_HDLR_APPEND));
    register_handler("o", 1, true_info(PMIX_EVENT_ONESHOT));
    register_handler("a", 1, make_info(PMIX_EVENT_AFFECTED_PROC, &all_procs[peer2], PMIX_PROC));
    notify_event(PING, PMIX_RANGE_PROC_LOCAL,
                 INFO_LIST(make_info(PMIX_EVENT_AFFECTED_PROC, &all_procs[peer1], PMIX_PROC)));
    struct completion *removed = new_completion();
    OK(PMIx_Deregister_event_handler(handler_id, on_complete, removed));
    OK(wait_for_completion(removed));
    EXPECT(PMIX_ERR_BAD_PARAM, PMIx_Deregister_event_handler(handler_id, NULL, NULL));
    notify_event(PING, PMIX_RANGE_PROC_LOCAL,
                 INFO_LIST(make_info(PMIX_EVENT_AFFECTED_PROC, &all_procs[peer2], PMIX_PROC)));
    finalize();
    /* The first event runs handlers g and o, and the second only handler a. */
    REQUIRE(strcmp(call_order, "goa") == 0);
}

static void on_registered(pmix_status_t status, size_t id, void *data) {
    (void)id;
    REQUIRE(!count_events(PING));
    on_complete(status, data);
}

static void cached_event_is_delivered_after_registration(void) {
    if (my_proc.rank == victim)
        notify_event(PING, PMIX_RANGE_NAMESPACE, NO_INFO),
            notify_event(PONG, PMIX_RANGE_NAMESPACE, INFO_LIST(true_info(PMIX_EVENT_DO_NOT_CACHE)));
    flush_events_from(victim);
    struct completion *registered = new_completion();
    OK(PMIx_Register_event_handler((pmix_status_t[]){PING, PONG}, 2, NO_INFO, record_event, on_registered, registered));
    OK(wait_for_completion(registered));
    finalize();
    REQUIRE(count_events(PING) == 1 && count_events(PONG) == 0);
}

static void event_burst_is_delivered_without_loss(void) {
    static char text[3000];
    memset(text, 'x', sizeof text - 1);
    pmix_info_t padding = make_info("padding", text, PMIX_STRING);
    subscribe_to_event(PING);
    for (int i = 0; my_proc.rank == victim && i < 1000; i++) notify_event(PING, PMIX_RANGE_NAMESPACE, &padding, 1);
    flush_events_from(victim);
    REQUIRE(count_events(PING) == 1000);
}

static void rank_failure_raises_termination_events(void) {
    REQUIRE(PMIx_Register_event_handler(NULL, 0, NO_INFO, record_event, NULL, NULL) >= 0);
    subscribe_to_event(PMIX_ERR_PROC_TERM_WO_SYNC), subscribe_to_event(PMIX_ERR_PROC_ABORTED_BY_SIG),
        subscribe_to_event(PMIX_ERR_PROC_ABORTED);
    if (my_proc.rank == victim) raise(SIGKILL);
    REQUIRE(wait_for_event(PMIX_ERR_PROC_TERM_WO_SYNC).affected == victim);
    REQUIRE(wait_for_event(PMIX_ERR_PROC_ABORTED_BY_SIG).affected == victim);
    REQUIRE(wait_for_event(PMIX_ERR_PROC_ABORTED).affected == victim);
    struct event terminated = wait_for_event(PMIX_EVENT_PROC_TERMINATED);
    REQUIRE(terminated.affected == victim && terminated.exit_code == 128 + SIGKILL &&
            terminated.source == PMIX_RANK_UNDEF);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(notify_delivers_only_within_range, 4),
        SCENARIO(handlers_run_in_requested_order, 4),
        SCENARIO(deferred_handler_completion_forwards_results, 4),
        SCENARIO(handlers_honor_filter_oneshot_and_deregistration, 4),
        SCENARIO(cached_event_is_delivered_after_registration, 4),
        SCENARIO(event_burst_is_delivered_without_loss, 4),
        SCENARIO(rank_failure_raises_termination_events, 3),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
