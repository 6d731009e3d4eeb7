/* The ranks of ../soak.py: one job that runs a sequence of epochs and checks every result.
 *
 *   soak SEED
 *
 * The last rank is the leader and is never killed. Each line of its standard input starts an epoch, and gives a
 * step count and what to kill in addition to some spawned ranks: "none", a "rank" or a "node". The leader spawns
 * ranks and publishes a plan. The original and spawned ranks construct a group and run the same seeded steps, while
 * the victims are killed at random times. The survivors compare their outcomes, and the leader prints one line of
 * counters. */
#include "harness.h"

enum {
    SPAWNED_COUNT = 3,
    MAX_PROCS = 64,
    MAX_OUTCOMES = 4096,
    LARGE_BYTES = 40000,
    TIMEOUT_SECONDS = 300
};
enum { USER_EVENT = PMIX_EXTERNAL_ERR_BASE - 1 };

struct plan {
    /* Zero ends the job. */
    unsigned steps;
    /* Bit sets of ranks. */
    uint64_t original_ranks, original_victims, spawned_victims;
    long victim_node;
    pmix_nspace_t spawned_nspace;
};

/* A subset of the epoch's members. */
struct proc_set {
    size_t size;
    pmix_proc_t procs[MAX_PROCS];
};

static unsigned seed, epoch, random_state;
static pmix_proc_t leader;
static struct plan plan;
static struct proc_set members;
/* The outcome of each collective on this rank, or zero if it did not participate. */
static uint16_t outcomes[MAX_OUTCOMES];
static size_t outcome_count;
/* Totals over all ranks, as counted by the leader. */
static size_t collectives, put_count, bytes_put, kill_count;
static atomic_size_t terminations, user_event_count, user_event_payload;

/* Every rank draws the same sequence of numbers. */
static unsigned draw_random(unsigned bound) { return rand_r(&random_state) % bound; }
static bool has_bit(uint64_t set, long member) { return set >> member & 1; }
static bool is_same_proc(pmix_proc_t a, pmix_proc_t b) { return a.rank == b.rank && strcmp(a.nspace, b.nspace) == 0; }
static bool is_spawned(pmix_proc_t proc) { return strcmp(proc.nspace, leader.nspace) != 0; }
static long get_node_id(pmix_proc_t proc) { return get_number(proc, PMIX_NODEID, NO_INFO); }
static void add_proc(struct proc_set *proc_set, pmix_proc_t proc) { proc_set->procs[proc_set->size++] = proc; }

static bool is_victim(pmix_proc_t proc) {
    return has_bit(is_spawned(proc) ? plan.spawned_victims : plan.original_victims, proc.rank) ||
           get_node_id(proc) == plan.victim_node;
}

static size_t count_victims(const struct proc_set *proc_set) {
    size_t count = 0;
    for (size_t i = 0; i < proc_set->size; i++) count += is_victim(proc_set->procs[i]);
    return count;
}

static bool contains_proc(const struct proc_set *proc_set, pmix_proc_t proc) {
    for (size_t i = 0; i < proc_set->size; i++)
        if (is_same_proc(proc_set->procs[i], proc)) return true;
    return false;
}

static pmix_proc_t pick_survivor(void) {
    for (;;) {
        pmix_proc_t proc = members.procs[draw_random(members.size)];
        if (!is_victim(proc)) return proc;
    }
}

/* Picks random members, or those of one node, which use the shared-memory barrier, or those of the last call. */
static struct proc_set pick_subset(void) {
    static struct proc_set proc_set;
    static unsigned last_epoch = -1;
    unsigned kind = draw_random(8);
    if (kind == 0 && last_epoch == epoch) return proc_set;
    proc_set.size = 0, last_epoch = epoch;
    for (size_t i = 0; i < members.size; i++)
        if (kind == 1 ? get_node_id(members.procs[i]) == get_node_id(leader) : draw_random(2))
            add_proc(&proc_set, members.procs[i]);
    return proc_set;
}

/* Records an outcome. Only a set that contains a victim may report a lost member. */
static bool record_outcome(size_t index, const struct proc_set *proc_set, pmix_status_t status) {
    if (status != PMIX_ERR_LOST_CONNECTION || !count_victims(proc_set)) OK(status);
    outcomes[index] = 1 + (status == PMIX_SUCCESS);
    return status == PMIX_SUCCESS;
}

/* Every rank calls this for each collective, whether or not it takes part. */
static size_t next_outcome_index(void) {
    REQUIRE(outcome_count < MAX_OUTCOMES);
    collectives++;
    return outcome_count++;
}

static struct group wait_and_free(struct completion *call) {
    wait_for_completion(call);
    struct group group = call->group;
    free(call);
    return group;
}

/* These functions use the non-blocking call if `use_nb` is set. */
static pmix_status_t run_fence(bool use_nb, const pmix_proc_t *procs, size_t size, const pmix_info_t *directives,
                               size_t count) {
    if (!use_nb) return PMIx_Fence(procs, size, directives, count);
    struct completion *call = new_completion();
    OK(PMIx_Fence_nb(procs, size, directives, count, on_complete, call));
    return wait_and_free(call).status;
}

static pmix_status_t run_destruct(bool use_nb, const char *name, const pmix_info_t *directives, size_t count) {
    if (!use_nb) return PMIx_Group_destruct(name, directives, count);
    struct completion *call = new_completion();
    OK(PMIx_Group_destruct_nb(name, directives, count, on_complete, call));
    return wait_and_free(call).status;
}

static void run_construct(bool use_nb, size_t index, const char *name, const struct proc_set *proc_set, bool notify) {
    pmix_info_t directives[] = {true_info(PMIX_GROUP_FT_COLLECTIVE), bool_info(PMIX_GROUP_NOTIFY_TERMINATION, notify)};
    struct completion *call = use_nb ? new_completion() : NULL;
    if (use_nb) OK(PMIx_Group_construct_nb(name, proc_set->procs, proc_set->size, directives, 2, on_group, call));
    struct group group =
        use_nb ? wait_and_free(call) : construct_group(name, proc_set->procs, proc_set->size, directives, 2);
    OK(group.status);
    REQUIRE(group.size <= proc_set->size && group.size >= proc_set->size - count_victims(proc_set));
    outcomes[index] = (group.context_id * MAX_PROCS + group.size) << 1 | 1;
}

static pmix_status_t fence_all(bool use_nb, const pmix_info_t *directives, size_t count) {
    pmix_proc_t wildcard = make_proc("all", PMIX_RANK_WILDCARD);
    return run_fence(use_nb, &wildcard, 1, directives, count);
}

static void put_bytes(const char *key, void *bytes, size_t size) {
    OK(PMIx_Put(PMIX_GLOBAL, key, &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, size}}));
    OK(PMIx_Commit());
}

static void get_collected_bytes(pmix_proc_t owner, const char *key, void *bytes, size_t size) {
    pmix_value_t *value = NULL;
    OK(PMIx_Get(&owner, key, INFO_LIST(true_info(PMIX_OPTIONAL)), &value));
    REQUIRE(value->data.bo.size == size);
    memcpy(bytes, value->data.bo.bytes, size);
    PMIX_VALUE_RELEASE(value);
}

static void wait_for_published(const char *key, void *bytes, size_t size) {
    pmix_pdata_t data = {0};
    strcpy(data.key, key);
    OK(PMIx_Lookup(&data, 1, INFO_LIST(true_info(PMIX_WAIT), timeout_info(TIMEOUT_SECONDS))));
    REQUIRE(data.value.data.bo.size == size);
    memcpy(bytes, data.value.data.bo.bytes, size);
    PMIX_VALUE_DESTRUCT(&data.value);
}

static void publish_bytes(const char *key, void *bytes, size_t size) {
    pmix_info_t datum = make_info(key, &(pmix_byte_object_t){bytes, size}, PMIX_BYTE_OBJECT);
    OK(PMIx_Publish(&datum, 1));
    PMIX_INFO_DESTRUCT(&datum);
}

/* The steps. */

static void fence_and_record(void) {
    record_outcome(next_outcome_index(), &members, fence_all(draw_random(2), NO_INFO));
}

static void fence_subset(void) {
    struct proc_set proc_set = pick_subset();
    size_t index = next_outcome_index();
    bool use_nb = draw_random(2), collect = draw_random(2);
    if (contains_proc(&proc_set, my_proc))
        record_outcome(
            index, &proc_set,
            run_fence(use_nb, proc_set.procs, proc_set.size, INFO_LIST(bool_info(PMIX_COLLECT_DATA, collect))));
}

/* Occasionally one value is large enough to select the ring algorithm. */
static void exchange_values(void) {
    static unsigned char bytes[LARGE_BYTES];
    size_t large_index = draw_random(12 * members.size), index = next_outcome_index();
    unsigned char fill = draw_random(256);
    for (size_t i = 0; i < members.size; i++) {
        size_t size = i == large_index ? LARGE_BYTES : 16;
        if (is_same_proc(members.procs[i], my_proc)) put_bytes("value", memset(bytes, fill + i, size), size);
        put_count++, bytes_put += size;
    }
    bool succeeded = record_outcome(
        index, &members,
        fence_all(draw_random(2), INFO_LIST(true_info(PMIX_COLLECT_DATA), true_info(PMIX_GROUP_FT_COLLECTIVE))));
    REQUIRE(succeeded);
    for (size_t i = 0; i < members.size; i++) {
        size_t size = i == large_index ? LARGE_BYTES : 16;
        if (is_victim(members.procs[i])) continue;
        get_collected_bytes(members.procs[i], "value", bytes, size);
        REQUIRE(bytes[0] == (unsigned char)(fill + i) && memcmp(bytes, bytes + 1, size - 1) == 0);
    }
    /* Without this fence, a faster rank's next value could overwrite this one before it is read. */
    fence_and_record();
}

static void cycle_subgroup(void) {
    struct proc_set proc_set = pick_subset();
    char name[32];
    sprintf(name, "group %u", draw_random(2) ? 0 : draw_random(1 << 30));
    size_t construct_index = next_outcome_index(), fence_index = next_outcome_index(),
           destruct_index = next_outcome_index();
    unsigned use_nb = draw_random(8), notify = draw_random(2);
    if (!contains_proc(&proc_set, my_proc)) return;
    run_construct(use_nb & 1, construct_index, name, &proc_set, notify);
    pmix_proc_t wildcard = make_proc(name, PMIX_RANK_WILDCARD);
    record_outcome(fence_index, &proc_set, run_fence(use_nb & 2, &wildcard, 1, NO_INFO));
    REQUIRE(record_outcome(destruct_index, &proc_set, run_destruct(use_nb & 4, name, NO_INFO)) || !notify);
}

static void fence_concurrently(void) {
    enum { FENCE_COUNT = 4 };
    struct proc_set proc_sets[FENCE_COUNT];
    struct completion *calls[FENCE_COUNT] = {0};
    for (int i = 0; i < FENCE_COUNT; i++) {
        proc_sets[i] = pick_subset();
        if (contains_proc(&proc_sets[i], my_proc))
            OK(PMIx_Fence_nb(proc_sets[i].procs, proc_sets[i].size, NO_INFO, on_complete, calls[i] = new_completion()));
    }
    for (int i = 0; i < FENCE_COUNT; i++) {
        size_t index = next_outcome_index();
        if (calls[i]) record_outcome(index, &proc_sets[i], wait_and_free(calls[i]).status);
    }
}

static void raise_event(void) {
    size_t before = user_event_count, payload = draw_random(1 << 30);
    pmix_proc_t sender = pick_survivor();
    fence_and_record();
    if (is_same_proc(sender, my_proc))
        OK(PMIx_Notify_event(USER_EVENT, &my_proc, PMIX_RANGE_SESSION, INFO_LIST(size_info("payload", payload)), NULL,
                             NULL));
    while (user_event_count == before) usleep(500);
    REQUIRE(user_event_count == before + 1 && user_event_payload == payload);
}

static void publish_name(void) {
    unsigned payload = draw_random(1 << 30), found;
    char key[32];
    sprintf(key, "name %u", payload);
    bool is_publisher = is_same_proc(pick_survivor(), my_proc);
    if (is_publisher) publish_bytes(key, &payload, sizeof payload);
    wait_for_published(key, &found, sizeof found);
    REQUIRE(found == payload);
    fence_and_record();
    if (is_publisher) OK(PMIx_Unpublish((char *[]){key, NULL}, NO_INFO));
}

/* One member makes its call only after the leader's call has timed out. */
static void force_timeout(void) {
    pmix_proc_t late = pick_survivor();
    while (is_same_proc(late, leader)) late = pick_survivor();
    unsigned call = draw_random(3), use_nb = draw_random(2), payload = 0;
    char key[32];
    sprintf(key, "late %u", epoch);
    size_t construct_index = next_outcome_index(), destruct_index = next_outcome_index();
    if (call == 0) run_construct(use_nb, construct_index, "slow", &members, true);
    if (is_same_proc(late, my_proc)) wait_for_published(key, &payload, sizeof payload);
    pmix_info_t timeout = timeout_info(1);
    EXPECT(PMIX_ERR_TIMEOUT, call == 0   ? run_destruct(use_nb, "slow", &timeout, 1)
                             : call == 1 ? fence_all(use_nb, &timeout, 1)
                                         : construct_group("slow", members.procs, members.size, &timeout, 1).status);
    if (is_same_proc(leader, my_proc)) publish_bytes(key, &payload, sizeof payload);
    if (call != 0) run_construct(use_nb, construct_index, "slow", &members, true);
    REQUIRE(record_outcome(destruct_index, &members, run_destruct(use_nb, "slow", NO_INFO)));
    if (is_same_proc(leader, my_proc)) OK(PMIx_Unpublish((char *[]){key, NULL}, NO_INFO));
}

static void (*const steps[])(void) = {fence_and_record,   fence_subset, exchange_values, cycle_subgroup,
                                      fence_concurrently, raise_event,  publish_name};

/* Fault injection and the epoch loop. */

static void handle_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t details[], size_t count,
                         pmix_info_t results[], size_t result_count, pmix_event_notification_cbfunc_fn_t done,
                         void *data) {
    (void)id, (void)source, (void)results, (void)result_count;
    if (code == USER_EVENT) user_event_payload = find_value(details, count, "payload")->data.size;
    if (code == USER_EVENT) user_event_count++;
    if (code == PMIX_EVENT_PROC_TERMINATED) terminations++;
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

static void kill_self_or_agent(void) {
    if (get_node_id(my_proc) != plan.victim_node) raise(SIGKILL);
    char command[64];
    sprintf(command, "pkill -KILL --parent %d --full ' agent$'", getppid());
    if (system(command) < 0) abort();
    for (;;) pause();
}

static void *inject_fault(void *delay) {
    usleep((uintptr_t)delay);
    kill_self_or_agent();
    return NULL;
}

static void compare_outcomes(void) {
    put_bytes("outcomes", outcomes, outcome_count * sizeof *outcomes);
    put_count += members.size, bytes_put += members.size * outcome_count * sizeof *outcomes;
    OK(fence_all(false, INFO_LIST(true_info(PMIX_COLLECT_DATA), true_info(PMIX_GROUP_FT_COLLECTIVE))));
    for (size_t i = 0; i < members.size; i++) {
        uint16_t peer_outcomes[MAX_OUTCOMES];
        if (is_victim(members.procs[i])) continue;
        get_collected_bytes(members.procs[i], "outcomes", peer_outcomes, outcome_count * sizeof *outcomes);
        for (size_t index = 0; index < outcome_count; index++)
            REQUIRE(!peer_outcomes[index] || !outcomes[index] || peer_outcomes[index] == outcomes[index]);
    }
}

static void run_epoch(void) {
    random_state = seed * 7919 + epoch, outcome_count = members.size = 0;
    memset(outcomes, 0, sizeof outcomes);
    for (pmix_rank_t rank = 0; rank <= leader.rank; rank++)
        if (has_bit(plan.original_ranks, rank)) add_proc(&members, make_proc(leader.nspace, rank));
    for (pmix_rank_t rank = 0; rank < SPAWNED_COUNT; rank++) add_proc(&members, make_proc(plan.spawned_nspace, rank));

    run_construct(false, next_outcome_index(), "all", &members, true);
    unsigned own_random_state = random_state * 131 + my_proc.rank;
    unsigned kill_step = rand_r(&own_random_state) % plan.steps,
             timeout_step = epoch % 8 == 2 ? draw_random(plan.steps) : plan.steps;
    for (unsigned step = 0; step < plan.steps; step++) {
        uintptr_t delay = rand_r(&own_random_state) % 5000;
        if (step == kill_step && is_victim(my_proc)) pthread_create(&(pthread_t){0}, NULL, inject_fault, (void *)delay);
        (step == timeout_step ? force_timeout : steps[draw_random(COUNT(steps))])();
    }
    if (is_victim(my_proc)) kill_self_or_agent();

    compare_outcomes();
    kill_count += count_victims(&members);
    while (terminations < kill_count) usleep(500);
    OK(run_destruct(false, "all", NO_INFO));
    REQUIRE(terminations == kill_count);
    for (pmix_rank_t rank = 0; rank <= leader.rank; rank++)
        if (is_victim(make_proc(leader.nspace, rank))) plan.original_ranks &= ~(1ull << rank);
}

static pmix_proc_t pick_original_rank(void) {
    for (;;) {
        pmix_rank_t rank = draw_random(leader.rank + 1);
        if (has_bit(plan.original_ranks, rank)) return make_proc(leader.nspace, rank);
    }
}

static void make_plan(char **argv) {
    char kill_target[16], epoch_text[16];
    plan = (struct plan){.original_ranks = plan.original_ranks, .victim_node = -1};
    if (scanf("%u %15s", &plan.steps, kill_target) != 2) return;
    pmix_proc_t target = pick_original_rank();
    while (strcmp(kill_target, "none") != 0 && get_node_id(target) == get_node_id(my_proc))
        target = pick_original_rank();
    if (strcmp(kill_target, "rank") == 0) plan.original_victims = 1ull << target.rank;
    if (strcmp(kill_target, "node") == 0) plan.victim_node = get_node_id(target);
    plan.spawned_victims = draw_random(1 << SPAWNED_COUNT);

    sprintf(epoch_text, "%u", epoch);
    char *child_argv[] = {argv[0], argv[1], epoch_text, NULL};
    pmix_info_t hosts[SPAWNED_COUNT];
    pmix_app_t apps[SPAWNED_COUNT];
    for (int i = 0; i < SPAWNED_COUNT; i++) {
        pmix_proc_t colocated_rank = pick_original_rank();
        pmix_value_t *host;
        OK(PMIx_Get(&colocated_rank, PMIX_HOSTNAME, NO_INFO, &host));
        hosts[i] = make_info(PMIX_HOST, host->data.string, PMIX_STRING);
        apps[i] = (pmix_app_t){.argv = child_argv, .maxprocs = 1, .info = &hosts[i], .ninfo = 1};
        PMIX_VALUE_RELEASE(host);
    }
    OK(PMIx_Spawn(NO_INFO, apps, SPAWNED_COUNT, plan.spawned_nspace));
    for (int i = 0; i < SPAWNED_COUNT; i++) PMIX_INFO_DESTRUCT(&hosts[i]);
}

int main(int argc, char **argv) {
    random_state = seed = atoi(argv[1]);
    bool is_child = argc > 2;
    OK(PMIx_Init(&my_proc, NULL, 0));
    if (is_child) {
        pmix_value_t *parent;
        OK(PMIx_Get(&my_proc, PMIX_PARENT_ID, NO_INFO, &parent));
        leader = *parent->data.proc, epoch = atoi(argv[2]);
    } else {
        leader = make_proc(my_proc.nspace,
                           get_number(make_proc(my_proc.nspace, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE, NO_INFO) - 1);
        REQUIRE(leader.rank + SPAWNED_COUNT < MAX_PROCS);
        plan.original_ranks = (2ull << leader.rank) - 1;
    }
    /* An event that matches no handler would stay cached for a later registration. */
    pmix_status_t codes[] = {USER_EVENT,
                             PMIX_EVENT_PROC_TERMINATED,
                             PMIX_ERR_PROC_TERM_WO_SYNC,
                             PMIX_ERR_PROC_ABORTED_BY_SIG,
                             PMIX_ERR_EXIT_NONZERO_TERM,
                             PMIX_ERR_PROC_ABORTED,
                             PMIX_GROUP_MEMBER_FAILED};
    REQUIRE(PMIx_Register_event_handler(codes, COUNT(codes), NO_INFO, handle_event, NULL, NULL) >= 0);

    for (bool is_leader = is_same_proc(my_proc, leader);; epoch++) {
        char key[32];
        sprintf(key, "plan %u", epoch);
        if (is_leader) make_plan(argv), publish_bytes(key, &plan, sizeof plan);
        wait_for_published(key, &plan, sizeof plan);
        if (plan.steps) run_epoch();
        if (!plan.steps || is_child) break;
        if (!is_leader) continue;
        OK(PMIx_Unpublish((char *[]){key, NULL}, NO_INFO));
        printf("finished %zu %zu %zu %zu %d\n", collectives, kill_count, put_count, bytes_put,
               __builtin_popcountll(plan.original_ranks));
        fflush(stdout);
    }
    if (!is_child) OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_GROUP_FT_COLLECTIVE))));
    finalize();
    if (!is_child) puts("survived");
    return 0;
}
