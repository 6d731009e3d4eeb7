/* Counts the fences that rank 0 left before every rank had entered them, to check that the timed
 * PMIx_Fence is a real barrier. All ranks must see one FILE, which must not exist yet.
 *
 *   fence_check FILE */
#include <fcntl.h>
#include <pmix.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {
    enum { FENCES = 100 };
    pmix_proc_t my_proc, job;
    pmix_value_t *size = NULL;
    int fd = argc > 1 ? open(argv[1], O_RDWR | O_CREAT, 0600) : -1, early_count = 0;
    if (ftruncate(fd, sizeof(atomic_long)) != 0 || PMIx_Init(&my_proc, NULL, 0) != PMIX_SUCCESS) return 1;
    atomic_long *entry_count = mmap(NULL, sizeof *entry_count, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    PMIX_LOAD_PROCID(&job, my_proc.nspace, PMIX_RANK_WILDCARD);
    if (PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &size) != PMIX_SUCCESS) return 1;
    for (long fence = 1; fence <= FENCES; fence++) {
        ++*entry_count;
        if (PMIx_Fence(&job, 1, NULL, 0) != PMIX_SUCCESS) return 1;
        early_count += *entry_count < fence * size->data.uint32;
    }
    if (my_proc.rank == 0) printf("%d of %d fences ended early\n", early_count, FENCES);
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
