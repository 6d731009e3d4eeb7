/* One call that a stalled process blocks.
 *
 *   gated_call publish|large_publish|commit|barrier|thread_fence|thread_abort|abort|poll
 *
 * Each rank writes its parent's pid to `readyRANK`. Once `go` exists, the last rank makes the call and prints its
 * status. The other ranks wait in a construct, or with `barrier` in no call. */
#include <pthread.h>

#include "harness.h"

static void ignore_status(pmix_status_t status, void *data) { (void)status, (void)data; }

/* Makes a fence with a timeout, or an abort, once the main thread blocks in its commit. */
static void *make_concurrent_call(void *name) {
    sleep(1);
    if (strcmp(name, "thread_abort") == 0) PMIx_Abort(3, "", NULL, 0);
    else PMIx_Fence_nb(NULL, 0, INFO_LIST(timeout_info(1)), ignore_status, NULL);
    return NULL;
}

static pmix_status_t make_call(char *name) {
    if (strcmp(name, "publish") == 0) return PMIx_Publish(INFO_LIST(make_info("port", "a", PMIX_STRING), timeout_info(1)));
    if (strcmp(name, "abort") == 0) return PMIx_Abort(3, "", NULL, 0);
    if (strcmp(name, "poll") == 0) {
        OK(PMIx_Fence_nb(NULL, 0, NULL, 0, ignore_status, NULL));
        pause();
    }
    /* The value exceeds the pipe to the agent. */
    enum { VALUE_BYTES = 512 << 10 };
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {calloc(1, VALUE_BYTES), VALUE_BYTES}};
    if (strcmp(name, "large_publish") == 0)
        return PMIx_Publish(INFO_LIST(make_info("port", &value.data.bo, PMIX_BYTE_OBJECT), timeout_info(1)));
    OK(PMIx_Put(PMIX_GLOBAL, "value", &value));
    pthread_t thread;
    if (strncmp(name, "thread_", 7) == 0) REQUIRE(pthread_create(&thread, NULL, make_concurrent_call, name) == 0);
    else OK(PMIx_Fence_nb(NULL, 0, INFO_LIST(timeout_info(1)), ignore_status, NULL));
    return PMIx_Commit();
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    OK(PMIx_Init(&my_proc, NULL, 0));
    pmix_proc_t all = make_proc(my_proc.nspace, PMIX_RANK_WILDCARD);
    long rank_count = get_number(all, PMIX_JOB_SIZE, NO_INFO);
    char name[32];
    snprintf(name, sizeof name, "ready%u", my_proc.rank);
    FILE *file = fopen(name, "w");
    REQUIRE(file && fprintf(file, "%d\n", getppid()) > 0 && fclose(file) == 0);
    if (my_proc.rank < rank_count - 1 && strcmp(argv[1], "barrier") == 0) pause();
    if (my_proc.rank < rank_count - 1) return PMIx_Group_construct("group", &all, 1, NULL, 0, NULL, NULL);

    while (access("go", F_OK) != 0) usleep(10000);
    fprintf(stderr, "the call returned %s\n", PMIx_Error_string(make_call(argv[1])));
    return EXIT_FAILURE;
}
