/* Generates arguments of each kind: one valid value and numbered invalid variants. Each is newly allocated with
 * `malloc`, because the function under test may free it. */
#include <pmix.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

typedef uintptr_t argument_word;
struct arguments {
    argument_word values[10];
    int count;
};

enum expectation { TOLERATED, REJECTED, NO_MORE_VARIANTS };
enum { VALID = -1, INFO_COUNT = 3, TYPE_COUNT = 80, INVALID_TYPE = 499 };
static const size_t HUGE_COUNTS[] = {SIZE_MAX, SIZE_MAX / 2, SIZE_MAX / 1024, UINT32_MAX};
static pmix_proc_t my_proc;

static void *allocate_zeros(void) { return calloc(1, 1024); }
static void *allocate_filled(size_t size) { return memset(malloc(size), 'x', size); }
static void noop_callback(void) {}

/* Returns `size` bytes with no NUL, followed by an unreadable page. */
static char *make_unterminated(size_t size) {
    static char *end;
    size_t page = getpagesize();
    if (!end) {
        end = (char *)mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
        mprotect(end, page, PROT_NONE);
    }
    return memset(end - size, 'x', size);
}

static pmix_value_t *make_array_value(pmix_data_type_t type, size_t count, void *items) {
    return NEW(pmix_value_t, PMIX_DATA_ARRAY, .data.darray = NEW(pmix_data_array_t, type, count, items));
}

/* No function frees a nested value recursively, so all of these share one chain. */
static pmix_value_t *make_deep_value(void) {
    static pmix_value_t *value;
    for (int level = value ? 0 : 100000; level; level--) value = make_array_value(PMIX_VALUE, !!value, value);
    return make_array_value(PMIX_VALUE, 1, memcpy(allocate_zeros(), value, sizeof *value));
}

enum { INVALID_VALUES = 13 };
static pmix_value_t *make_value(int variant) {
    pmix_value_t *result = make_array_value(PMIX_VALUE, 1, allocate_zeros());
    pmix_data_array_t *array = result->data.darray;
    switch (variant) {
    case 0: return NEW(pmix_value_t, .type = INVALID_TYPE);
    case 1: return NEW(pmix_value_t, PMIX_BYTE_OBJECT, .data.bo = {NULL, 5});
    case 2: return NEW(pmix_value_t, PMIX_BYTE_OBJECT, .data.bo = {allocate_filled(1), SIZE_MAX});
    case 3: return NEW(pmix_value_t, PMIX_BYTE_OBJECT, .data.bo = {allocate_filled(1), 1ul << 47});
    case 4: return NEW(pmix_value_t, PMIX_PROC, .data.proc = allocate_filled(sizeof(pmix_proc_t)));
    case 5: return make_array_value(INVALID_TYPE, 1, allocate_zeros());
    case 6: return make_array_value(PMIX_INFO, 2, NULL);
    case 7: return make_array_value(PMIX_INFO, UINT32_MAX, allocate_zeros());
    case 8: return make_array_value(PMIX_UNDEF, 1ul << 40, allocate_zeros());
    case 9: return make_deep_value();
    case 10: *(pmix_value_t *)array->array = *result; return result;
    case 11: array->type = PMIX_INFO, ((pmix_info_t *)array->array)->value = *result; return result;
    case 12: array->type = PMIX_DATA_ARRAY, array->array = array; return result;
    default: return NEW(pmix_value_t, PMIX_INT, .data.integer = 1);
    }
}

static pmix_info_t *make_info(const char *key, const pmix_value_t *value) {
    pmix_info_t *result = NEW(pmix_info_t, .value = *value);
    strcpy(result->key, key);
    return result;
}

enum { INVALID_INFOS = INVALID_VALUES + 2 };
static pmix_info_t *make_info_variant(int variant) {
    pmix_info_t *result = make_info(variant == INVALID_VALUES ? "caf\xe9" : "key", make_value(variant));
    if (variant == INVALID_VALUES + 1) memset(result->key, 'x', sizeof result->key);
    return result;
}

/* The first two entries prevent a tool from connecting to any server other than this process. */
static pmix_info_t *make_infos(void) {
    pmix_info_t *result = calloc(INFO_COUNT, sizeof *result);
    result[0] = *make_info(PMIX_SERVER_PIDINFO, &(pmix_value_t){PMIX_PID, .data.pid = getpid()});
    result[1] = *make_info(PMIX_TOOL_DO_NOT_CONNECT, &(pmix_value_t){PMIX_BOOL, .data.flag = true});
    result[2] = *make_info_variant(VALID);
    return result;
}

static const char *const DIRECTIVES[] = {
    PMIX_TIMEOUT,
    PMIX_COLLECT_DATA,
    PMIX_EMBED_BARRIER,
    PMIX_RANGE,
    PMIX_PERSISTENCE,
    PMIX_WAIT,
    PMIX_GET_STATIC_VALUES,
    PMIX_GROUP_CONTEXT_ID,
    PMIX_GROUP_ADD_MEMBERS,
    PMIX_GROUP_LEADER,
    PMIX_EVENT_CUSTOM_RANGE,
    PMIX_EVENT_HDLR_BEFORE,
    PMIX_EVENT_AFFECTED_PROC,
    PMIX_SET_ENVAR,
    PMIX_PARENT_ID,
    PMIX_JOB_CTRL_SIGNAL,
    PMIX_REGISTER_CLEANUP,
    PMIX_LOG_STDOUT,
    PMIX_CRED_TYPE,
    PMIX_DEVICE_TYPE,
    PMIX_NODE_MAP,
    PMIX_JOB_SIZE,
    PMIX_SERVER_NSPACE,
    PMIX_NSPACE,
};

static enum expectation push_word(struct arguments *arguments, enum expectation expectation, const void *pointer) {
    arguments->values[arguments->count++] = (argument_word)pointer;
    return expectation;
}

static enum expectation push_two_words(struct arguments *arguments, enum expectation expectation, const void *pointer,
                                       argument_word number) {
    push_word(arguments, expectation, pointer);
    return push_word(arguments, expectation, (void *)number);
}

/* Pushes an array and its count. The first variants make the array invalid, and the later ones its items. */
enum { INVALID_ARRAYS = 1 + COUNT(HUGE_COUNTS) };
static enum expectation push_array(struct arguments *arguments, int variant, const void *items, size_t count,
                                   int item_variant_count) {
    if (variant >= INVALID_ARRAYS + item_variant_count) return NO_MORE_VARIANTS;
    return push_two_words(arguments, REJECTED, variant == 0 ? NULL : items,
                          variant > 0 && variant < INVALID_ARRAYS ? HUGE_COUNTS[variant - 1] : count);
}

static enum expectation push_infos(struct arguments *arguments, int variant) {
    pmix_info_t *result = make_infos();
    int item_variant = variant - INVALID_ARRAYS, mistyped = item_variant - INVALID_INFOS;
    if (mistyped >= 0 && mistyped < 2 * (int)COUNT(DIRECTIVES)) {
        pmix_value_t mistyped_values[] = {{PMIX_DOUBLE, .data.dval = -0.5}, {.type = PMIX_PROC}};
        result[2] = *make_info(DIRECTIVES[mistyped / 2], &mistyped_values[mistyped % 2]);
        return push_two_words(arguments, TOLERATED, result, INFO_COUNT);
    }
    if (item_variant >= 0) result[2] = *make_info_variant(item_variant);
    return push_array(arguments, variant, result, INFO_COUNT, INVALID_INFOS);
}

static pmix_proc_t *make_proc(int variant) {
    if (variant == 0) return (pmix_proc_t *)make_unterminated(sizeof my_proc);
    pmix_proc_t *result = memcpy(malloc(sizeof my_proc), &my_proc, sizeof my_proc);
    if (variant == 1) strcpy(result->nspace, "caf\xe9");
    return result;
}

static char *make_name(int variant, size_t max_length) {
    switch (variant) {
    case 0: return make_unterminated(max_length + 1);
    case 1: return memset(allocate_zeros(), 'x', max_length + 1);
    case 2: return "caf\xe9";
    default: {
        static int names;
        char *unique_name = malloc(16);
        sprintf(unique_name, "%d", names++);
        return unique_name;
    }
    }
}

static char **make_keys(int variant) {
    char **result = allocate_zeros();
    result[0] = strdup(make_name(variant < 0 ? variant : variant + 1, PMIX_MAX_KEYLEN));
    return result;
}

/* Pushes a `void *` and its data type. */
static enum expectation push_data(struct arguments *arguments, int variant) {
    int type = (variant - INVALID_VALUES - 1) / 2;
    if (variant == INVALID_VALUES)
        return push_two_words(arguments, REJECTED, make_unterminated(PMIX_MAX_NSLEN + 1), PMIX_PROC_NSPACE);
    if (variant > INVALID_VALUES)
        return type < TYPE_COUNT ? push_two_words(arguments, TOLERATED, variant % 2 ? allocate_zeros() : NULL, type)
                                 : NO_MORE_VARIANTS;
    pmix_value_t *result = make_value(variant);
    bool is_pointer = result->type == PMIX_PROC || result->type == PMIX_DATA_ARRAY;
    return push_two_words(arguments, REJECTED, is_pointer ? result->data.ptr : &result->data, result->type);
}

/* Pushes one pointer, whose last invalid variant is NULL. */
#define POINTER(variant_count, pointer)                                                            \
    (variant > (variant_count)    ? NO_MORE_VARIANTS                                               \
     : variant == (variant_count) ? push_word(arguments, is_optional ? TOLERATED : REJECTED, NULL) \
                                  : push_word(arguments, REJECTED, pointer))
#define NUMBER(valid, ...)                                   \
    (variant >= (int)COUNT(((argument_word[]){__VA_ARGS__})) \
         ? NO_MORE_VARIANTS                                  \
         : push_word(arguments, TOLERATED, (void *)(variant < 0 ? (valid) : (argument_word[]){__VA_ARGS__}[variant])))

/* Pushes the words of one argument, and returns what is expected of a function that returns a status. */
static enum expectation push_argument(char letter, int variant, struct arguments *arguments) {
    bool is_optional = strchr("OCSKNQW", letter);
    int item = variant - INVALID_ARRAYS;
    switch (letter) {
    case '.': return variant < 0 ? push_word(arguments, TOLERATED, NULL) : NO_MORE_VARIANTS;
    case '0' ... '9': return NUMBER((argument_word)letter - '0', 0, 99, INT32_MAX, SIZE_MAX);
    case 'Z': return NUMBER(1, 0, SIZE_MAX, SIZE_MAX / 2, SIZE_MAX / 1024); /* the number of objects to create */
    case 't': return NUMBER(PMIX_INT, PMIX_UNDEF, PMIX_VALUE, PMIX_KVAL, INVALID_TYPE, UINT16_MAX);
    case 'z':
        return variant < TYPE_COUNT ? push_two_words(arguments, TOLERATED, (void *)(variant < 0 ? 1 : SIZE_MAX),
                                                     variant < 0 ? PMIX_INT : variant)
                                    : NO_MORE_VARIANTS;
    case 'o':
    case 'O': return POINTER(0, allocate_zeros()); /* an output parameter, or an empty structure */
    case 'c':
    case 'C': return POINTER(0, noop_callback);
    case 'l': return POINTER(0, PMIx_Info_list_start());
    case 'k':
    case 'K': return POINTER(3, make_name(variant, PMIX_MAX_KEYLEN));
    case 'n':
    case 'N': return POINTER(3, make_name(variant, PMIX_MAX_NSLEN));
    case 's': return POINTER(1, variant ? "hwloc:0" : "caf\xe9");
    case 'S':
        return variant > 1 ? NO_MORE_VARIANTS
                           : push_word(arguments, TOLERATED, (char *[]){"text", "caf\xe9", NULL}[variant + 1]);
    case 'q':
    case 'Q': return POINTER(2, make_proc(variant));
    case 'w':
    case 'W': return POINTER(2, make_keys(variant));
    case 'v': return POINTER(INVALID_VALUES, make_value(variant));
    case 'j': return POINTER(INVALID_INFOS, make_info_variant(variant));
    case 'r': return POINTER(INVALID_VALUES - 5, variant < 0 ? allocate_zeros() : make_value(variant + 5)->data.darray);
    case 'b':
        return POINTER(
            3, variant < 0 ? NEW(pmix_byte_object_t, allocate_filled(1), 1) : &make_value(variant + 1)->data.bo);
    case 'd': return push_data(arguments, variant);
    case 'i': return push_infos(arguments, variant);
    case 'F':
        return push_array(arguments, variant == 4 ? INVALID_ARRAYS : variant, allocate_zeros(), 1,
                          0); /* an array to free */
    case 'e':
        return push_array(arguments, variant == 4 ? INVALID_ARRAYS : variant, allocate_zeros(), 1, 0); /* event codes */
    case 'p': return push_array(arguments, variant, make_proc(item), 1, 2);
    case 'u': return push_array(arguments, variant, item < 0 ? NEW(pmix_proc_t, "unknown", 0) : make_proc(item), 1, 2);
    case 'D': /* values to pack, an `int32_t` count, and their type */
        if (variant >= INVALID_VALUES + 2) return NO_MORE_VARIANTS;
        push_two_words(arguments, REJECTED, variant == INVALID_VALUES ? NULL : make_value(variant),
                       variant > INVALID_VALUES ? -1 : 1);
        return push_word(arguments, REJECTED, (void *)PMIX_VALUE);
    case 'L': { /* the keys to look up */
        pmix_pdata_t *data = NEW(pmix_pdata_t, .key = "key");
        if (item >= 0) memcpy(data->key, make_info_variant(INVALID_VALUES + item)->key, sizeof data->key);
        return push_array(arguments, variant, data, 1, 2);
    }
    case 'a': {
        pmix_app_t *app = NEW(pmix_app_t, "/no/such/program", .maxprocs = item == INVALID_INFOS ? -1 : 1,
                              .info = make_info_variant(item), .ninfo = item > INVALID_INFOS ? SIZE_MAX : 1);
        return push_array(arguments, variant, app, 1, INVALID_INFOS + 2);
    }
    case 'y': {
        pmix_query_t *query = NEW(pmix_query_t, make_keys(item == INVALID_INFOS ? 1 : VALID), make_info_variant(item),
                                  item > INVALID_INFOS ? SIZE_MAX : 1);
        return push_array(arguments, variant, query, 1, INVALID_INFOS + 2);
    }
    default: abort();
    }
}
