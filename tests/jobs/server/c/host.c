/* A resource manager for one of two nodes, with one rank each: `host NODE TOOL`. The two exchange
 * data through files. Without arguments it is the rank. */
#include "callbacks.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

extern char **environ;

static unsigned node;
static pmix_proc_t local_proc;
static sem_t connected, finalized, released, pulled;
static pthread_t listener_thread, fence_thread;
static int listen_socket, fence_count;

static void wait_for_file(const char *name) {
    while (access(name, F_OK) != 0) usleep(10000);
}

static void use_credential(void) {
    pmix_byte_object_t credential;
    pmix_info_t *owner;
    size_t count;
    OK(PMIx_Get_credential(NULL, 0, &credential));
    assert(credential.size == 6 && !memcmp(credential.bytes, "ticket", 6));
    OK(PMIx_Validate_credential(&credential, NULL, 0, &owner, &count));
    assert(find_value(owner, count, PMIX_USERID)->data.uint32 == 1234);
    PMIX_INFO_FREE(owner, count);
    credential.size--;
    assert(PMIx_Validate_credential(&credential, NULL, 0, &owner, &count) == PMIX_ERR_INVALID_CRED);
    PMIX_BYTE_OBJECT_DESTRUCT(&credential);
}

static int run_rank(void) {
    pmix_proc_t me, peer;
    pmix_value_t put, *got;
    OK(PMIx_Init(&me, NULL, 0));
    assert(!strcmp(getenv("OMPI_MCA_forwarded"), "yes") && !getenv("NOT_FORWARDED"));
    PMIX_VALUE_LOAD(&put, "an address", PMIX_STRING);
    OK(PMIx_Put(PMIX_GLOBAL, "address", &put));
    OK(PMIx_Commit());
    PMIX_LOAD_PROCID(&peer, me.nspace, 1 - me.rank);
    OK(PMIx_Get(&peer, "address", NULL, 0, &got));
    assert(!strcmp(got->data.string, put.data.string));
    PMIX_VALUE_RELEASE(got);
    PMIX_VALUE_DESTRUCT(&put);
    use_credential();
    OK(PMIx_Fence(NULL, 0, NULL, 0));
    return PMIx_Finalize(NULL, 0);
}

static void assert_local_proc(const pmix_proc_t *proc, void *object) {
    assert_progress_thread();
    assert(PMIX_CHECK_PROCID(proc, &local_proc) && object == &local_proc);
}

static pmix_status_t on_connected(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t cbfunc,
                                  void *cbdata) {
    assert_local_proc(proc, object);
    cbfunc(PMIX_SUCCESS, cbdata);
    return sem_post(&connected);
}

static pmix_status_t on_finalized(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t cbfunc,
                                  void *cbdata) {
    (void)cbfunc, (void)cbdata;
    assert_local_proc(proc, object);
    sem_post(&finalized);
    return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_get_credential(const pmix_proc_t *proc, const pmix_info_t info[], size_t ninfo,
                              pmix_credential_cbfunc_t cbfunc, void *cbdata) {
    (void)info, (void)ninfo;
    assert_local_proc(proc, &local_proc);
    cbfunc(PMIX_SUCCESS, &(pmix_byte_object_t){"ticket", 6}, NULL, 0, cbdata);
    return PMIX_SUCCESS;
}

static pmix_status_t on_validate_credential(const pmix_proc_t *proc, const pmix_byte_object_t *credential,
                               const pmix_info_t info[], size_t ninfo,
                               pmix_validation_cbfunc_t cbfunc, void *cbdata) {
    pmix_info_t owner;
    (void)info, (void)ninfo;
    assert_local_proc(proc, &local_proc);
    if (credential->size != 6) return PMIX_ERR_INVALID_CRED;
    PMIX_INFO_LOAD(&owner, PMIX_USERID, &(uint32_t){1234}, PMIX_UINT32);
    cbfunc(PMIX_SUCCESS, &owner, 1, cbdata);
    return PMIX_SUCCESS;
}

/* The resource manager's own threads call these two callbacks. */
static pmix_connection_cbfunc_t connection_cbfunc;
static pmix_modex_cbfunc_t modex_cbfunc;

static void *accept_rank(void *cbdata) {
    int socket = accept4(listen_socket, NULL, NULL, SOCK_CLOEXEC);
    assert(socket >= 0);
    connection_cbfunc(socket, cbdata);
    return NULL;
}

static pmix_status_t on_listen(int socket, pmix_connection_cbfunc_t cbfunc, void *cbdata) {
    listen_socket = socket, connection_cbfunc = cbfunc;
    return pthread_create(&listener_thread, NULL, accept_rank, cbdata);
}

static void release_blob(void *blob) {
    assert_progress_thread();
    free(blob);
    sem_post(&released);
}

static void *complete_fence(void *cbdata) {
    const char *paths[] = {"contribution1", "contribution0"};
    char *blob = malloc(8192);
    size_t size = 0;
    for (int i = 0; i < 2; i++) {
        wait_for_file(paths[i]);
        int file = open(paths[i], O_RDONLY | O_CLOEXEC);
        size += read(file, blob + size, 4096);
        close(file);
    }
    modex_cbfunc(PMIX_SUCCESS, blob, size, cbdata, release_blob, blob);
    return NULL;
}

static pmix_status_t on_fence(const pmix_proc_t procs[], size_t nprocs, const pmix_info_t info[],
                              size_t ninfo, char *data, size_t size, pmix_modex_cbfunc_t cbfunc,
                              void *cbdata) {
    assert_progress_thread();
    assert(fence_count++ == 0 && nprocs == 1 && procs->rank == PMIX_RANK_WILDCARD);
    assert(find_value(info, ninfo, PMIX_COLLECT_DATA));
    int file = creat(node ? "partial1" : "partial0", 0600);
    assert(write(file, data, size) == (ssize_t)size && close(file) == 0);
    assert(rename(node ? "partial1" : "partial0", node ? "contribution1" : "contribution0") == 0);
    free(data);
    modex_cbfunc = cbfunc;
    return pthread_create(&fence_thread, NULL, complete_fence, cbdata);
}

/* The resource manager owns the name, and frees it as soon as the callback returns. */
static void on_tool(pmix_info_t *info, size_t ninfo, pmix_tool_connection_cbfunc_t name, void *cbdata) {
    assert_progress_thread();
    assert(find_value(info, ninfo, PMIX_USERID)->data.uint32 == getuid());
    pmix_proc_t *proc = malloc(sizeof *proc);
    PMIX_LOAD_PROCID(proc, "named by the host", 0);
    name(PMIX_SUCCESS, proc, cbdata);
    free(proc);
}

static pmix_status_t on_pull(const pmix_proc_t procs[], size_t nprocs, const pmix_info_t info[],
                             size_t ninfo, pmix_iof_channel_t channels, pmix_op_cbfunc_t cbfunc,
                             void *cbdata) {
    (void)info, (void)ninfo;
    assert_local_proc(procs, &local_proc);
    assert(nprocs == 1 && channels == PMIX_FWD_STDOUT_CHANNEL);
    cbfunc(PMIX_SUCCESS, cbdata);
    return sem_post(&pulled);
}

static struct {
    pmix_info_t *info;
    size_t ninfo;
    pmix_op_cbfunc_t release;
    void *cbdata;
} setup;

static void on_setup_application(pmix_status_t status, pmix_info_t info[], size_t ninfo, void *provided,
                   pmix_op_cbfunc_t release, void *cbdata) {
    setup.info = info, setup.ninfo = ninfo, setup.release = release, setup.cbdata = cbdata;
    op_callback(status, provided);
}

static void on_modex_exported(pmix_status_t status, char *data, size_t size, void *cbdata) {
    assert(memmem(data, size, "an address", 10));
    op_callback(status, cbdata);
}

static void register_job(void) {
    pmix_info_t info[2];
    char *nodes, *ranks;
    setenv("OMPI_MCA_forwarded", "yes", 1);
    setenv("NOT_FORWARDED", "no", 1);
    PMIX_INFO_LOAD(info, PMIX_SETUP_APP_ENVARS, NULL, PMIX_BOOL);
    CALL_AND_WAIT(PMIx_server_setup_application(local_proc.nspace, info, 1, on_setup_application, &callback_semaphore));
    /* The results outlast the callback, until they are released. */
    CALL_AND_WAIT(PMIx_server_setup_local_support(local_proc.nspace, setup.info, setup.ninfo, op_callback, &callback_semaphore));
    setup.release(PMIX_SUCCESS, setup.cbdata);
    memset(&setup, 0, sizeof setup);
    unsetenv("OMPI_MCA_forwarded");
    unsetenv("NOT_FORWARDED");

    OK(PMIx_generate_regex("left,right", &nodes));
    OK(PMIx_generate_ppn("0;1", &ranks));
    PMIX_INFO_LOAD(&info[0], PMIX_NODE_MAP, nodes, PMIX_STRING);
    PMIX_INFO_LOAD(&info[1], PMIX_PROC_MAP, ranks, PMIX_STRING);
    assert(PMIx_server_register_nspace(local_proc.nspace, 1, info, 1, NULL, NULL) == PMIX_ERR_BAD_PARAM);
    CALL_AND_WAIT(PMIx_server_register_nspace(local_proc.nspace, 1, info, 2, op_callback, &callback_semaphore));
    CALL_AND_WAIT(PMIx_server_register_client(&local_proc, getuid(), getgid(), &local_proc, op_callback, &callback_semaphore));
    for (int i = 0; i < 2; i++) PMIX_INFO_DESTRUCT(&info[i]);
    free(nodes), free(ranks);
}

static pid_t start_process(char **argv, char **env) {
    pid_t child = fork();
    if (child == 0) _exit(execve(argv[0], argv, env));
    return child;
}

static void assert_child_succeeds(pid_t child) {
    int status;
    assert(waitpid(child, &status, 0) == child && status == 0);
}

static void test_tool(char *program) {
    char pid[16];
    pmix_info_t last;
    pmix_byte_object_t line = {"hello\n", 6};
    snprintf(pid, sizeof pid, "%d", getpid());
    pid_t tool = start_process((char *[]){program, pid, local_proc.nspace, "named by the host", NULL}, environ);
    wait_semaphore(&pulled);
    PMIX_INFO_LOAD(&last, PMIX_IOF_COMPLETE, NULL, PMIX_BOOL);
    CALL_AND_WAIT(PMIx_server_IOF_deliver(&local_proc, PMIX_FWD_STDERR_CHANNEL, &line, NULL, 0, op_callback, &callback_semaphore));
    CALL_AND_WAIT(PMIx_server_IOF_deliver(&local_proc, PMIX_FWD_STDOUT_CHANNEL, &line, &last, 1, op_callback, &callback_semaphore));
    assert_child_succeeds(tool);
    report_checked("tool_connection_cbfunc");
}

int main(int argc, char **argv) {
    if (argc == 1) return run_rank();
    node = atoi(argv[1]);
    PMIX_LOAD_PROCID(&local_proc, "job", node);
    sem_t *all[] = {&callback_semaphore, &connected, &finalized, &released, &pulled};
    for (int i = 0; i < 5; i++) sem_init(all[i], 0, 0);
    pmix_server_module_t module = {
        .client_connected = on_connected,
        .client_finalized = on_finalized,
        .fence_nb = on_fence,
        .listener = on_listen,
        .tool_connected = on_tool,
        .get_credential = on_get_credential,
        .validate_credential = on_validate_credential,
        .iof_pull = on_pull,
    };
    OK(PMIx_server_init(&module, NULL, 0));
    register_job();
    report_checked("setup_application_cbfunc");

    /* Requested before the rank starts, and completed once it has committed. */
    OK(PMIx_server_dmodex_request(&local_proc, on_modex_exported, &callback_semaphore));
    char **env = NULL;
    for (char **variable = environ; *variable; variable++) pmix_argv_append_nosize(&env, *variable);
    OK(PMIx_server_setup_fork(&local_proc, &env));
    pid_t rank = start_process((char *[]){argv[0], NULL}, env);
    pmix_argv_free(env);
    wait_semaphore(&connected);
    pthread_join(listener_thread, NULL);
    report_checked("connection_cbfunc");
    wait_semaphore(&callback_semaphore);
    report_checked("dmodex_response_fn");
    wait_semaphore(&released);
    wait_semaphore(&finalized);
    pthread_join(fence_thread, NULL);
    assert_child_succeeds(rank);
    report_checked("modex_cbfunc");

    if (node == 0) test_tool(argv[2]);
    PMIx_server_deregister_client(&local_proc, op_callback, &callback_semaphore);
    wait_semaphore(&callback_semaphore);
    PMIx_server_deregister_nspace(local_proc.nspace, op_callback, &callback_semaphore);
    wait_semaphore(&callback_semaphore);
    OK(PMIx_server_finalize());
    assert_no_extra_callback();
}
