/* The supported functions. Include pmix.h. The manual's page on the C interface describes them. */


/* Session */
pmix_status_t PMIx_Init(pmix_proc_t *me, pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Finalize(const pmix_info_t *info, size_t ninfo);
int PMIx_Initialized(void);
pmix_status_t PMIx_Abort(int status, const char *message, pmix_proc_t *procs, size_t nprocs);
const char *PMIx_Get_version(void);
void PMIx_Progress(void);

/* Data */
pmix_status_t PMIx_Put(pmix_scope_t scope, const char *key, pmix_value_t *value);
pmix_status_t PMIx_Commit(void);
pmix_status_t PMIx_Store_internal(const pmix_proc_t *proc, const char *key, pmix_value_t *value);
pmix_status_t PMIx_Get(const pmix_proc_t *proc, const char *key, const pmix_info_t *info, size_t ninfo, pmix_value_t **value);
pmix_status_t PMIx_Get_nb(const pmix_proc_t *proc, const char *key, const pmix_info_t *info, size_t ninfo, pmix_value_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Fence(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Fence_nb(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Resolve_peers(const char *host, const pmix_nspace_t nspace, pmix_proc_t **procs, size_t *nprocs);
pmix_status_t PMIx_Resolve_nodes(const pmix_nspace_t nspace, char **hosts);

/* Groups */
pmix_status_t PMIx_Group_construct(const char *name, const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Group_construct_nb(const char *name, const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Group_invite(const char *name, const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Group_invite_nb(const char *name, const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Group_join(const char *name, const pmix_proc_t *leader, pmix_group_opt_t answer, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Group_join_nb(const char *name, const pmix_proc_t *leader, pmix_group_opt_t answer, const pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Group_leave(const char *name, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Group_leave_nb(const char *name, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Group_destruct(const char *name, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Group_destruct_nb(const char *name, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);

/* Events */
pmix_status_t PMIx_Register_event_handler(pmix_status_t *codes, size_t ncodes, pmix_info_t *info, size_t ninfo, pmix_notification_fn_t handler, pmix_hdlr_reg_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Deregister_event_handler(size_t id, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Notify_event(pmix_status_t status, const pmix_proc_t *proc, pmix_data_range_t range, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);

/* Services */
pmix_status_t PMIx_Publish(const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Publish_nb(const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Lookup(pmix_pdata_t *data, size_t ndata, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Lookup_nb(char **keys, const pmix_info_t *info, size_t ninfo, pmix_lookup_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Unpublish(char **keys, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Unpublish_nb(char **keys, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Spawn(const pmix_info_t *info, size_t ninfo, const pmix_app_t *apps, size_t napps, pmix_nspace_t nspace);
pmix_status_t PMIx_Spawn_nb(const pmix_info_t *info, size_t ninfo, const pmix_app_t *apps, size_t napps, pmix_spawn_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Connect(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Connect_nb(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Disconnect(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Disconnect_nb(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Query_info(pmix_query_t *queries, size_t nqueries, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Query_info_nb(pmix_query_t *queries, size_t nqueries, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Log(const pmix_info_t *data, size_t ndata, const pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_Log_nb(const pmix_info_t *data, size_t ndata, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Job_control(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Job_control_nb(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Process_monitor(const pmix_info_t *action, pmix_status_t status, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Process_monitor_nb(const pmix_info_t *action, pmix_status_t status, const pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Get_credential(const pmix_info_t *info, size_t ninfo, pmix_byte_object_t *credential);
pmix_status_t PMIx_Get_credential_nb(const pmix_info_t *info, size_t ninfo, pmix_credential_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_Validate_credential(const pmix_byte_object_t *bytes, const pmix_info_t *info, size_t ninfo, pmix_info_t **results, size_t *nresults);
pmix_status_t PMIx_Validate_credential_nb(const pmix_byte_object_t *bytes, const pmix_info_t *info, size_t ninfo, pmix_validation_cbfunc_t cbfunc, void *cbdata);

/* Topology */
pmix_status_t PMIx_Load_topology(pmix_topology_t *topology);
pmix_status_t PMIx_Get_cpuset(pmix_cpuset_t *cpuset, pmix_bind_envelope_t envelope);
pmix_status_t PMIx_Parse_cpuset_string(const char *text, pmix_cpuset_t *cpuset);
pmix_status_t PMIx_Get_relative_locality(const char *first, const char *second, pmix_locality_t *locality);
pmix_status_t PMIx_Compute_distances(pmix_topology_t *topology, pmix_cpuset_t *cpuset, pmix_info_t *info, size_t ninfo, pmix_device_distance_t **distances, size_t *ndistances);
pmix_status_t PMIx_Compute_distances_nb(pmix_topology_t *topology, pmix_cpuset_t *cpuset, pmix_info_t *info, size_t ninfo, pmix_device_dist_cbfunc_t cbfunc, void *cbdata);

/* Servers */
pmix_status_t PMIx_server_init(pmix_server_module_t *module, pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_server_finalize(void);
pmix_status_t PMIx_generate_regex(const char *hosts, char **regex);
pmix_status_t PMIx_generate_ppn(const char *ranks, char **regex);
pmix_status_t PMIx_server_register_nspace(const pmix_nspace_t nspace, int nlocalprocs, pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
void PMIx_server_deregister_nspace(const pmix_nspace_t nspace, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_register_client(const pmix_proc_t *proc, uid_t uid, gid_t gid, void *object, pmix_op_cbfunc_t cbfunc, void *cbdata);
void PMIx_server_deregister_client(const pmix_proc_t *proc, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_setup_fork(const pmix_proc_t *proc, char ***env);
pmix_status_t PMIx_server_dmodex_request(const pmix_proc_t *proc, pmix_dmodex_response_fn_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_setup_application(const pmix_nspace_t nspace, pmix_info_t *info, size_t ninfo, pmix_setup_application_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_setup_local_support(const pmix_nspace_t nspace, pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_IOF_deliver(const pmix_proc_t *proc, pmix_iof_channel_t channel, const pmix_byte_object_t *bytes, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_register_resources(pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_deregister_resources(pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_collect_inventory(pmix_info_t *info, size_t ninfo, pmix_info_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_deliver_inventory(pmix_info_t *data, size_t ndata, pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_server_define_process_set(const pmix_proc_t *procs, size_t nprocs, const char *name);
pmix_status_t PMIx_server_delete_process_set(char *name);
pmix_status_t PMIx_server_generate_cpuset_string(const pmix_cpuset_t *cpuset, char **text);
pmix_status_t PMIx_server_generate_locality_string(const pmix_cpuset_t *cpuset, char **text);

/* Tools */
pmix_status_t PMIx_tool_init(pmix_proc_t *me, pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_tool_finalize(void);
pmix_status_t PMIx_tool_attach_to_server(pmix_proc_t *me, pmix_proc_t *server, pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_tool_set_server(const pmix_proc_t *server, pmix_info_t *info, size_t ninfo);
pmix_status_t PMIx_tool_disconnect(const pmix_proc_t *proc);
pmix_status_t PMIx_tool_get_servers(pmix_proc_t **servers, size_t *nservers);
bool PMIx_tool_is_connected(void);
pmix_status_t PMIx_IOF_pull(const pmix_proc_t *procs, size_t nprocs, const pmix_info_t *info, size_t ninfo, pmix_iof_channel_t channels, pmix_iof_cbfunc_t handler, pmix_hdlr_reg_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_IOF_push(const pmix_proc_t *targets, size_t ntargets, pmix_byte_object_t *bytes, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);
pmix_status_t PMIx_IOF_deregister(size_t id, const pmix_info_t *info, size_t ninfo, pmix_op_cbfunc_t cbfunc, void *cbdata);

/* Values, infos and buffers */
pmix_status_t PMIx_Value_load(pmix_value_t *value, const void *data, pmix_data_type_t type);
pmix_status_t PMIx_Value_unload(pmix_value_t *value, void **data, size_t *size);
pmix_status_t PMIx_Value_xfer(pmix_value_t *target, const pmix_value_t *source);
pmix_boolean_t PMIx_Value_true(const pmix_value_t *value);
pmix_status_t PMIx_Info_load(pmix_info_t *info, const char *key, const void *data, pmix_data_type_t type);
pmix_status_t PMIx_Info_xfer(pmix_info_t *target, const pmix_info_t *source);
void *PMIx_Info_list_start(void);
pmix_status_t PMIx_Info_list_add(void *list, const char *key, const void *data, pmix_data_type_t type);
pmix_status_t PMIx_Info_list_xfer(void *list, const pmix_info_t *info);
pmix_status_t PMIx_Info_list_convert(void *list, pmix_data_array_t *array);
void PMIx_Info_list_release(void *list);
pmix_status_t PMIx_Data_pack(const pmix_proc_t *proc, pmix_data_buffer_t *buffer, void *items, int32_t count, pmix_data_type_t type);
pmix_status_t PMIx_Data_unpack(const pmix_proc_t *proc, pmix_data_buffer_t *buffer, void *items, int32_t *count, pmix_data_type_t type);
pmix_status_t PMIx_Data_load(pmix_data_buffer_t *buffer, pmix_byte_object_t *bytes);
pmix_status_t PMIx_Data_unload(pmix_data_buffer_t *buffer, pmix_byte_object_t *bytes);

/* Names and text */
const char *PMIx_Error_string(pmix_status_t status);
const char *PMIx_Data_type_string(pmix_data_type_t type);
const char *PMIx_Proc_state_string(pmix_proc_state_t state);
void PMIx_Load_procid(pmix_proc_t *proc, const char *nspace, pmix_rank_t rank);
void PMIx_Load_nspace(pmix_nspace_t nspace, const char *name);
void PMIx_Load_key(pmix_key_t key, const char *name);
bool PMIx_Check_key(const char *key, const char *name);
bool PMIx_Check_nspace(const char *first, const char *second);
bool PMIx_Check_procid(const pmix_proc_t *first, const pmix_proc_t *second);
pmix_status_t PMIx_Argv_append_nosize(char ***argv, const char *argument);
int PMIx_Argv_count(char **argv);
void PMIx_Argv_free(char **argv);
char **PMIx_Argv_split(const char *text, int delimiter);
char *PMIx_Argv_join(char **argv, int delimiter);
pmix_status_t PMIx_Setenv(const char *name, const char *value, bool overwrite, char ***env);

/* Structures */
void PMIx_Value_construct(pmix_value_t *item);
void PMIx_Value_destruct(pmix_value_t *item);
pmix_value_t *PMIx_Value_create(size_t count);
void PMIx_Value_free(pmix_value_t *items, size_t count);
void PMIx_Info_construct(pmix_info_t *item);
void PMIx_Info_destruct(pmix_info_t *item);
pmix_info_t *PMIx_Info_create(size_t count);
void PMIx_Info_free(pmix_info_t *items, size_t count);
void PMIx_Proc_construct(pmix_proc_t *item);
void PMIx_Proc_destruct(pmix_proc_t *item);
pmix_proc_t *PMIx_Proc_create(size_t count);
void PMIx_Proc_free(pmix_proc_t *items, size_t count);
void PMIx_Proc_info_construct(pmix_proc_info_t *item);
void PMIx_Proc_info_destruct(pmix_proc_info_t *item);
pmix_proc_info_t *PMIx_Proc_info_create(size_t count);
void PMIx_Proc_info_free(pmix_proc_info_t *items, size_t count);
void PMIx_Pdata_construct(pmix_pdata_t *item);
void PMIx_Pdata_destruct(pmix_pdata_t *item);
pmix_pdata_t *PMIx_Pdata_create(size_t count);
void PMIx_Pdata_free(pmix_pdata_t *items, size_t count);
void PMIx_App_construct(pmix_app_t *item);
void PMIx_App_destruct(pmix_app_t *item);
pmix_app_t *PMIx_App_create(size_t count);
void PMIx_App_free(pmix_app_t *items, size_t count);
void PMIx_Query_construct(pmix_query_t *item);
void PMIx_Query_destruct(pmix_query_t *item);
pmix_query_t *PMIx_Query_create(size_t count);
void PMIx_Query_free(pmix_query_t *items, size_t count);
void PMIx_Byte_object_construct(pmix_byte_object_t *item);
void PMIx_Byte_object_destruct(pmix_byte_object_t *item);
pmix_byte_object_t *PMIx_Byte_object_create(size_t count);
void PMIx_Byte_object_free(pmix_byte_object_t *items, size_t count);
void PMIx_Envar_construct(pmix_envar_t *item);
void PMIx_Envar_destruct(pmix_envar_t *item);
pmix_envar_t *PMIx_Envar_create(size_t count);
void PMIx_Envar_free(pmix_envar_t *items, size_t count);
void PMIx_Data_array_construct(pmix_data_array_t *array, size_t count, pmix_data_type_t type);
void PMIx_Data_array_destruct(pmix_data_array_t *array);
pmix_data_array_t *PMIx_Data_array_create(size_t count, pmix_data_type_t type);
void PMIx_Data_array_free(pmix_data_array_t *array);
void PMIx_Data_buffer_construct(pmix_data_buffer_t *buffer);
void PMIx_Data_buffer_destruct(pmix_data_buffer_t *buffer);

/* The parentheses suppress the macro of this name in the headers of PMIx 4. */
void (PMIx_Heartbeat)(void);
