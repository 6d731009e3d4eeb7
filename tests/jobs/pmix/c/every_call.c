/* Calls each function named on standard input with each argument invalid in turn, in each library state. Prints the
 * number of functions and calls for each state. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <pmix_server.h>
#include <pmix_tool.h>
#include <sys/wait.h>

#include "invalid_arguments.h"

/* The first row whose pattern matches a function name gives its arguments, as the letters of `push_argument`. `=`
 * means that it returns a status, and `!` that it may change the library state. */
static const struct {
    const char *names, *signature;
} SIGNATURES[] = {
    {"Init|tool_init", "=!Oi"},
    {"Finalize", "=!i"},
    {"server_init", "=!Oi"},
    {"server_finalize|tool_finalize", "=!"},
    {"Progress_thread_stop", "!i"},
    {"Initialized|Get_version|Progress|Heartbeat|tool_is_connected|Info_list_start|Data_buffer_create", ""},
    {"Commit", "="},
    {"Abort", "=1Su"},
    {"Put", "=3kv"},
    {"Store_internal", "=Qkv"},
    {"Get", "=QKio"},
    {"Get_nb", "=QKic."},
    {"Fence|Connect|Disconnect", "=pi"},
    {"@(Fence|Connect|Disconnect|Job_control)_nb", "=piC."},
    {"Process_monitor", "=j1iOO"},
    {"Process_monitor_nb", "=j1iC."},
    {"Job_control", "=piOO"},
    {"Resolve_peers", "=NNoo"},
    {"Resolve_nodes", "=No"},
    {"Group_@(construct|invite)", "=npiOO"},
    {"Group_@(construct|invite)_nb", "=npiC."},
    {"Group_join", "=nQ1iOO"},
    {"Group_join_nb", "=nQ1iC."},
    {"Group_@(destruct|leave)", "=ni"},
    {"Group_@(destruct|leave)_nb|server_setup_local_support", "=niC."},
    {"Register_event_handler", "=eicC."},
    {"Deregister_event_handler", "=1C."},
    {"Notify_event", "=1Q7iC."},
    {"Publish", "=i"},
    {"Publish_nb", "=iC."},
    {"Lookup", "=Li"},
    {"Lookup_nb", "=wic."},
    {"Unpublish", "=Wi"},
    {"Unpublish_nb", "=WiC."},
    {"Spawn", "=iaO"},
    {"Spawn_nb", "=iaC."},
    {"Query_info", "=yOO"},
    {"Query_info_nb", "=yc."},
    {"Log", "=ii"},
    {"Log_nb", "=iiC."},
    {"Get_credential", "=io"},
    {"Get_credential_nb", "=ic."},
    {"Validate_credential", "=biOO"},
    {"Validate_credential_nb", "=bic."},
    {"Load_topology", "=o"},
    {"Get_cpuset", "=o0"},
    {"Parse_cpuset_string|generate_regex|generate_ppn", "=so"},
    {"Get_relative_locality", "=sso"},
    {"server_generate_@(cpuset|locality)_string|Data_unload", "=oo"},
    {"Compute_distances", "=OOioo"},
    {"Compute_distances_nb", "=OOic."},
    {"server_register_nspace", "=n1iC."},
    {"server_deregister_nspace", "nC."},
    {"server_register_client", "=q00.C."},
    {"server_deregister_client", "qC."},
    {"server_setup_fork", "=qo"},
    {"server_dmodex_request", "=qc."},
    {"server_setup_application", "=nic."},
    {"server_?(de)register_resources", "=iC."},
    {"server_collect_inventory", "=ic."},
    {"server_deliver_inventory", "=iiC."},
    {"server_define_process_set", "=pn"},
    {"server_delete_process_set", "=n"},
    {"generate_regex2", "=sio"},
    {"parse_regex2", "=oio"},
    {"server_IOF_deliver", "=q2biC."},
    {"tool_attach_to_server", "=OOi"},
    {"tool_disconnect", "=q"},
    {"tool_get_servers", "=oo"},
    {"IOF_pull", "=pi2cC."},
    {"IOF_deregister", "=1iC."},
    {"Session_control|Allocation_request*|Resource_block?(_nb)|"
     "@(Value|Info)_get_size|Fabric_*@(register|update)?(_nb)|server_collect_job_info|"
     "server_IOF_flow_control|server_generate_cpuset|Register_attributes|"
     "tool_connect_to_server|tool_set_*|IOF_push",
     "=oiC."},
    {"Data_*compress", "Foo"},

    {"Value_load", "=od"},
    {"Value_unload", "=voo"},
    {"Value_xfer", "=ov"},
    {"Value_get_number", "=vot"},
    {"Value_compare", "vv"},
    {"Value_@(true|string|destruct)", "v"},
    {"Value_free", "v."},
    {"Info_load", "=okd"},
    {"Info_xfer", "=oj"},
    {"Info_list_@(add|prepend|add_unique)", "=lkd."},
    {"Info_list_add_value*", "=lkv."},
    {"Info_list_@(xfer*|insert)", "=lj."},
    {"Info_list_convert", "=lo"},
    {"Info_list_get_info", "l0O"},
    {"Info_list_@(release|get_size)", "l"},
    {"Info_@(true|string|destruct|required|optional|processed|set_end|qualifier|persistent|is_*|was_*)", "j"},
    {"Data_pack", "=.oD"},
    {"Data_unpack", "=.Ooot"},
    {"Data_copy", "=od"},
    {"Data_print", "=oSd"},
    {"Data_copy_payload", "=oo"},
    {"Data_embed", "=ob"},
    {"Data_load", "ob"},
    {"Data_buffer_load|Byte_object_load", "oF"},
    {"Data_buffer_unload", "ooo"},
    {"Data_array_init", "ot"},
    {"Data_array_construct", "oz"},
    {"Data_array_create", "z"},
    {"Data_array_@(destruct|free)", "r"},
    {"Envar_load", "oss1"},
    {"Pdata_load", "oqkd"},
    {"Regattr_load", "oskts"},
    {"@(Pdata|Regattr)_xfer", "oo"},
    {"Coord_create", "ZZ"},
    {"App_info_create|Query_qualifiers_create", "oZ"},
    {"Load_key", "ok"},
    {"Load_nspace", "on"},
    {"Load_procid|Proc_load", "on1"},
    {"Check_key", "kk"},
    {"Check_nspace", "nn"},
    {"Check_procid", "qq"},
    {"Check_rank", "11"},
    {"Check_reserved_key|Error_code|Get_attribute_*", "k"},
    {"Nspace_invalid", "n"},
    {"Procid_invalid|Proc_string", "q"},
    {"Xfer_procid", "oq"},
    {"Multicluster_nspace_construct", "onn"},
    {"Multicluster_nspace_parse", "noo"},
    {"Argv_*_nosize", "=oS"},
    {"Argv_@(count|copy|free|join)", "w1"},
    {"Argv_split*", "s1."},
    {"Setenv", "=SS.o"},
    {"@(App|Resource_unit)_string|*_@(construct|destruct|release)", "o"},
    {"*_create", "Z"},
    {"*_free", "F"},
    {"*_string|Rank_valid", "1"},
};

static enum { UNINITIALIZED, RANK, FORKED, SERVER, TOOL, FINALIZED, STATE_COUNT } state;
static char current_call[200];
static size_t call_count;

static void exit_with_failure(int signal) {
    dprintf(1, "FAILED: %s, signal %d\n", current_call, signal);
    _exit(1);
}

static void enter_state(void) {
    if (state == FORKED) return;
    PMIx_tool_finalize();
    PMIx_server_finalize();
    while (PMIx_Finalize(NULL, 0) != PMIX_ERR_INIT) continue;
    pmix_status_t status = state == RANK     ? PMIx_Init(&my_proc, NULL, 0)
                           : state == SERVER ? PMIx_server_init(NULL, NULL, 0)
                           : state == TOOL   ? PMIx_tool_init(NULL, make_infos(), INFO_COUNT)
                                             : PMIX_SUCCESS;
    if (status != PMIX_SUCCESS && status != PMIX_ERR_UNREACH) exit_with_failure(0);
}

static const char *find_signature(const char *name) {
    char pattern[512];
    for (size_t i = 0; i < COUNT(SIGNATURES); i++) {
        sprintf(pattern, "PMIx_@(%s)", SIGNATURES[i].names);
        if (fnmatch(pattern, name, FNM_EXTMATCH) == 0) return SIGNATURES[i].signature;
    }
    sprintf(current_call, "%s has no signature", name);
    exit_with_failure(0);
    return NULL;
}

/* Makes one call, in which the argument at `invalid_letter` of `signature` has the invalid value `variant`. */
static enum expectation call_function(const char *name, const char *signature, const char *invalid_letter, int variant,
                                      int *status) {
    enum expectation expectation = TOLERATED;
    struct arguments arguments = {0};
    for (const char *letter = signature + strspn(signature, "=!"); *letter; letter++) {
        enum expectation result = push_argument(*letter, letter == invalid_letter ? variant : VALID, &arguments);
        if (letter == invalid_letter && (expectation = result) == NO_MORE_VARIANTS) return expectation;
    }
    sprintf(current_call, "%s(%s) in state %d, with `%.1s` invalid in variant %d", name, signature, state,
            invalid_letter ?: "", variant);
    /* Every argument is an integer or a pointer, so it occupies one machine word. */
    argument_word *w = arguments.values;
    int (*function)(argument_word, argument_word, argument_word, argument_word, argument_word, argument_word,
                    argument_word, argument_word) = dlsym(RTLD_DEFAULT, name);
    *status = function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);
    call_count++;
    if (strchr(signature, '!')) enter_state();
    return expectation;
}

static bool is_rejection(pmix_status_t status, pmix_status_t valid_status) {
    switch (status) {
    case PMIX_ERR_BAD_PARAM:
    case PMIX_ERR_UNKNOWN_DATA_TYPE:
    case PMIX_ERR_OUT_OF_RESOURCE:
    case PMIX_ERR_NOMEM:
    case PMIX_ERR_NOT_SUPPORTED: return true;
    /* The call fails with this status before it validates the argument. */
    case PMIX_ERR_INIT:
    case PMIX_ERR_UNREACH:
    case PMIX_ERR_EXISTS:
    case PMIX_ERR_NOT_FOUND: return status == valid_status;
    default: return false;
    }
}

static void test_function(const char *name) {
    /* In a forked child, PMIx_Finalize succeeds without reading its arguments. */
    bool ignores_arguments = state == FORKED && strcmp(name, "PMIx_Finalize") == 0;
    const char *signature = find_signature(name) + ignores_arguments;
    pmix_status_t valid_status, status;
    enum expectation expectation;
    call_function(name, signature, NULL, VALID, &valid_status);
    for (const char *invalid_letter = signature + strspn(signature, "=!"); *invalid_letter; invalid_letter++)
        for (int variant = 0;
             (expectation = call_function(name, signature, invalid_letter, variant, &status)) != NO_MORE_VARIANTS;
             variant++)
            /* A caught panic is reported as PMIX_ERROR. */
            if (*signature == '=' &&
                (expectation == REJECTED ? !is_rejection(status, valid_status) : status == PMIX_ERROR))
                printf("FAILED: %s returned %s\n", current_call, PMIx_Error_string(status));
}

int main(void) {
    static char names[1000][64];
    size_t count = 0;
    while (count < COUNT(names) && scanf("%63s", names[count]) == 1) count++;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int i = 0; i < 4; i++) signal((int[]){SIGSEGV, SIGBUS, SIGABRT, SIGTERM}[i], exit_with_failure);
    PMIX_LOAD_PROCID(&my_proc, "nobody", 0);

    for (state = 0; state < STATE_COUNT; state++) {
        int status = 0;
        pid_t child = state == FORKED ? fork() : 0;
        if (child > 0 && waitpid(child, &status, 0) == child && status == 0) continue;
        if (child) exit_with_failure(0);
        if (state != UNINITIALIZED) enter_state();
        call_count = 0;
        /* Functions that change the library state run last. */
        for (int changes_state = 0; changes_state < 2; changes_state++)
            for (size_t i = 0; i < count; i++)
                if (changes_state == !!strchr(find_signature(names[i]), '!')) test_function(names[i]);
        printf("%zu functions, %zu calls\n", count, call_count);
        if (state == FORKED) return 0;
    }
    return 0;
}
