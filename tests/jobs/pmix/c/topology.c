/* Tests the topology calls and keys on a node whose topology is two-sockets.xml.
 *
 *   topology calls SPLIT-L3.xml | bound | unbound | oversubscribed */
#define _GNU_SOURCE
#include <assert.h>
#include <hwloc.h>
#include <pmix.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>

#define OK(call) assert((call) == PMIX_SUCCESS)
#define EXPECT_STRING(a, b) assert(strcmp(a, b) == 0)

static pmix_proc_t my_proc;

static struct {
    sem_t called;
    pmix_status_t status;
    pmix_device_distance_t *distances;
    size_t count;
    pmix_release_cbfunc_t release;
    void *release_data;
} callback_result;

static void save_distances(pmix_status_t status, pmix_device_distance_t *distances, size_t count, void *context,
                           pmix_release_cbfunc_t release, void *release_data) {
    assert(context == &callback_result);
    callback_result.status = status, callback_result.distances = distances, callback_result.count = count;
    callback_result.release = release, callback_result.release_data = release_data;
    sem_post(&callback_result.called);
}

static void *read_and_release(void *unused) {
    assert(callback_result.status == PMIX_SUCCESS && callback_result.count == 4);
    EXPECT_STRING(callback_result.distances[3].osname, "mlx5_3");
    EXPECT_STRING(callback_result.distances[3].uuid, "fab://0000:0000:0000:00a3::0000:0000:0000:00a3");
    assert(callback_result.distances[3].type == PMIX_DEVTYPE_OPENFABRICS);
    assert(callback_result.distances[3].mindist == 4 && callback_result.distances[3].maxdist == 9);
    callback_result.release(callback_result.release_data);
    return unused;
}

static pmix_value_t *get_value(pmix_rank_t rank, const char *key) {
    pmix_proc_t proc = my_proc;
    pmix_value_t *value;
    proc.rank = rank;
    return PMIx_Get(&proc, key, NULL, 0, &value) == PMIX_SUCCESS ? value : NULL;
}

static void free_value(pmix_value_t *value) {
    PMIx_Value_destruct(value);
    free(value);
}

static void check_other_topology(const char *file) {
    hwloc_topology_t loaded;
    hwloc_topology_init(&loaded);
    hwloc_topology_set_io_types_filter(loaded, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    assert(hwloc_topology_set_xml(loaded, file) == 0 && hwloc_topology_load(loaded) == 0);
    pmix_topology_t topology = {strdup("hwloc"), loaded};
    pmix_cpuset_t cpus = {strdup("hwloc"), hwloc_bitmap_alloc_full()};

    /* A value holds a copy. */
    pmix_value_t copy;
    OK(PMIx_Value_load(&copy, &topology, PMIX_TOPO));
    PMIx_Topology_destruct(&topology);

    pmix_device_distance_t *distances;
    size_t count;
    OK(PMIx_Compute_distances(copy.data.topo, &cpus, NULL, 0, &distances, &count));
    assert(count == 1 && distances[0].mindist == 4 && distances[0].maxdist == 5);
    PMIX_DEVICE_DIST_FREE(distances, count);
    hwloc_bitmap_only(cpus.bitmap, 40);
    assert(PMIx_Compute_distances(copy.data.topo, &cpus, NULL, 0, &distances, &count) == PMIX_ERR_BAD_PARAM);
    PMIx_Value_destruct(&copy);
    PMIx_Cpuset_destruct(&cpus);
}

static void check_calls(const char *other_topology) {
    pmix_device_type_t type = PMIX_DEVTYPE_OPENFABRICS;
    pmix_info_t info;
    pmix_cpuset_t cpus;
    sem_init(&callback_result.called, 0, 0);

    /* This call comes first, so that it has to wait for the topology from the agent. */
    OK(PMIx_Parse_cpuset_string("hwloc:1-2", &cpus));
    OK(PMIx_Info_load(&info, PMIX_DEVICE_TYPE, &type, PMIX_DEVTYPE));
    OK(PMIx_Compute_distances_nb(NULL, &cpus, &info, 1, save_distances, &callback_result));
    sem_wait(&callback_result.called);
    PMIx_Cpuset_destruct(&cpus);

    /* Destructing a borrowed topology does not free the library's topology. */
    for (int round = 0; round < 2; round++) {
        pmix_topology_t topology = {0};
        OK(PMIx_Load_topology(&topology));
        assert(hwloc_get_nbobjs_by_type(topology.topology, HWLOC_OBJ_OS_DEVICE) == 12);
        PMIx_Topology_destruct(&topology);
    }
    pmix_topology_t foreign = {"other", NULL};
    assert(PMIx_Load_topology(&foreign) == PMIX_ERR_NOT_SUPPORTED);

    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    OK(PMIx_Get_cpuset(&cpus, PMIX_CPUBIND_PROCESS));
    assert(hwloc_bitmap_weight(cpus.bitmap) == CPU_COUNT(&mask));
    PMIx_Cpuset_destruct(&cpus);
    assert(PMIx_Get_cpuset(&cpus, 7) == PMIX_ERR_BAD_PARAM);
    assert(PMIx_Parse_cpuset_string("hwloc:2-1", &cpus) == PMIX_ERR_BAD_PARAM);

    pmix_locality_t shared;
    OK(PMIx_Get_relative_locality("SK0:CR0", "SK0:CR1", &shared));
    assert(shared == (PMIX_LOCALITY_SHARE_NODE | PMIX_LOCALITY_SHARE_PACKAGE));

    pmix_device_distance_t *distances;
    size_t count;
    OK(PMIx_Info_load(&info, PMIX_DEVICE_ID, "absent0", PMIX_STRING));
    OK(PMIx_Parse_cpuset_string("hwloc:0", &cpus));
    assert(PMIx_Compute_distances(NULL, &cpus, &info, 1, &distances, &count) == PMIX_ERR_NOT_FOUND);
    PMIx_Cpuset_destruct(&cpus);
    assert(distances == NULL && count == 0);
    PMIx_Value_destruct(&info.value);

    check_other_topology(other_topology);
}

static void check_unbound(void) {
    assert(!get_value(my_proc.rank, PMIX_CPUSET) && !get_value(my_proc.rank, PMIX_LOCALITY_STRING));
    pmix_value_t *value = get_value(1 - my_proc.rank, PMIX_DEVICE_DISTANCES);
    pmix_device_distance_t *distances = value->data.darray->array;
    assert(value->data.darray->type == PMIX_DEVICE_DIST && value->data.darray->size == 11);
    assert(distances[0].mindist == 4 && distances[0].maxdist == 9);
    assert(strstr(get_value(PMIX_RANK_WILDCARD, PMIX_HWLOC_XML_V2)->data.string, "mlx5_3"));
    value = get_value(PMIX_RANK_WILDCARD, PMIX_TOPOLOGY2);
    assert(hwloc_get_nbobjs_by_type(value->data.topo->topology, HWLOC_OBJ_PU) == 8);
    free_value(value);
}

/* Works with any topology. */
static void check_bound(void) {
    pmix_cpuset_t actual = {0}, reported;
    OK(PMIx_Get_cpuset(&actual, PMIX_CPUBIND_THREAD));
    OK(PMIx_Parse_cpuset_string(get_value(my_proc.rank, PMIX_CPUSET)->data.string, &reported));
    assert(hwloc_bitmap_weight(actual.bitmap) == 1);
    assert(hwloc_bitmap_isequal(actual.bitmap, reported.bitmap));
    reported = *get_value(my_proc.rank, PMIX_CPUSET_BITMAP)->data.cpuset;
    assert(hwloc_bitmap_isequal(actual.bitmap, reported.bitmap));
    assert(strstr(get_value(1 - my_proc.rank, PMIX_LOCALITY_STRING)->data.string, ":HT"));
    assert(get_value(0, PMIX_PACKAGE_RANK)->data.uint16 == 0);
}

/* Works with any topology. */
static void check_oversubscribed(void) {
    cpu_set_t before, after;
    assert(sched_getaffinity(0, sizeof before, &before) == 0);
    for (int i = 0; i < 200; i++) {
        OK(PMIx_Fence(NULL, 0, NULL, 0));
        assert(sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&before, &after));
    }
}

int main(int argc, char **argv) {
    assert(argc > 1);
    OK(PMIx_Init(&my_proc, NULL, 0));
    if (strcmp(argv[1], "calls") == 0) check_calls(argv[2]);
    if (strcmp(argv[1], "bound") == 0) check_bound();
    if (strcmp(argv[1], "unbound") == 0) check_unbound();
    if (strcmp(argv[1], "oversubscribed") == 0) check_oversubscribed();
    OK(PMIx_Finalize(NULL, 0));
    if (strcmp(argv[1], "calls") == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, read_and_release, NULL);
        pthread_join(thread, NULL);
    }
    puts("ok");
}
