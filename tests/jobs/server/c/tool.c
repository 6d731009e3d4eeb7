/* Attaches to the server whose process ID is given, and pulls the line "hello" from rank 0 of a
 * namespace. It creates the file "pulling" once it has subscribed. */
#include "callbacks.h"

#include <fcntl.h>
#include <sys/wait.h>

static size_t handler;
static pmix_proc_t writer;

static void on_registered(pmix_status_t status, size_t id, void *cbdata) {
    handler = id;
    op_callback(status, cbdata);
}

/* The library owns all the arguments. */
static void on_output(size_t id, pmix_iof_channel_t channel, pmix_proc_t *source,
                   pmix_byte_object_t *payload, pmix_info_t info[], size_t ninfo) {
    assert(id == handler && channel == PMIX_FWD_STDOUT_CHANNEL);
    assert(!strcmp(source->nspace, writer.nspace) && source->rank == 0);
    assert(payload->size == 6 && !memcmp(payload->bytes, "hello\n", 6));
    if (find_value(info, ninfo, PMIX_IOF_COMPLETE)) report_checked("iof_cbfunc");
    op_callback(PMIX_SUCCESS, &callback_semaphore);
}

static void test_forked_child_cannot_attach(pmix_info_t *server) {
    int status;
    if (fork() == 0) {
        pmix_proc_t me;
        assert(PMIx_tool_attach_to_server(&me, NULL, server, 1) == PMIX_ERR_INIT);
        assert(PMIx_tool_init(&me, server, 1) == PMIX_ERR_INIT);
        /* An exit would have valgrind list what the parent's threads hold. */
        _exit(execlp("true", "true", NULL));
    }
    assert(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
    pmix_proc_t me, server, foreign_proc;
    pmix_info_t info;
    assert(argc == 4 && sem_init(&callback_semaphore, 0, 0) == 0);
    pid_t pid = atoi(argv[1]);
    PMIX_LOAD_PROCID(&writer, argv[2], 0);
    PMIX_LOAD_PROCID(&foreign_proc, "another job", 0);

    PMIX_INFO_LOAD(&info, PMIX_TOOL_DO_NOT_CONNECT, NULL, PMIX_BOOL);
    OK(PMIx_tool_init(&me, &info, 1));
    assert(PMIx_IOF_pull(&writer, 1, NULL, 0, 2, on_output, NULL, NULL) == PMIX_ERR_UNREACH);
    PMIX_INFO_LOAD(&info, PMIX_SERVER_PIDINFO, &pid, PMIX_PID);
    OK(PMIx_tool_attach_to_server(&me, &server, &info, 1));
    assert(!strncmp(me.nspace, argv[3], strlen(argv[3])) && me.rank == 0);
    test_forked_child_cannot_attach(&info);

    assert(PMIx_IOF_pull(&foreign_proc, 1, NULL, 0, 2, on_output, NULL, NULL) == PMIX_ERR_NO_PERMISSIONS);
    CALL_AND_WAIT(PMIx_IOF_pull(&writer, 1, NULL, 0, PMIX_FWD_STDOUT_CHANNEL, on_output, on_registered, &callback_semaphore));
    report_checked("hdlr_reg_cbfunc");
    close(creat("pulling", 0600));
    wait_semaphore(&callback_semaphore);
    CALL_AND_WAIT(PMIx_IOF_deregister(handler, NULL, 0, op_callback, &callback_semaphore));
    assert(PMIx_IOF_deregister(handler, NULL, 0, NULL, NULL) == PMIX_ERR_NOT_FOUND);
    OK(PMIx_tool_disconnect(&server));
    OK(PMIx_tool_finalize());
    assert_no_extra_callback();
}
