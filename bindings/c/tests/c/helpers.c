/* The functions behind the macros. The inline macros can free what they allocate, and vice
 * versa. */
#include "check.h"
#include "pmix5.h"

extern char **environ;

static void test_names(void) {
    pmix_proc_t *procs = PMIx_Proc_create(2);
    assert(procs[1].rank == PMIX_RANK_UNDEF && !procs[1].nspace[0] && !PMIx_Proc_create(0));
    PMIx_Load_procid(&procs[0], "job", 1);
    PMIx_Load_procid(&procs[0], procs[0].nspace, 2);
    ASSERT_STREQ_AND_FREE(PMIx_Proc_string(&procs[0]), "job:2");
    PMIx_Load_procid(&procs[1], "job", 3);
    assert(!PMIx_Check_procid(&procs[0], &procs[1]));
    procs[1].rank = PMIX_RANK_WILDCARD;
    assert(PMIx_Check_procid(&procs[0], &procs[1]));
    assert(PMIx_Check_nspace("job", "") && !PMIx_Check_nspace("job", "job2"));
    PMIx_Proc_free(procs, 2);

    char too_long[600] = {0};
    pmix_key_t key;
    memset(too_long, 'k', sizeof too_long - 1);
    PMIx_Load_key(key, too_long);
    assert(strlen(key) == PMIX_MAX_KEYLEN && PMIx_Check_key(key, too_long));
    assert(!PMIx_Check_key(key, "k"));
}

static void test_infos(void) {
    pmix_info_t *infos = PMIx_Info_create(2);
    assert(!PMIX_INFO_IS_END(&infos[0]) && PMIX_INFO_IS_END(&infos[1]));
    OK(PMIx_Info_load(&infos[0], "colour", "red", PMIX_STRING));
    PMIx_Info_required(&infos[0]);
    PMIx_Info_qualifier(&infos[0]);
    OK(PMIx_Info_xfer(&infos[1], &infos[0]));
    assert(infos[1].flags == (PMIX_INFO_REQD | PMIX_INFO_QUALIFIER));
    PMIx_Info_optional(&infos[1]);
    assert(PMIx_Info_is_optional(&infos[1]) && !PMIx_Info_is_optional(&infos[0]));
    ASSERT_STREQ_AND_FREE(PMIx_Info_string(&infos[1]), "colour = red");
    PMIx_Info_destruct(&infos[0]);
    PMIX_INFO_FREE(infos, 2);

    /* A persistent info does not own its value, but a copy of it does. */
    pmix_info_t persistent = {"colour", 0, {PMIX_STRING, .data.string = "blue"}};
    PMIx_Info_persistent(&persistent);
    PMIX_INFO_CREATE(infos, 1);
    OK(PMIx_Info_xfer(infos, &persistent));
    PMIx_Info_destruct(&persistent);
    ASSERT_STREQ(infos->value.data.string, "blue");
    PMIx_Info_free(infos, 1);
}

static void test_lists(void) {
    void *list = PMIx_Info_list_start(), *cursor = NULL;
    pmix_info_t last = {"c", 0, {PMIX_STRING, .data.string = "3"}};
    pmix_data_array_t array;
    EXPECT(PMIX_ERR_EMPTY, PMIx_Info_list_convert(list, &array));
    OK(PMIx_Info_list_add(list, "b", "0", PMIX_STRING));
    OK(PMIx_Info_list_prepend(list, "a", "1", PMIX_STRING));
    OK(PMIx_Info_list_xfer(list, &last));
    OK(PMIx_Info_list_add_unique(list, "a", "9", PMIX_STRING, false));
    OK(PMIx_Info_list_add_unique(list, "b", "2", PMIX_STRING, true));

    char seen[8] = "";
    do strcat(seen, PMIx_Info_list_get_info(list, cursor, &cursor)->value.data.string);
    while (cursor);
    ASSERT_STREQ(seen, "123");
    OK(PMIx_Info_list_convert(list, &array));
    PMIx_Info_list_release(list);
    assert(array.type == PMIX_INFO && array.size == 3);
    ASSERT_STREQ(((pmix_info_t *)array.array)[2].key, "c");
    PMIX_DATA_ARRAY_DESTRUCT(&array);
}

static void test_arrays(void) {
    pmix_app_t *apps = PMIx_App_create(2);
    apps[1].cmd = strdup("a.out");
    pmix_argv_append_nosize(&apps[1].argv, "a.out");
    OK(PMIx_Argv_append_nosize(&apps[1].argv, "-v"));
    PMIx_App_info_create(&apps[1], 2);
    OK(PMIx_Info_load(&apps[1].info[1], PMIX_WDIR, "/", PMIX_STRING));
    PMIx_App_free(apps, 2);

    pmix_data_array_t *array = PMIx_Data_array_create(3, PMIX_STRING);
    assert(array->size == 3 && !((char **)array->array)[2]);
    ((char **)array->array)[1] = strdup("owned");
    PMIx_Data_array_free(array);
}

static void assert_joined(char **argv, const char *expected) {
    ASSERT_STREQ_AND_FREE(PMIx_Argv_join(argv, '|'), expected);
    PMIx_Argv_free(argv);
}

static void test_argument_vectors(void) {
    char **argv = NULL;
    OK(PMIx_Argv_append_nosize(&argv, "b"));
    OK(PMIx_Argv_prepend_nosize(&argv, "a"));
    OK(PMIx_Argv_append_unique_nosize(&argv, "a"));
    OK(PMIx_Argv_append_unique_nosize(&argv, "c"));
    assert(PMIx_Argv_count(argv) == 3 && PMIx_Argv_count(NULL) == 0);
    assert_joined(PMIx_Argv_copy(argv), "a|b|c");
    pmix_argv_free(argv);
    assert_joined(PMIx_Argv_split(",a,,b,", ','), "a|b");
    assert_joined(PMIx_Argv_split_with_empty(",a,,b,", ','), "|a||b");
    assert_joined(PMIx_Argv_split("", ','), "");

    char **env = NULL;
    OK(PMIx_Setenv("AB", "1", false, &env));
    OK(PMIx_Setenv("A", "2", false, &env));
    EXPECT(PMIX_ERR_EXISTS, PMIx_Setenv("A", "3", false, &env));
    OK(PMIx_Setenv("A", "4", true, &env));
    assert_joined(env, "AB=1|A=4");
    OK(PMIx_Setenv("OWN", "5", true, &environ));
    ASSERT_STREQ(getenv("OWN"), "5");
}

static void test_strings(void) {
    ASSERT_STREQ(PMIx_Error_string(PMIX_ERR_TIMEOUT), "PMIX_ERR_TIMEOUT");
    ASSERT_STREQ(PMIx_Error_string(12345), "UNKNOWN");
    EXPECT(PMIX_GROUP_LEFT, PMIx_Error_code("PMIX_GROUP_LEFT"));
    ASSERT_STREQ(PMIx_Data_type_string(PMIX_PROC_RANK), "PMIX_PROC_RANK");
    ASSERT_STREQ(PMIx_Data_range_string(PMIX_RANGE_RM), "PMIX_RANGE_RM");
    ASSERT_STREQ(PMIx_Proc_state_string(PMIX_PROC_STATE_FAILED_TO_LAUNCH), "FAILED_TO_LAUNCH");
    ASSERT_STREQ(PMIx_Get_attribute_string("PMIX_WDIR"), PMIX_WDIR);
    ASSERT_STREQ(PMIx_Get_attribute_string("mine"), "mine");
    ASSERT_STREQ(PMIx_Get_attribute_name(PMIX_JOB_SIZE), "PMIX_JOB_SIZE");
    ASSERT_STREQ_AND_FREE(PMIx_Info_directives_string(PMIX_INFO_REQD | PMIX_INFO_ARRAY_END),
                  "REQUIRED:END");

    char *text;
    OK(PMIx_Data_print(&text, "> ", &(pmix_data_array_t){PMIX_INT, 2, (int[]){1, -2}},
                       PMIX_DATA_ARRAY));
    ASSERT_STREQ_AND_FREE(text, "> PMIX_DATA_ARRAY [1, -2]");
}

int main(void) {
    test_names();
    test_infos();
    test_lists();
    test_arrays();
    test_argument_vectors();
    test_strings();
    return 0;
}
