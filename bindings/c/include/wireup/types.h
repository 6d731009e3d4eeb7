/* The types of the PMIx ABI, and the constants for which the library has no table. Include pmix.h. */

#define PMIX_VERSION_MAJOR 4L
#define PMIX_VERSION_MINOR 2L
#define PMIX_INFO_REQD 0x1
#define PMIX_INFO_QUALIFIER 0x8
#define PMIX_FWD_NO_CHANNELS 0x0
#define PMIX_FWD_STDIN_CHANNEL 0x1
#define PMIX_FWD_STDOUT_CHANNEL 0x2
#define PMIX_FWD_STDERR_CHANNEL 0x4
#define PMIX_FWD_STDDIAG_CHANNEL 0x8
#define PMIX_FWD_ALL_CHANNELS 0xff
#define PMIX_PERSIST_INDEF 0
#define PMIX_PERSIST_FIRST_READ 1
#define PMIX_PERSIST_PROC 2
#define PMIX_PERSIST_APP 3
#define PMIX_PERSIST_SESSION 4
#define PMIX_PROC_STATE_RUNNING 5
#define PMIX_PROC_STATE_CONNECTED 6
#define PMIX_PROC_STATE_TERMINATED 20
#define PMIX_PROC_STATE_ABORTED_BY_SIG 54
#define PMIX_PROC_STATE_TERM_WO_SYNC 55
#define PMIX_PROC_STATE_COMM_FAILED 56
#define PMIX_PROC_STATE_TERM_NON_ZERO 62
#define PMIX_CPUBIND_PROCESS 0
#define PMIX_CPUBIND_THREAD 1
#define PMIX_DEVTYPE_UNKNOWN 0x00
#define PMIX_DEVTYPE_BLOCK 0x01
#define PMIX_DEVTYPE_GPU 0x02
#define PMIX_DEVTYPE_NETWORK 0x04
#define PMIX_DEVTYPE_OPENFABRICS 0x08
#define PMIX_DEVTYPE_DMA 0x10
#define PMIX_DEVTYPE_COPROC 0x20

typedef int pmix_status_t;
typedef uint8_t pmix_scope_t, pmix_data_range_t, pmix_persistence_t, pmix_proc_state_t, pmix_job_state_t,
    pmix_alloc_directive_t, pmix_link_state_t, pmix_bind_envelope_t, pmix_coord_view_t;
typedef uint16_t pmix_data_type_t, pmix_iof_channel_t, pmix_locality_t;
typedef uint32_t pmix_rank_t, pmix_info_directives_t;
typedef uint64_t pmix_device_type_t;
typedef char pmix_nspace_t[PMIX_MAX_NSLEN + 1], pmix_key_t[PMIX_MAX_KEYLEN + 1];
typedef enum { PMIX_GROUP_DECLINE, PMIX_GROUP_ACCEPT } pmix_group_opt_t;
typedef enum { PMIX_BOOL_TRUE, PMIX_BOOL_FALSE, PMIX_NON_BOOL } pmix_boolean_t;

typedef struct pmix_proc { pmix_nspace_t nspace; pmix_rank_t rank; } pmix_proc_t;
typedef struct pmix_byte_object { char *bytes; size_t size; } pmix_byte_object_t;
typedef struct pmix_data_array { pmix_data_type_t type; size_t size; void *array; } pmix_data_array_t;
typedef struct { char *envar, *value, separator; } pmix_envar_t;
typedef struct { char *source; void *topology; } pmix_topology_t;
typedef struct { char *source; void *bitmap; } pmix_cpuset_t;
typedef struct pmix_coord { pmix_coord_view_t view; uint32_t *coord; size_t dims; } pmix_coord_t;
typedef struct pmix_endpoint { char *uuid, *osname; pmix_byte_object_t endpt; } pmix_endpoint_t;
typedef struct pmix_geometry {
    size_t fabric;
    char *uuid, *osname;
    pmix_coord_t *coordinates;
    size_t ncoords;
} pmix_geometry_t;
typedef struct pmix_device_distance {
    char *uuid, *osname;
    pmix_device_type_t type;
    uint16_t mindist, maxdist;
} pmix_device_distance_t;
typedef struct pmix_data_buffer {
    char *base_ptr, *pack_ptr, *unpack_ptr;
    size_t bytes_allocated, bytes_used;
} pmix_data_buffer_t;
typedef struct pmix_proc_info {
    pmix_proc_t proc;
    char *hostname, *executable_name;
    pid_t pid;
    int exit_code;
    pmix_proc_state_t state;
} pmix_proc_info_t;

typedef struct pmix_value {
    pmix_data_type_t type;
    union {
        bool flag;
        uint8_t byte, uint8;
        uint16_t uint16;
        uint32_t uint32;
        uint64_t uint64;
        int8_t int8;
        int16_t int16;
        int32_t int32;
        int64_t int64;
        int integer;
        unsigned int uint;
        size_t size;
        pid_t pid;
        float fval;
        double dval;
        struct timeval tv;
        time_t time;
        char *string;
        void *ptr;
        pmix_status_t status;
        pmix_rank_t rank;
        pmix_persistence_t persist;
        pmix_scope_t scope;
        pmix_data_range_t range;
        pmix_proc_state_t state;
        pmix_job_state_t jstate;
        pmix_alloc_directive_t adir;
        pmix_link_state_t linkstate;
        pmix_locality_t locality;
        pmix_device_type_t devtype;
        pmix_byte_object_t bo;
        pmix_envar_t envar;
        pmix_nspace_t *nspace;
        pmix_proc_t *proc;
        pmix_proc_info_t *pinfo;
        pmix_data_array_t *darray;
        pmix_data_buffer_t *dbuf;
        pmix_coord_t *coord;
        pmix_geometry_t *geometry;
        pmix_endpoint_t *endpoint;
        pmix_topology_t *topo;
        pmix_cpuset_t *cpuset;
        pmix_device_distance_t *devdist;
    } data;
} pmix_value_t;

typedef struct pmix_info { pmix_key_t key; pmix_info_directives_t flags; pmix_value_t value; } pmix_info_t;
typedef struct pmix_pdata { pmix_proc_t proc; pmix_key_t key; pmix_value_t value; } pmix_pdata_t;
typedef struct pmix_query { char **keys; pmix_info_t *qualifiers; size_t nqual; } pmix_query_t;
typedef struct { char *name; pmix_key_t string; pmix_data_type_t type; char **description; } pmix_regattr_t;
typedef struct { char *name; size_t index; pmix_info_t *info; size_t ninfo; void *module; } pmix_fabric_t;
typedef struct pmix_app {
    char *cmd, **argv, **env, *cwd;
    int maxprocs;
    pmix_info_t *info;
    size_t ninfo;
} pmix_app_t;

/* In every function type, an array is followed by its length, and a callback by its context. */
typedef void (*pmix_release_cbfunc_t)(void *);
typedef void (*pmix_op_cbfunc_t)(pmix_status_t, void *);
typedef void (*pmix_value_cbfunc_t)(pmix_status_t, pmix_value_t *, void *);
typedef void (*pmix_info_cbfunc_t)(pmix_status_t, pmix_info_t *, size_t, void *, pmix_release_cbfunc_t, void *);
typedef void (*pmix_lookup_cbfunc_t)(pmix_status_t, pmix_pdata_t *, size_t, void *);
typedef void (*pmix_spawn_cbfunc_t)(pmix_status_t, pmix_nspace_t, void *);
typedef void (*pmix_credential_cbfunc_t)(pmix_status_t, pmix_byte_object_t *, pmix_info_t *, size_t, void *);
typedef void (*pmix_validation_cbfunc_t)(pmix_status_t, pmix_info_t *, size_t, void *);
typedef void (*pmix_device_dist_cbfunc_t)(pmix_status_t, pmix_device_distance_t *, size_t, void *, pmix_release_cbfunc_t, void *);
typedef void (*pmix_hdlr_reg_cbfunc_t)(pmix_status_t, size_t id, void *);
typedef void (*pmix_iof_cbfunc_t)(size_t id, pmix_iof_channel_t, pmix_proc_t *, pmix_byte_object_t *, pmix_info_t *, size_t);
typedef void (*pmix_event_notification_cbfunc_fn_t)(pmix_status_t, pmix_info_t *, size_t, pmix_op_cbfunc_t, void *, void *notification);
typedef void (*pmix_notification_fn_t)(size_t id, pmix_status_t, const pmix_proc_t *source, pmix_info_t *, size_t, pmix_info_t *results, size_t, pmix_event_notification_cbfunc_fn_t, void *notification);
typedef void (*pmix_modex_cbfunc_t)(pmix_status_t, const char *, size_t, void *, pmix_release_cbfunc_t, void *);
typedef void (*pmix_dmodex_response_fn_t)(pmix_status_t, char *, size_t, void *);
typedef void (*pmix_setup_application_cbfunc_t)(pmix_status_t, pmix_info_t *, size_t, void *, pmix_op_cbfunc_t, void *);
typedef void (*pmix_connection_cbfunc_t)(int descriptor, void *);
typedef void (*pmix_tool_connection_cbfunc_t)(pmix_status_t, pmix_proc_t *, void *);

typedef enum { PMIX_GROUP_CONSTRUCT, PMIX_GROUP_DESTRUCT } pmix_group_operation_t;
typedef enum { PMIX_FABRIC_REQUEST_INFO, PMIX_FABRIC_UPDATE_INFO } pmix_fabric_operation_t;

/* A resource manager's upcalls. */
typedef struct {
    pmix_status_t (*client_connected)(const pmix_proc_t *, void *object, pmix_op_cbfunc_t, void *);
    pmix_status_t (*client_finalized)(const pmix_proc_t *, void *object, pmix_op_cbfunc_t, void *);
    pmix_status_t (*abort)(const pmix_proc_t *, void *object, int status, const char *message, pmix_proc_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*fence_nb)(const pmix_proc_t *, size_t, const pmix_info_t *, size_t, char *data, size_t, pmix_modex_cbfunc_t, void *);
    pmix_status_t (*direct_modex)(const pmix_proc_t *, const pmix_info_t *, size_t, pmix_modex_cbfunc_t, void *);
    pmix_status_t (*publish)(const pmix_proc_t *, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*lookup)(const pmix_proc_t *, char **keys, const pmix_info_t *, size_t, pmix_lookup_cbfunc_t, void *);
    pmix_status_t (*unpublish)(const pmix_proc_t *, char **keys, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*spawn)(const pmix_proc_t *, const pmix_info_t *, size_t, const pmix_app_t *, size_t, pmix_spawn_cbfunc_t, void *);
    pmix_status_t (*connect)(const pmix_proc_t *, size_t, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*disconnect)(const pmix_proc_t *, size_t, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*register_events)(pmix_status_t *, size_t, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*deregister_events)(pmix_status_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*listener)(int descriptor, pmix_connection_cbfunc_t, void *);
    pmix_status_t (*notify_event)(pmix_status_t, const pmix_proc_t *, pmix_data_range_t, pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*query)(pmix_proc_t *, pmix_query_t *, size_t, pmix_info_cbfunc_t, void *);
    void (*tool_connected)(pmix_info_t *, size_t, pmix_tool_connection_cbfunc_t, void *);
    void (*log)(const pmix_proc_t *, const pmix_info_t *data, size_t, const pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*allocate)(const pmix_proc_t *, pmix_alloc_directive_t, const pmix_info_t *, size_t, pmix_info_cbfunc_t, void *);
    pmix_status_t (*job_control)(const pmix_proc_t *, const pmix_proc_t *targets, size_t, const pmix_info_t *, size_t, pmix_info_cbfunc_t, void *);
    pmix_status_t (*monitor)(const pmix_proc_t *, const pmix_info_t *action, pmix_status_t, const pmix_info_t *, size_t, pmix_info_cbfunc_t, void *);
    pmix_status_t (*get_credential)(const pmix_proc_t *, const pmix_info_t *, size_t, pmix_credential_cbfunc_t, void *);
    pmix_status_t (*validate_credential)(const pmix_proc_t *, const pmix_byte_object_t *, const pmix_info_t *, size_t, pmix_validation_cbfunc_t, void *);
    pmix_status_t (*iof_pull)(const pmix_proc_t *, size_t, const pmix_info_t *, size_t, pmix_iof_channel_t, pmix_op_cbfunc_t, void *);
    pmix_status_t (*push_stdin)(const pmix_proc_t *, const pmix_proc_t *targets, size_t, const pmix_info_t *, size_t, const pmix_byte_object_t *, pmix_op_cbfunc_t, void *);
    pmix_status_t (*group)(pmix_group_operation_t, char *name, const pmix_proc_t *, size_t, const pmix_info_t *, size_t, pmix_info_cbfunc_t, void *);
    pmix_status_t (*fabric)(const pmix_proc_t *, pmix_fabric_operation_t, const pmix_info_t *, size_t, pmix_info_cbfunc_t, void *);
    pmix_status_t (*client_connected2)(const pmix_proc_t *, void *object, pmix_info_t *, size_t, pmix_op_cbfunc_t, void *);
} pmix_server_module_t;
