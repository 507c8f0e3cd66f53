// float16 and bfloat16, which are widened to float for arithmetic, a tile at a time.
#pragma once

#include "core.h"

// Room for floats of the largest tile.
enum { HALVES_IN_A_TILE = 512 };

// Whether this processor converts float16. If not, that stays with numpy.
int converts_float16(void);

void widen(enum kind kind, float *to, const void *from, size_t size);
// To the nearest, and a tie to the even one.
void narrow(enum kind kind, void *to, const float *from, size_t size);

// The difference of half floats from `base`, rounded as if it had been stored, as in numpy.
void half_change(enum kind kind, float *to, const void *values, const float *base, size_t size);
// Returns whether all of the floats could be narrowed without a change.
int narrow_exactly(enum kind kind, void *to, const float *from, size_t size);

static inline int is_half(enum kind kind) { return kind == FLOAT16 || kind == BFLOAT16; }
