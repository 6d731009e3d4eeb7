/* One collecting fence, whose timing a script controls with files in the working directory.
 *
 *   gated_fence TIMEOUT BYTES [PATH]
 *
 * Each rank puts BYTES bytes, registers PATH for clean-up, and writes its parent's pid to `readyRANK`. The last rank
 * enters the fence once `go` exists. TIMEOUT is the fence's PMIX_TIMEOUT. Rank 0 prints the status. */
#include "harness.h"

int main(int argc, char **argv) {
    REQUIRE(argc >= 3);
    OK(PMIx_Init(&my_proc, NULL, 0));
    long rank_count = get_number(make_proc(my_proc.nspace, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NO_INFO);
    size_t byte_count = atol(argv[2]);
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {calloc(1, byte_count), byte_count}};
    OK(PMIx_Put(PMIX_GLOBAL, "value", &value));
    OK(PMIx_Commit());
    if (argc > 3) {
        OK(PMIx_Job_control(&my_proc, 1, INFO_LIST(make_info(PMIX_REGISTER_CLEANUP, argv[3], PMIX_STRING)), NULL, NULL));
    }

    char name[32];
    snprintf(name, sizeof name, "ready%u", my_proc.rank);
    FILE *file = fopen(name, "w");
    REQUIRE(file && fprintf(file, "%d\n", getppid()) > 0 && fclose(file) == 0);
    while (my_proc.rank == rank_count - 1 && access("go", F_OK) != 0) usleep(10000);

    pmix_status_t status = PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA), timeout_info(atoi(argv[1]))));
    if (my_proc.rank == 0) puts(status == PMIX_SUCCESS ? "fence succeeded" : "fence failed");
    return PMIx_Finalize(NULL, 0);
}
