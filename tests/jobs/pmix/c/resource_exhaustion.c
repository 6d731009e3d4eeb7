/* Scenarios in which ranks exhaust memory, descriptors or threads, or exceed a size limit. */
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "harness.h"

enum { MIB = 1 << 20, LIMIT = 256 * MIB };
static const pmix_status_t CODE = PMIX_EXTERNAL_ERR_BASE - 1;

static void set_limit(int resource, rlim_t limit) {
    struct rlimit limits;
    getrlimit(resource, &limits);
    limits.rlim_cur = limit < limits.rlim_max ? limit : limits.rlim_max;
    REQUIRE(setrlimit(resource, &limits) == 0);
}

/* Limits the address space to its current size plus `bytes`. */
static void limit_address_space(size_t bytes) {
    size_t pages = 0;
    FILE *statm = fopen("/proc/self/statm", "r");
    REQUIRE(statm && fscanf(statm, "%zu", &pages) == 1 && fclose(statm) == 0);
    set_limit(RLIMIT_AS, pages * getpagesize() + bytes);
}
static void unlimit_address_space(void) { set_limit(RLIMIT_AS, RLIM_INFINITY); }

/* Returns zero pages, which use address space but no physical memory. */
static char *map_zeros(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
static char *make_string(size_t size) { return memset(map_zeros(size + 1), 'x', size); }
static pmix_value_t make_blob(size_t size) {
    return (pmix_value_t){PMIX_BYTE_OBJECT, .data.bo = {map_zeros(size), size}};
}
static pmix_value_t make_array(pmix_data_type_t type, size_t count, void *items) {
    pmix_data_array_t *array = malloc(sizeof *array);
    *array = (pmix_data_array_t){type, count, items};
    return (pmix_value_t){PMIX_DATA_ARRAY, .data.darray = array};
}
static pmix_value_t make_repeated(size_t count, pmix_value_t value) {
    pmix_value_t *items = calloc(count, sizeof value);
    for (size_t i = 0; i < count; i++) items[i] = value;
    return make_array(PMIX_VALUE, count, items);
}

/* Checks that `call` returns `status` and prints one line that contains `substring` on standard error. */
#define EXPECT_DIAGNOSTIC(substring, status, call)                                               \
    do {                                                                                         \
        char output[300] = {0};                                                                  \
        int pipe_ends[2], saved_stderr = dup(2);                                                 \
        REQUIRE(pipe(pipe_ends) == 0 && dup2(pipe_ends[1], 2) == 2 && close(pipe_ends[1]) == 0); \
        pmix_status_t result = (call);                                                           \
        REQUIRE(dup2(saved_stderr, 2) == 2 && close(saved_stderr) == 0);                         \
        ssize_t length = read(pipe_ends[0], output, sizeof output - 1);                          \
        close(pipe_ends[0]);                                                                     \
        EXPECT(status, result);                                                                  \
        REQUIRE(strstr(output, substring) && strchr(output, '\n') == output + length - 1);       \
    } while (0)

static void oversized_value_is_rejected_before_copy(void) {
    pmix_value_t shared = make_blob(MIB), nested = {.type = PMIX_INT};
    for (int level = 0; level < 40; level++) shared = make_repeated(2, shared);
    for (int level = 0; level < 64; level++) nested = make_repeated(1, nested);
    pmix_value_t large[] = {make_blob(LIMIT + 1), make_repeated(257, make_blob(MIB)), shared,
                            make_array(PMIX_UINT8, LIMIT + 1, map_zeros(LIMIT + 1)),
                            make_repeated(257, (pmix_value_t){PMIX_STRING, .data.string = make_string(MIB)})};
    pmix_value_t too_deep = make_repeated(1, nested);
    limit_address_space(2 * MIB);
    for (size_t i = 0; i <= COUNT(large); i++) {
        pmix_info_t item = {"key", 0, i < COUNT(large) ? large[i] : too_deep};
        const char *limit = i < COUNT(large) ? "256 MiB" : "64 levels";
        EXPECT_DIAGNOSTIC(limit, PMIX_ERR_OUT_OF_RESOURCE, PMIx_Put(PMIX_GLOBAL, "key", &item.value));
        EXPECT_DIAGNOSTIC(limit, PMIX_ERR_OUT_OF_RESOURCE, PMIx_Store_internal(&my_proc, "key", &item.value));
        EXPECT_DIAGNOSTIC(limit, PMIX_ERR_OUT_OF_RESOURCE, PMIx_Publish(&item, 1));
        EXPECT_DIAGNOSTIC(limit, PMIX_ERR_OUT_OF_RESOURCE,
                          PMIx_Notify_event(CODE, NULL, PMIX_RANGE_NAMESPACE, &item, 1, NULL, NULL));
    }
    pmix_value_t *actual_value;
    OK(PMIx_Put(PMIX_GLOBAL, "deepest", &nested));
    OK(PMIx_Get(&my_proc, "deepest", NO_INFO, &actual_value));
    barrier();
}

static int nomem_count, success_count;
static bool count_result(pmix_status_t status) {
    if (status != PMIX_ERR_NOMEM) OK(status);
    ++*(status ? &nomem_count : &success_count);
    return !status;
}

static void exercise_value(const pmix_value_t *value) {
    pmix_info_t item = {"key", 0, *value};
    pmix_value_t copy, *actual_value;
    pmix_data_buffer_t buffer = PMIX_DATA_BUFFER_STATIC_INIT;
    if (count_result(PMIx_Value_xfer(&copy, value))) PMIx_Value_destruct(&copy);
    if (count_result(PMIx_Data_pack(NULL, &buffer, &item.value, 1, PMIX_VALUE)) &&
        count_result(PMIx_Data_unpack(NULL, &buffer, &copy, &(int32_t){1}, PMIX_VALUE)))
        PMIx_Value_destruct(&copy);
    free(buffer.base_ptr);
    free(PMIx_Value_string(&item.value));
    PMIx_Value_compare(&item.value, &item.value);
    if (count_result(PMIx_Put(PMIX_INTERNAL, "key", &item.value)) &&
        count_result(PMIx_Get(&my_proc, "key", NO_INFO, &actual_value)))
        PMIX_VALUE_RELEASE(actual_value);
    count_result(PMIx_Fence(&my_proc, 1, &item, 1));
}

/* Each rank uses a different kind of value, under increasing address space limits. */
static void value_copy_returns_nomem_without_memory(void) {
    pmix_value_t string = {PMIX_STRING, .data.string = make_string(100)};
    pmix_value_t shapes[] = {make_blob(8 * MIB),
                             {PMIX_STRING, .data.string = make_string(MIB)},
                             make_array(PMIX_UINT8, 100000, map_zeros(100000)),
                             make_repeated(100, make_repeated(200, string))};
    for (size_t headroom = MIB / 8; headroom <= 128 * MIB; headroom *= 2) {
        limit_address_space(headroom);
        exercise_value(&shapes[my_proc.rank]);
        unlimit_address_space();
    }
    REQUIRE(nomem_count && success_count);
    barrier();
}

static void commit_needs_no_copy_and_get_can_be_retried_after_nomem(void) {
    pmix_value_t value = make_blob(24 * MIB), *actual_value;
    if (my_proc.rank == victim) {
        OK(PMIx_Put(PMIX_GLOBAL, "large", &value));
        limit_address_space(MIB);
        OK(PMIx_Commit());
        unlimit_address_space();
    }
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
    limit_address_space(MIB);
    EXPECT(PMIX_ERR_NOMEM, PMIx_Get(&all_procs[victim], "large", NO_INFO, &actual_value));
    unlimit_address_space();
    OK(PMIx_Get(&all_procs[victim], "large", NO_INFO, &actual_value));
    REQUIRE(actual_value->data.bo.size == value.data.bo.size);
}

static void event_allocation_failure_disconnects_receiver(void) {
    pmix_info_t details[] = {{"key", 0, make_blob(24 * MIB)},
                             array_info(PMIX_EVENT_CUSTOM_RANGE, PMIX_PROC, &all_procs[victim], 1)};
    if (my_proc.rank == victim) limit_address_space(MIB);
    if (my_proc.rank == victim) signal_step("limited");
    if (my_proc.rank == peer1) wait_for_step(victim, "limited");
    if (my_proc.rank == peer1) OK(PMIx_Notify_event(CODE, NULL, PMIX_RANGE_CUSTOM, details, 2, NULL, NULL));
    if (my_proc.rank == victim) {
        /* No other rank joins this fence. */
        EXPECT_DIAGNOSTIC("out of memory", PMIX_ERR_LOST_CONNECTION,
                          PMIx_Fence((pmix_proc_t[]){my_proc, all_procs[peer1]}, 2, NO_INFO));
        exit(0);
    }
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, NO_INFO));
}

/* Allocates until `malloc` fails, and returns the blocks prepended to the linked list `list`. */
static void **exhaust_heap(void **list) {
    for (size_t size = MIB; size >= sizeof list; size = size > 1024 ? size / 2 : size - 8)
        for (void **block; (block = malloc(size)); list = block) *block = list;
    return list;
}

static void commit_can_be_retried_after_nomem(void) {
    enum { VALUE_COUNT = 120 };
    pmix_value_t value = make_blob(8000), *actual_value;
    char key[16];
    if (my_proc.rank == victim) {
        for (int i = 0; i < VALUE_COUNT; i++) {
            sprintf(key, "key%d", i);
            OK(PMIx_Put(PMIX_GLOBAL, key, &value));
        }
        limit_address_space(MIB);
        /* The first calls complete in the library's memory reserve. */
        do exhaust_heap(NULL);
        while (count_result(PMIx_Put(PMIX_GLOBAL, "filler", &value)));
        exhaust_heap(NULL);
        EXPECT(PMIX_ERR_NOMEM, PMIx_Commit());
        unlimit_address_space();
        OK(PMIx_Commit());
    }
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
    for (int i = 0; i < VALUE_COUNT; i++) {
        sprintf(key, "key%d", i);
        OK(PMIx_Get(&all_procs[victim], key, INFO_LIST(true_info(PMIX_OPTIONAL)), &actual_value));
        REQUIRE(actual_value->data.bo.size == value.data.bo.size);
    }
}

static void *get_when_signaled(void *start_signal) {
    wait_for_completion(start_signal);
    exhaust_heap(NULL);
    long size = get_number(job_wildcard, PMIX_JOB_SIZE, NO_INFO);
    REQUIRE(size == RANK_COUNT || size == PMIX_ERR_NOMEM);
    return NULL;
}

static void finalize_succeeds_without_memory(void) {
    pthread_t thread;
    struct completion *start_signal = new_completion();
    pmix_value_t one = {.type = PMIX_INT};
    limit_address_space(16 * MIB);
    REQUIRE(pthread_create(&thread, NULL, get_when_signaled, start_signal) == 0);
    void **blocks = exhaust_heap(NULL);
    on_complete(PMIX_SUCCESS, start_signal);
    pthread_join(thread, NULL);
    for (int i = 0; i < 100; i++) {
        count_result(PMIx_Put(PMIX_GLOBAL, "key", &one));
        count_result(PMIx_Fence(&my_proc, 1, NO_INFO));
        blocks = exhaust_heap(blocks);
    }
    REQUIRE(nomem_count);
    finalize();
    unlimit_address_space();
    OK(PMIx_Init(NULL, NO_INFO));
    barrier();
}

static void small_puts_return_nomem_at_limit(void) {
    char key[400];
    limit_address_space(4 * MIB);
    do sprintf(key, "%0300d", success_count);
    while (count_result(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_INT})));
    unlimit_address_space();
    OK(PMIx_Commit());
    barrier();
}

/* RLIMIT_NPROC does not apply to root, so thread creation is made to fail at the stack allocation. */
static void thread_creation_failure_affects_only_callbacks(void) {
    struct completion *call = new_completion();
    limit_address_space(4 * MIB);
    EXPECT_DIAGNOSTIC("ulimit -u", PMIX_ERR_OUT_OF_RESOURCE, PMIx_Fence_nb(NULL, 0, NO_INFO, on_complete, call));
    EXPECT_DIAGNOSTIC("ulimit -u", PMIX_ERR_OUT_OF_RESOURCE,
                      PMIx_Register_event_handler(NULL, 0, NO_INFO, record_event, NULL, NULL));
    EXPECT_DIAGNOSTIC("ulimit -u", PMIX_ERR_OUT_OF_RESOURCE,
                      PMIx_Group_construct_nb("g", &job_wildcard, 1, NO_INFO, on_group, call));
    if (my_proc.rank == victim) OK(PMIx_Notify_event(CODE, NULL, PMIX_RANGE_NAMESPACE, NO_INFO, NULL, NULL));
    char name[32];
    sprintf(name, "of.%u", my_proc.rank);
    OK(PMIx_Group_invite(name, &my_proc, 1, NO_INFO, NULL, NULL));
    OK(construct_group("g", &job_wildcard, 1, NO_INFO).status);
    unlimit_address_space();
    subscribe_to_event(CODE);
    wait_for_event(CODE);
    OK(PMIx_Fence_nb(NULL, 0, NO_INFO, on_complete, call));
    OK(wait_for_completion(call));
}

/* The limit depends on the rank, so each rank fails at a different point in PMIx_Init. */
static pmix_status_t init_with_limit(int resource) {
    int lowest_free = dup(0);
    close(lowest_free);
    if (resource == RLIMIT_AS)
        limit_address_space(my_proc.rank * MIB / 4);
    else
        set_limit(resource, lowest_free + my_proc.rank);
    pmix_status_t status = PMIx_Init(NULL, NO_INFO);
    set_limit(resource, RLIM_INFINITY);
    return status;
}

static void init_fails_without_descriptors(void) {
    finalize();
    EXPECT_DIAGNOSTIC(my_proc.rank ? "ulimit -n" : "open files", PMIX_ERR_INIT, init_with_limit(RLIMIT_NOFILE));
}

static void init_fails_without_memory(void) {
    finalize();
    EXPECT_DIAGNOSTIC("memory", PMIX_ERR_INIT, init_with_limit(RLIMIT_AS));
}

static void calls_after_init_need_no_descriptors(void) {
    struct completion *call = new_completion();
    set_limit(RLIMIT_NOFILE, 3);
    put_and_commit(PMIX_GLOBAL, "key", 7);
    OK(PMIx_Fence_nb(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA)), on_complete, call));
    OK(wait_for_completion(call));
    REQUIRE(get_number(all_procs[victim], "key", NO_INFO) == 7);
    OK(construct_group("g", &job_wildcard, 1, NO_INFO).status);
    OK(PMIx_Group_destruct("g", NO_INFO));
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {
        SCENARIO(oversized_value_is_rejected_before_copy, 4),
        SCENARIO(value_copy_returns_nomem_without_memory, 4),
        SCENARIO(commit_needs_no_copy_and_get_can_be_retried_after_nomem, 4),
        SCENARIO(commit_can_be_retried_after_nomem, 4),
        SCENARIO(event_allocation_failure_disconnects_receiver, 3),
        SCENARIO(finalize_succeeds_without_memory, 4),
        SCENARIO(small_puts_return_nomem_at_limit, 4),
        SCENARIO(thread_creation_failure_affects_only_callbacks, 4),
        SCENARIO(init_fails_without_descriptors, 4),
        SCENARIO(init_fails_without_memory, 4),
        SCENARIO(calls_after_init_need_no_descriptors, 4),
    };
    /* Freed large blocks are unmapped, so they cannot be reused under an address space limit. */
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
