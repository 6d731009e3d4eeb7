/* Scenarios in which ranks fork, execute other programs, and call PMIx from many threads. */
#define _GNU_SOURCE
#include <sys/wait.h>

#include "harness.h"

static pid_t run_in_child(void (*body)(void)) {
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child) return child;
    body();
    exit(0);
}

static void expect_child_success(pid_t child) {
    int status = -1;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/* Checks that the connection to the agent and the progress thread both work. */
static void check_client_works(void) {
    static size_t round;
    struct completion *call = new_completion();
    put_and_commit(PMIX_GLOBAL, "round", ++round);
    OK(PMIx_Fence_nb(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA)), on_complete, call));
    OK(wait_for_completion(call));
    for (int rank = 0; rank < RANK_COUNT; rank++) REQUIRE(get_number(all_procs[rank], "round", NO_INFO) == (long)round);
    barrier();
}

static void expect_calls_rejected(void) {
    REQUIRE(!PMIx_Initialized());
    EXPECT(PMIX_ERR_INIT, get_number(my_proc, "round", NO_INFO));
    EXPECT(PMIX_ERR_INIT, PMIx_Commit());
    EXPECT(PMIX_ERR_INIT, PMIx_Fence(NULL, 0, NO_INFO));
    EXPECT(PMIX_ERR_INIT, PMIx_Fence_nb(NULL, 0, NO_INFO, on_complete, NULL));
    EXPECT(PMIX_ERR_INIT, PMIx_Abort(1, "from a child", NULL, 0));
    EXPECT(PMIX_ERR_INIT, PMIx_Init(NULL, NO_INFO));
    OK(PMIx_Finalize(INFO_LIST(true_info(PMIX_EMBED_BARRIER))));
}

static void finalize_unchecked(void) { PMIx_Finalize(NULL, 0); }
static void finalize_at_exit(void) { atexit(finalize_unchecked); }

static void forked_child_calls_do_not_affect_parent(void) {
    check_client_works();
    expect_child_success(run_in_child(expect_calls_rejected));
    expect_child_success(run_in_child(finalize_at_exit));
    check_client_works();
}

static void executed_program_does_not_inherit_connection(void) {
    char command[80], line[80];
    check_client_works();
    REQUIRE(system("! ls -l /proc/self/fd/ | grep -e memfd:wireup -e eventfd") == 0);
    /* The program inherits the rank's environment, but the rank is already connected. */
    sprintf(command, "/proc/%d/exe init-only", getpid());
    FILE *output = popen(command, "r");
    REQUIRE(fgets(line, sizeof line, output) && atoi(line) == PMIX_ERR_INIT && pclose(output) == 0);
    check_client_works();
}

static void init_fence_finalize(void) {
    OK(PMIx_Init(&my_proc, NO_INFO));
    barrier();
    finalize();
}

static void child_forked_after_finalize_can_init(void) {
    finalize();
    expect_child_success(run_in_child(init_fence_finalize));
    init_fence_finalize();
}

static void close_stdio_and_pause(void) {
    for (int descriptor = 0; descriptor < 3; descriptor++) close(descriptor);
    pause();
}

/* The victim calls exec, so the launcher sees no exit. Only its closed socket reveals the failure. */
static void surviving_child_does_not_mask_rank_disconnect(void) {
    if (my_proc.rank == victim) put_and_commit(PMIX_GLOBAL, "child", run_in_child(close_stdio_and_pause));
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
    long child = get_number(all_procs[victim], "child", NO_INFO);
    barrier();
    if (my_proc.rank == victim) {
        char command[99];
        sprintf(command, "while grep -qs '^State:.[^Z]' /proc/%ld/status; do sleep 0.05; done", child);
        execlp("sh", "sh", "-c", command, NULL);
    }
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, INFO_LIST(timeout_info(30))));
    if (my_proc.rank == peer1) REQUIRE(child > 0 && kill(child, SIGKILL) == 0);
}

static void fork_and_return(pmix_status_t status, void *data) {
    pid_t child = fork();
    if (!child) return;
    expect_child_success(child);
    on_complete(status, data);
}

static void callback_can_fork(void) {
    struct completion *call = new_completion();
    OK(PMIx_Fence_nb(NULL, 0, NO_INFO, fork_and_return, call));
    OK(wait_for_completion(call));
    check_client_works();
}

enum { ROUNDS = 60 };
static atomic_int running_workers;

static void exchange_with_next(int id, int round) {
    char key[32];
    sprintf(key, "key.%d.%d", id, round);
    put_and_commit(PMIX_GLOBAL, key, round + my_proc.rank);
    pmix_rank_t next = (my_proc.rank + 1) % RANK_COUNT;
    REQUIRE(get_number(all_procs[next], key, INFO_LIST(timeout_info(100))) == round + (long)next);
}

/* Threads 0, 1 and 2 each pair this rank with a different peer. */
static void fence_in_pairs(int id, int round) {
    pmix_proc_t pair[] = {my_proc, all_procs[my_proc.rank ^ (id + 1)]};
    OK(PMIx_Fence(pair, 2, INFO_LIST(bool_info(PMIX_COLLECT_DATA, round % 2))));
}

static void cycle_group(int id, int round) {
    char name[32];
    sprintf(name, "group.%d", id);
    REQUIRE(construct_group(name, &job_wildcard, 1, NO_INFO).size == RANK_COUNT);
    pmix_proc_t group = make_proc(name, PMIX_RANK_WILDCARD);
    OK(PMIx_Fence(&group, 1, NO_INFO));
    struct completion *call = new_completion();
    OK(PMIx_Group_destruct_nb(name, NO_INFO, round % 2 ? on_complete : NULL, call));
    if (round % 2) OK(wait_for_completion(call));
}

static void receive_event(int id, int round) {
    pmix_status_t code = PMIX_EXTERNAL_ERR_BASE - 1 - id * ROUNDS - round;
    pmix_status_t handler = PMIx_Register_event_handler(&code, 1, NO_INFO, record_event, NULL, NULL);
    REQUIRE(handler > 0);
    OK(PMIx_Notify_event(code, NULL, PMIX_RANGE_PROC_LOCAL, NO_INFO, NULL, NULL));
    wait_for_event(code);
    OK(PMIx_Deregister_event_handler(handler, NULL, NULL));
}

static void init_put_finalize(int id, int round) {
    (void)id, (void)round;
    OK(PMIx_Init(NULL, NO_INFO));
    REQUIRE(get_number(job_wildcard, PMIX_JOB_SIZE, NO_INFO) == RANK_COUNT);
    OK(PMIx_Put(PMIX_GLOBAL, "key", &(pmix_value_t){.type = PMIX_INT}));
    OK(PMIx_Commit());
    finalize();
}

struct worker {
    void (*step)(int id, int round);
    int id;
    pthread_t thread;
};

static void *run_worker(void *data) {
    struct worker *worker = data;
    for (int round = 0; round < ROUNDS; round++) worker->step(worker->id, round);
    running_workers--;
    return NULL;
}

/* Runs each of `steps` in three threads, while the calling thread repeats `main_step`. */
static void run_in_threads(void (*const *steps)(int, int), int step_count, void (*main_step)(void)) {
    struct worker workers[step_count * 3];
    running_workers = step_count * 3;
    for (int i = 0; i < step_count * 3; i++) {
        workers[i] = (struct worker){.step = steps[i / 3], .id = i % 3};
        REQUIRE(pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]) == 0);
    }
    for (int i = 0; i < ROUNDS && running_workers; i++) main_step();
    for (int i = 0; i < step_count * 3; i++) pthread_join(workers[i].thread, NULL);
}

static void fork_and_call(void) { expect_child_success(run_in_child(expect_calls_rejected)); }

static void concurrent_calls_succeed_during_fork(void) {
    void (*steps[])(int, int) = {exchange_with_next, fence_in_pairs, cycle_group, receive_event, init_put_finalize};
    run_in_threads(steps, COUNT(steps), fork_and_call);
    REQUIRE(event_count == 3 * ROUNDS);
    check_client_works();
}

/* The caller holds no PMIx_Init reference, so the client may be in any state. */
static void call_without_init(void) {
    long size = get_number(job_wildcard, PMIX_JOB_SIZE, NO_INFO);
    pmix_status_t fence_status = PMIx_Fence(&my_proc, 1, NO_INFO);
    REQUIRE((size == RANK_COUNT || size == PMIX_ERR_INIT) &&
            (fence_status == PMIX_SUCCESS || fence_status == PMIX_ERR_INIT));
    usleep(200);
}

static void concurrent_init_and_finalize_succeed(void) {
    void (*steps[])(int, int) = {init_put_finalize};
    finalize();
    run_in_threads(steps, COUNT(steps), call_without_init);
    REQUIRE(!PMIx_Initialized());
    OK(PMIx_Init(NULL, NO_INFO));
    check_client_works();
}

void PMIx_Progress_thread_stop(const pmix_info_t *, size_t) __attribute__((weak));

static void on_value_complete(pmix_status_t status, pmix_value_t *value, void *completion) {
    (void)value;
    on_complete(status, completion);
}

static void progress_thread_stop_prevents_callbacks(void) {
    struct completion *completed = new_completion(), *pending = new_completion();
    /* This callback is due at once. Even a fence of one rank can have to wait for the agent. */
    OK(PMIx_Get_nb(&job_wildcard, PMIX_JOB_SIZE, NO_INFO, on_value_complete, completed));
    if (my_proc.rank == victim) OK(PMIx_Fence_nb(NULL, 0, NO_INFO, on_complete, pending));
    PMIx_Progress_thread_stop(NO_INFO);
    REQUIRE(completed->call_count == 1);
    EXPECT(PMIX_ERR_NOT_AVAILABLE, PMIx_Fence_nb(&my_proc, 1, NO_INFO, on_complete, pending));
    EXPECT(PMIX_ERR_NOT_AVAILABLE, PMIx_Register_event_handler(NULL, 0, NO_INFO, record_event, NULL, NULL));
    signal_step("stopped");
    wait_for_step(victim, "stopped");
    if (my_proc.rank != victim) barrier();
    barrier();
    finalize();
    REQUIRE(pending->call_count == 0);
    OK(PMIx_Init(NULL, NO_INFO));
    check_client_works();
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {
        SCENARIO(forked_child_calls_do_not_affect_parent, 4),
        SCENARIO(executed_program_does_not_inherit_connection, 4),
        SCENARIO(child_forked_after_finalize_can_init, 4),
        SCENARIO(surviving_child_does_not_mask_rank_disconnect, 3),
        SCENARIO(callback_can_fork, 4),
        SCENARIO(concurrent_calls_succeed_during_fork, 4),
        SCENARIO(concurrent_init_and_finalize_succeed, 4),
        SCENARIO(progress_thread_stop_prevents_callbacks, 4),
    };
    if (argc > 1 && strcmp(argv[1], "init-only") == 0) printf("%d\n", PMIx_Init(NULL, NO_INFO));
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
