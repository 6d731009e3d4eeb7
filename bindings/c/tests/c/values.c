/* A value of every type survives loading, copying, packing and the store, with its exact type. */
#include "check.h"
#include "pmix5.h"

static pmix_proc_t me;

/* Returns a copy of `data` that has passed through each of those steps. */
static pmix_value_t *round_trip(const void *data, pmix_data_type_t type) {
    pmix_value_t loaded, copied, unpacked, *stored;
    pmix_data_buffer_t buffer = PMIX_DATA_BUFFER_STATIC_INIT;
    int32_t count = 1;
    OK(PMIx_Value_load(&loaded, data, type));
    OK(PMIx_Value_xfer(&copied, &loaded));
    OK(PMIx_Data_pack(NULL, &buffer, &copied, 1, PMIX_VALUE));
    OK(PMIx_Data_unpack(NULL, &buffer, &unpacked, &count, PMIX_VALUE));
    OK(PMIx_Put(PMIX_GLOBAL, "test.value", &unpacked));
    OK(PMIx_Get(&me, "test.value", NULL, 0, &stored));
    assert(stored->type == type && PMIx_Value_compare(&loaded, stored) == PMIX_EQUAL);
    PMIX_VALUE_DESTRUCT(&loaded);
    PMIX_VALUE_DESTRUCT(&copied);
    PMIX_VALUE_DESTRUCT(&unpacked);
    PMIX_DATA_BUFFER_DESTRUCT(&buffer);
    return stored;
}

/* Checks `test` of the result `v`, and frees it as the headers do. */
#define CHECK_ROUND_TRIP(data, type, test)                                                       \
    do {                                                                                         \
        pmix_value_t *v = round_trip(data, type);                                                \
        assert(test);                                                                            \
        PMIX_VALUE_RELEASE(v);                                                                   \
    } while (0)

/* Checks a scalar as a value, after PMIx_Value_unload, and in an array, which verifies its size. */
#define SCALAR(tag, member, sample)                                                              \
    do {                                                                                         \
        pmix_value_t one = {.type = tag, .data.member = sample};                                 \
        __typeof__(one.data.member) three[] = {sample, 0, sample}, out = 0, *storage = &out;     \
        pmix_data_array_t array = {tag, 3, three};                                               \
        size_t size;                                                                             \
        CHECK_ROUND_TRIP(three, tag, v->data.member == three[0]);                                \
        CHECK_ROUND_TRIP(&array, PMIX_DATA_ARRAY, !memcmp(v->data.darray->array, three, sizeof three)); \
        OK(PMIx_Value_unload(&one, (void **)&storage, &size));                                   \
        assert(out == three[0] && size == sizeof out);                                           \
    } while (0)

static void test_scalars(void) {
    SCALAR(PMIX_BOOL, flag, true);
    SCALAR(PMIX_BYTE, byte, 0xfe);
    SCALAR(PMIX_SIZE, size, SIZE_MAX);
    SCALAR(PMIX_PID, pid, -1);
    SCALAR(PMIX_INT, integer, -70000);
    SCALAR(PMIX_INT8, int8, INT8_MIN);
    SCALAR(PMIX_INT16, int16, INT16_MIN);
    SCALAR(PMIX_INT32, int32, INT32_MIN);
    SCALAR(PMIX_INT64, int64, INT64_MIN);
    SCALAR(PMIX_UINT, uint, 4000000000u);
    SCALAR(PMIX_UINT8, uint8, UINT8_MAX);
    SCALAR(PMIX_UINT16, uint16, UINT16_MAX);
    SCALAR(PMIX_UINT32, uint32, UINT32_MAX);
    SCALAR(PMIX_UINT64, uint64, UINT64_MAX);
    SCALAR(PMIX_FLOAT, fval, 0.1f);
    SCALAR(PMIX_DOUBLE, dval, -1e300);
    SCALAR(PMIX_TIME, time, 1ll << 40);
    SCALAR(PMIX_STATUS, status, PMIX_ERR_TIMEOUT);
    SCALAR(PMIX_PROC_RANK, rank, PMIX_RANK_WILDCARD);
    SCALAR(PMIX_PERSIST, persist, PMIX_PERSIST_INVALID);
    SCALAR(PMIX_SCOPE, scope, PMIX_REMOTE);
    SCALAR(PMIX_DATA_RANGE, range, PMIX_RANGE_INVALID);
    SCALAR(PMIX_PROC_STATE, state, PMIX_PROC_STATE_ABORTED);
    SCALAR(PMIX_JOB_STATE, jstate, PMIX_JOB_STATE_RUNNING);
    SCALAR(PMIX_LINK_STATE, linkstate, PMIX_LINK_UP);
    SCALAR(PMIX_ALLOC_DIRECTIVE, adir, PMIX_ALLOC_EXTERNAL);
    SCALAR(PMIX_LOCTYPE, locality, PMIX_LOCALITY_NONLOCAL);
    SCALAR(PMIX_DEVTYPE, devtype, 1ull << 40);
    CHECK_ROUND_TRIP(&me, PMIX_POINTER, v->data.ptr == &me);
    CHECK_ROUND_TRIP(NULL, PMIX_BOOL, v->data.flag);
    CHECK_ROUND_TRIP(NULL, PMIX_UNDEF, PMIx_Value_true(v) == PMIX_BOOL_TRUE);
}

static void test_strings_and_bytes(void) {
    pmix_byte_object_t bytes = {"a\0b", 3}, none = {NULL, 0};
    CHECK_ROUND_TRIP("caf\xe9", PMIX_STRING, !strcmp(v->data.string, "caf\xe9"));
    CHECK_ROUND_TRIP("", PMIX_STRING, !strcmp(v->data.string, ""));
    CHECK_ROUND_TRIP(NULL, PMIX_STRING, v->data.string == NULL);
    CHECK_ROUND_TRIP(&bytes, PMIX_BYTE_OBJECT, v->data.bo.size == 3 && !memcmp(v->data.bo.bytes, "a\0b", 3));
    CHECK_ROUND_TRIP(&bytes, PMIX_COMPRESSED_BYTE_OBJECT, v->data.bo.bytes[2] == 'b');
    CHECK_ROUND_TRIP(&none, PMIX_BYTE_OBJECT, v->data.bo.size == 0 && v->data.bo.bytes == NULL);

    /* Open MPI takes the bytes out of a value, and then releases the rest. */
    pmix_value_t *value = round_trip(&bytes, PMIX_BYTE_OBJECT);
    void *data;
    size_t size;
    OK(PMIx_Value_unload(value, &data, &size));
    assert(size == 3 && !memcmp(data, "a\0b", 3));
    free(data);
    free(value->data.bo.bytes);
    value->data.bo.bytes = NULL;
    PMIx_Value_free(value, 1);
}

static void test_structures(void) {
    pmix_proc_t proc = {"job", 7};
    struct timeval time = {12, 34};
    pmix_envar_t envar = {"PATH", NULL, ':'};
    pmix_proc_info_t info = {proc, "host", "a.out", 99, 3, PMIX_PROC_STATE_RUNNING};
    pmix_coord_t coord = {PMIX_COORD_PHYSICAL_VIEW, (uint32_t[]){4, 5}, 2};
    pmix_geometry_t geometry = {1, "uuid", "ib0", &coord, 1};
    pmix_endpoint_t endpoint = {"uuid", "ib0", {"xy", 2}};
    pmix_device_distance_t distance = {"uuid", "mlx5_0", PMIX_DEVTYPE_OPENFABRICS, 2, 9};
    CHECK_ROUND_TRIP(&proc, PMIX_PROC, !memcmp(v->data.proc, &proc, sizeof proc));
    CHECK_ROUND_TRIP(NULL, PMIX_PROC, v->data.proc == NULL);
    CHECK_ROUND_TRIP("job", PMIX_PROC_NSPACE, !strcmp(*v->data.nspace, "job"));
    CHECK_ROUND_TRIP(&time, PMIX_TIMEVAL, v->data.tv.tv_sec == 12 && v->data.tv.tv_usec == 34);
    CHECK_ROUND_TRIP(&envar, PMIX_ENVAR, !v->data.envar.value && v->data.envar.separator == ':');
    CHECK_ROUND_TRIP(&info, PMIX_PROC_INFO, v->data.pinfo->state == PMIX_PROC_STATE_RUNNING);
    CHECK_ROUND_TRIP(&geometry, PMIX_GEOMETRY, v->data.geometry->coordinates[0].coord[1] == 5);
    CHECK_ROUND_TRIP(&endpoint, PMIX_ENDPOINT, v->data.endpoint->endpt.bytes[1] == 'y');
    CHECK_ROUND_TRIP(&distance, PMIX_DEVICE_DIST, v->data.devdist->maxdist == 9);
}

static void test_nested_arrays(void) {
    pmix_proc_t procs[] = {{"job", 0}, {"job2", 1}};
    pmix_data_array_t members = {PMIX_PROC, 2, procs}, empty = {PMIX_INFO, 0, NULL};
    pmix_info_t infos[] = {{"members", PMIX_INFO_REQD, {PMIX_DATA_ARRAY, .data.darray = &members}},
                           {"empty", 0, {PMIX_DATA_ARRAY, .data.darray = &empty}}};
    pmix_app_t app = {"a.out", (char *[]){"a.out", "-v", NULL}, NULL, "/", 4, infos, 2};
    pmix_value_t *value = round_trip(&(pmix_data_array_t){PMIX_APP, 1, &app}, PMIX_DATA_ARRAY);

    pmix_app_t *copy = value->data.darray->array;
    ASSERT_STREQ(copy->argv[1], "-v");
    assert(!copy->argv[2] && !copy->env && copy->maxprocs == 4 && copy->ninfo == 2);
    assert(PMIX_INFO_IS_REQUIRED(&copy->info[0]) && !PMIX_INFO_IS_REQUIRED(&copy->info[1]));
    assert(!memcmp(copy->info[0].value.data.darray->array, procs, sizeof procs));
    assert(copy->info[1].value.data.darray->type == PMIX_INFO);
    PMIX_APP_DESTRUCT(copy);
    PMIX_VALUE_RELEASE(value);
}

static void test_comparisons_and_numbers(void) {
    pmix_value_t minus = {PMIX_INT, .data.integer = -1}, large = {PMIX_INT, .data.integer = 300};
    pmix_value_t half = {PMIX_DOUBLE, .data.dval = 0.5}, no = {PMIX_STRING, .data.string = " No"};
    assert(PMIx_Value_compare(&large, &minus) == PMIX_VALUE1_GREATER);
    assert(PMIx_Value_compare(&minus, &large) == PMIX_VALUE2_GREATER);
    assert(PMIx_Value_compare(&minus, &half) == PMIX_VALUE_TYPE_DIFFERENT);
    assert(PMIx_Value_true(&no) == PMIX_BOOL_FALSE && PMIx_Value_true(&half) == PMIX_NON_BOOL);

    uint16_t number;
    double real;
    OK(PMIx_Value_get_number(&large, &number, PMIX_UINT16));
    OK(PMIx_Value_get_number(&minus, &real, PMIX_DOUBLE));
    assert(number == 300 && real == -1);
    EXPECT(PMIX_ERR_CHANGE_SIGN, PMIx_Value_get_number(&minus, &number, PMIX_UINT16));
    EXPECT(PMIX_ERR_LOST_PRECISION, PMIx_Value_get_number(&large, &number, PMIX_UINT8));
    EXPECT(PMIX_ERR_LOST_PRECISION, PMIx_Value_get_number(&half, &number, PMIX_UINT16));
    EXPECT_BAD_PARAM(PMIx_Value_get_number(&no, &number, PMIX_UINT16));
}

int main(void) {
    EXPECT(PMIX_ERR_UNREACH, PMIx_Init(&me, NULL, 0));
    test_scalars();
    test_strings_and_bytes();
    test_structures();
    test_nested_arrays();
    test_comparisons_and_numbers();
    OK(PMIx_Finalize(NULL, 0));
    return 0;
}
