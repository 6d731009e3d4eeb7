/* Spawns namespaces, and prints how far the job ID that Open MPI 5 derives from each is from its own. */
#include <pmix.h>
#include <stdio.h>

int opal_init_util(int *, char ***), opal_pmix_convert_nspace(uint32_t *, const char *);
void opal_pmix_setup_nspace_tracker(void);

int main(int argc, char **argv) {
    pmix_proc_t self;
    uint32_t own_id, spawned_id;
    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS) return 1;
    opal_init_util(&argc, &argv);
    opal_pmix_setup_nspace_tracker();
    opal_pmix_convert_nspace(&own_id, self.nspace);
    for (int round = 0; round < 3; round++) {
        pmix_app_t app = {.cmd = "/bin/true", .argv = (char *[]){"true", NULL}, .maxprocs = 1};
        pmix_nspace_t name;
        if (PMIx_Spawn(NULL, 0, &app, 1, name) != PMIX_SUCCESS) return 1;
        opal_pmix_convert_nspace(&spawned_id, name);
        printf("%u\n", spawned_id - own_id);
    }
    return PMIx_Finalize(NULL, 0);
}
