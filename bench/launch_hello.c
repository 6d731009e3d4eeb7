/* A minimal rank. With -DWITH_MPI, rank 0 prints the times of MPI_Init and MPI_Finalize on standard error. */
#ifdef WITH_MPI
#include <mpi.h>
#include <stdio.h>
#include <time.h>

static double get_time_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    int rank;
    double start = get_time_ms();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double ready = get_time_ms();
    MPI_Finalize();
    if (rank == 0) fprintf(stderr, "MPI_Init %.0f ms, MPI_Finalize %.0f ms\n", ready - start, get_time_ms() - ready);
    return 0;
}
#else
#include <pmix.h>

int main(void) {
    pmix_proc_t my_proc;
    return PMIx_Init(&my_proc, NULL, 0) || PMIx_Fence(NULL, 0, NULL, 0) || PMIx_Finalize(NULL, 0);
}
#endif
