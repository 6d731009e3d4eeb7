/* Scenarios in which a job exits or stalls, selected by the first argument. The last rank is the
 * one that misbehaves. */
#include <assert.h>
#include <pmix.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void wait_for_file(const char *name) {
    while (access(name, F_OK) != 0) usleep(10000);
}

static void print_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[],
                        size_t ninfo, pmix_info_t *results, size_t nresults,
                        pmix_event_notification_cbfunc_fn_t finish, void *notification_cbdata) {
    (void)id, (void)source, (void)info, (void)ninfo, (void)results, (void)nresults;
    printf("event %s\n", PMIx_Error_string(code));
    finish(PMIX_SUCCESS, NULL, 0, NULL, NULL, notification_cbdata);
}

int main(int argc, char **argv) {
    pmix_proc_t me, all;
    pmix_value_t *value;
    pmix_info_t info = {0};
    assert(argc >= 2 && PMIx_Init(&me, NULL, 0) == PMIX_SUCCESS);
    PMIX_LOAD_PROCID(&all, me.nspace, PMIX_RANK_WILDCARD);
    assert(PMIx_Get(&all, PMIX_JOB_SIZE, NULL, 0, &value) == PMIX_SUCCESS);
    unsigned size = value->data.uint32;
    pmix_proc_t procs[size];
    bool is_last_rank = me.rank == size - 1;
    for (unsigned rank = 0; rank < size; rank++) PMIX_LOAD_PROCID(&procs[rank], me.nspace, rank);

    if (!strcmp(argv[1], "early")) {
        /* Rank 0, on the root of every tree, exits directly after a fence. */
        PMIx_Register_event_handler(NULL, 0, NULL, 0, print_event, NULL, NULL);
        assert(PMIx_Put(PMIX_GLOBAL, "key", value) == PMIX_SUCCESS && PMIx_Commit() == PMIX_SUCCESS);
        assert(PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS);
        if (me.rank > 0) {
            wait_for_file("gone");
            assert(PMIx_Get(&procs[0], "key", NULL, 0, &value) == PMIX_SUCCESS && value->data.uint32 == size);
            assert(PMIx_Fence(procs + 1, size - 1, NULL, 0) == PMIX_SUCCESS);
            assert(PMIx_Group_construct("rest", procs + 1, size - 1, NULL, 0, NULL, NULL) == 0);
            assert(PMIx_Group_destruct("rest", NULL, 0) == PMIX_SUCCESS);
        }
    }
    if (!strcmp(argv[1], "early") || !strcmp(argv[1], "absent")) {
        if (me.rank > 0) puts(PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS ? "fence succeeded" : "fence failed");
    } else if (!strcmp(argv[1], "stall")) {
        assert(PMIx_Group_construct("all", procs, size, NULL, 0, NULL, NULL) == PMIX_SUCCESS);
        if (me.rank < 2) assert(PMIx_Group_construct("pair", procs, 2, NULL, 0, NULL, NULL) == 0);
        if (is_last_rank) wait_for_file("go");
        assert(PMIx_Group_destruct("all", NULL, 0) == PMIX_SUCCESS);
    } else if (!strcmp(argv[1], "survive")) {
        /* The rank in the second argument never calls the destruct, and its node is lost. */
        unsigned victim = atoi(argv[2]);
        PMIX_INFO_LOAD(&info, PMIX_GROUP_NOTIFY_TERMINATION, NULL, PMIX_BOOL);
        assert(PMIx_Group_construct("all", procs, size, &info, 1, NULL, NULL) == PMIX_SUCCESS);
        while (me.rank == victim) pause();
        assert(PMIx_Group_destruct("all", NULL, 0) == PMIX_SUCCESS);
        procs[victim] = procs[size - 1];
        assert(PMIx_Fence(procs, size - 1, NULL, 0) == PMIX_SUCCESS);
        printf("survived rank %u\n", victim);
    } else if (!strcmp(argv[1], "deadlock")) {
        pmix_pdata_t data = {.key = "port"};
        PMIX_INFO_LOAD(&info, PMIX_WAIT, &(int){0}, PMIX_INT);
        if (me.rank > 0) assert(PMIx_Lookup(&data, 1, &info, 1) == PMIX_ERR_NOT_FOUND);
    } else if (!strcmp(argv[1], "timed")) {
        PMIX_INFO_LOAD(&info, PMIX_TIMEOUT, &(int){8}, PMIX_INT);
        if (is_last_rank) wait_for_file("go");
        assert(PMIx_Fence(NULL, 0, &info, 1) == PMIX_SUCCESS);
    } else if (!strcmp(argv[1], "topology")) {
        assert(PMIx_Get(&all, PMIX_HWLOC_XML_V2, NULL, 0, &value) == PMIX_SUCCESS);
    } else {
        if (is_last_rank && !strcmp(argv[1], "abort")) PMIx_Abort(7, "enough", NULL, 0);
        if (is_last_rank && !strcmp(argv[1], "exit")) _exit(0);
        if (is_last_rank && !strcmp(argv[1], "crash")) raise(SIGKILL);
        PMIx_Fence(NULL, 0, NULL, 0);
    }
    return PMIx_Finalize(NULL, 0);
}
