// The sum of one piece of a chunk. pieces.c includes this for each float type, as `real`.
//
// It goes tile by tile, so that the sum, the division and all copies of the result cost one pass
// over memory. A tile whose result is not finite is done again, element by element. Half floats
// are summed as floats, and so are their partial sums.

// Elements of a worker's array or of the result. Half floats are widened into `room`.
static const real *NAME(read)(const Piece *piece, const char *data, size_t at, size_t size,
                              real *room) {
    if (!is_half(piece->kind)) return (const real *)data + at;
    widen(piece->kind, (void *)room, data + at * 2, size);
    return room;
}

// Returns whether all of the results are finite.
VECTORIZED static int NAME(finish_tile)(real *restrict total, const real *restrict base,
                                        real factor, real divisor, size_t size) {
    for (size_t i = 0; i < size && divisor != 1; i++) total[i] /= divisor;
    int is_odd = 0;
    if (base)
        for (size_t i = 0; i < size; i++) {
            total[i] = base[i] + total[i] * factor;
            is_odd |= !(FABS(total[i]) <= LARGEST);
        }
    else
        for (size_t i = 0; i < size; i++) is_odd |= !(FABS(total[i] *= factor) <= LARGEST);
    return !is_odd;
}

#define EACH(expression)                                           \
    if (is_first)                                                  \
        for (size_t i = 0; i < size; i++) total[i] = (expression); \
    else                                                           \
        for (size_t i = 0; i < size; i++) total[i] += (expression)

VECTORIZED static void NAME(add_term)(real *restrict total, const real *term, const real *base,
                                      real weight, int is_first, size_t size) {
    if (base && weight != 1) {
        EACH((term[i] - base[i]) * weight);
    } else if (base) {
        EACH(term[i] - base[i]);
    } else if (weight != 1) {
        EACH(term[i] * weight);
    } else {
        EACH(term[i]);
    }
}

#undef EACH

static void NAME(add_own_group)(const Piece *piece, real *total, const real *base, size_t at,
                                size_t size) {
    _Alignas(64) real room[TILE_BYTES / sizeof(real)];
    for (size_t i = 0; i < size && !piece->term_count; i++) total[i] = (real)-0.0;
    for (int t = 0; t < piece->term_count; t++) {
        const Term *term = piece->terms + t;
        if (term->is_value && is_half(piece->kind)) {
            int is_total = !t && term->weight == 1;
            half_change(piece->kind, (void *)(is_total ? total : room), term->data + at * 2,
                        (const void *)base, size);
            if (!is_total) NAME(add_term)(total, room, NULL, (real)term->weight, !t, size);
        } else {
            const real *data = NAME(read)(piece, term->data, at, size, room);
            NAME(add_term)(total, data, term->is_value ? base : NULL, (real)term->weight, !t, size);
        }
    }
}

static void NAME(sum_tile)(const Piece *piece, real stack[][TILE_BYTES / sizeof(real)],
                           const real *base, size_t at, size_t size) {
    int top = -1;
    for (word step = 0; step < piece->order_count; step++) {
        word item = piece->order[step];
        if (item == ADD_TOP_TWO) {
            NAME(add_term)(stack[top - 1], stack[top], NULL, 1, 0, size);
            top--;
        } else if (item != OWN_GROUP) {
            // A received sum that is added at once needs no place on the stack.
            int is_added = step + 1 < piece->order_count && piece->order[step + 1] == ADD_TOP_TWO;
            top += !is_added;
            step += is_added;
            NAME(add_term)(stack[top], (const real *)ADDRESS(item) + at, NULL, 1, !is_added, size);
        } else {
            NAME(add_own_group)(piece, stack[++top], base, at, size);
        }
    }
}

static real NAME(checked_add)(real a, real b, int *is_undefined) {
    *is_undefined |= isinf(a) && isinf(b) && a != b;
    return a + b;
}

// One element of a variable, by the rules of `VariablePiece` for infinities.
static real NAME(careful_element)(const Piece *piece, size_t at, int *is_undefined) {
    real room, base = *NAME(read)(piece, piece->base, at, 1, &room), stack[DEEPEST_ORDER] = {0};
    real old = *NAME(read)(piece, piece->result, at, 1, &room);
    if (piece->flags & IS_MEAN && !isfinite(base)) old = base = 0;
    int top = -1;
    for (word step = 0; step < piece->order_count; step++) {
        word item = piece->order[step];
        if (item == ADD_TOP_TWO) {
            stack[top - 1] = NAME(checked_add)(stack[top - 1], stack[top], is_undefined);
            top--;
        } else if (item != OWN_GROUP) {
            stack[++top] = ((const real *)ADDRESS(item))[at];
        } else {
            stack[++top] = (real)-0.0;
            for (int t = 0; t < piece->term_count; t++) {
                const Term *term = piece->terms + t;
                real x = *NAME(read)(piece, term->data, at, 1, &room);
                if (term->is_value && isinf(x) && x == base)
                    x = 0;
                else if (term->is_value && is_half(piece->kind))
                    half_change(piece->kind, (void *)&x, term->data + at * 2, (void *)&base, 1);
                else if (term->is_value)
                    x -= base;
                stack[top] = NAME(checked_add)(stack[top], x * (real)term->weight, is_undefined);
            }
        }
    }
    if (!piece->is_final) return stack[0];
    return NAME(checked_add)(old, stack[0] / (real)piece->divisor, is_undefined);
}

// Returns 0, or -1 if infinities would make a NaN of a variable.
static int NAME(sum_piece)(const Piece *piece) {
    enum { TILE = TILE_BYTES / sizeof(real) };
    _Alignas(64) real stack[DEEPEST_ORDER][TILE], room[TILE];
    size_t itemsize = is_half(piece->kind) ? 2 : sizeof(real);
    size_t out_itemsize = piece->is_final ? itemsize : sizeof(real);
    // Multiplying by the reciprocal is faster, and for a power of two gives the same bits.
    int exponent;
    real divisor = (real)piece->divisor, factor = 1;
    if (frexp(divisor, &exponent) == 0.5 && isnormal(1 / divisor))
        factor = 1 / divisor, divisor = 1;
    int is_variable = piece->flags & IS_VARIABLE, is_undefined = 0;
    for (size_t at = 0; at < piece->size; at += TILE) {
        size_t size = piece->size - at < TILE ? piece->size - at : TILE;
        size_t next = (at + TILE) * itemsize, end = piece->size * itemsize;
        if (piece->is_final) prefetch_tile(piece->result, next, TILE * itemsize, end, 1);
        if (piece->base != piece->result) prefetch_tile(piece->base, next, TILE * itemsize, end, 1);
        for (int t = 0; t < piece->term_count; t++)
            prefetch_tile(piece->terms[t].data, next, TILE * itemsize, end, 0);
        const real *base = is_variable ? NAME(read)(piece, piece->base, at, size, room) : NULL;
        NAME(sum_tile)(piece, stack, base, at, size);
        if (piece->base != piece->result) base = NAME(read)(piece, piece->result, at, size, room);
        if (!piece->is_final) base = NULL;
        if (!NAME(finish_tile)(stack[0], base, factor, divisor, size) && is_variable)
            for (size_t i = 0; i < size; i++)
                stack[0][i] = NAME(careful_element)(piece, at + i, &is_undefined);
        if (is_undefined) return -1;
        if (out_itemsize == 2) narrow(piece->kind, room, (void *)stack[0], size);
        for (int out = 0; out < piece->out_count; out++)
            memcpy(piece->outs[out] + at * out_itemsize, out_itemsize == 2 ? room : stack[0],
                   size * out_itemsize);
    }
    return 0;
}

#undef real
#undef NAME
#undef FABS
#undef LARGEST
