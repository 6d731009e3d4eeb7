/* The callbacks that a rank gets. With an argument, it is the job that such a rank spawns. */
#include "callbacks.h"

static pmix_proc_t me;

/* Results that stay valid after their callback, until they are released. */
static struct {
    void *items;
    size_t count;
    pmix_release_cbfunc_t release;
    void *cbdata;
} saved;

static void save_results(void *items, size_t count, pmix_release_cbfunc_t release, void *cbdata) {
    saved.items = items, saved.count = count, saved.release = release, saved.cbdata = cbdata;
}

static void release_saved(void) {
    saved.release(saved.cbdata);
    memset(&saved, 0, sizeof saved);
}

static void on_value(pmix_status_t status, pmix_value_t *value, void *cbdata) {
    assert(value->type == PMIX_STRING && !strcmp(value->data.string, "put"));
    op_callback(status, cbdata);
}

static void on_missing_value(pmix_status_t status, pmix_value_t *value, void *cbdata) {
    assert(status == PMIX_ERR_NOT_FOUND && value == NULL);
    op_callback(PMIX_SUCCESS, cbdata);
}

static void test_data(void) {
    pmix_value_t value = {.type = PMIX_STRING, .data.string = "put"};
    OK(PMIx_Put(PMIX_GLOBAL, "key", &value));
    OK(PMIx_Commit());
    CALL_AND_WAIT(PMIx_Fence_nb(NULL, 0, NULL, 0, op_callback, &callback_semaphore));
    report_checked("op_cbfunc");
    CALL_AND_WAIT(PMIx_Get_nb(&me, "key", NULL, 0, on_value, &callback_semaphore));
    CALL_AND_WAIT(PMIx_Get_nb(&me, "no such key", NULL, 0, on_missing_value, &callback_semaphore));
    report_checked("value_cbfunc");
}

static void on_info(pmix_status_t status, pmix_info_t *info, size_t ninfo, void *cbdata,
                     pmix_release_cbfunc_t release, void *release_cbdata) {
    save_results(info, ninfo, release, release_cbdata);
    op_callback(status, cbdata);
}

static void test_query(void) {
    pmix_query_t query = {.keys = (char *[]){PMIX_QUERY_NAMESPACES, NULL}};
    CALL_AND_WAIT(PMIx_Query_info_nb(&query, 1, on_info, &callback_semaphore));
    assert(strstr(find_value(saved.items, saved.count, PMIX_QUERY_NAMESPACES)->data.string, me.nspace));
    report_checked("info_cbfunc");
    release_saved();
    report_checked("release_cbfunc");
}

static void on_lookup(pmix_status_t status, pmix_pdata_t data[], size_t ndata, void *cbdata) {
    assert(ndata == 1 && PMIX_CHECK_PROCID(&data->proc, &me) && PMIX_CHECK_KEY(data, "service"));
    assert(!strcmp(data->value.data.string, "port"));
    op_callback(status, cbdata);
}

static void test_lookup(void) {
    pmix_info_t info;
    PMIX_INFO_LOAD(&info, "service", "port", PMIX_STRING);
    OK(PMIx_Publish(&info, 1));
    PMIX_INFO_DESTRUCT(&info);
    CALL_AND_WAIT(PMIx_Lookup_nb((char *[]){"service", NULL}, NULL, 0, on_lookup, &callback_semaphore));
    report_checked("lookup_cbfunc");
}

static pmix_proc_t child = {.rank = PMIX_RANK_WILDCARD};

static void on_spawn(pmix_status_t status, pmix_nspace_t nspace, void *cbdata) {
    PMIX_LOAD_NSPACE(child.nspace, nspace);
    op_callback(status, cbdata);
}

static void test_spawn(char *program) {
    pmix_app_t app = {.cmd = program, .argv = (char *[]){program, "child", NULL}, .maxprocs = 2};
    pmix_value_t *size;
    CALL_AND_WAIT(PMIx_Spawn_nb(NULL, 0, &app, 1, on_spawn, &callback_semaphore));
    OK(PMIx_Get(&child, PMIX_JOB_SIZE, NULL, 0, &size));
    assert(size->data.uint32 == 2);
    PMIX_VALUE_RELEASE(size);
    report_checked("spawn_cbfunc");
}

static pmix_byte_object_t credential;

/* The callback owns the credential's bytes, but not the infos. */
static void on_credential(pmix_status_t status, pmix_byte_object_t *given, pmix_info_t info[],
                           size_t ninfo, void *cbdata) {
    assert(given->size > 0 && find_value(info, ninfo, PMIX_CRED_TYPE));
    credential = *given;
    op_callback(status, cbdata);
}

static void on_valid_credential(pmix_status_t status, pmix_info_t info[], size_t ninfo, void *cbdata) {
    assert(find_value(info, ninfo, PMIX_USERID)->data.uint32 == getuid());
    assert(find_value(info, ninfo, PMIX_GRPID)->data.uint32 == getgid());
    op_callback(status, cbdata);
}

static void on_refused(pmix_status_t status, pmix_info_t info[], size_t ninfo, void *cbdata) {
    assert(status == PMIX_ERR_INVALID_CRED && !find_value(info, ninfo, PMIX_USERID));
    op_callback(PMIX_SUCCESS, cbdata);
}

static void test_credentials(void) {
    CALL_AND_WAIT(PMIx_Get_credential_nb(NULL, 0, on_credential, &callback_semaphore));
    CALL_AND_WAIT(PMIx_Validate_credential_nb(&credential, NULL, 0, on_valid_credential, &callback_semaphore));
    credential.bytes[credential.size - 1] ^= 1;
    CALL_AND_WAIT(PMIx_Validate_credential_nb(&credential, NULL, 0, on_refused, &callback_semaphore));
    report_checked("validation_cbfunc");
    PMIX_BYTE_OBJECT_DESTRUCT(&credential);
    report_checked("credential_cbfunc");
}

static void on_distances(pmix_status_t status, pmix_device_distance_t *distances, size_t count,
                     void *cbdata, pmix_release_cbfunc_t release, void *release_cbdata) {
    save_results(distances, count, release, release_cbdata);
    op_callback(status, cbdata);
}

static void test_distances(void) {
    pmix_cpuset_t cpus = {0};
    OK(PMIx_Parse_cpuset_string("hwloc:0", &cpus));
    CALL_AND_WAIT(PMIx_Compute_distances_nb(NULL, &cpus, NULL, 0, on_distances, &callback_semaphore));
    PMIx_Cpuset_destruct(&cpus);
    pmix_device_distance_t *device = saved.items;
    assert(saved.count > 0);
    for (size_t i = 0; i < saved.count; i++)
        assert(*device[i].uuid && *device[i].osname && device[i].mindist <= device[i].maxdist);
    release_saved();
    report_checked("device_dist_cbfunc");
}

enum { CODE = PMIX_EXTERNAL_ERR_BASE - 1 };
static size_t ids[2], nids;

static void on_registered(pmix_status_t status, size_t id, void *cbdata) {
    ids[nids++] = id;
    op_callback(status, cbdata);
}

static void on_results_copied(pmix_status_t status, void *cbdata) {
    pmix_info_t *results = cbdata;
    PMIX_INFO_FREE(results, 1);
    op_callback(status, &callback_semaphore);
}

/* The first of the two adds a result, and the second sees it. */
static void handle_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[],
                   size_t ninfo, pmix_info_t *results, size_t nresults,
                   pmix_event_notification_cbfunc_fn_t finish, void *notification_cbdata) {
    static int call_count;
    assert(code == CODE && PMIX_CHECK_PROCID(source, &me) && (id == ids[0] || id == ids[1]));
    assert(!strcmp(find_value(info, ninfo, "detail")->data.string, "given"));
    if (call_count++ == 0) {
        PMIX_INFO_CREATE(results, 1);
        PMIX_INFO_LOAD(results, "result", "added", PMIX_STRING);
        finish(PMIX_SUCCESS, results, 1, on_results_copied, results, notification_cbdata);
    } else {
        assert(!strcmp(find_value(results, nresults, "result")->data.string, "added"));
        finish(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, notification_cbdata);
    }
    op_callback(PMIX_SUCCESS, &callback_semaphore);
}

static void test_events(void) {
    pmix_status_t code = CODE;
    pmix_info_t info;
    pmix_evhdlr_reg_cbfunc_t deprecated = on_registered;
    for (int i = 0; i < 2; i++)
        CALL_AND_WAIT(PMIx_Register_event_handler(&code, 1, NULL, 0, handle_event, deprecated, &callback_semaphore));
    PMIX_INFO_LOAD(&info, "detail", "given", PMIX_STRING);
    OK(PMIx_Notify_event(CODE, &me, PMIX_RANGE_PROC_LOCAL, &info, 1, NULL, NULL));
    PMIX_INFO_DESTRUCT(&info);
    for (int i = 0; i < 3; i++) wait_semaphore(&callback_semaphore);
    report_checked("notification_fn");
    report_checked("event_notification_cbfunc_fn");
    for (int i = 0; i < 2; i++) CALL_AND_WAIT(PMIx_Deregister_event_handler(ids[i], op_callback, &callback_semaphore));
    report_checked("evhdlr_reg_cbfunc");
}

int main(int argc, char **argv) {
    sem_init(&callback_semaphore, 0, 0);
    OK(PMIx_Init(&me, NULL, 0));
    if (argc == 1) {
        test_data();
        test_query();
        test_lookup();
        test_spawn(argv[0]);
        test_credentials();
        test_distances();
        test_events();
    }
    OK(PMIx_Finalize(NULL, 0));
    assert_no_extra_callback();
}
