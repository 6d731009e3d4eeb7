/* Helpers for the scenario programs. Each program is a table of scenarios for a job of four ranks:
 *
 *   PROGRAM          lists the scenarios, each with the number of ranks that must survive it
 *   PROGRAM NAME     runs one scenario; each rank that completes it prints "ok"
 *
 * $VICTIM selects `victim`, the rank that fails or is late in a scenario. `peer1`, `peer2` and `peer3` are the
 * ranks that follow it. */
#include <pmix.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Constants that were added after PMIx 4.2. */
#ifndef PMIX_ERR_NOT_A_MEMBER
#define PMIX_ERR_NOT_A_MEMBER -66
#endif
#ifndef PMIX_GROUP_BOOTSTRAP
#define PMIX_GROUP_BOOTSTRAP "pmix.grp.btstrp"
#endif
#ifndef PMIX_GROUP_FINAL_MEMBERSHIP_ORDER
#define PMIX_GROUP_FINAL_MEMBERSHIP_ORDER "pmix.grp.finord"
#endif

enum { RANK_COUNT = 4 };
static pmix_proc_t my_proc, job_wildcard, all_procs[RANK_COUNT];
static pmix_rank_t victim, peer1, peer2, peer3;

#define REQUIRE(condition) require(condition, #condition, "", __FILE__, __LINE__)
#define EXPECT(status, call)                                                               \
    do {                                                                                   \
        pmix_status_t actual = (call);                                                     \
        require(actual == (status), #call, PMIx_Error_string(actual), __FILE__, __LINE__); \
    } while (0)
#define OK(call) EXPECT(PMIX_SUCCESS, call)
#define COUNT(array) (sizeof(array) / sizeof *(array))
/* Expands to two arguments: an array of directives and its length. */
#define INFO_LIST(...) (pmix_info_t[]){__VA_ARGS__}, sizeof((pmix_info_t[]){__VA_ARGS__}) / sizeof(pmix_info_t)
#define NO_INFO NULL, 0

static inline void require(bool condition, const char *expression, const char *actual, const char *file, int line) {
    if (condition) return;
    fprintf(stderr, "FAILED at rank %u, %s:%d: %s %s\n", my_proc.rank, file, line, expression, actual);
    PMIx_Abort(1, "a check failed", NULL, 0);
    exit(1);
}

static inline pmix_info_t make_info(const char *key, const void *value, pmix_data_type_t type) {
    pmix_info_t info = {0};
    OK(PMIx_Info_load(&info, key, value, type));
    return info;
}
static inline pmix_info_t bool_info(const char *key, bool value) { return make_info(key, &value, PMIX_BOOL); }
static inline pmix_info_t true_info(const char *key) { return bool_info(key, true); }
static inline pmix_info_t timeout_info(int count) { return make_info(PMIX_TIMEOUT, &count, PMIX_INT); }
static inline pmix_info_t size_info(const char *key, size_t value) { return make_info(key, &value, PMIX_SIZE); }
static inline pmix_info_t array_info(const char *key, pmix_data_type_t type, void *items, size_t count) {
    return make_info(key, &(pmix_data_array_t){type, count, items}, PMIX_DATA_ARRAY);
}
static inline pmix_info_t mark_required(pmix_info_t directive) {
    directive.flags |= PMIX_INFO_REQD;
    return directive;
}

static inline const pmix_value_t *find_value(const pmix_info_t *infos, size_t count, const char *key) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(infos[i].key, key) == 0) return &infos[i].value;
    return NULL;
}

static inline pmix_proc_t make_proc(const char *namespace, pmix_rank_t rank) {
    pmix_proc_t proc;
    PMIX_LOAD_PROCID(&proc, namespace, rank);
    return proc;
}

static inline void barrier(void) { OK(PMIx_Fence(NULL, 0, NO_INFO)); }

static inline void put_and_commit(pmix_scope_t scope, const char *key, size_t value) {
    OK(PMIx_Put(scope, key, &(pmix_value_t){.type = PMIX_SIZE, .data.size = value}));
    OK(PMIx_Commit());
}

/* Returns the number that `proc` has put under `key`, or the (negative) status of PMIx_Get. */
static inline long get_number(pmix_proc_t proc, const char *key, const pmix_info_t *directives, size_t count) {
    pmix_value_t *value = NULL;
    pmix_status_t status = PMIx_Get(&proc, key, directives, count, &value);
    if (status != PMIX_SUCCESS) return status;
    long result = 0;
    PMIX_VALUE_GET_NUMBER(status, value, result, long);
    OK(status);
    PMIX_VALUE_RELEASE(value);
    return result;
}

/* Ranks synchronize through these two functions, so that no scenario depends on timing. */
static inline void signal_step(const char *step) { put_and_commit(PMIX_GLOBAL, step, 1); }
static inline void wait_for_step(pmix_rank_t rank, const char *step) {
    REQUIRE(get_number(all_procs[rank], step, INFO_LIST(timeout_info(100))) == 1);
}

/* Makes it likely that the other ranks enter their call first. No check depends on the order. */
static inline void sleep_briefly(void) { usleep(50 * 1000); }

/* The status and results of a group construct. */
struct group {
    pmix_status_t status;
    size_t context_id, size;
    pmix_rank_t ranks[64];
};

static inline struct group read_group(pmix_status_t status, const pmix_info_t *results, size_t count) {
    struct group group = {.status = status};
    const pmix_value_t *members = find_value(results, count, PMIX_GROUP_MEMBERSHIP);
    if (!members) return group;
    group.context_id = find_value(results, count, PMIX_GROUP_CONTEXT_ID)->data.size;
    group.size = members->data.darray->size;
    for (size_t i = 0; i < group.size; i++) group.ranks[i] = ((pmix_proc_t *)members->data.darray->array)[i].rank;
    return group;
}

static inline struct group read_group_and_free(pmix_status_t status, pmix_info_t *results, size_t count) {
    struct group group = read_group(status, results, count);
    if (results) PMIX_INFO_FREE(results, count);
    return group;
}

static inline struct group construct_group(const char *name, const pmix_proc_t *procs, size_t size,
                                           const pmix_info_t *directives, size_t count) {
    pmix_info_t *results = NULL;
    size_t result_count = 0;
    pmix_status_t status = PMIx_Group_construct(name, procs, size, directives, count, &results, &result_count);
    return read_group_and_free(status, results, result_count);
}

static inline bool has_member(struct group group, pmix_rank_t rank) {
    for (size_t i = 0; i < group.size; i++)
        if (group.ranks[i] == rank) return true;
    return false;
}

/* Receives the callback of a non-blocking call. */
struct completion {
    sem_t done;
    atomic_int call_count;
    pthread_t thread;
    struct group group;
};

static inline struct completion *new_completion(void) {
    struct completion *completion = calloc(1, sizeof *completion);
    sem_init(&completion->done, 0, 0);
    return completion;
}

static inline void on_complete(pmix_status_t status, void *data) {
    struct completion *call = data;
    call->group.status = status;
    call->thread = pthread_self();
    call->call_count++;
    sem_post(&call->done);
}

static inline void on_group(pmix_status_t status, pmix_info_t *results, size_t count, void *data,
                            pmix_release_cbfunc_t release, void *release_data) {
    ((struct completion *)data)->group = read_group(status, results, count);
    if (release) release(release_data);
    on_complete(status, data);
}

static inline pmix_status_t wait_for_completion(struct completion *call) {
    sem_wait(&call->done);
    REQUIRE(call->call_count == 1 && !pthread_equal(call->thread, pthread_self()));
    return call->group.status;
}

/* An event recorded by `subscribe_to_event`. `events` holds them in order of delivery. */
struct event {
    pmix_status_t code;
    pmix_rank_t source, affected;
    int exit_code;
    char name[PMIX_MAX_NSLEN + 1];
    struct group group;
};
static struct event events[4096];
static atomic_size_t event_count;

static inline void record_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t details[],
                                size_t count, pmix_info_t results[], size_t result_count,
                                pmix_event_notification_cbfunc_fn_t complete_event, void *data) {
    (void)id, (void)results, (void)result_count;
    const pmix_value_t *affected = find_value(details, count, PMIX_EVENT_AFFECTED_PROC);
    const pmix_value_t *name = find_value(details, count, PMIX_GROUP_ID);
    const pmix_value_t *exit_code = find_value(details, count, PMIX_EXIT_CODE);
    struct event *event = &events[event_count];
    *event = (struct event){code,
                            source->rank,
                            affected ? affected->data.proc->rank : PMIX_RANK_UNDEF,
                            exit_code ? exit_code->data.integer : -1,
                            "",
                            read_group(code, details, count)};
    if (name) strcpy(event->name, name->data.string);
    event_count++;
    complete_event(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

static inline void subscribe_to_event(pmix_status_t code) {
    REQUIRE(PMIx_Register_event_handler(&code, 1, NO_INFO, record_event, NULL, NULL) >= 0);
}

static inline size_t count_events(pmix_status_t code) {
    size_t count = 0;
    for (size_t i = 0; i < event_count; i++) count += events[i].code == code;
    return count;
}

static inline struct event wait_for_event(pmix_status_t code) {
    while (!count_events(code)) usleep(1000);
    for (size_t i = 0;; i++)
        if (events[i].code == code) return events[i];
}

/* PMIx_Finalize runs the handlers of all pending events, so event counts are final afterwards. */
static inline void finalize(void) { OK(PMIx_Finalize(NULL, 0)); }

struct scenario {
    const char *name;
    int survivors;
    void (*body)(void);
};
#define SCENARIO(function, survivors) {#function, survivors, function}

static inline int run_scenario(int argc, char **argv, const struct scenario *scenarios, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (argc < 2) printf("%s %d\n", scenarios[i].name, scenarios[i].survivors);
        if (argc < 2 || strcmp(argv[1], scenarios[i].name) != 0) continue;

        victim = atoi(getenv("VICTIM") ?: "0");
        peer1 = (victim + 1) % RANK_COUNT, peer2 = (victim + 2) % RANK_COUNT, peer3 = (victim + 3) % RANK_COUNT;
        OK(PMIx_Init(&my_proc, NULL, 0));
        job_wildcard = make_proc(my_proc.nspace, PMIX_RANK_WILDCARD);
        for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++) all_procs[rank] = make_proc(my_proc.nspace, rank);
        scenarios[i].body();
        if (PMIx_Initialized()) finalize();
        puts("ok");
    }
    return 0;
}
