/* Repeats a modex and verifies every byte, until rank 0 finds the file `stop`.
 *
 *   modex_loop BYTES_PER_RANK
 *
 * Rank 0 prints a line after each round. */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void check_status(pmix_status_t status) {
    if (status != PMIX_SUCCESS) fprintf(stderr, "%s\n", PMIx_Error_string(status)), exit(1);
}

int main(int argc, char **argv) {
    size_t byte_count = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
    pmix_proc_t self, peer;
    pmix_value_t *value;
    pmix_info_t collect = {0};
    check_status(PMIx_Init(&self, NULL, 0));
    check_status(PMIx_Info_load(&collect, PMIX_COLLECT_DATA, &(bool){true}, PMIX_BOOL));
    peer = self, peer.rank = PMIX_RANK_WILDCARD;
    check_status(PMIx_Get(&peer, PMIX_JOB_SIZE, NULL, 0, &value));
    uint32_t job_size = value->data.uint32;
    PMIX_VALUE_RELEASE(value);

    char *bytes = malloc(byte_count + 1);
    for (int round = 0, is_last = 0; !is_last; round++) {
        /* The last byte says whether the rank wants to stop. */
        pmix_value_t own = {.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, byte_count + 1}};
        memset(bytes, self.rank + round, byte_count);
        bytes[byte_count] = self.rank == 0 && access("stop", F_OK) == 0;
        check_status(PMIx_Put(PMIX_GLOBAL, "data", &own));
        check_status(PMIx_Commit());
        check_status(PMIx_Fence(NULL, 0, &collect, 1));
        for (peer.rank = 0; peer.rank < job_size; peer.rank++) {
            check_status(PMIx_Get(&peer, "data", NULL, 0, &value));
            memset(bytes, peer.rank + round, byte_count);
            pmix_byte_object_t found = value->data.bo;
            if (found.size != byte_count + 1 || memcmp(found.bytes, bytes, byte_count)) check_status(PMIX_ERROR);
            is_last |= found.bytes[byte_count];
            PMIX_VALUE_RELEASE(value);
        }
        check_status(PMIx_Fence(NULL, 0, NULL, 0));
        if (self.rank == 0) printf("round %d\n", round), fflush(stdout);
    }
    free(bytes);
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
