/* A resource manager for one node that performs its ranks' service calls. It runs the namespaces
 * "first" and "second", and "spawned" on request, with one rank each. With an argument it is a rank. */
#include "callbacks.h"

#include <stdatomic.h>
#include <sys/wait.h>

extern char **environ;

/* PMIx 4.2's headers lack these. */
typedef struct {
    char *type, *bytes;
    size_t length;
} regex2;
pmix_status_t PMIx_generate_regex2(const char *, pmix_info_t *, size_t, regex2 *) __attribute__((weak));
pmix_status_t PMIx_parse_regex2(const regex2 *, pmix_info_t *, size_t, char **) __attribute__((weak));

enum { REQUEST_EVENT = PMIX_EXTERNAL_ERR_BASE - 1, RESPONSE_EVENT = PMIX_EXTERNAL_ERR_BASE - 2 };
static const pmix_proc_t procs[] = {{"first", 0}, {"second", 0}, {"spawned", 0}};
static pid_t pids[3];
static atomic_int finalized_count;
static pmix_info_t published;

static pmix_info_t make_info(const char *key, const void *value, pmix_data_type_t type) {
    pmix_info_t info = {0};
    PMIX_INFO_LOAD(&info, key, value, type);
    return info;
}

static void on_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[], size_t ninfo,
                     pmix_info_t *results, size_t nresults, pmix_event_notification_cbfunc_fn_t finish, void *cbdata) {
    (void)id, (void)code, (void)source, (void)info, (void)ninfo, (void)results, (void)nresults;
    finish(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, cbdata);
    sem_post(&callback_semaphore);
}

static pmix_value_t *query_key(char *key, pmix_info_t *qualifier) {
    pmix_info_t *results;
    size_t count;
    OK(PMIx_Query_info(&(pmix_query_t){(char *[]){key, NULL}, qualifier, qualifier != NULL}, 1, &results, &count));
    return find_value(results, count, key);
}

static void use_services(void) {
    pmix_info_t info[] = {make_info("service", "port", PMIX_STRING), make_info(PMIX_USERID, &(uint32_t){1234}, PMIX_UINT32)};
    pmix_pdata_t data = {.key = "service"};
    OK(PMIx_Publish(info, 2));
    OK(PMIx_Lookup(&data, 1, NULL, 0));
    assert(!strcmp(data.value.data.string, "port") && !strcmp(data.proc.nspace, "host"));
    OK(PMIx_Unpublish(NULL, NULL, 0));
    assert(PMIx_Lookup(&data, 1, NULL, 0) == PMIX_ERR_NOT_FOUND);
    assert(!strcmp(query_key(PMIX_QUERY_QUEUE_LIST, NULL)->data.string, "batch"));

    info[0] = make_info(PMIX_JOB_CTRL_CHECKPOINT, "now", PMIX_STRING);
    OK(PMIx_Job_control(&procs[1], 1, info, 2, NULL, NULL));
    info[0] = make_info("address", info, PMIX_POINTER);
    assert(PMIx_Job_control(&procs[1], 1, info, 1, NULL, NULL) == PMIX_ERR_NOT_SUPPORTED);

    pmix_status_t codes[] = {RESPONSE_EVENT, PMIX_PROCESS_SET_DEFINE};
    assert(PMIx_Register_event_handler(codes, 2, NULL, 0, on_event, NULL, NULL) >= 0);
    OK(PMIx_Notify_event(REQUEST_EVENT, NULL, PMIX_RANGE_RM, NULL, 0, NULL, NULL));
    wait_semaphore(&callback_semaphore), wait_semaphore(&callback_semaphore);
    info[0] = make_info(PMIX_PSET_NAME, "pair", PMIX_STRING);
    assert(query_key(PMIX_QUERY_PSET_MEMBERSHIP, info)->data.darray->size == 2);

    pmix_nspace_t name;
    OK(PMIx_Spawn(NULL, 0, &(pmix_app_t){.cmd = "program", .maxprocs = 1}, 1, name));
    assert(!strcmp(name, procs[2].nspace));
}

static int run_rank(void) {
    pmix_proc_t me, job;
    pmix_value_t *value;
    OK(PMIx_Init(&me, NULL, 0));
    PMIX_LOAD_PROCID(&job, me.nspace, PMIX_RANK_WILDCARD);
    OK(PMIx_Get(&job, "cluster", NULL, 0, &value));
    assert(!strcmp(value->data.string, "test"));
    OK(PMIx_Put(PMIX_GLOBAL, "name", &(pmix_value_t){.type = PMIX_STRING, .data.string = me.nspace}));
    OK(PMIx_Commit());
    if (!PMIX_CHECK_PROCID(&me, &procs[2])) {
        OK(PMIx_Fence(procs, 2, NULL, 0));
        OK(PMIx_Group_construct("pair", procs, 2, NULL, 0, NULL, NULL));
        OK(PMIx_Group_destruct("pair", NULL, 0));
    }
    if (PMIX_CHECK_PROCID(&me, &procs[1])) use_services();
    if (!PMIX_CHECK_PROCID(&me, &procs[0])) {
        OK(PMIx_Connect(procs + 1, 2, NULL, 0));
        OK(PMIx_Get(&procs[2], "name", NULL, 0, &value));
        assert(!strcmp(value->data.string, "spawned"));
        OK(PMIx_Disconnect(procs + 1, 2, NULL, 0));
    }
    return PMIx_Finalize(NULL, 0);
}

static char **build_environment(int index) {
    char **environment = NULL;
    for (char **variable = environ; *variable; variable++) pmix_argv_append_nosize(&environment, *variable);
    OK(PMIx_server_setup_fork(&procs[index], &environment));
    return environment;
}

static void register_namespace(int index) { DONE(PMIx_server_register_nspace(procs[index].nspace, 1, NULL, 0, NULL, NULL)); }
static void register_client(int index) { DONE(PMIx_server_register_client(&procs[index], getuid(), getgid(), NULL, NULL, NULL)); }

static void start_rank(int index, char **environment) {
    pids[index] = fork();
    if (pids[index] == 0) _exit(execve("/proc/self/exe", (char *[]){"host", "rank", NULL}, environment));
}

static void wait_for_rank(int index) {
    int status;
    assert(waitpid(pids[index], &status, 0) == pids[index] && status == 0);
    PMIx_server_deregister_nspace(procs[index].nspace, NULL, NULL);
}

static void assert_caller(const pmix_proc_t *proc, const pmix_info_t info[], size_t ninfo) {
    assert_progress_thread();
    assert(PMIX_CHECK_PROCID(proc, &procs[1]) && find_value(info, ninfo, PMIX_USERID)->data.uint32 == getuid());
}

static pmix_status_t on_finalized(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t cbfunc, void *cbdata) {
    (void)proc, (void)object, (void)cbfunc, (void)cbdata;
    usleep(20000);
    finalized_count++;
    return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_publish(const pmix_proc_t *proc, const pmix_info_t info[], size_t ninfo, pmix_op_cbfunc_t cbfunc,
                                void *cbdata) {
    assert_caller(proc, info, ninfo);
    published = make_info(info->key, info->value.data.string, PMIX_STRING);
    cbfunc(PMIX_SUCCESS, cbdata);
    return PMIX_SUCCESS;
}

static pmix_status_t on_lookup(const pmix_proc_t *proc, char **keys, const pmix_info_t info[], size_t ninfo,
                               pmix_lookup_cbfunc_t cbfunc, void *cbdata) {
    assert_caller(proc, info, ninfo);
    if (strcmp(keys[0], published.key) != 0) return PMIX_ERR_NOT_FOUND;
    cbfunc(PMIX_SUCCESS, &(pmix_pdata_t){{"host", 0}, "service", published.value}, 1, cbdata);
    return PMIX_SUCCESS;
}

static pmix_status_t on_unpublish(const pmix_proc_t *proc, char **keys, const pmix_info_t info[], size_t ninfo,
                                  pmix_op_cbfunc_t cbfunc, void *cbdata) {
    (void)cbfunc, (void)cbdata;
    assert_caller(proc, info, ninfo);
    assert(keys == NULL);
    published.key[0] = '\0';
    return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_query(pmix_proc_t *proc, pmix_query_t *queries, size_t count, pmix_info_cbfunc_t cbfunc, void *cbdata) {
    assert_caller(proc, queries->qualifiers, queries->nqual);
    pmix_info_t result = make_info(queries->keys[0], "batch", PMIX_STRING);
    cbfunc(PMIX_SUCCESS, &result, count, cbdata, free, result.value.data.string);
    return PMIX_SUCCESS;
}

static pmix_status_t on_job_control(const pmix_proc_t *proc, const pmix_proc_t targets[], size_t target_count,
                                    const pmix_info_t info[], size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata) {
    assert_caller(proc, info, ninfo);
    assert(target_count == 1 && PMIX_CHECK_PROCID(targets, proc) && find_value(info, ninfo, PMIX_JOB_CTRL_CHECKPOINT));
    cbfunc(PMIX_SUCCESS, NULL, 0, cbdata, NULL, NULL);
    return PMIX_SUCCESS;
}

static pmix_status_t on_notify(pmix_status_t code, const pmix_proc_t *source, pmix_data_range_t range, pmix_info_t info[],
                               size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata) {
    (void)info, (void)ninfo, (void)cbfunc, (void)cbdata;
    assert(code == REQUEST_EVENT && range == PMIX_RANGE_RM);
    pmix_info_t target = make_info(PMIX_EVENT_CUSTOM_RANGE, source, PMIX_PROC);
    OK(PMIx_Notify_event(RESPONSE_EVENT, NULL, PMIX_RANGE_CUSTOM, &target, 1, op_callback, &callback_semaphore));
    OK(PMIx_server_define_process_set(procs, 2, "pair"));
    return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_spawn(const pmix_proc_t *proc, const pmix_info_t info[], size_t ninfo, const pmix_app_t apps[],
                              size_t app_count, pmix_spawn_cbfunc_t cbfunc, void *cbdata) {
    assert_caller(proc, info, ninfo);
    assert(app_count == 1 && !strcmp(apps->cmd, "program") && apps->cwd[0] == '/' && apps->maxprocs == 1);
    assert(PMIX_CHECK_PROCID(find_value(info, ninfo, PMIX_PARENT_ID)->data.proc, proc));
    register_namespace(2);
    cbfunc(PMIX_SUCCESS, (char *)procs[2].nspace, cbdata);
    register_client(2);
    start_rank(2, build_environment(2));
    return PMIX_SUCCESS;
}

static void on_inventory(pmix_status_t status, pmix_info_t info[], size_t ninfo, void *cbdata, pmix_release_cbfunc_t release,
                         void *release_cbdata) {
    DONE(PMIx_server_deliver_inventory(info, ninfo, NULL, 0, NULL, NULL));
    if (release) release(release_cbdata);
    op_callback(status, cbdata);
}

int main(int argc, char **argv) {
    (void)argv;
    sem_init(&callback_semaphore, 0, 0);
    if (argc > 1) return run_rank();
    pmix_server_module_t module = {
        .client_finalized = on_finalized, .publish = on_publish, .lookup = on_lookup, .unpublish = on_unpublish,
        .spawn = on_spawn, .query = on_query, .job_control = on_job_control, .notify_event = on_notify,
    };
    pmix_info_t resource = make_info("cluster", "test", PMIX_STRING);
    OK(PMIx_server_init(&module, NULL, 0));
    DONE(PMIx_server_register_resources(&resource, 1, NULL, NULL));
    CALL_AND_WAIT(PMIx_server_collect_inventory(NULL, 0, on_inventory, &callback_semaphore));
    regex2 regex;
    char *list;
    OK(PMIx_generate_regex2("n1,n0", NULL, 0, &regex) ?: PMIx_parse_regex2(&regex, NULL, 0, &list));
    assert(!strcmp(list, "n1,n0"));

    /* Flux's order: the environment before the client, and no client is ever deregistered. */
    register_namespace(0);
    char **first_environment = build_environment(0);
    register_client(0);
    start_rank(0, first_environment);
    /* The reverse of the usual order, once the first rank has had time to name this namespace. */
    usleep(100000);
    char **second_environment = build_environment(1);
    register_client(1);
    register_namespace(1), register_namespace(1);
    start_rank(1, second_environment);

    for (int index = 0; index < 3; index++) {
        wait_for_rank(index);
        assert(finalized_count > index);
    }
    OK(PMIx_server_delete_process_set("pair"));
    assert(PMIx_server_delete_process_set("pair") == PMIX_ERR_NOT_FOUND);
    return PMIx_server_finalize();
}
