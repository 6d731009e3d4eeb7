/* Exchanges addresses, forms a group, and destructs it although a member has died.
 *
 *     cc -o survivor survivor.c $(pkg-config --cflags --libs pmix)
 *     wireup run --keep-going --local-nodes 2 -n 4 ./survivor
 */
#include <pmix.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

static pmix_rank_t lost_rank;
static sem_t loss_reported;

static void check(pmix_status_t status, const char *call) {
    if (status < PMIX_SUCCESS) {
        fprintf(stderr, "%s: %s\n", call, PMIx_Error_string(status));
        exit(1);
    }
}
#define CHECK(call) check(call, #call)

static void on_loss(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[],
                    size_t ninfo, pmix_info_t results[], size_t nresults,
                    pmix_event_notification_cbfunc_fn_t finish, void *cbdata) {
    (void)id, (void)code, (void)source, (void)results, (void)nresults;
    for (size_t i = 0; i < ninfo; i++)
        if (PMIX_CHECK_KEY(&info[i], PMIX_EVENT_AFFECTED_PROC))
            lost_rank = info[i].value.data.proc->rank;
    sem_post(&loss_reported);
    finish(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, cbdata);
}

int main(void) {
    pmix_proc_t me, job, next;
    pmix_value_t *size, *address;
    pmix_info_t collect, notify;
    bool enabled = true;

    CHECK(PMIx_Init(&me, NULL, 0));
    job = next = me;
    job.rank = PMIX_RANK_WILDCARD;
    CHECK(PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &size));

    char port[32];
    snprintf(port, sizeof port, "port-%u", 4000 + me.rank);
    pmix_value_t own_address = {.type = PMIX_STRING, .data.string = port};
    CHECK(PMIx_Put(PMIX_GLOBAL, "address", &own_address));
    CHECK(PMIx_Commit());
    PMIX_INFO_LOAD(&collect, PMIX_COLLECT_DATA, &enabled, PMIX_BOOL);
    CHECK(PMIx_Fence(&job, 1, &collect, 1));
    next.rank = (me.rank + 1) % size->data.uint32;
    CHECK(PMIx_Get(&next, "address", NULL, 0, &address));

    pmix_status_t failed = PMIX_GROUP_MEMBER_FAILED;
    sem_init(&loss_reported, 0, 0);
    CHECK(PMIx_Register_event_handler(&failed, 1, NULL, 0, on_loss, NULL, NULL));
    PMIX_INFO_LOAD(&notify, PMIX_GROUP_NOTIFY_TERMINATION, &enabled, PMIX_BOOL);
    CHECK(PMIx_Group_construct("solvers", &job, 1, &notify, 1, NULL, NULL));
    if (me.rank == size->data.uint32 - 1)
        _exit(9);
    CHECK(PMIx_Group_destruct("solvers", NULL, 0));

    sem_wait(&loss_reported);
    printf("rank %u: next is at %s, outlived rank %u\n", me.rank, address->data.string, lost_rank);
    PMIX_VALUE_RELEASE(address);
    PMIX_VALUE_RELEASE(size);
    CHECK(PMIx_Finalize(NULL, 0));
    return 0;
}
