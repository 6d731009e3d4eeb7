/* Scenarios for unauthenticated connections to the agent's socket. A rank forks a process that runs as another
 * user, which requires root. */
#define _GNU_SOURCE
#include "harness.h"

#include <errno.h>
#include <fcntl.h>

#include "probes.h"

enum { NOBODY = 65534 };

/* Forks, and returns 0 in the child, which runs as the user nobody. */
static pid_t fork_as_other_user(void) {
    pid_t child = fork();
    if (child == 0) REQUIRE(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    return child;
}

/* Sends `request` with a descriptor attached, and returns the length of the response, which must carry no
 * descriptor. */
static size_t send_handshake(void *request, size_t length, char response[static 1024]) {
    union {
        struct cmsghdr head;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.head), &(int){STDIN_FILENO}, sizeof(int));
    struct msghdr message = {.msg_iov = &(struct iovec){request, length},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    int connection = connect_to_agent();
    sendmsg(connection, &message, MSG_NOSIGNAL);
    *message.msg_iov = (struct iovec){response, 1024};
    ssize_t received = recvmsg(connection, &message, 0);
    REQUIRE(received <= 0 || (message.msg_controllen == 0 && read(connection, &(char){0}, 1) <= 0));
    close(connection);
    return received < 0 ? 0 : received;
}

/* The agent closes a connection whose handshake is slow, so this retries once, as a client would. */
static size_t send_handshake_with_retry(void *request, size_t length, char response[static 1024]) {
    size_t received = send_handshake(request, length, response);
    return received ? received : send_handshake(request, length, response);
}

/* Returns the protocol version, which is the first byte of every handshake response. */
static char get_protocol_version(void) {
    char response[1024];
    REQUIRE(send_handshake_with_retry("?", 1, response) > 0);
    return response[0];
}

/* Sends a handshake as `rank` of `namespace`. Returns whether the response contains `expected`, or is empty if
 * `expected` is NULL. */
static bool connect_as_rank(char version, const char *namespace, pmix_rank_t rank, const char *expected) {
    char request[300], response[1024];
    int length = sprintf(request, "%c%c%s%c", version, (int)strlen(namespace), namespace, rank);
    size_t received = (expected ? send_handshake_with_retry : send_handshake)(request, length, response);
    return expected ? memmem(response, received, expected, strlen(expected)) != NULL : received == 0;
}

static void reinitialize(void) {
    finalize();
    OK(PMIx_Init(&my_proc, NULL, 0));
}

static void check_job_works(void) {
    exchange_values("afterwards");
    check_exchanged_values("afterwards");
}

static void other_user_cannot_init_as_finalized_rank(void) {
    if (my_proc.rank == victim) {
        char version = get_protocol_version();
        finalize();
        pid_t child = fork_as_other_user();
        if (child == 0)
            _exit(!connect_as_rank(version, my_proc.nspace, my_proc.rank, NULL) ||
                  PMIx_Init(NULL, NULL, 0) == PMIX_SUCCESS);
        expect_child_success(child);
        OK(PMIx_Init(&my_proc, NULL, 0));
    }
    check_job_works();
}

static void other_user_cannot_open_proc_files(void) {
    pid_t pids[] = {getpid(), get_agent_pid()}, child = fork_as_other_user();
    if (child == 0) {
        char path[64];
        for (size_t i = 0; i < COUNT(pids); i++) {
            for (int fd = 0; fd < 64; fd++) {
                snprintf(path, sizeof path, "/proc/%d/fd/%d", pids[i], fd);
                REQUIRE(open(path, O_RDONLY | O_NONBLOCK) < 0 && errno == EACCES);
            }
            const char *others[] = {"mem", "map_files", "environ"};
            for (size_t other = 0; other < COUNT(others); other++) {
                snprintf(path, sizeof path, "/proc/%d/%s", pids[i], others[other]);
                REQUIRE(open(path, O_RDONLY) < 0 && errno == EACCES);
            }
        }
        _exit(0);
    }
    expect_child_success(child);
}

static void connection_flood_does_not_block_init(void) {
    pid_t child = my_proc.rank == victim ? fork_as_other_user() : -1;
    while (child == 0) close(connect_to_agent());
    barrier();
    for (int round = 0; round < 10; round++) reinitialize(), check_job_works();
    if (child > 0) kill(child, SIGKILL), waitpid(child, NULL, 0);
}

static void init_sends_nothing_to_socket_of_other_user(void) {
    char *agent_name = strdup(getenv("PMIX_WIREUP_AGENT")), name[100];
    snprintf(name, sizeof name, "%s-%u", agent_name, my_proc.rank);
    int ready[2];
    REQUIRE(pipe(ready) == 0);
    finalize();
    pid_t child = fork_as_other_user();
    if (child == 0) {
        struct sockaddr_un address;
        int listener = socket(AF_UNIX, SOCK_STREAM, 0);
        socklen_t length = make_abstract_address(agent_name, &address);
        REQUIRE(bind(listener, (struct sockaddr *)&address, length) < 0);
        length = make_abstract_address(name, &address);
        REQUIRE(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 1) == 0);
        close(ready[1]);
        _exit(read(accept(listener, NULL, NULL), name, 1) != 0);
    }
    close(ready[1]);
    REQUIRE(read(ready[0], &(char){0}, 1) == 0);
    setenv("PMIX_WIREUP_AGENT", name, 1);
    REQUIRE(PMIx_Init(NULL, NULL, 0) != PMIX_SUCCESS);
    expect_child_success(child);
    setenv("PMIX_WIREUP_AGENT", agent_name, 1);
    OK(PMIx_Init(&my_proc, NULL, 0));
}

static void idle_connections_are_limited_and_time_out(void) {
    if (my_proc.rank == victim) {
        int connections[500];
        for (size_t i = 0; i < COUNT(connections); i++) connections[i] = connect_to_agent();
        reinitialize();
        REQUIRE(count_open_files(get_agent_pid()) < 64);
        for (size_t i = 0; i < COUNT(connections); i++) REQUIRE(read(connections[i], &(char){0}, 1) == 0);
    }
    check_job_works();
}

static void agent_rejects_random_handshakes(void) {
    char request[2000], response[1024], version = get_protocol_version();
    seed_random();
    for (int round = 0; round < 500; round++) {
        size_t length = 1 + random() % (round % 2 ? 8 : sizeof request);
        for (size_t i = 0; i < length; i++) request[i] = random();
        if (round % 3) request[0] = version;
        send_handshake(request, length, response);
    }
    REQUIRE(count_open_files(get_agent_pid()) < 64);
    check_job_works();
}

static void agent_rejects_connected_or_unknown_rank(void) {
    REQUIRE(connect_as_rank(get_protocol_version(), my_proc.nspace, my_proc.rank, "has not finalized"));
    REQUIRE(connect_as_rank(get_protocol_version(), my_proc.nspace, RANK_COUNT, "does not run on"));
    REQUIRE(connect_as_rank(get_protocol_version(), "elsewhere", my_proc.rank, "does not run on"));
    REQUIRE(connect_as_rank(get_protocol_version() + 1, my_proc.nspace, my_proc.rank, "protocol"));
    check_job_works();
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(other_user_cannot_init_as_finalized_rank, 4),  SCENARIO(other_user_cannot_open_proc_files, 4),
        SCENARIO(connection_flood_does_not_block_init, 4),      SCENARIO(init_sends_nothing_to_socket_of_other_user, 4),
        SCENARIO(idle_connections_are_limited_and_time_out, 4), SCENARIO(agent_rejects_random_handshakes, 4),
        SCENARIO(agent_rejects_connected_or_unknown_rank, 4),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
