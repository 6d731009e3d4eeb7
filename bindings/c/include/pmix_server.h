/* pmix.h declares the whole interface. */
#include "pmix.h"
