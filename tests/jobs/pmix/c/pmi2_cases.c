/* pmi2_cases exchange | spawn | child | abort | orphaned-wait: calls Slurm's PMI-2 library. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), exit(1)

static int rank, size, app_number, is_spawned;
static char job_id[256], key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN], expected[PMI2_MAX_VALLEN];

/* The keys contain no rank in decimal, and the values contain the protocol's separators. */
static void format_pair(int owner) {
    sprintf(key, "address-%c", 'a' + owner);
    sprintf(expected, "; rank=%d;;", owner);
}

/* Needs two ranks on each node. */
static void run_exchange(void) {
    int length, is_found;
    format_pair(rank);
    CHECK(PMI2_KVS_Put(key, expected) == PMI2_SUCCESS);
    CHECK(PMI2_KVS_Get(NULL, PMI2_ID_NULL, "missing", value, sizeof value, &length) != PMI2_SUCCESS);
    if (rank == 0) CHECK(PMI2_Nameserv_publish("service", NULL, "port") == PMI2_SUCCESS);
    CHECK(PMI2_KVS_Fence() == PMI2_SUCCESS);
    for (int peer = 0; peer < size; peer++) {
        format_pair(peer);
        CHECK(PMI2_KVS_Get(job_id, PMI2_ID_NULL, key, value, sizeof value, &length) == PMI2_SUCCESS);
        CHECK(!strcmp(value, expected));
    }
    CHECK(PMI2_Nameserv_lookup("service", NULL, value, sizeof value) == PMI2_SUCCESS);
    CHECK(!strcmp(value, "port"));

    sprintf(expected, "node %d", rank / 2);
    if (rank % 2) CHECK(PMI2_Info_PutNodeAttr("segment", expected) == PMI2_SUCCESS);
    CHECK(PMI2_Info_GetNodeAttr("segment", value, sizeof value, &is_found, 1) == PMI2_SUCCESS);
    CHECK(is_found && !strcmp(value, expected));
    CHECK(PMI2_Info_GetNodeAttr("missing", value, sizeof value, &is_found, 0) == PMI2_SUCCESS);
    CHECK(!is_found);

    CHECK(PMI2_KVS_Fence() == PMI2_SUCCESS);
    if (rank == 0) {
        CHECK(PMI2_Nameserv_unpublish("service", NULL) == PMI2_SUCCESS);
        CHECK(PMI2_Nameserv_lookup("service", NULL, value, sizeof value) != PMI2_SUCCESS);
    }
    CHECK(PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &is_found) == PMI2_SUCCESS);
    printf("rank %d of %d, app %d, %s\n", rank, size, app_number, value);
}

static void run_spawn(const char *program) {
    MPID_Info preput = {.key = "parent-port", .value = "42"};
    const MPID_Info *preputs[] = {&preput};
    const char *arguments[] = {"child"}, **argument_lists[] = {arguments};
    int argument_count = 1, rank_count = 2, errors[2];
    CHECK(PMI2_Job_Spawn(1, &program, &argument_count, argument_lists, &rank_count, NULL, NULL, 1, preputs,
                         value, sizeof value, errors) == PMI2_SUCCESS);
    CHECK(*value && strcmp(value, job_id));
}

int main(int argc, char **argv) {
    int length, is_found;
    CHECK(argc == 2 && PMI2_Init(&is_spawned, &size, &rank, &app_number) == PMI2_SUCCESS);
    CHECK(PMI2_Job_GetId(job_id, sizeof job_id) == PMI2_SUCCESS);
    CHECK(is_spawned == !strcmp(argv[1], "child"));
    if (!strcmp(argv[1], "exchange")) run_exchange();
    if (!strcmp(argv[1], "spawn")) run_spawn(argv[0]);
    if (is_spawned) {
        CHECK(PMI2_KVS_Get(job_id, PMI2_ID_NULL, "parent-port", value, sizeof value, &length) == PMI2_SUCCESS);
        printf("child %d of %d read %s\n", rank, size, value);
    }
    if (!strcmp(argv[1], "abort")) {
        if (rank == 1) PMI2_Abort(1, "invalid input");
        PMI2_KVS_Fence();
    }
    if (!strcmp(argv[1], "orphaned-wait") && rank > 0) {
        CHECK(PMI2_Info_GetNodeAttr("missing", value, sizeof value, &is_found, 1) == PMI2_SUCCESS);
        printf("found %d\n", is_found);
    }
    return PMI2_Finalize();
}
