/* Times what pmix_bench leaves out: the _nb forms, subsets, many keys, repeated exchanges and Gets
 * on demand. Like that, it uses the public C API alone and verifies what it reads.
 *
 *   pmix_variety [ITERATIONS [MODEX_BYTES_PER_RANK]]
 *
 * Rank 0 prints one "name microseconds" line per operation. */
#include <pmix.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static pmix_proc_t my_proc, *procs;
static uint32_t size;
static size_t bytes;
static char *payload;
static pmix_info_t collect;
static sem_t completed;

static void check_status(pmix_status_t status) {
    if (status == PMIX_SUCCESS) return;
    fprintf(stderr, "rank %u: %s\n", my_proc.rank, PMIx_Error_string(status));
    exit(1);
}

static void measure_step(const char *name, int iterations, void (*step)(int)) {
    struct timespec start, end;
    check_status(PMIx_Fence(NULL, 0, NULL, 0));
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < iterations; i++) step(i);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double us = (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
    if (my_proc.rank == 0) printf("%s %.3f\n", name, us / iterations), fflush(stdout);
}

static void on_complete(pmix_status_t status, void *unused) {
    (void)unused;
    check_status(status);
    sem_post(&completed);
}

static void on_group(pmix_status_t status, pmix_info_t *results, size_t count, void *unused,
                     pmix_release_cbfunc_t release, void *release_data) {
    (void)results, (void)count;
    if (release) release(release_data);
    on_complete(status, unused);
}

static const char *format_name(const char *prefix, int number) {
    static char name[64];
    snprintf(name, sizeof name, "%s.%d", prefix, number);
    return name;
}

static void put_bytes(const char *key, size_t length) {
    memset(payload, my_proc.rank, length);
    check_status(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {payload, length}}));
}

static void get_and_verify(uint32_t rank, const char *key, size_t length) {
    pmix_value_t *value = NULL;
    check_status(PMIx_Get(&procs[rank], key, NULL, 0, &value));
    check_status(value->data.bo.size == length && value->data.bo.bytes[length - 1] == (char)rank ? PMIX_SUCCESS
                                                                                                 : PMIX_ERROR);
    PMIx_Value_destruct(value);
    free(value);
}

static void fence_nb(int i) {
    (void)i;
    check_status(PMIx_Fence_nb(NULL, 0, NULL, 0, on_complete, NULL));
    sem_wait(&completed);
}

/* The even ranks fence among themselves, and so do the odd. */
static void fence_subset(int i) {
    static pmix_proc_t *half;
    static size_t count;
    if (i == 0) half = calloc(size, sizeof *half);
    for (uint32_t rank = my_proc.rank % 2; i == 0 && rank < size; rank += 2) half[count++] = procs[rank];
    check_status(PMIx_Fence(half, count, NULL, 0));
}

static void get_on_demand(int i) {
    (void)i;
    put_bytes("direct", bytes);
    check_status(PMIx_Commit());
    check_status(PMIx_Fence(NULL, 0, NULL, 0));
    for (uint32_t rank = 0; rank < size; rank++) get_and_verify(rank, "direct", bytes);
    check_status(PMIx_Fence(NULL, 0, NULL, 0));
}

static void repeat_modex(int i) {
    put_bytes(format_name("round", i), bytes);
    check_status(PMIx_Commit());
    check_status(PMIx_Fence(NULL, 0, &collect, 1));
    for (uint32_t rank = 0; rank < size; rank++) get_and_verify(rank, format_name("round", i), bytes);
}

static void exchange_many_keys(int i) {
    enum { KEYS = 200 };
    for (i = 0; i < KEYS; i++) put_bytes(format_name("key", i), 1);
    check_status(PMIx_Commit());
    check_status(PMIx_Fence(NULL, 0, &collect, 1));
    for (i = 0; i < KEYS; i++) get_and_verify((my_proc.rank + 1 + i) % size, format_name("key", i), 1);
    check_status(PMIx_Fence(NULL, 0, NULL, 0));
}

static void construct_nb(int i) {
    check_status(PMIx_Group_construct_nb(format_name("group", i), procs, size, NULL, 0, on_group, NULL));
    sem_wait(&completed);
}

static void destruct_nb(int i) {
    check_status(PMIx_Group_destruct_nb(format_name("group", i), NULL, 0, on_complete, NULL));
    sem_wait(&completed);
}

int main(int argc, char **argv) {
    int iterations = argc > 1 ? atoi(argv[1]) : 200;
    bytes = argc > 2 ? strtoul(argv[2], NULL, 10) : 1024;
    payload = malloc(bytes);
    sem_init(&completed, 0, 0);
    check_status(PMIx_Init(&my_proc, NULL, 0));
    check_status(PMIx_Info_load(&collect, PMIX_COLLECT_DATA, &(bool){true}, PMIX_BOOL));
    pmix_proc_t job = my_proc;
    pmix_value_t *value = NULL;
    job.rank = PMIX_RANK_WILDCARD;
    check_status(PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &value));
    size = value->data.uint32;
    procs = calloc(size, sizeof *procs);
    for (uint32_t rank = 0; rank < size; rank++) procs[rank] = my_proc, procs[rank].rank = rank;

    measure_step("fence_nb", iterations, fence_nb);
    measure_step("on_demand", 1, get_on_demand);
    measure_step("modex_again", 5, repeat_modex);
    measure_step("many_keys", 1, exchange_many_keys);
    measure_step("subset", iterations, fence_subset);
    measure_step("construct_nb", iterations, construct_nb);
    measure_step("destruct_nb", iterations, destruct_nb);
    check_status(PMIx_Finalize(NULL, 0));
    return 0;
}
