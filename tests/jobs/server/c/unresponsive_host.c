/* A resource manager that completes no upcall, with a rank that floods it with requests:
 *
 *   unresponsive_host flood   runs that rank, and prints the number of upcalls of each kind
 *   unresponsive_host idle    runs a plain rank once the file "go" exists, and never ends the namespace
 */
#include "callbacks.h"

#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>

extern char **environ;

static atomic_int client_upcall_count, credential_upcall_count, partial_abort_count, refusal_count;
static sem_t namespace_aborted;

static void on_refused(pmix_status_t status, pmix_byte_object_t *credential, pmix_info_t info[], size_t ninfo, void *cbdata) {
    (void)credential, (void)info, (void)ninfo, (void)cbdata;
    refusal_count += status == PMIX_ERR_OUT_OF_RESOURCE;
}

static int run_flooding_rank(void) {
    pmix_proc_t other;
    for (int i = 0; i < 100; i++) OK(PMIx_Init(NULL, NULL, 0) ?: PMIx_Finalize(NULL, 0));
    OK(PMIx_Init(&other, NULL, 0));
    other.rank = 1;
    for (int i = 0; i < 100; i++) OK(PMIx_Abort(1, "again", &other, 1));
    for (int i = 0; i < 5000; i++) OK(PMIx_Get_credential_nb(NULL, 0, on_refused, NULL));
    while (refusal_count < 5000 - 4096) usleep(1000);
    return PMIx_Abort(1, memset(calloc(21, 1 << 20), 'x', 20 << 20), NULL, 0);
}

static pmix_status_t on_client(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t cbfunc, void *cbdata) {
    (void)proc, (void)object, (void)cbfunc, (void)cbdata;
    client_upcall_count++;
    return PMIX_SUCCESS;
}

static pmix_status_t on_connected(const pmix_proc_t *proc, void *object, pmix_info_t info[], size_t ninfo,
                                  pmix_op_cbfunc_t cbfunc, void *cbdata) {
    assert(!info && !ninfo);
    return on_client(proc, object, cbfunc, cbdata);
}

static pmix_status_t on_abort(const pmix_proc_t *proc, void *object, int status, const char message[],
                              pmix_proc_t procs[], size_t nprocs, pmix_op_cbfunc_t cbfunc, void *cbdata) {
    (void)proc, (void)object, (void)status, (void)message, (void)nprocs, (void)cbfunc, (void)cbdata;
    if (procs->rank == PMIX_RANK_WILDCARD) return sem_post(&namespace_aborted);
    partial_abort_count++;
    return PMIX_SUCCESS;
}

static pmix_status_t on_get_credential(const pmix_proc_t *proc, const pmix_info_t info[], size_t ninfo,
                              pmix_credential_cbfunc_t cbfunc, void *cbdata) {
    (void)proc, (void)info, (void)ninfo, (void)cbfunc, (void)cbdata;
    credential_upcall_count++;
    return PMIX_SUCCESS;
}

static int listen_socket;
static pmix_connection_cbfunc_t connection_cbfunc;

static void *accept_connections(void *cbdata) {
    for (;;) connection_cbfunc(accept4(listen_socket, NULL, NULL, SOCK_CLOEXEC), cbdata);
    return NULL;
}

static pmix_status_t on_listen(int socket, pmix_connection_cbfunc_t cbfunc, void *cbdata) {
    listen_socket = socket, connection_cbfunc = cbfunc;
    return pthread_create(&(pthread_t){0}, NULL, accept_connections, cbdata);
}

int main(int argc, char **argv) {
    bool flood = !strcmp(argv[1], "flood");
    if (argc > 2) return flood ? run_flooding_rank() : PMIx_Init(NULL, NULL, 0) ?: PMIx_Finalize(NULL, 0);
    pmix_server_module_t module = {
        .client_connected2 = on_connected,
        .client_finalized = on_client,
        .abort = on_abort,
        .get_credential = on_get_credential,
        .listener = on_listen,
    };
    pmix_proc_t rank = {"job", 0};
    sem_init(&namespace_aborted, 0, 0);
    OK(PMIx_server_init(&module, NULL, 0));
    DONE(PMIx_server_register_nspace(rank.nspace, 2, NULL, 0, NULL, NULL));
    DONE(PMIx_server_register_client(&rank, getuid(), getgid(), NULL, NULL, NULL));
    if (!flood) dprintf(STDOUT_FILENO, "listening\n");
    while (!flood && access("go", F_OK) != 0) usleep(10000);

    char **env = NULL;
    for (char **variable = environ; *variable; variable++) pmix_argv_append_nosize(&env, *variable);
    OK(PMIx_server_setup_fork(&rank, &env));
    pid_t child = fork();
    if (child == 0) _exit(execve(argv[0], (char *[]){argv[0], argv[1], "rank", NULL}, env));
    int status;
    assert(waitpid(child, &status, 0) == child);
    if (!flood) dprintf(STDOUT_FILENO, "rank exit status %d\n", status), pause();
    wait_semaphore(&namespace_aborted);
    dprintf(STDOUT_FILENO, "%d %d %d\n", client_upcall_count, partial_abort_count, credential_upcall_count);
    _exit(0);
}
