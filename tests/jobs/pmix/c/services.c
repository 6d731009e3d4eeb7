/* Scenarios for publish and lookup, queries, credentials, spawn and job control. */
#include "harness.h"

#include <sys/stat.h>

static pmix_info_t range_info(pmix_data_range_t range) { return make_info(PMIX_RANGE, &range, PMIX_DATA_RANGE); }
static pmix_info_t persistence_info(pmix_persistence_t persistence) {
    return make_info(PMIX_PERSISTENCE, &persistence, PMIX_PERSIST);
}
static pmix_info_t string_info(const char *key, const char *value) { return make_info(key, value, PMIX_STRING); }

/* Returns the number published under `key`, or the (negative) status of PMIx_Lookup. */
static long lookup_number(const char *key, const pmix_info_t *directives, size_t count) {
    pmix_pdata_t data = {0};
    strcpy(data.key, key);
    pmix_status_t status = PMIx_Lookup(&data, 1, directives, count);
    return status == PMIX_SUCCESS ? (long)data.value.data.size : status;
}

/* Returns the sum of `own_value` over all ranks. */
static long sum_over_ranks(const char *key, long own_value) {
    put_and_commit(PMIX_GLOBAL, key, own_value);
    long sum = 0;
    for (int rank = 0; rank < RANK_COUNT; rank++) sum += get_number(all_procs[rank], key, INFO_LIST(timeout_info(100)));
    return sum;
}

static void publish_is_unique_and_first_read_has_one_reader(void) {
    pmix_status_t status =
        PMIx_Publish(INFO_LIST(size_info("first_read", 7), persistence_info(PMIX_PERSIST_FIRST_READ)));
    REQUIRE(status == PMIX_SUCCESS || status == PMIX_ERR_DUPLICATE_KEY);
    REQUIRE(sum_over_ranks("publishers", status == PMIX_SUCCESS) == 1);
    REQUIRE(sum_over_ranks("readers", lookup_number("first_read", NO_INFO) == 7) == 1);
}

static void on_found(pmix_status_t status, pmix_pdata_t data[], size_t count, void *call) {
    REQUIRE(count == 1 && data[0].proc.rank == victim && data[0].value.data.size == 5);
    on_complete(status, call);
}

static void lookup_waits_and_reports_missing_keys(void) {
    struct completion *found = new_completion(), *partial = new_completion(), *unpublished = new_completion();
    OK(PMIx_Lookup_nb((char *[]){"port", NULL}, INFO_LIST(true_info(PMIX_WAIT)), on_found, found));
    EXPECT(PMIX_ERR_NOT_FOUND, lookup_number("port", NO_INFO));
    barrier();
    if (my_proc.rank == victim) OK(PMIx_Publish(INFO_LIST(size_info("port", 5))));
    OK(wait_for_completion(found));
    OK(PMIx_Lookup_nb((char *[]){"other", "port", NULL}, NO_INFO, on_found, partial));
    EXPECT(PMIX_ERR_PARTIAL_SUCCESS, wait_for_completion(partial));
    if (my_proc.rank != victim) EXPECT(PMIX_ERR_NOT_FOUND, PMIx_Unpublish((char *[]){"port", NULL}, NO_INFO));
    barrier();
    OK(PMIx_Unpublish_nb(NULL, NO_INFO, on_complete, unpublished));
    OK(wait_for_completion(unpublished));
    barrier();
    EXPECT(PMIX_ERR_TIMEOUT, lookup_number("port", INFO_LIST(true_info(PMIX_WAIT), timeout_info(1))));
}

static void lookup_honors_publish_range(void) {
    OK(PMIx_Publish(INFO_LIST(size_info("proc_local", my_proc.rank), range_info(PMIX_RANGE_PROC_LOCAL))));
    if (my_proc.rank == victim) OK(PMIx_Publish(INFO_LIST(size_info("node", 1), range_info(PMIX_RANGE_LOCAL))));
    barrier();
    REQUIRE(lookup_number("proc_local", NO_INFO) == my_proc.rank);
    bool is_same_node =
        get_number(my_proc, PMIX_NODEID, NO_INFO) == get_number(all_procs[victim], PMIX_NODEID, NO_INFO);
    REQUIRE(lookup_number("node", NO_INFO) == (is_same_node ? 1 : PMIX_ERR_NOT_FOUND));
    barrier();
}

static void proc_persistence_ends_with_publisher(void) {
    if (my_proc.rank == victim) {
        OK(PMIx_Publish(INFO_LIST(size_info("proc_persistent", 1), persistence_info(PMIX_PERSIST_PROC))));
        OK(PMIx_Publish(INFO_LIST(size_info("default_persistent", 2))));
        raise(SIGKILL);
    }
    REQUIRE(lookup_number("default_persistent", INFO_LIST(true_info(PMIX_WAIT), timeout_info(100))) == 2);
    while (lookup_number("proc_persistent", NO_INFO) == 1) usleep(1000);
    REQUIRE(lookup_number("default_persistent", NO_INFO) == 2);
}

/* Returns the single result of a query for `key`, or NULL if it is not found. */
static pmix_value_t *run_query(char *key, pmix_info_t *qualifiers, size_t count) {
    pmix_info_t *results;
    size_t result_count;
    pmix_status_t status =
        PMIx_Query_info(&(pmix_query_t){(char *[]){key, NULL}, qualifiers, count}, 1, &results, &result_count);
    if (status == PMIX_ERR_NOT_FOUND) return NULL;
    OK(status);
    REQUIRE(result_count == 1 && strcmp(results->key, key) == 0);
    return &results->value;
}

static void query_includes_other_nodes(void) {
    put_and_commit(PMIX_GLOBAL, "pid", getpid());
    pmix_proc_t pair[] = {all_procs[victim], all_procs[peer1]};
    bool is_member = my_proc.rank == victim || my_proc.rank == peer1;
    if (is_member) OK(construct_group("pair", pair, 2, NO_INFO).status);
    barrier();
    REQUIRE(strcmp(run_query(PMIX_QUERY_NAMESPACES, NO_INFO)->data.string, my_proc.nspace) == 0);
    REQUIRE(run_query(PMIX_QUERY_NUM_GROUPS, NO_INFO)->data.size == 1);
    REQUIRE(strcmp(*(char **)run_query(PMIX_QUERY_GROUP_NAMES, NO_INFO)->data.darray->array, "pair") == 0);
    REQUIRE(run_query(PMIX_QUERY_GROUP_MEMBERSHIP, INFO_LIST(string_info(PMIX_GROUP_ID, "pair")))->data.darray->size ==
            2);
    REQUIRE(run_query(PMIX_QUERY_NUM_PSETS, NO_INFO)->data.size == 0 && !run_query("unknown", NO_INFO));
    pmix_data_array_t *table =
        run_query(PMIX_QUERY_PROC_TABLE, INFO_LIST(string_info(PMIX_NSPACE, my_proc.nspace)))->data.darray;
    REQUIRE(table->size == RANK_COUNT);
    for (int rank = 0; rank < RANK_COUNT; rank++) {
        pmix_proc_info_t *row = (pmix_proc_info_t *)table->array + rank;
        REQUIRE(row->pid == get_number(all_procs[rank], "pid", NO_INFO) && row->state == PMIX_PROC_STATE_CONNECTED);
        REQUIRE(strstr(row->executable_name, "services"));
    }
    REQUIRE((long)run_query(PMIX_QUERY_LOCAL_PROC_TABLE, NO_INFO)->data.darray->size ==
            get_number(my_proc, PMIX_LOCAL_SIZE, NO_INFO));
    barrier();
    if (is_member) OK(PMIx_Group_destruct("pair", NO_INFO));
    barrier();
    REQUIRE(run_query(PMIX_QUERY_NUM_GROUPS, NO_INFO)->data.size == 0);
    struct completion *call = new_completion();
    OK(PMIx_Query_info_nb(&(pmix_query_t){(char *[]){"unknown", PMIX_QUERY_NAMESPACES, NULL}, NO_INFO}, 1, on_group,
                          call));
    EXPECT(PMIX_ERR_PARTIAL_SUCCESS, wait_for_completion(call));
}

static void job_control_signals_only_target(void) {
    subscribe_to_event(PMIX_EVENT_PROC_TERMINATED);
    barrier();
    if (my_proc.rank == victim) pause();
    if (my_proc.rank == peer1)
        OK(PMIx_Job_control(&all_procs[victim], 1, INFO_LIST(true_info(PMIX_JOB_CTRL_KILL)), NULL, NULL));
    REQUIRE(wait_for_event(PMIX_EVENT_PROC_TERMINATED).affected == victim);
    pmix_proc_info_t *table = run_query(PMIX_QUERY_PROC_TABLE, NO_INFO)->data.darray->array;
    REQUIRE(table[victim].state == PMIX_PROC_STATE_ABORTED_BY_SIG && table[victim].exit_code == 128 + SIGKILL);
    EXPECT(PMIX_ERR_LOST_CONNECTION, PMIx_Connect(&job_wildcard, 1, NO_INFO));
}

static void on_validated(pmix_status_t status, pmix_info_t results[], size_t count, void *call) {
    REQUIRE(find_value(results, count, PMIX_USERID)->data.uint32 == geteuid());
    REQUIRE(find_value(results, count, PMIX_PROCID)->data.proc->rank == (my_proc.rank + 1) % RANK_COUNT);
    on_complete(status, call);
}

static void on_credential(pmix_status_t status, pmix_byte_object_t *credential, pmix_info_t results[], size_t count,
                          void *call) {
    REQUIRE(find_value(results, count, PMIX_CRED_TYPE));
    OK(PMIx_Put(PMIX_GLOBAL, "credential", &(pmix_value_t){.type = PMIX_BYTE_OBJECT, .data.bo = *credential}));
    PMIX_BYTE_OBJECT_DESTRUCT(credential);
    on_complete(status, call);
}

static void validate_credential_rejects_modified_credential(void) {
    struct completion *issued = new_completion(), *checked = new_completion();
    OK(PMIx_Get_credential_nb(NO_INFO, on_credential, issued));
    OK(wait_for_completion(issued));
    OK(PMIx_Commit());
    barrier();
    pmix_value_t *value;
    OK(PMIx_Get(&all_procs[(my_proc.rank + 1) % RANK_COUNT], "credential", NO_INFO, &value));
    pmix_byte_object_t *peer_credential = &value->data.bo;
    OK(PMIx_Validate_credential_nb(peer_credential, NO_INFO, on_validated, checked));
    OK(wait_for_completion(checked));
    for (size_t offset = 0; offset < peer_credential->size; offset++) {
        EXPECT(PMIX_ERR_INVALID_CRED,
               PMIx_Validate_credential(&(pmix_byte_object_t){peer_credential->bytes, offset}, NO_INFO, NULL, NULL));
        peer_credential->bytes[offset] ^= 1;
        EXPECT(PMIX_ERR_INVALID_CRED, PMIx_Validate_credential(peer_credential, NO_INFO, NULL, NULL));
        peer_credential->bytes[offset] ^= 1;
    }
}

static void deleted_key_is_absent_until_next_put(void) {
    enum { DEL_GLOBAL = 7 };
    for (long round = 0; round < 3; round++) {
        if (round == 1) OK(PMIx_Put(DEL_GLOBAL, "key", NULL) ?: PMIx_Commit());
        if (round != 1) put_and_commit(PMIX_GLOBAL, "key", round);
        OK(PMIx_Fence(NULL, 0, INFO_LIST(true_info(PMIX_COLLECT_DATA))));
        REQUIRE(get_number(all_procs[victim], "key", NO_INFO) == (round == 1 ? PMIX_ERR_NOT_FOUND : round));
        barrier();
    }
}

static void disconnect_requires_matching_connect(void) {
    EXPECT(PMIX_ERR_INVALID_OPERATION, PMIx_Disconnect(&job_wildcard, 1, NO_INFO));
    put_and_commit(PMIX_GLOBAL, "address", my_proc.rank);
    struct completion *call = new_completion();
    OK(PMIx_Connect_nb(all_procs, RANK_COUNT, NO_INFO, on_complete, call));
    OK(wait_for_completion(call));
    REQUIRE(get_number(all_procs[victim], "address", INFO_LIST(true_info(PMIX_OPTIONAL))) == victim);
    OK(PMIx_Disconnect(&job_wildcard, 1, NO_INFO));
    EXPECT(PMIX_ERR_INVALID_OPERATION, PMIx_Disconnect(&job_wildcard, 1, NO_INFO));
}

static pmix_app_t make_child_app(char *role, int ranks, pmix_info_t *directives, size_t count) {
    char **argv = calloc(3, sizeof *argv);
    argv[0] = realpath("/proc/self/exe", NULL), argv[1] = role;
    return (pmix_app_t){.argv = argv, .maxprocs = ranks, .info = directives, .ninfo = count};
}

static void run_as_child(void) {
    pmix_value_t *parent;
    OK(PMIx_Get(&my_proc, PMIX_PARENT_ID, NO_INFO, &parent));
    REQUIRE(parent->data.proc->rank == victim && strcmp(getenv("CHILD_VARIABLE"), "a=b") == 0);
    if (my_proc.rank == 0) OK(PMIx_Publish(INFO_LIST(size_info("child_key", 1))));
    put_and_commit(PMIX_GLOBAL, "program", get_number(my_proc, PMIX_APPNUM, NO_INFO));
    pmix_proc_t both_jobs[] = {job_wildcard, make_proc(parent->data.proc->nspace, PMIX_RANK_WILDCARD)};
    OK(PMIx_Connect(both_jobs, 2, NO_INFO));
    OK(PMIx_Disconnect(both_jobs, 2, NO_INFO));
    finalize();
    exit(0);
}

static void spawned_job_connects_and_terminates(void) {
    subscribe_to_event(PMIX_EVENT_JOB_END);
    pmix_nspace_t name;
    if (my_proc.rank == victim) {
        pmix_app_t apps[] = {make_child_app("run_as_child", 3, NO_INFO),
                             make_child_app("run_as_child", 2, INFO_LIST(string_info(PMIX_PSET_NAME, "late")))};
        pmix_app_t invalid_apps[] = {apps[0], {.cmd = "/missing", .maxprocs = 1}};
        EXPECT(PMIX_ERR_JOB_EXE_NOT_FOUND, PMIx_Spawn(NO_INFO, invalid_apps, 2, name));
        EXPECT(PMIX_ERR_JOB_FAILED_TO_MAP, PMIx_Spawn(INFO_LIST(string_info(PMIX_HOST, "elsewhere")), apps, 2, name));
        apps[0].env = apps[1].env = (char *[]){"CHILD_VARIABLE=a=b", NULL};
        OK(PMIx_Spawn(INFO_LIST(true_info(PMIX_NOTIFY_COMPLETION)), apps, 2, name));
        OK(PMIx_Publish(INFO_LIST(string_info("children", name))));
    }
    pmix_pdata_t children = {.key = "children"};
    OK(PMIx_Lookup(&children, 1, INFO_LIST(true_info(PMIX_WAIT))));
    pmix_proc_t both_jobs[] = {make_proc(children.value.data.string, PMIX_RANK_WILDCARD), job_wildcard};
    OK(PMIx_Connect(both_jobs, 2, NO_INFO));
    REQUIRE(get_number(both_jobs[0], PMIX_JOB_SIZE, NO_INFO) == 5 && lookup_number("child_key", NO_INFO) == 1);
    REQUIRE(get_number(make_proc(both_jobs[0].nspace, 4), "program", NO_INFO) == 1);
    REQUIRE(strchr(run_query(PMIX_QUERY_NAMESPACES, NO_INFO)->data.string, ','));
    REQUIRE(run_query(PMIX_QUERY_PSET_MEMBERSHIP, INFO_LIST(string_info(PMIX_PSET_NAME, "late")))->data.darray->size ==
            2);
    OK(PMIx_Disconnect(both_jobs, 2, NO_INFO));
    if (my_proc.rank == victim) {
        wait_for_event(PMIX_EVENT_JOB_END);
        REQUIRE(strcmp(run_query(PMIX_QUERY_NAMESPACES, NO_INFO)->data.string, my_proc.nspace) == 0);
        while (lookup_number("child_key", NO_INFO) == 1) usleep(1000);
    }
}

/* `services.rs` runs each of the remaining scenarios with its own setup. */

/* Rank 0 is the only rank on the node of the directory's primary, whose agent the test kills. */
static void survive_primary_loss(void) {
    char own_key[16];
    sprintf(own_key, "of %u", my_proc.rank);
    OK(PMIx_Publish(INFO_LIST(size_info(own_key, my_proc.rank))));
    if (my_proc.rank == 1)
        OK(PMIx_Publish(INFO_LIST(size_info("consumed", 1), persistence_info(PMIX_PERSIST_FIRST_READ))));
    if (my_proc.rank == 1) REQUIRE(lookup_number("consumed", NO_INFO) == 1);
    subscribe_to_event(PMIX_EVENT_PROC_TERMINATED);
    struct completion *found = new_completion();
    OK(PMIx_Lookup_nb((char *[]){"port", NULL}, INFO_LIST(true_info(PMIX_WAIT), timeout_info(100)), on_found, found));
    signal_step("ready");
    for (pmix_rank_t rank = 1; my_proc.rank == 0 && rank < RANK_COUNT; rank++) wait_for_step(rank, "ready");
    if (my_proc.rank == 0) printf("daemon %d\n", getppid()), fflush(stdout), pause();
    wait_for_event(PMIX_EVENT_PROC_TERMINATED);
    REQUIRE(lookup_number("of 1", NO_INFO) == 1 && lookup_number("of 3", NO_INFO) == 3);
    EXPECT(PMIX_ERR_NOT_FOUND, lookup_number("consumed", NO_INFO));
    if (my_proc.rank == victim) OK(PMIx_Publish(INFO_LIST(size_info("port", 5))));
    OK(wait_for_completion(found));
    pmix_proc_info_t *table = run_query(PMIX_QUERY_PROC_TABLE, NO_INFO)->data.darray->array;
    REQUIRE(table[0].state == PMIX_PROC_STATE_COMM_FAILED && run_query(PMIX_QUERY_NUM_GROUPS, NO_INFO));
    if (my_proc.rank == victim) OK(PMIx_Spawn(NO_INFO, &(pmix_app_t){.cmd = "true", .maxprocs = 4}, 1, NULL));
    EXPECT(PMIX_ERR_LOST_CONNECTION, lookup_number("never", INFO_LIST(true_info(PMIX_WAIT))));
}

/* The first job writes its credential to a file, and the second job must reject it. */
static void check_stored_credential(void) {
    char bytes[1024];
    pmix_byte_object_t own_value;
    FILE *file = fopen("credential", "a+");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    if (size)
        EXPECT(PMIX_ERR_INVALID_CRED,
               PMIx_Validate_credential(&(pmix_byte_object_t){bytes, size}, NO_INFO, NULL, NULL));
    OK(PMIx_Get_credential(NO_INFO, &own_value));
    OK(PMIx_Validate_credential(&own_value, NO_INFO, NULL, NULL));
    REQUIRE(fwrite(own_value.bytes, own_value.size, 1, file) == 1 && fclose(file) == 0);
}

static void register_cleanup(void) {
    EXPECT(PMIX_ERR_BAD_PARAM,
           PMIx_Job_control(&my_proc, 1, INFO_LIST(string_info(PMIX_REGISTER_CLEANUP, "file")), NULL, NULL));
    OK(PMIx_Job_control(&my_proc, 1, INFO_LIST(string_info(PMIX_REGISTER_CLEANUP, realpath("file", NULL))), NULL,
                        NULL));
    struct completion *call = new_completion();
    OK(PMIx_Job_control_nb(NULL, 0,
                           INFO_LIST(string_info(PMIX_REGISTER_CLEANUP_DIR, realpath("tree", NULL)),
                                     true_info(PMIX_CLEANUP_RECURSIVE), string_info(PMIX_CLEANUP_IGNORE, "ignored")),
                           on_group, call));
    OK(wait_for_completion(call));
    REQUIRE(mkdir("registered", 0700) == 0);
    if (getenv("WAIT_FOR_KILL")) pause();
}

/* Spawns $RANKS ranks of the shell command $CHILD, on $CHILD_HOST if that is set, and repeats the spawn after they
 * have exited. */
static void spawn_twice(void) {
    char *host = getenv("CHILD_HOST");
    pmix_info_t directives[] = {true_info(PMIX_NOTIFY_COMPLETION), string_info(PMIX_HOST, host ?: "")};
    pmix_app_t app = {.argv = (char *[]){"sh", "-c", getenv("CHILD"), NULL}, .maxprocs = atoi(getenv("RANKS"))};
    subscribe_to_event(PMIX_EVENT_JOB_END);
    for (size_t round = 0; round < 2; round++) {
        OK(PMIx_Spawn(directives, host ? 2 : 1, &app, 1, NULL));
        while (count_events(PMIX_EVENT_JOB_END) == round) usleep(1000);
    }
}

static void spawn_with_policies(void) {
    pmix_info_t directives[] = {string_info(PMIX_MAPBY, "node"), string_info(PMIX_BINDTO, "hwthread")};
    pmix_app_t app = {.argv = (char *[]){"true", NULL}, .maxprocs = 3};
    OK(PMIx_Spawn(directives, 2, &app, 1, NULL));
    EXPECT(PMIX_ERR_JOB_FAILED_TO_MAP, PMIx_Spawn(INFO_LIST(string_info(PMIX_MAPBY, "board")), &app, 1, NULL));
}

/* Spawns the program "child" of the directory "programs", on the hosts in the file "hosts". */
static void spawn_with_host_file(void) {
    pmix_app_t app = {.cmd = "child", .maxprocs = 2};
    EXPECT(PMIX_ERR_JOB_FAILED_TO_MAP, PMIx_Spawn(INFO_LIST(string_info(PMIX_HOSTFILE, "absent")), &app, 1, NULL));
    OK(PMIx_Spawn(INFO_LIST(string_info(PMIX_HOSTFILE, "hosts"), string_info(PMIX_PREFIX, "programs")), &app, 1, NULL));
}

/* The second program fails only at exec, after the first has started. */
static void spawn_unexecutable_programs(void) {
    pmix_app_t apps[] = {{.argv = (char *[]){"sleep", "999", NULL}, .maxprocs = 2},
                         {.cmd = "./no_interpreter", .maxprocs = 2}};
    EXPECT(PMIX_ERR_JOB_APP_NOT_EXECUTABLE, PMIx_Spawn(NO_INFO, apps, 2, NULL));
    apps[1].cmd = "./missing_interpreter";
    EXPECT(PMIX_ERR_JOB_EXE_NOT_FOUND, PMIx_Spawn(NO_INFO, apps, 2, NULL));
    OK(PMIx_Spawn(NO_INFO, &(pmix_app_t){.cmd = "true", .maxprocs = 1}, 1, NULL));
}

static void print_oversubscription(void) {
    pmix_value_t *value;
    printf("%s ", PMIx_Get(&job_wildcard, PMIX_NODE_OVERSUBSCRIBED, INFO_LIST(true_info(PMIX_OPTIONAL)), &value)
                      ? "not-oversubscribed"
                      : "oversubscribed");
}

static void run_barrier(void) { barrier(); }

static void print_process_set(void) {
    pmix_value_t *own_value;
    OK(PMIx_Get(&my_proc, PMIX_PSET_NAME, NO_INFO, &own_value));
    size_t size = run_query(PMIX_QUERY_PSET_MEMBERSHIP, INFO_LIST(string_info(PMIX_PSET_NAME, own_value->data.string)))
                      ->data.darray->size;
    printf("%zu in %s of %s: ", size, own_value->data.string, run_query(PMIX_QUERY_PSET_NAMES, NO_INFO)->data.string);
}

static void log_messages(void) {
    OK(PMIx_Log(INFO_LIST(string_info(PMIX_LOG_STDOUT, "each")), NO_INFO));
    OK(PMIx_Log(
        INFO_LIST(string_info(PMIX_LOG_STDERR, "once")),
        INFO_LIST(true_info("pmix.log.agg"), string_info("pmix.log.key", "a"), string_info("pmix.log.val", "b"))));
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Log(INFO_LIST(string_info(PMIX_LOG_JOB_RECORD, "nowhere")), NO_INFO));
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {
        SCENARIO(publish_is_unique_and_first_read_has_one_reader, 4),
        SCENARIO(lookup_waits_and_reports_missing_keys, 4),
        SCENARIO(lookup_honors_publish_range, 4),
        SCENARIO(proc_persistence_ends_with_publisher, 3),
        SCENARIO(query_includes_other_nodes, 4),
        SCENARIO(job_control_signals_only_target, 3),
        SCENARIO(validate_credential_rejects_modified_credential, 4),
        SCENARIO(deleted_key_is_absent_until_next_put, 4),
        SCENARIO(disconnect_requires_matching_connect, 4),
        SCENARIO(spawned_job_connects_and_terminates, 4),
    };
    static const struct scenario unlisted[] = {
        SCENARIO(run_as_child, 0),
        SCENARIO(survive_primary_loss, 0),
        SCENARIO(check_stored_credential, 0),
        SCENARIO(register_cleanup, 0),
        SCENARIO(print_process_set, 0),
        SCENARIO(log_messages, 0),
        SCENARIO(spawn_twice, 0),
        SCENARIO(spawn_with_policies, 0),
        SCENARIO(spawn_with_host_file, 0),
        SCENARIO(run_barrier, 0),
        SCENARIO(spawn_unexecutable_programs, 0),
        SCENARIO(print_oversubscription, 0),
    };
    if (argc > 1) run_scenario(argc, argv, unlisted, COUNT(unlisted));
    return run_scenario(argc, argv, scenarios, COUNT(scenarios));
}
