/* The PMIx interface of wireup's libpmix.so.2, for clients, servers and tools. */
#ifndef WIREUP_PMIX_H
#define WIREUP_PMIX_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/types.h>
#include <time.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "wireup/constants.h"
#include "wireup/types.h"
#include "wireup/functions.h"
#include "wireup/macros.h"

#ifdef __cplusplus
}
#endif

#endif
