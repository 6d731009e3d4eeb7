/* Joins the job, and prints the name of the PMIx implementation. */
#include <pmix.h>
#include <stdio.h>

#ifdef OWN_ASAN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=0"; }
#endif

int main(void) {
    pmix_proc_t self;
    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS) return 1;
    printf("%.6s\n", PMIx_Get_version());
    return PMIx_Finalize(NULL, 0);
}
