/* Without a launcher a process is a singleton, in which every call still works. */
#include <pthread.h>
#include <semaphore.h>

#include "check.h"

static pmix_proc_t me, job;
static pthread_t main_thread;
static sem_t called;

static void op_callback(pmix_status_t status, void *data) {
    OK(status);
    assert(data == &called && !pthread_equal(pthread_self(), main_thread));
    sem_post(&called);
}

static uint32_t get_u32(const pmix_proc_t *proc, const char *key) {
    pmix_value_t *value;
    OK(PMIx_Get(proc, key, NULL, 0, &value));
    assert(value->type == PMIX_UINT32);
    uint32_t number = value->data.uint32;
    PMIX_VALUE_RELEASE(value);
    return number;
}

static void test_job_data(void) {
    assert(me.rank == 0 && get_u32(&job, PMIX_JOB_SIZE) == 1);
    assert(get_u32(&(pmix_proc_t){"", PMIX_RANK_WILDCARD}, PMIX_JOB_SIZE) == 1);

    pmix_proc_t *peers;
    size_t count;
    char *nodes;
    OK(PMIx_Resolve_nodes(me.nspace, &nodes));
    OK(PMIx_Resolve_peers(nodes, me.nspace, &peers, &count));
    assert(count == 1 && PMIX_CHECK_PROCID(peers, &me));
    PMIX_PROC_FREE(peers, count);
    OK(PMIx_Resolve_peers(NULL, NULL, &peers, &count));
    assert(count == 1);
    free(peers);
    free(nodes);
}

static void check_red_value(pmix_status_t status, pmix_value_t *value, void *data) {
    ASSERT_STREQ(value->data.string, "red");
    op_callback(status, data);
}

static void test_data(void) {
    pmix_value_t red = {PMIX_STRING, .data.string = "red"}, own, *value = &own, *again;
    pmix_info_t directive;
    OK(PMIx_Put(PMIX_GLOBAL, "colour", &red));
    OK(PMIx_Commit());
    OK(PMIx_Info_load(&directive, PMIX_COLLECT_DATA, NULL, PMIX_BOOL));
    OK(PMIx_Fence(&job, 1, &directive, 1));
    OK(PMIx_Fence_nb(NULL, 0, NULL, 0, op_callback, &called));
    sem_wait(&called);
    OK(PMIx_Get_nb(&me, "colour", NULL, 0, check_red_value, &called));
    sem_wait(&called);

    OK(PMIx_Info_load(&directive, PMIX_GET_STATIC_VALUES, NULL, PMIX_BOOL));
    PMIX_INFO_REQUIRED(&directive);
    OK(PMIx_Get(NULL, "colour", &directive, 1, &value));
    assert(value == &own);
    ASSERT_STREQ(own.data.string, "red");
    PMIX_VALUE_DESTRUCT(&own);
    EXPECT_BAD_PARAM(PMIx_Get(NULL, "colour", &directive, 1, &(pmix_value_t *){NULL}));

    /* The library owns these values, and a repeated request allocates nothing. */
    OK(PMIx_Info_load(&directive, PMIX_GET_POINTER_VALUES, NULL, PMIX_BOOL));
    OK(PMIx_Get(&me, "colour", &directive, 1, &value));
    OK(PMIx_Get(&me, "colour", &directive, 1, &again));
    assert(again == value);
    OK(PMIx_Put(PMIX_GLOBAL, "colour", &(pmix_value_t){PMIX_STRING, .data.string = "blue"}));
    OK(PMIx_Get(&me, "colour", &directive, 1, &again));
    ASSERT_STREQ(value->data.string, "red");
    ASSERT_STREQ(again->data.string, "blue");

    OK(PMIx_Info_load(&directive, PMIX_OPTIONAL, NULL, PMIX_BOOL));
    EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Get(&me, "missing", &directive, 1, &value));
    assert(value == NULL);

    /* Open MPI stores internal values under its peers' names. */
    pmix_proc_t other = me;
    other.rank = 3;
    OK(PMIx_Store_internal(&other, "size", &(pmix_value_t){PMIX_UINT32, .data.uint32 = 7}));
    assert(get_u32(&other, "size") == 7);
}

static struct {
    pmix_info_t *infos;
    size_t count;
    pmix_release_cbfunc_t release;
    void *release_data;
} saved;

static void save_results(pmix_status_t status, pmix_info_t *infos, size_t count, void *data,
                 pmix_release_cbfunc_t release, void *release_data) {
    saved = (__typeof__(saved)){infos, count, release, release_data};
    op_callback(status, data);
}

static size_t get_context_id(const pmix_info_t *results, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (PMIX_CHECK_KEY(&results[i], PMIX_GROUP_CONTEXT_ID)) return results[i].value.data.size;
    abort();
}

static void test_groups(void) {
    pmix_info_t assign, *results;
    size_t count;
    OK(PMIx_Info_load(&assign, PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL));
    OK(PMIx_Group_construct("solo", &me, 1, &assign, 1, &results, &count));
    size_t first = get_context_id(results, count);
    PMIX_INFO_FREE(results, count);
    OK(PMIx_Group_destruct("solo", NULL, 0));
    EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Group_destruct("solo", NULL, 0));

    /* The results outlive the callback, until another thread releases them. */
    OK(PMIx_Group_construct_nb("solo", &me, 1, &assign, 1, save_results, &called));
    sem_wait(&called);
    OK(PMIx_Group_destruct_nb("solo", NULL, 0, op_callback, &called));
    sem_wait(&called);
    assert(get_context_id(saved.infos, saved.count) != first);
    saved.release(saved.release_data);
}

/* Callbacks may start collectives, but not wait for them. */
static void try_blocking_in_callback(pmix_status_t status, void *data) {
    EXPECT(PMIX_ERR_WOULD_BLOCK, PMIx_Fence(NULL, 0, NULL, 0));
    EXPECT(PMIX_ERR_WOULD_BLOCK, PMIx_Group_construct("solo", &me, 1, NULL, 0, NULL, NULL));
    EXPECT(PMIX_ERR_WOULD_BLOCK, PMIx_Finalize(NULL, 0));
    OK(PMIx_Fence_nb(NULL, 0, NULL, 0, op_callback, data));
}

static pthread_barrier_t barrier;

/* A thread that has used one session gets PMIX_ERR_INIT after it ends, and can then use the
 * next. */
static void *run_across_sessions(void *unused) {
    for (int round = 0; round < 2; round++) {
        pthread_barrier_wait(&barrier);
        OK(PMIx_Commit());
        pthread_barrier_wait(&barrier);
        pthread_barrier_wait(&barrier);
        if (round == 1) EXPECT(PMIX_ERR_INIT, PMIx_Commit());
    }
    return NULL;
}

static void at_exit(void) {
    assert(get_u32(&job, PMIX_JOB_SIZE) == 1);
    OK(PMIx_Finalize(NULL, 0));
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, run_across_sessions, NULL);
    main_thread = pthread_self();
    sem_init(&called, 0, 0);
    assert(strstr(PMIx_Get_version(), "wireup"));
    for (int round = 0; round < 2; round++) {
        EXPECT(PMIX_ERR_UNREACH, PMIx_Init(&me, NULL, 0));
        OK(PMIx_Init(NULL, NULL, 0));
        OK(PMIx_Finalize(NULL, 0));
        assert(PMIx_Initialized());
        PMIX_LOAD_PROCID(&job, me.nspace, PMIX_RANK_WILDCARD);
        test_job_data();
        test_data();
        test_groups();
        OK(PMIx_Fence_nb(NULL, 0, NULL, 0, try_blocking_in_callback, &called));
        sem_wait(&called);
        pthread_barrier_wait(&barrier);
        pthread_barrier_wait(&barrier);
        OK(PMIx_Finalize(NULL, 0));
        pthread_barrier_wait(&barrier);
        assert(!PMIx_Initialized() && sem_trywait(&called) != 0);
    }
    pthread_join(thread, NULL);
    EXPECT(PMIX_ERR_UNREACH, PMIx_Init(NULL, NULL, 0));
    atexit(at_exit);
    return 0;
}
