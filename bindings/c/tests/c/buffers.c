/* Packing and unpacking, and moving the bytes between buffers. */
#include "check.h"
#include "pmix5.h"

static int numbers[] = {1, -2, 3};
static char *words[] = {"one", NULL};
static pmix_proc_t proc = {"job", 5};

static pmix_data_buffer_t *create_packed_buffer(void) {
    pmix_data_buffer_t *buffer = PMIx_Data_buffer_create();
    OK(PMIx_Data_pack(NULL, buffer, numbers, 3, PMIX_INT));
    OK(PMIx_Data_pack(NULL, buffer, words, 2, PMIX_STRING));
    OK(PMIx_Data_pack(NULL, buffer, &proc, 1, PMIX_PROC));
    assert(buffer->pack_ptr == buffer->base_ptr + buffer->bytes_used);
    return buffer;
}

static pmix_status_t unpack(pmix_data_buffer_t *from, void *to, int32_t n, pmix_data_type_t type) {
    return PMIx_Data_unpack(NULL, from, to, &n, type);
}

/* Unpacks all that follows the numbers. */
static void check_remaining_items(pmix_data_buffer_t *buffer) {
    char *strings[2];
    pmix_proc_t name;
    OK(unpack(buffer, strings, 2, PMIX_STRING));
    ASSERT_STREQ_AND_FREE(strings[0], "one");
    OK(unpack(buffer, &name, 1, PMIX_PROC));
    assert(!strings[1] && !memcmp(&name, &proc, sizeof proc));
    EXPECT(PMIX_ERR_UNPACK_READ_PAST_END_OF_BUFFER, unpack(buffer, &name, 1, PMIX_PROC));
    PMIx_Data_buffer_release(buffer);
}

static void test_failed_unpack_can_be_retried(void) {
    pmix_data_buffer_t *buffer = create_packed_buffer();
    int got[5];
    int32_t count = 5;
    EXPECT(PMIX_ERR_TYPE_MISMATCH, unpack(buffer, got, 5, PMIX_UINT32));
    EXPECT(PMIX_ERR_UNPACK_INADEQUATE_SPACE, unpack(buffer, got, 2, PMIX_INT));
    OK(PMIx_Data_unpack(NULL, buffer, got, &count, PMIX_INT));
    assert(count == 3 && !memcmp(got, numbers, sizeof numbers));
    check_remaining_items(buffer);
}

static void test_only_unread_bytes_move(void) {
    pmix_data_buffer_t *source = create_packed_buffer(), *copy = PMIx_Data_buffer_create();
    pmix_data_buffer_t *embedded = create_packed_buffer(), *loaded = create_packed_buffer();
    pmix_byte_object_t payload;
    OK(unpack(source, (int[3]){0}, 3, PMIX_INT));
    OK(PMIx_Data_copy_payload(copy, source));
    OK(PMIx_Data_unload(source, &payload));
    assert(source->bytes_used == 0);
    OK(PMIx_Data_embed(embedded, &payload));
    OK(PMIx_Data_load(loaded, &payload));
    assert(!payload.bytes);
    PMIx_Data_buffer_unload(loaded, &payload.bytes, &payload.size);
    PMIx_Data_buffer_load(source, payload.bytes, payload.size);
    PMIX_DATA_BUFFER_RELEASE(loaded);
    check_remaining_items(copy);
    check_remaining_items(embedded);
    check_remaining_items(source);
}

static void test_pack_after_unpack(void) {
    pmix_data_buffer_t buffer = PMIX_DATA_BUFFER_STATIC_INIT;
    for (int sent = 0, got; sent < 1000; sent++) {
        OK(PMIx_Data_pack(NULL, &buffer, &sent, 1, PMIX_INT));
        OK(unpack(&buffer, &got, 1, PMIX_INT));
        assert(got == sent);
    }
    PMIX_DATA_BUFFER_DESTRUCT(&buffer);
}

/* Every truncated buffer is rejected, and no corrupted byte causes an out-of-bounds read or a
 * leak. */
static void test_corrupted_buffers(void) {
    pmix_data_array_t array = {PMIX_STRING, 2, words};
    pmix_info_t info = {"key", 0, {PMIX_DATA_ARRAY, .data.darray = &array}}, got;
    pmix_data_buffer_t whole = PMIX_DATA_BUFFER_STATIC_INIT, damaged = whole;
    OK(PMIx_Data_pack(NULL, &whole, &info, 1, PMIX_INFO));
    for (size_t at = 0; at < whole.bytes_used; at++) {
        OK(PMIx_Data_embed(&damaged, &(pmix_byte_object_t){whole.base_ptr, at}));
        assert(unpack(&damaged, &got, 1, PMIX_INFO) != PMIX_SUCCESS);
        for (int byte = 0; byte < 256; byte++) {
            int32_t count = 1;
            OK(PMIx_Data_embed(&damaged, &(pmix_byte_object_t){whole.base_ptr, whole.bytes_used}));
            damaged.base_ptr[at] = byte;
            assert(PMIx_Data_unpack(NULL, &damaged, &got, &count, PMIX_INFO) != PMIX_ERROR);
            if (count == 1) PMIX_INFO_DESTRUCT(&got);
        }
    }
    PMIX_DATA_BUFFER_DESTRUCT(&whole);
    PMIX_DATA_BUFFER_DESTRUCT(&damaged);
}

static void test_copies(void) {
    void *copy;
    OK(PMIx_Data_copy(&copy, "text", PMIX_STRING));
    ASSERT_STREQ_AND_FREE(copy, "text");
    OK(PMIx_Data_copy(&copy, &proc, PMIX_PROC));
    assert(!memcmp(copy, &proc, sizeof proc));
    free(copy);
}

int main(void) {
    test_failed_unpack_can_be_retried();
    test_only_unread_bytes_move();
    test_pack_after_unpack();
    test_corrupted_buffers();
    test_copies();
    return 0;
}
