/* The MPI features that depend most on the launcher, selected by name. Each prints one line from one rank. */
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

static int count_ranks(MPI_Comm comm) {
    int one = 1, sum;
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
    return sum;
}

/* Counts the ranks in both groups of an intercommunicator, and disconnects it. */
static int count_and_disconnect(MPI_Comm *intercomm, int high) {
    MPI_Comm merged;
    MPI_Intercomm_merge(*intercomm, high, &merged);
    int sum = count_ranks(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(intercomm);
    return sum;
}

static void run_spawn(char *program) {
    MPI_Comm intercomm;
    MPI_Comm_get_parent(&intercomm);
    if (intercomm != MPI_COMM_NULL) {
        count_and_disconnect(&intercomm, 1);
        return;
    }
    int sums[2], *universe, has_universe;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_UNIVERSE_SIZE, &universe, &has_universe);
    for (int round = 0; round < 2; round++) {
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 3 - round, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &intercomm,
                       MPI_ERRCODES_IGNORE);
        sums[round] = count_and_disconnect(&intercomm, 0);
    }
    if (rank == 0) printf("merged sizes %d and %d in %d slots\n", sums[0], sums[1], has_universe ? *universe : 0);
}

/* Spawns two ranks, which allocate a shared window and print their host and working directory. */
static void run_spawn_window(char **argv) {
    MPI_Comm intercomm;
    MPI_Comm_get_parent(&intercomm);
    if (intercomm == MPI_COMM_NULL) {
        MPI_Comm_spawn(argv[0], argv + 1, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &intercomm, MPI_ERRCODES_IGNORE);
    } else {
        char host[64], directory[4096], *base;
        MPI_Win window;
        MPI_Win_allocate_shared(64, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
        MPI_Win_free(&window);
        gethostname(host, sizeof host);
        if (rank == 0) printf("window on %s in %s\n", host, strrchr(getcwd(directory, sizeof directory), '/'));
    }
    MPI_Barrier(intercomm);
    MPI_Comm_disconnect(&intercomm);
}

/* The even ranks accept a connection, and the odd ranks look up the port by name. */
static void run_connect(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm half, intercomm;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port), MPI_Publish_name("service", MPI_INFO_NULL, port);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) MPI_Lookup_name("service", MPI_INFO_NULL, port);
    (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &intercomm);
    int sum = count_and_disconnect(&intercomm, rank % 2);
    if (rank == 0) MPI_Unpublish_name("service", MPI_INFO_NULL, port), printf("%d connected\n", sum);
}

/* Each rank in turn is delayed, so that the others are a whole session ahead of it. */
static void run_sessions(void) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    int sum = 0, own_rank = atoi(getenv("PMIX_RANK"));
    for (int round = 0; round < 3; round++) {
        MPI_Session session;
        MPI_Group group;
        MPI_Comm comm;
        if (own_rank == round) usleep(200 * 1000);
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
        MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        MPI_Comm_rank(comm, &rank);
        sum += count_ranks(comm);
        MPI_Comm_free(&comm);
        MPI_Group_free(&group);
        if (own_rank == round + 1) usleep(200 * 1000);
        MPI_Session_finalize(&session);
    }
    if (rank == 0) printf("%d in three sessions\n", sum);
#endif
}

/* The last rank is killed while the others receive from it, and they shrink the communicator. */
static void run_shrink(void) {
#if OMPI_MAJOR_VERSION >= 5
    MPI_Comm survivors;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) raise(SIGKILL);
    int error = MPI_Recv(NULL, 0, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors);
    int sum = count_ranks(survivors);
    if (rank == 0 && error == MPIX_ERR_PROC_FAILED) printf("%d survive\n", sum);
#endif
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "sessions") == 0) return run_sessions(), 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (strcmp(argv[1], "spawn") == 0) run_spawn(argv[0]);
    if (strcmp(argv[1], "window") == 0) run_spawn_window(argv);
    if (strcmp(argv[1], "system") == 0 && system(argv[2]) != 0) return 1;
    if (strcmp(argv[1], "shrink") == 0) run_shrink();
    if (strcmp(argv[1], "connect") == 0) run_connect();
    if (rank == size - 1 && strcmp(argv[1], "abort") == 0) MPI_Abort(MPI_COMM_WORLD, 42);
    if (rank == size - 1 && strcmp(argv[1], "exit") == 0) _exit(0);
    MPI_Finalize();
    return 0;
}
