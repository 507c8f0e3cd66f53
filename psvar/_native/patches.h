// `_data/patches.py` describes a patch, and is the reference.
#pragma once

#include "core.h"

// Returns the length, or 0 if too much differs. `base` may be NULL.
size_t write_patch(char *room, size_t room_size, const char *data, const char *base, size_t size);
// Returns -1 if the patch does not fit the array.
int read_patch(char *data, size_t size, const char *patch, size_t length, int has_base);
