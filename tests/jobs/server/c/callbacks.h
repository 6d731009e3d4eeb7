/* Helpers for the tests of the callback types. Each test prints the types that it has checked. */
#define _GNU_SOURCE
#include <assert.h>
#include <pmix_server.h>
#include <pmix_tool.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

#define OK(call) assert((call) == PMIX_SUCCESS)
#define DONE(call) assert((call) == PMIX_OPERATION_SUCCEEDED)

/* Each callback posts this semaphore, which is also its cbdata unless stated otherwise. */
static sem_t callback_semaphore;

static inline void report_checked(const char *type) { dprintf(STDOUT_FILENO, "pmix_%s_t\n", type); }

static inline void assert_progress_thread(void) {
    char name[16];
    assert(pthread_getname_np(pthread_self(), name, sizeof name) == 0 && !strcmp(name, "wireup"));
    assert(gettid() != getpid());
}

static inline void op_callback(pmix_status_t status, void *cbdata) {
    assert_progress_thread();
    assert(status == PMIX_SUCCESS && cbdata == &callback_semaphore);
    sem_post(&callback_semaphore);
}

static inline void wait_semaphore(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) {}
}

/* Makes a non-blocking call, and waits for its callback. */
#define CALL_AND_WAIT(call) (OK(call), wait_semaphore(&callback_semaphore))

/* No callback is pending after the last finalize, so a nonzero count means that one ran twice. */
static inline void assert_no_extra_callback(void) { assert(sem_trywait(&callback_semaphore) != 0); }

static inline pmix_value_t *find_value(const pmix_info_t info[], size_t ninfo, const char *key) {
    for (size_t i = 0; i < ninfo; i++)
        if (PMIX_CHECK_KEY(&info[i], key)) return (pmix_value_t *)&info[i].value;
    return NULL;
}
