// The sum of one piece of a chunk. `_data/pieces.py` is the reference.
#pragma once

#include "core.h"

enum flag { IS_VARIABLE = 1, IS_MEAN = 2, IS_MIN = 4, IS_MAX = 8, IS_OR = 16 };
// A sum's order is in postfix form. Any other item is the address of a received sum.
enum order { OWN_GROUP = 0, ADD_TOP_TWO = -1, DEEPEST_ORDER = 12 };

typedef struct {
    const char *data;
    int is_value;
    double weight;
} Term;

typedef struct {
    enum kind kind;
    size_t size;
    int flags, is_final, term_count, out_count;
    int has_readers;  // whether `outs[0]` is for other cores alone
    double divisor;
    const char *result, *base;  // a value's change counts from `base`, and is added to `result`
    double *carry;              // of a mean of integers
    const Term *terms;
    const word *order;
    word order_count;
    char *outs[3];
} Piece;

// Each returns 0, or -1 if the sum is undefined.
int sum_piece(const Piece *piece);
int mean_of_integers(const Piece *piece);
