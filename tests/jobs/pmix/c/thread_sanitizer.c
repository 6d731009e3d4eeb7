/* A race-free program for ThreadSanitizer. Only PMIx orders each write before the callback that reads it. */
#include <pmix.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREAD_COUNT = 3, ROUND_COUNT = 20, EVENT_CODE = PMIX_EXTERNAL_ERR_BASE - 1 };

struct request {
    sem_t done;
    int round;
};

static pmix_proc_t self;
static sem_t event_done;
static int event_round;

static void require(bool condition) {
    if (!condition) abort();
}

static void on_value(pmix_status_t status, pmix_value_t *value, void *data) {
    struct request *request = data;
    require(status == PMIX_SUCCESS && value->data.integer == request->round);
    sem_post(&request->done);
}

static void on_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *info, size_t info_count,
                     pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *data) {
    (void)id, (void)code, (void)source, (void)info, (void)info_count, (void)results, (void)result_count;
    event_round++;
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post(&event_done);
}

static void *put_and_get(void *key) {
    struct request *request = malloc(sizeof *request);
    sem_init(&request->done, 0, 0);
    for (request->round = 0; request->round < ROUND_COUNT; request->round++) {
        pmix_value_t value = {.type = PMIX_INT, .data.integer = request->round};
        require(PMIx_Put(PMIX_GLOBAL, key, &value) == PMIX_SUCCESS && PMIx_Commit() == PMIX_SUCCESS);
        require(PMIx_Get_nb(&self, key, NULL, 0, on_value, request) == PMIX_SUCCESS);
        sem_wait(&request->done);
    }
    free(request);
    return NULL;
}

int main(void) {
    pthread_t threads[THREAD_COUNT];
    char *keys[THREAD_COUNT] = {"a", "b", "c"};
    sem_init(&event_done, 0, 0);
    require(PMIx_Init(&self, NULL, 0) == PMIX_SUCCESS);
    pmix_status_t handler = PMIx_Register_event_handler(&(pmix_status_t){EVENT_CODE}, 1, NULL, 0, on_event, NULL, NULL);
    require(handler >= 0);
    for (int i = 0; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, put_and_get, keys[i]);
    for (int round = 0; round < ROUND_COUNT; round++) {
        event_round = round;
        require(PMIx_Notify_event(EVENT_CODE, NULL, PMIX_RANGE_PROC_LOCAL, NULL, 0, NULL, NULL) == PMIX_SUCCESS);
        sem_wait(&event_done);
        require(PMIx_Fence(NULL, 0, NULL, 0) == PMIX_SUCCESS);
    }
    for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    /* Only the deregistration orders this handler's write before the read below. */
    require(PMIx_Notify_event(EVENT_CODE, NULL, PMIX_RANGE_PROC_LOCAL, NULL, 0, NULL, NULL) == PMIX_SUCCESS);
    require(PMIx_Deregister_event_handler(handler, NULL, NULL) == PMIX_SUCCESS);
    printf("%d events\n", event_round);
    return PMIx_Finalize(NULL, 0);
}
