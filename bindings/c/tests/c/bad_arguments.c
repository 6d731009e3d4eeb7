/* NULL, over-long, unterminated and wrongly typed arguments give a status. */
#include "check.h"
#include "pmix5.h"

static pmix_proc_t me;
static pmix_value_t one = {PMIX_INT, .data.integer = 1}, *got;

/* On the heap and with no NUL, so that valgrind sees a read past its end. */
static char *allocate_unterminated(size_t size) { return memset(malloc(size), 'x', size); }

static void abort_if_called(pmix_status_t status, void *data) { abort(); }

static void test_uninitialised(void) {
    assert(!PMIx_Initialized());
    EXPECT(PMIX_ERR_INIT, PMIx_Put(PMIX_GLOBAL, "key", &one));
    EXPECT(PMIX_ERR_INIT, PMIx_Get(NULL, "key", NULL, 0, &got));
    EXPECT(PMIX_ERR_INIT, PMIx_Commit());
    EXPECT(PMIX_ERR_INIT, PMIx_Fence_nb(NULL, 0, NULL, 0, abort_if_called, NULL));
    EXPECT(PMIX_ERR_INIT, PMIx_Group_destruct("group", NULL, 0));
    EXPECT(PMIX_ERR_INIT, PMIx_Finalize(NULL, 0));
}

static void test_values(void) {
    pmix_value_t copy;
    pmix_info_t info;
    EXPECT_BAD_PARAM(PMIx_Value_load(NULL, "text", PMIX_STRING));
    EXPECT_BAD_PARAM(PMIx_Value_xfer(&copy, NULL));
    EXPECT_BAD_PARAM(PMIx_Value_unload(&one, &(void *){NULL}, &(size_t){0}));
    EXPECT_BAD_PARAM(PMIx_Info_load(&info, NULL, "text", PMIX_STRING));
    EXPECT_BAD_PARAM(PMIx_Info_list_add(NULL, "key", "text", PMIX_STRING));
    EXPECT_BAD_PARAM(PMIx_Value_load(&copy, &(pmix_byte_object_t){NULL, 5}, PMIX_BYTE_OBJECT));
    EXPECT_BAD_PARAM(PMIx_Value_load(&copy, &(pmix_byte_object_t){"x", SIZE_MAX}, PMIX_BYTE_OBJECT));
    EXPECT_BAD_PARAM(PMIx_Value_load(&copy, &(pmix_data_array_t){PMIX_INFO, 2, NULL}, PMIX_DATA_ARRAY));
    EXPECT(PMIX_ERR_UNKNOWN_DATA_TYPE, PMIx_Value_load(&copy, "text", 499));
    EXPECT(PMIX_ERR_UNKNOWN_DATA_TYPE, PMIx_Put(PMIX_GLOBAL, "key", &(pmix_value_t){.type = 499}));
    assert(!PMIx_Info_create(SIZE_MAX) && !PMIx_Value_string(NULL));
    PMIx_Value_destruct(NULL);
    PMIx_Info_free(NULL, 3);

    pmix_data_array_t array = {PMIX_VALUE, 1, &copy};
    copy = (pmix_value_t){PMIX_DATA_ARRAY, .data.darray = &array};
    EXPECT(PMIX_ERR_OUT_OF_RESOURCE, PMIx_Put(PMIX_GLOBAL, "contains.itself", &copy));

    pmix_data_buffer_t buffer = PMIX_DATA_BUFFER_STATIC_INIT;
    EXPECT_BAD_PARAM(PMIx_Data_pack(NULL, NULL, &one, 1, PMIX_VALUE));
    EXPECT_BAD_PARAM(PMIx_Data_pack(NULL, &buffer, NULL, 1, PMIX_VALUE));
    EXPECT_BAD_PARAM(PMIx_Data_pack(NULL, &buffer, &one, -1, PMIX_VALUE));
    EXPECT_BAD_PARAM(PMIx_Data_unpack(NULL, &buffer, &copy, NULL, PMIX_VALUE));
    EXPECT_BAD_PARAM(PMIx_Data_copy_payload(&buffer, &buffer));
}

static void test_keys(void) {
    char *key = allocate_unterminated(PMIX_MAX_KEYLEN + 1);
    EXPECT_BAD_PARAM(PMIx_Put(PMIX_GLOBAL, key, &one));
    EXPECT_BAD_PARAM(PMIx_Get(&me, key, NULL, 0, &got));
    key[PMIX_MAX_KEYLEN] = 0;
    OK(PMIx_Put(PMIX_GLOBAL, key, &one));
    EXPECT_BAD_PARAM(PMIx_Put(PMIX_GLOBAL, NULL, &one));
    EXPECT_BAD_PARAM(PMIx_Put(PMIX_GLOBAL, "", &one));
    EXPECT_BAD_PARAM(PMIx_Put(PMIX_GLOBAL, "caf\xe9", &one));
    EXPECT_BAD_PARAM(PMIx_Put(PMIX_GLOBAL, key, NULL));
    EXPECT_BAD_PARAM(PMIx_Put(99, key, &one));
    EXPECT_BAD_PARAM(PMIx_Get(&me, key, NULL, 0, NULL));
    EXPECT_BAD_PARAM(PMIx_Get(&me, key, NULL, 1, &got));
    EXPECT_BAD_PARAM(PMIx_Get_nb(&me, key, NULL, 0, NULL, NULL));
    free(key);
}

static void test_collectives(void) {
    char *name = allocate_unterminated(PMIX_MAX_NSLEN + 1);
    pmix_proc_t *proc = (void *)allocate_unterminated(sizeof *proc);
    pmix_info_t *info = (void *)allocate_unterminated(sizeof *info);
    EXPECT_BAD_PARAM(PMIx_Fence(proc, 1, NULL, 0));
    EXPECT_BAD_PARAM(PMIx_Fence(NULL, 1, NULL, 0));
    EXPECT_BAD_PARAM(PMIx_Fence(&me, 1, info, 1));
    EXPECT_BAD_PARAM(PMIx_Get(proc, "key", NULL, 0, &got));
    EXPECT_BAD_PARAM(PMIx_Group_construct(name, &me, 1, NULL, 0, NULL, NULL));
    EXPECT_BAD_PARAM(PMIx_Group_destruct(name, NULL, 0));
    EXPECT_BAD_PARAM(PMIx_Group_destruct("", NULL, 0));
    EXPECT_BAD_PARAM(PMIx_Group_destruct_nb(NULL, NULL, 0, abort_if_called, NULL));
    EXPECT_BAD_PARAM(PMIx_Group_join("group", &me, 2, NULL, 0, NULL, NULL));
    EXPECT_BAD_PARAM(PMIx_Register_event_handler(NULL, 0, NULL, 0, NULL, NULL, NULL));
    EXPECT_BAD_PARAM(PMIx_Notify_event(PMIX_ERROR, NULL, 99, NULL, 0, NULL, NULL));
    free(name);
    free(proc);
    free(info);
}

int main(void) {
    test_uninitialised();
    EXPECT(PMIX_ERR_UNREACH, PMIx_Init(&me, NULL, 0));
    test_values();
    test_keys();
    test_collectives();
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_Fabric_update_nb(NULL, abort_if_called, NULL));
    OK(PMIx_Finalize(NULL, 0));
    test_uninitialised();
    return 0;
}
