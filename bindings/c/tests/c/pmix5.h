/* The functions that later headers declare, where those of 4.2 have inline macros. */
#include <pmix.h>
#include <pmix_version.h>

#if PMIX_NUMERIC_VERSION <= 0x00040202
#define PMIX_ERR_LOST_PRECISION (-202)
#define PMIX_ERR_CHANGE_SIGN (-203)

pmix_status_t PMIx_Error_code(const char *);
char *PMIx_Proc_string(const pmix_proc_t *);
pmix_boolean_t PMIx_Value_true(const pmix_value_t *);
pmix_status_t PMIx_Value_get_number(const pmix_value_t *, void *, pmix_data_type_t);
void PMIx_Value_free(pmix_value_t *, size_t);
pmix_info_t *PMIx_Info_create(size_t);
void PMIx_Info_destruct(pmix_info_t *);
void PMIx_Info_free(pmix_info_t *, size_t);
void PMIx_Info_required(pmix_info_t *);
void PMIx_Info_optional(pmix_info_t *);
void PMIx_Info_qualifier(pmix_info_t *);
void PMIx_Info_persistent(pmix_info_t *);
bool PMIx_Info_is_optional(const pmix_info_t *);
pmix_status_t PMIx_Info_list_prepend(void *, const char *, const void *, pmix_data_type_t);
pmix_status_t PMIx_Info_list_add_unique(void *, const char *, const void *, pmix_data_type_t, bool);
pmix_info_t *PMIx_Info_list_get_info(void *, void *, void **);
pmix_proc_t *PMIx_Proc_create(size_t);
void PMIx_Proc_free(pmix_proc_t *, size_t);
void PMIx_Load_key(pmix_key_t, const char *);
void PMIx_Load_procid(pmix_proc_t *, const char *, pmix_rank_t);
bool PMIx_Check_key(const char *, const char *);
bool PMIx_Check_nspace(const char *, const char *);
bool PMIx_Check_procid(const pmix_proc_t *, const pmix_proc_t *);
pmix_app_t *PMIx_App_create(size_t);
void PMIx_App_info_create(pmix_app_t *, size_t);
void PMIx_App_free(pmix_app_t *, size_t);
pmix_data_array_t *PMIx_Data_array_create(size_t, pmix_data_type_t);
void PMIx_Data_array_free(pmix_data_array_t *);
pmix_data_buffer_t *PMIx_Data_buffer_create(void);
void PMIx_Data_buffer_release(pmix_data_buffer_t *);
void PMIx_Data_buffer_load(pmix_data_buffer_t *, char *, size_t);
void PMIx_Data_buffer_unload(pmix_data_buffer_t *, char **, size_t *);
pmix_node_stats_t *PMIx_Node_stats_create(size_t);
void PMIx_Node_stats_free(pmix_node_stats_t *, size_t);
pmix_net_stats_t *PMIx_Net_stats_create(size_t);
void PMIx_Regattr_load(pmix_regattr_t *, const char *, const char *, pmix_data_type_t, const char *);
void PMIx_Regattr_destruct(pmix_regattr_t *);
int PMIx_Argv_count(char **);
pmix_status_t PMIx_Argv_append_nosize(char ***, const char *);
pmix_status_t PMIx_Argv_prepend_nosize(char ***, const char *);
pmix_status_t PMIx_Argv_append_unique_nosize(char ***, const char *);
char **PMIx_Argv_split(const char *, int);
char **PMIx_Argv_split_with_empty(const char *, int);
char **PMIx_Argv_copy(char **);
char *PMIx_Argv_join(char **, int);
void PMIx_Argv_free(char **);
pmix_status_t PMIx_Setenv(const char *, const char *, bool, char ***);
#endif
