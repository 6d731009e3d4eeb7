/* Calls PMIx_Compute_distances with any PMIx library.
 *
 *   distances time         prints the median time of a repeated call on this machine
 *   distances rows FILE    prints the OpenFabrics distances of each PU in an hwloc XML file */
#include <hwloc.h>
#include <pmix.h>
#include <stdio.h>
#include <time.h>

static double get_time_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Uses the same arguments as Open MPI. */
static int time_repeated_calls(void) {
    enum { CALLS = 5000 };
    static double times[CALLS];
    pmix_topology_t topology = {0};
    pmix_cpuset_t cpus = {0};
    pmix_device_type_t type = PMIX_DEVTYPE_OPENFABRICS | PMIX_DEVTYPE_NETWORK;
    pmix_info_t info = {0};
    size_t count = 0;
    PMIx_Info_load(&info, PMIX_DEVICE_TYPE, &type, PMIX_DEVTYPE);
    if (PMIx_Load_topology(&topology) || PMIx_Get_cpuset(&cpus, PMIX_CPUBIND_THREAD)) return 1;
    for (int call = 0; call < CALLS; call++) {
        pmix_device_distance_t *rows;
        double start = get_time_us();
        pmix_status_t status = PMIx_Compute_distances(&topology, &cpus, &info, 1, &rows, &count);
        times[call] = get_time_us() - start;
        if (status) return puts(PMIx_Error_string(status)), 1;
        PMIX_DEVICE_DIST_FREE(rows, count);
    }
    qsort(times, CALLS, sizeof *times, compare_doubles);
    printf("%zu rows in %.2f us (median)\n", count, times[CALLS / 2]);
    return 0;
}

static int print_distances(const char *file) {
    hwloc_topology_t loaded;
    hwloc_topology_init(&loaded);
    hwloc_topology_set_io_types_filter(loaded, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc_topology_set_xml(loaded, file) || hwloc_topology_load(loaded)) return 1;
    pmix_topology_t topology = {"hwloc", loaded};
    pmix_device_type_t type = PMIX_DEVTYPE_OPENFABRICS;
    pmix_info_t info = {0};
    PMIx_Info_load(&info, PMIX_DEVICE_TYPE, &type, PMIX_DEVTYPE);
    for (hwloc_obj_t pu = hwloc_get_obj_by_type(loaded, HWLOC_OBJ_PU, 0); pu; pu = pu->next_cousin) {
        pmix_cpuset_t cpus = {"hwloc", pu->cpuset};
        pmix_device_distance_t *rows;
        size_t count;
        if (PMIx_Compute_distances(&topology, &cpus, &info, 1, &rows, &count)) continue;
        for (size_t i = 0; i < count; i++)
            printf("PU %u %s %s %u %u\n", pu->os_index, rows[i].osname, rows[i].uuid,
                   rows[i].mindist, rows[i].maxdist);
        PMIX_DEVICE_DIST_FREE(rows, count);
    }
    return 0;
}

int main(int argc, char **argv) {
    pmix_proc_t my_proc;
    if (PMIx_Init(&my_proc, NULL, 0)) return 1;
    int failed = argc == 3 ? print_distances(argv[2]) : time_repeated_calls();
    return PMIx_Finalize(NULL, 0) || failed;
}
