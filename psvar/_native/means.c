// The mean of integers, with its fraction carried. `_data/arithmetic.py` is the reference.
#include "pieces.h"

#define CARRY_TOLERANCE 1e-9

static int64_t read_integer(const Piece *piece, const char *data, size_t at) {
    return piece->kind == INT32 ? ((const int32_t *)data)[at] : ((const int64_t *)data)[at];
}

static int fits(const Piece *piece, int64_t number) {
    return piece->kind == INT64 || number == (int32_t)number;
}

static long double total_at(const Piece *piece, size_t at, int64_t base, int *has_wrapped) {
    long double stack[DEEPEST_ORDER], *top = stack;
    for (const word *item = piece->order; item < piece->order + piece->order_count; item++) {
        long double sum = -0.0;
        for (int t = 0; *item == OWN_GROUP && t < piece->term_count; t++) {
            const Term *term = piece->terms + t;
            int64_t change = read_integer(piece, term->data, at);
            *has_wrapped |= __builtin_sub_overflow(change, term->is_value ? base : 0, &change);
            *has_wrapped |= !fits(piece, change);
            sum += (long double)change * term->weight;
        }
        if (*item == ADD_TOP_TWO)
            top -= 2, sum = top[0] + top[1];
        else if (*item != OWN_GROUP)
            sum = ((const long double *)ADDRESS(*item))[at];
        if (piece->order_count == 1) return sum;
        *top++ = sum;
    }
    return top[-1];
}

int mean_of_integers(const Piece *piece) {
    for (size_t at = 0; at < piece->size; at++) {
        int64_t base = read_integer(piece, piece->result, at);
        int has_wrapped = 0;
        long double total = total_at(piece, at, base, &has_wrapped);
        if (has_wrapped) return -1;
        if (!piece->is_final) {
            ((long double *)piece->outs[0])[at] = total;
            continue;
        }
        int64_t quotient = (int64_t)(total / piece->divisor);
        double carry = (double)(piece->carry[at] +
                                (total - (long double)quotient * piece->divisor) / piece->divisor);
        int whole = (carry + CARRY_TOLERANCE >= 1) + (carry + CARRY_TOLERANCE >= 2) -
                    (carry + CARRY_TOLERANCE < 0);
        piece->carry[at] = carry - whole < CARRY_TOLERANCE ? 0 : carry - whole;
        int64_t value = (int64_t)((uint64_t)quotient + (uint64_t)whole);
        if (__builtin_add_overflow(base, value, &value) || !fits(piece, value)) return -1;
        for (int out = 0; out < piece->out_count; out++)
            if (piece->kind == INT32)
                ((int32_t *)piece->outs[out])[at] = (int32_t)value;
            else
                ((int64_t *)piece->outs[out])[at] = value;
    }
    return 0;
}
