/* Scenarios in which a rank corrupts its shared memory, misuses its descriptors, or is stopped. */
#define _GNU_SOURCE
#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "probes.h"

struct mapping {
    char *start, *end;
};

/* Finds this process's mappings whose path contains `name`, and returns their count. */
static size_t find_mappings(const char *name, struct mapping found[static 32]) {
    char line[512];
    size_t count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, name))
            sscanf(line, "%p-%p", (void **)&found[count].start, (void **)&found[count].end), count++;
    fclose(maps);
    REQUIRE(count > 0);
    return count;
}

/* Returns this process's lowest descriptor whose link target contains `name`. */
static int find_descriptor(const char *name) {
    for (int fd = 0;; fd++) {
        char path[64], target[256] = "";
        REQUIRE(fd < 256);
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, name)) return fd;
    }
}

static void put_blob(const char *key, size_t size, char fill) {
    char *bytes = memset(malloc(size), fill, size);
    OK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, size}}));
    OK(PMIx_Commit());
    free(bytes);
}

static void check_blob(pmix_rank_t owner, const char *key, size_t size, char fill) {
    pmix_value_t *value;
    OK(PMIx_Get(&all_procs[owner], key, NO_INFO, &value));
    REQUIRE(value->data.bo.size == size && value->data.bo.bytes[0] == fill);
    REQUIRE(memcmp(value->data.bo.bytes, value->data.bo.bytes + 1, size - 1) == 0);
    PMIX_VALUE_RELEASE(value);
}

static pid_t exchange_victim_pid(void) {
    if (my_proc.rank == victim) put_and_commit(PMIX_GLOBAL, "pid", getpid());
    return get_number(all_procs[victim], "pid", INFO_LIST(timeout_info(100)));
}

/* The three other ranks pass values in a ring, which uses their agents but not the shared-memory barrier. */
static void pass_value_in_ring(int round) {
    char step[32];
    snprintf(step, sizeof step, "round %d", round);
    signal_step(step);
    wait_for_step(my_proc.rank == peer3 ? peer1 : (my_proc.rank + 1) % RANK_COUNT, step);
}

static void construct_survivor_group(void) {
    OK(construct_group("rest", (pmix_proc_t[]){all_procs[peer1], all_procs[peer2], all_procs[peer3]}, 3, NO_INFO)
           .status);
    OK(PMIx_Group_destruct("rest", NO_INFO));
}

/* Small numbers look like valid offsets and lengths, so they pass more validation than random ones. */
static void corrupt_mapping(struct mapping mapping) {
    uint64_t *words = (uint64_t *)mapping.start;
    size_t count = (mapping.end - mapping.start) / sizeof *words;
    long pattern = random() % 4;
    for (size_t i = 0; i < count; i++)
        words[i] = pattern == 0   ? 0
                   : pattern == 1 ? (uint64_t)random() % 64
                   : pattern == 2 ? ~0ul
                                  : (uint64_t)random() << 33 ^ random();
}

static void memory_corruption_does_not_affect_other_ranks(void) {
    pid_t pid = exchange_victim_pid();
    exchange_values("before");
    if (my_proc.rank == victim) {
        /* Waits until every rank has left the fence's shared-memory barrier. */
        wait_for_step(peer1, "round 0"), wait_for_step(peer2, "round 0"), wait_for_step(peer3, "round 0");
        struct mapping mappings[32];
        size_t count = find_mappings("memfd:wireup-", mappings);
        int doorbell = find_descriptor("eventfd");
        seed_random();
        for (int round = 0; round < 200; round++, usleep(500)) {
            struct mapping mapping = mappings[random() % count];
            if (mprotect(mapping.start, mapping.end - mapping.start, PROT_READ | PROT_WRITE) == 0)
                corrupt_mapping(mapping);
            eventfd_write(doorbell, 1);
        }
        _exit(1);
    }
    for (int round = 0; round < 200; round++) pass_value_in_ring(round);
    /* The agent may disconnect the victim while it is still writing, so wait for its process to exit. */
    while (kill(pid, 0) == 0) usleep(1000);
    check_exchanged_values("before");
    construct_survivor_group();
}

static void saturated_doorbell_does_not_block_agent(void) {
    pid_t pid = exchange_victim_pid();
    if (my_proc.rank == victim) {
        int doorbell = find_descriptor("eventfd");
        eventfd_t counter;
        eventfd_read(doorbell, &counter);
        REQUIRE(eventfd_write(doorbell, ~0ul - 1) == 0);
        for (;;) pause();
    }
    for (int round = 0; round < 10; round++) sleep_briefly(), pass_value_in_ring(round);
    if (my_proc.rank == peer1) kill(pid, SIGKILL);
}

static void corrupt_client_segment_closes_connection(void) {
    if (my_proc.rank == victim) {
        struct mapping segment[32];
        find_mappings("memfd:wireup-client", segment);
        memset(segment->start, 0x55, segment->end - segment->start);
        eventfd_write(find_descriptor("eventfd"), 1);
        struct pollfd connection = {.fd = find_descriptor("socket:"), .events = POLLIN};
        REQUIRE(poll(&connection, 1, -1) == 1);
        puts("ok");
        exit(1);
    }
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Fence(NULL, 0, NO_INFO));
}

static void expect_not_resizable(int fd) { REQUIRE(ftruncate(fd, 0) < 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) < 0); }

static void expect_not_writable(int fd) {
    REQUIRE(pwrite(fd, "x", 1, 0) < 0);
    REQUIRE(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, fd, 0) == MAP_FAILED);
    REQUIRE(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 30) < 0);
    void *view = mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0);
    REQUIRE(view != MAP_FAILED && mprotect(view, 4096, PROT_WRITE) < 0 && madvise(view, 4096, MADV_REMOVE) < 0);
    expect_not_resizable(fd);
}

static int reopen_mapping(struct mapping mapping) {
    char path[96];
    snprintf(path, sizeof path, "/proc/self/map_files/%lx-%lx", (long)mapping.start, (long)mapping.end);
    int fd = open(path, O_RDWR);
    REQUIRE(fd >= 0);
    return fd;
}

static void store_is_read_only_even_for_root(void) {
    enum { LARGER_THAN_FIRST_WINDOW = 5 << 20 };
    if (my_proc.rank == peer1) put_blob("large", LARGER_THAN_FIRST_WINDOW, 'a');
    exchange_values("before");
    check_blob(peer1, "large", LARGER_THAN_FIRST_WINDOW, 'a');
    if (my_proc.rank == victim) {
        struct mapping mappings[32];
        for (size_t count = find_mappings("memfd:wireup-store", mappings); count--;) {
            char *start = mappings[count].start;
            REQUIRE(mprotect(start, 4096, PROT_WRITE) < 0 && madvise(start, 4096, MADV_REMOVE) < 0);
            REQUIRE(pwrite(open("/proc/self/mem", O_RDWR), "x", 1, (off_t)start) < 0);
            expect_not_writable(reopen_mapping(mappings[count]));
        }
        char path[64];
        snprintf(path, sizeof path, "/proc/self/fd/%d", find_descriptor("wireup-store"));
        expect_not_writable(find_descriptor("wireup-store"));
        expect_not_writable(open(path, O_RDWR));
        /* The file can be extended, which must not affect the agent. */
        REQUIRE(ftruncate(open(path, O_RDWR), 1l << 40) == 0);
    }
    barrier();
    if (my_proc.rank == peer1) put_blob("larger", 2 * LARGER_THAN_FIRST_WINDOW, 'b');
    exchange_values("after");
    check_exchanged_values("before");
    check_blob(peer1, "larger", 2 * LARGER_THAN_FIRST_WINDOW, 'b');
}

static void node_and_client_segments_cannot_be_resized(void) {
    const char *names[] = {"memfd:wireup-node", "memfd:wireup-client"};
    for (size_t i = 0; i < COUNT(names); i++) {
        struct mapping mapping[32];
        find_mappings(names[i], mapping);
        expect_not_resizable(reopen_mapping(*mapping));
        REQUIRE(ftruncate(reopen_mapping(*mapping), 1 << 30) < 0);
    }
    barrier();
}

static void rank_stopped_during_call_does_not_block_others(void) {
    pid_t pid = exchange_victim_pid();
    if (my_proc.rank == victim) {
        /* Each value is several times the pipe's capacity, so SIGSTOP usually arrives in the middle of a
         * request. */
        for (char fill = 0;; fill++) {
            put_blob("busy", 200 << 10, fill);
            OK(construct_group("alone", &my_proc, 1, NO_INFO).status);
            OK(PMIx_Group_destruct("alone", NO_INFO));
            get_number(all_procs[peer1], "round 0", INFO_LIST(true_info(PMIX_GET_REFRESH_CACHE)));
        }
    }
    seed_random();
    for (int round = 0; round < 30; round++) {
        if (my_proc.rank == peer1) kill(pid, SIGCONT), usleep(random() % 3000), kill(pid, SIGSTOP);
        pass_value_in_ring(round);
        construct_survivor_group();
    }
    EXPECT(PMIX_ERR_TIMEOUT, PMIx_Fence(NULL, 0, INFO_LIST(timeout_info(1))));
    construct_survivor_group();
    if (my_proc.rank == peer1) kill(pid, SIGKILL);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(memory_corruption_does_not_affect_other_ranks, 3),
        SCENARIO(saturated_doorbell_does_not_block_agent, 3),
        SCENARIO(corrupt_client_segment_closes_connection, 4),
        SCENARIO(store_is_read_only_even_for_root, 4),
        SCENARIO(node_and_client_segments_cannot_be_resized, 4),
        SCENARIO(rank_stopped_during_call_does_not_block_others, 3),
    };
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
