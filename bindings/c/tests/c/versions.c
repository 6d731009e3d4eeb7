/* What programs and hosts that were built against other releases of OpenPMIx rely on. */
#include <pmix_server.h>
#include <pmix_tool.h>

#include "check.h"
#include "pmix5.h"

static void test_statistics(void) {
    pmix_node_stats_t *node = PMIx_Node_stats_create(1);
    node->node = strdup("n0");
    node->netstats = PMIx_Net_stats_create(node->nnetstats = 2);
    node->netstats[1] = (pmix_net_stats_t){strdup("eth0"), .num_send_errs = 7};
    pmix_value_t value;
    OK(PMIx_Value_load(&value, node, PMIX_NODE_STATS));
    PMIx_Node_stats_free(node, 1);
    ASSERT_STREQ(value.data.ndstats->netstats[1].net_interface, "eth0");
    assert(value.data.ndstats->netstats[1].num_send_errs == 7);
    PMIx_Value_destruct(&value);
}

static void test_loading(void) {
    char *map;
    pmix_value_t value;
    OK(PMIx_generate_regex("a,b", &map));
    OK(PMIx_Value_load(&value, map, PMIX_REGEX));
    assert(value.type == PMIX_STRING);
    ASSERT_STREQ_AND_FREE(map, value.data.string);
    PMIx_Value_destruct(&value);

    /* On the heap, so that valgrind sees a read past its end. */
    char *name = strdup("job");
    OK(PMIx_Value_load(&value, name, PMIX_PROC_NSPACE));
    ASSERT_STREQ_AND_FREE(name, *value.data.nspace);
    PMIx_Value_destruct(&value);

    void *bytes;
    size_t size;
    OK(PMIx_Value_unload(&(pmix_value_t){PMIX_COMPRESSED_STRING, .data.bo = {"ab", 3}}, &bytes, &size));
    assert(size == 3);
    ASSERT_STREQ_AND_FREE(bytes, "ab");

    pmix_regattr_t attribute = {0};
    PMIx_Regattr_load(&attribute, "NAME", "key", PMIX_INT, "one");
    PMIx_Regattr_load(&attribute, NULL, NULL, PMIX_INT, "two");
    ASSERT_STREQ(attribute.name, "NAME");
    ASSERT_STREQ(attribute.string, "key");
    ASSERT_STREQ_AND_FREE(PMIx_Argv_join(attribute.description, ','), "one,two");
    PMIx_Regattr_destruct(&attribute);
}

static void test_required_directives(void) {
    pmix_info_t info[] = {{"unheard.of", PMIX_INFO_REQD},
                          {PMIX_TOOL_DO_NOT_CONNECT, PMIX_INFO_REQD, {PMIX_BOOL, .data.flag = true}},
                          {PMIX_UNSET_ENVAR, 0, {PMIX_STRING, .data.string = "NAME"}}};
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_server_init(NULL, info, 1));
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_tool_init(NULL, info, 2));
    OK(PMIx_tool_init(NULL, info + 1, 1));
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_IOF_deregister(1, info, 1, NULL, NULL));
    EXPECT(PMIX_ERR_NOT_SUPPORTED, PMIx_server_setup_local_support((pmix_nspace_t){"job"}, info + 2, 1, NULL, NULL));
    OK(PMIx_tool_finalize());
}

int main(void) {
    test_statistics();
    test_loading();
    test_required_directives();
    return 0;
}
