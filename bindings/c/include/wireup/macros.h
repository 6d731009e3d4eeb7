/* The macros of the PMIx Standard, as calls of the library's functions. Include pmix.h. */

#define PMIX_VALUE_CONSTRUCT(item) PMIx_Value_construct(item)
#define PMIX_VALUE_DESTRUCT(item) PMIx_Value_destruct(item)
#define PMIX_VALUE_CREATE(items, count) ((items) = PMIx_Value_create(count))
#define PMIX_VALUE_FREE(items, count) (PMIx_Value_free(items, count), (void)((items) = NULL))
#define PMIX_VALUE_RELEASE(item) PMIX_VALUE_FREE(item, 1)

#define PMIX_INFO_CONSTRUCT(item) PMIx_Info_construct(item)
#define PMIX_INFO_DESTRUCT(item) PMIx_Info_destruct(item)
#define PMIX_INFO_CREATE(items, count) ((items) = PMIx_Info_create(count))
#define PMIX_INFO_FREE(items, count) (PMIx_Info_free(items, count), (void)((items) = NULL))
#define PMIX_INFO_RELEASE(item) PMIX_INFO_FREE(item, 1)

#define PMIX_PROC_CONSTRUCT(item) PMIx_Proc_construct(item)
#define PMIX_PROC_DESTRUCT(item) PMIx_Proc_destruct(item)
#define PMIX_PROC_CREATE(items, count) ((items) = PMIx_Proc_create(count))
#define PMIX_PROC_FREE(items, count) (PMIx_Proc_free(items, count), (void)((items) = NULL))
#define PMIX_PROC_RELEASE(item) PMIX_PROC_FREE(item, 1)

#define PMIX_PROC_INFO_CONSTRUCT(item) PMIx_Proc_info_construct(item)
#define PMIX_PROC_INFO_DESTRUCT(item) PMIx_Proc_info_destruct(item)
#define PMIX_PROC_INFO_CREATE(items, count) ((items) = PMIx_Proc_info_create(count))
#define PMIX_PROC_INFO_FREE(items, count) (PMIx_Proc_info_free(items, count), (void)((items) = NULL))
#define PMIX_PROC_INFO_RELEASE(item) PMIX_PROC_INFO_FREE(item, 1)

#define PMIX_PDATA_CONSTRUCT(item) PMIx_Pdata_construct(item)
#define PMIX_PDATA_DESTRUCT(item) PMIx_Pdata_destruct(item)
#define PMIX_PDATA_CREATE(items, count) ((items) = PMIx_Pdata_create(count))
#define PMIX_PDATA_FREE(items, count) (PMIx_Pdata_free(items, count), (void)((items) = NULL))
#define PMIX_PDATA_RELEASE(item) PMIX_PDATA_FREE(item, 1)

#define PMIX_APP_CONSTRUCT(item) PMIx_App_construct(item)
#define PMIX_APP_DESTRUCT(item) PMIx_App_destruct(item)
#define PMIX_APP_CREATE(items, count) ((items) = PMIx_App_create(count))
#define PMIX_APP_FREE(items, count) (PMIx_App_free(items, count), (void)((items) = NULL))
#define PMIX_APP_RELEASE(item) PMIX_APP_FREE(item, 1)

#define PMIX_QUERY_CONSTRUCT(item) PMIx_Query_construct(item)
#define PMIX_QUERY_DESTRUCT(item) PMIx_Query_destruct(item)
#define PMIX_QUERY_CREATE(items, count) ((items) = PMIx_Query_create(count))
#define PMIX_QUERY_FREE(items, count) (PMIx_Query_free(items, count), (void)((items) = NULL))
#define PMIX_QUERY_RELEASE(item) PMIX_QUERY_FREE(item, 1)

#define PMIX_BYTE_OBJECT_CONSTRUCT(item) PMIx_Byte_object_construct(item)
#define PMIX_BYTE_OBJECT_DESTRUCT(item) PMIx_Byte_object_destruct(item)
#define PMIX_BYTE_OBJECT_CREATE(items, count) ((items) = PMIx_Byte_object_create(count))
#define PMIX_BYTE_OBJECT_FREE(items, count) (PMIx_Byte_object_free(items, count), (void)((items) = NULL))
#define PMIX_BYTE_OBJECT_RELEASE(item) PMIX_BYTE_OBJECT_FREE(item, 1)

#define PMIX_ENVAR_CONSTRUCT(item) PMIx_Envar_construct(item)
#define PMIX_ENVAR_DESTRUCT(item) PMIx_Envar_destruct(item)
#define PMIX_ENVAR_CREATE(items, count) ((items) = PMIx_Envar_create(count))
#define PMIX_ENVAR_FREE(items, count) (PMIx_Envar_free(items, count), (void)((items) = NULL))
#define PMIX_ENVAR_RELEASE(item) PMIX_ENVAR_FREE(item, 1)

#define PMIX_DATA_ARRAY_CONSTRUCT PMIx_Data_array_construct
#define PMIX_DATA_ARRAY_DESTRUCT PMIx_Data_array_destruct
#define PMIX_DATA_BUFFER_CONSTRUCT PMIx_Data_buffer_construct
#define PMIX_DATA_BUFFER_DESTRUCT PMIx_Data_buffer_destruct
#define PMIX_VALUE_LOAD PMIx_Value_load
#define PMIX_INFO_LOAD PMIx_Info_load
#define PMIX_INFO_XFER PMIx_Info_xfer
#define PMIX_LOAD_PROCID PMIx_Load_procid
#define PMIX_LOAD_NSPACE PMIx_Load_nspace
#define PMIX_LOAD_KEY PMIx_Load_key
#define PMIX_CHECK_NSPACE PMIx_Check_nspace
#define PMIX_CHECK_PROCID PMIx_Check_procid
#define PMIX_ARGV_FREE PMIx_Argv_free
#define PMIX_PROC_LOAD PMIx_Load_procid
#define PMIX_DATA_ARRAY_CREATE(array, count, type) ((array) = PMIx_Data_array_create(count, type))
#define PMIX_DATA_ARRAY_FREE(array) (PMIx_Data_array_free(array), (void)((array) = NULL))
#define PMIX_ARGV_APPEND(status, argv, argument) ((status) = PMIx_Argv_append_nosize(&(argv), argument))
#define PMIX_CHECK_KEY(info, name) PMIx_Check_key((info)->key, name)
#define PMIX_INFO_TRUE(info) (PMIx_Value_true(&(info)->value) == PMIX_BOOL_TRUE)
#define PMIX_INFO_REQUIRED(info) ((info)->flags |= PMIX_INFO_REQD)
#define PMIX_INFO_IS_REQUIRED(info) (((info)->flags & PMIX_INFO_REQD) != 0)
#define PMIX_INFO_SET_QUALIFIER(info) ((info)->flags |= PMIX_INFO_QUALIFIER)

/* The names that programs for PMIx 4 use. */
#define pmix_argv_append_nosize PMIx_Argv_append_nosize
#define pmix_argv_free PMIx_Argv_free
