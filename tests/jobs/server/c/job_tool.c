/* Without arguments, a rank that checks the client calls that tools and runtimes use, and then waits
 * for a tool's event. With a server's URI and a namespace, the tool that inspects that job. */
#include "callbacks.h"

#include <signal.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define TOOL_EVENT (PMIX_EXTERNAL_ERR_BASE - 1)

typedef struct {
    pmix_status_t code;
    pmix_proc_t affected_proc;
} event_t;

static pmix_proc_t me, affected_proc;
static int event_pipe[2];

static void on_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[],
                     size_t ninfo, pmix_info_t *results, size_t nresults,
                     pmix_event_notification_cbfunc_fn_t cbfunc, void *cbdata) {
    event_t event = {.code = code};
    pmix_value_t *affected = find_value(info, ninfo, PMIX_EVENT_AFFECTED_PROC);
    if (affected) event.affected_proc = *affected->data.proc;
    cbfunc(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, cbdata);
    assert(write(event_pipe[1], &event, sizeof event) == sizeof event);
}

static void register_handler(pmix_status_t code) {
    assert(PMIx_Register_event_handler(&code, 1, NULL, 0, on_event, NULL, NULL) >= 0);
}

static void expect_event(pmix_status_t code) {
    event_t event;
    assert(read(event_pipe[0], &event, sizeof event) == sizeof event && event.code == code);
    affected_proc = event.affected_proc;
}

static pmix_value_t *get_value(const pmix_proc_t *proc, const char *key) {
    pmix_value_t *value;
    OK(PMIx_Get(proc, key, NULL, 0, &value));
    return value;
}

static void test_qualified_values(void) {
    pmix_info_t info[2] = {0};
    pmix_data_array_t array = {.type = PMIX_INFO, .size = 2, .array = info};
    for (int lane = 0; lane < 2; lane++) {
        int number = 10 * me.rank + lane;
        PMIX_INFO_LOAD(&info[0], "port", &number, PMIX_INT);
        PMIX_INFO_LOAD(&info[1], "lane", &lane, PMIX_INT);
        PMIX_INFO_SET_QUALIFIER(&info[1]);
        OK(PMIx_Put(PMIX_GLOBAL, PMIX_QUALIFIED_VALUE, &(pmix_value_t){PMIX_DATA_ARRAY, .data.darray = &array}));
    }
    OK(PMIx_Put(PMIX_GLOBAL, "port", &(pmix_value_t){PMIX_INT, .data.integer = -1}));
    OK(PMIx_Commit());
    pmix_proc_t peer = me;
    peer.rank = 1 - me.rank;
    pmix_value_t *value;
    for (int lane = 0; lane < 2; lane++) {
        info[1].value.data.integer = lane;
        OK(PMIx_Get(&peer, "port", &info[1], 1, &value));
        assert(value->data.integer == 10 * (int)peer.rank + lane);
    }
    info[1].value.data.integer = 2;
    assert(PMIx_Get(&me, "port", &info[1], 1, &value) == PMIX_ERR_NOT_FOUND);
    assert(get_value(&peer, "port")->data.integer == -1);

    pmix_data_array_t *all = get_value(&me, NULL)->data.darray;
    assert(find_value(all->array, all->size, "port")->data.integer == -1);
    assert(find_value(all->array, all->size, PMIX_JOB_SIZE)->data.uint32 == 2);
}

static void test_heartbeat_monitor(void) {
    pmix_info_t action = {0}, info[2] = {0};
    PMIX_INFO_LOAD(&action, PMIX_MONITOR_HEARTBEAT, NULL, PMIX_POINTER);
    PMIX_INFO_LOAD(&info[0], PMIX_MONITOR_HEARTBEAT_TIME, &(uint32_t){1}, PMIX_UINT32);
    PMIX_INFO_LOAD(&info[1], PMIX_MONITOR_ID, "main loop", PMIX_STRING);
    register_handler(PMIX_MONITOR_HEARTBEAT_ALERT);
    if (me.rank == 1) OK(PMIx_Process_monitor(&action, PMIX_MONITOR_HEARTBEAT_ALERT, info, 2, NULL, NULL));
    expect_event(PMIX_MONITOR_HEARTBEAT_ALERT);
    assert(affected_proc.rank == 1);
    /* Only a heartbeat makes a second alert possible. */
    PMIx_Heartbeat();
    expect_event(PMIX_MONITOR_HEARTBEAT_ALERT);
    PMIX_INFO_LOAD(&action, PMIX_MONITOR_CANCEL, "main loop", PMIX_STRING);
    assert(PMIx_Process_monitor(&action, 0, NULL, 0, NULL, NULL) == (me.rank == 1 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND));
}

static void run_rank(void) {
    pmix_info_t info = {0};
    PMIX_INFO_LOAD(&info, PMIX_PROGRAMMING_MODEL, "MPI", PMIX_STRING);
    OK(PMIx_Init(&me, &info, 1));
    register_handler(PMIX_MODEL_DECLARED);
    expect_event(PMIX_MODEL_DECLARED);
    test_qualified_values();
    test_heartbeat_monitor();
    assert(get_value(&me, PMIX_SESSION_ID)->type == PMIX_UINT32);
    register_handler(TOOL_EVENT);
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    if (me.rank == 0) dprintf(STDOUT_FILENO, "%s %s\n", get_value(&me, PMIX_SERVER_URI)->data.string, me.nspace);
    expect_event(TOOL_EVENT);
    OK(PMIx_Finalize(NULL, 0));
}

static pmix_value_t *query_key(char *key) {
    pmix_info_t *results;
    size_t result_count;
    OK(PMIx_Query_info(&(pmix_query_t){.keys = (char *[]){key, NULL}}, 1, &results, &result_count));
    return &results->value;
}

static void run_tool(const char *uri, const char *namespace, const char *program) {
    pmix_info_t info = {0};
    pmix_proc_t job, child;
    PMIX_INFO_LOAD(&info, PMIX_SERVER_URI, uri, PMIX_STRING);
    OK(PMIx_tool_init(&me, &info, 1));
    register_handler(PMIX_EVENT_JOB_END);
    register_handler(PMIX_ERR_LOST_CONNECTION);
    assert(!strcmp(query_key(PMIX_QUERY_NAMESPACES)->data.string, namespace));
    assert(!strcmp(get_value(&me, PMIX_SERVER_URI)->data.string, uri));
    PMIX_LOAD_PROCID(&job, namespace, PMIX_RANK_WILDCARD);
    assert(get_value(&job, PMIX_JOB_SIZE)->data.uint32 == 2);
    pmix_data_array_t *table = query_key(PMIX_QUERY_PROC_TABLE)->data.darray;
    pmix_proc_info_t *row = (pmix_proc_info_t *)table->array + 1;
    assert(table->size == 2 && !strcmp(row->hostname, "n1") && row->state == PMIX_PROC_STATE_CONNECTED);
    assert(row->pid > 0 && !strcmp(row->executable_name, program));
    assert(!strcmp(get_value(&row->proc, PMIX_HOSTNAME)->data.string, "n1"));

    pmix_app_t app = {.cmd = "sh", .argv = (char *[]){"sh", "-c", "trap 'exit 0' USR1; touch trapped; while :; do sleep 0.1; done 2>/dev/null", NULL}, .maxprocs = 1};
    OK(PMIx_Spawn(NULL, 0, &app, 1, child.nspace));
    child.rank = 0;
    while (access("trapped", F_OK) != 0) usleep(10000);
    PMIX_INFO_LOAD(&info, PMIX_JOB_CTRL_SIGNAL, &(int){SIGUSR1}, PMIX_INT);
    OK(PMIx_Job_control(&child, 1, &info, 1, NULL, NULL));
    expect_event(PMIX_EVENT_JOB_END);
    assert(!strcmp(affected_proc.nspace, child.nspace));

    OK(PMIx_Notify_event(TOOL_EVENT, &me, PMIX_RANGE_SESSION, NULL, 0, NULL, NULL));
    expect_event(PMIX_EVENT_JOB_END);
    assert(!strcmp(affected_proc.nspace, namespace));
    expect_event(PMIX_ERR_LOST_CONNECTION);
    OK(PMIx_tool_finalize());
}

int main(int argc, char **argv) {
    assert(pipe(event_pipe) == 0);
    if (argc == 1) run_rank();
    else run_tool(argv[1], argv[2], argv[0]);
}
