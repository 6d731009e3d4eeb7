/* Handlers receive an event's info and earlier handlers' results, and may complete after they
 * return. */
#include <semaphore.h>

#include "check.h"

#define CODE (PMIX_EXTERNAL_ERR_BASE - 1)

static pmix_proc_t me;
static sem_t called, finished;
static size_t first_id, last_id;
static pmix_event_notification_cbfunc_fn_t saved_cbfunc;
static void *saved_cbdata;

static void op_callback(pmix_status_t status, void *semaphore) {
    OK(status);
    sem_post(semaphore);
}

static void registered(pmix_status_t status, size_t id, void *data) {
    last_id = id;
    op_callback(status, data);
}

static const pmix_value_t *find_value(const pmix_info_t *infos, size_t count, const char *key) {
    for (size_t i = 0; i < count; i++)
        if (PMIX_CHECK_KEY(&infos[i], key)) return &infos[i].value;
    abort();
}

static void first(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *info,
                  size_t ninfo, pmix_info_t *results, size_t nresults,
                  pmix_event_notification_cbfunc_fn_t next, void *data) {
    assert(id == first_id && code == CODE && PMIX_CHECK_PROCID(source, &me) && nresults == 0);
    assert(find_value(info, ninfo, PMIX_EVENT_RETURN_OBJECT)->data.ptr == &first_id);
    saved_cbfunc = next;
    saved_cbdata = data;
    sem_post(&called);
}

static void last(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *info,
                 size_t ninfo, pmix_info_t *results, size_t nresults,
                 pmix_event_notification_cbfunc_fn_t next, void *data) {
    assert(id == last_id && id != first_id);
    ASSERT_STREQ(find_value(info, ninfo, "detail")->data.string, "why");
    ASSERT_STREQ(find_value(results, nresults, "verdict")->data.string, "fine");
    next(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post(&finished);
}

int main(void) {
    pmix_status_t code = CODE;
    pmix_info_t ahead[] = {{PMIX_EVENT_HDLR_FIRST},
                           {PMIX_EVENT_RETURN_OBJECT, 0, {PMIX_POINTER, .data.ptr = &first_id}}};
    pmix_info_t detail = {"detail", 0, {PMIX_STRING, .data.string = "why"}};
    pmix_info_t verdict = {"verdict", 0, {PMIX_STRING, .data.string = "fine"}};
    sem_init(&called, 0, 0);
    sem_init(&finished, 0, 0);
    EXPECT(PMIX_ERR_UNREACH, PMIx_Init(&me, NULL, 0));

    OK(PMIx_Register_event_handler(&code, 1, NULL, 0, last, registered, &called));
    sem_wait(&called);
    pmix_status_t id = PMIx_Register_event_handler(&code, 1, ahead, 2, first, NULL, NULL);
    assert(id >= 0);
    first_id = id;

    OK(PMIx_Notify_event(CODE, NULL, PMIX_RANGE_PROC_LOCAL, &detail, 1, NULL, NULL));
    sem_wait(&called);
    assert(sem_trywait(&finished) != 0);
    saved_cbfunc(PMIX_SUCCESS, &verdict, 1, op_callback, &called, saved_cbdata);
    sem_wait(&called);
    sem_wait(&finished);

    OK(PMIx_Deregister_event_handler(first_id, NULL, NULL));
    OK(PMIx_Deregister_event_handler(last_id, op_callback, &called));
    sem_wait(&called);
    OK(PMIx_Notify_event(CODE, &me, PMIX_RANGE_NAMESPACE, &detail, 1, op_callback, &called));
    sem_wait(&called);
    OK(PMIx_Finalize(NULL, 0));
    assert(sem_trywait(&called) != 0 && sem_trywait(&finished) != 0);
    return 0;
}
