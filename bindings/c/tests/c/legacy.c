/* Calls the functions that PMIx 3.2 to 4.1 export. Later headers define some of them inline. */
#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PMIX_INT = 6 };
typedef struct { uint16_t type; union { int integer; char *largest[3]; } data; } value_t;

void pmix_value_load(value_t *, const void *, uint16_t), pmix_argv_free(char **);
int pmix_value_xfer(value_t *, const value_t *), pmix_argv_count(char **);
int pmix_argv_append_nosize(char ***, const char *), pmix_setenv(const char *, const char *, bool, char ***);
char **pmix_argv_split(const char *, int), *pmix_argv_join(char **, int);

int main(void) {
    value_t value, copy;
    pmix_value_load(&value, &(int){7}, PMIX_INT);
    assert(pmix_value_xfer(&copy, &value) == 0 && copy.type == PMIX_INT && copy.data.integer == 7);

    char **argv = pmix_argv_split("a,b", ',');
    assert(pmix_argv_append_nosize(&argv, "c") == 0 && pmix_setenv("d", "e", true, &argv) == 0);
    char *text = pmix_argv_join(argv, ' ');
    assert(pmix_argv_count(argv) == 4 && !strcmp(text, "a b c d=e"));
    free(text);
    pmix_argv_free(argv);
}
