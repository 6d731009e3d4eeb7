/* Helpers that inspect a process through /proc and its sockets, without special access. */
#include <dirent.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

static inline socklen_t make_abstract_address(const char *name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    strcpy(address->sun_path + 1, name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);
}

/* Returns a new socket that is connected to this rank's agent. */
static inline int connect_to_agent(void) {
    struct sockaddr_un address;
    socklen_t length = make_abstract_address(getenv("PMIX_WIREUP_AGENT"), &address);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(connect(connection, (struct sockaddr *)&address, length) == 0);
    return connection;
}

static inline pid_t get_agent_pid(void) {
    struct ucred peer;
    int connection = connect_to_agent();
    REQUIRE(getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0);
    close(connection);
    return peer.pid;
}

static inline int count_open_files(pid_t pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *files = opendir(path);
    int count = -2;
    while (readdir(files)) count++;
    closedir(files);
    return count;
}

static inline void expect_child_success(pid_t child) {
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/* $SEED selects the random sequence. */
static inline void seed_random(void) { srandom(atoi(getenv("SEED") ?: "1") * RANK_COUNT + victim); }

/* Puts a value on each rank and collects all values with a fence. */
static inline void exchange_values(const char *key) {
    put_and_commit(PMIX_GLOBAL, key, 1000 + my_proc.rank);
    OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
}

static inline void check_exchanged_values(const char *key) {
    for (pmix_rank_t rank = 0; rank < RANK_COUNT; rank++)
        REQUIRE(get_number(all_procs[rank], key, INFO_LIST(true_info(PMIX_OPTIONAL))) == 1000 + rank);
}
