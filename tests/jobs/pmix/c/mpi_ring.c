/* Accumulates a sum around a ring of all ranks, then again on a communicator created from a group. */
#include <mpi.h>
#include <stdio.h>

static int sum_around_ring(MPI_Comm ring) {
    int rank, size, sum = 0;
    MPI_Comm_rank(ring, &rank);
    MPI_Comm_size(ring, &size);
    if (rank > 0) MPI_Recv(&sum, 1, MPI_INT, rank - 1, 0, ring, MPI_STATUS_IGNORE);
    sum += rank;
    MPI_Send(&sum, 1, MPI_INT, (rank + 1) % size, 0, ring);
    if (rank == 0) MPI_Recv(&sum, 1, MPI_INT, size - 1, 0, ring, MPI_STATUS_IGNORE);
    return sum;
}

int main(int argc, char **argv) {
    int rank, size, local_size;
    MPI_Comm node, group_comm = MPI_COMM_WORLD;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &local_size);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Group all;
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Comm_create_from_group(all, "ring", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &group_comm);
#endif
    int first = sum_around_ring(MPI_COMM_WORLD), second = sum_around_ring(group_comm);
    if (rank == 0) printf("%d ranks, %d here, sums %d %d\n", size, local_size, first, second);
    /* Open MPI replies to the first message on such a communicator. If the peer has finalized by then, the sender
     * is killed by SIGPIPE, under any launcher. */
    for (int i = 0; i < 3; i++) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
