/* Assertion macros that the test programs share. */
#include <assert.h>
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(expected, call)                                                                   \
    do {                                                                                         \
        pmix_status_t got_ = (call);                                                             \
        if (got_ != (expected)) {                                                                \
            fprintf(stderr, "%s:%d: %s returned %s (%d), expected %s\n", __FILE__, __LINE__, #call, \
                    PMIx_Error_string(got_), got_, #expected);                                   \
            exit(1);                                                                             \
        }                                                                                        \
    } while (0)

#define OK(call) EXPECT(PMIX_SUCCESS, call)
#define EXPECT_BAD_PARAM(call) EXPECT(PMIX_ERR_BAD_PARAM, call)
#define ASSERT_STREQ(a, b) assert(strcmp((a), (b)) == 0)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Compares a string that the caller owns, and frees it. */
#define ASSERT_STREQ_AND_FREE(call, expected)                                                    \
    do {                                                                                         \
        char *text_ = (call);                                                                    \
        ASSERT_STREQ(text_, expected);                                                           \
        free(text_);                                                                             \
    } while (0)
