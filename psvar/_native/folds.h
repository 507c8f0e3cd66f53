// The pieces whose result does not depend on how their terms are grouped: sums of integers, minima,
// maxima and the or of bytes. pieces.c includes this for each type, as `number`.

#define EACH(statement) \
    for (size_t i = 0; i < size; i++) statement
// Of equal ones the later stays, and any NaN wins, as in numpy.
#define KEEP(comparison, x) \
    total[i] = total[i] comparison(x) || total[i] != total[i] ? total[i] : (x)

// With a base, the term is a worker's value. Returns whether an integer has wrapped.
VECTORIZED static int NAME(fold)(number *restrict total, const number *term, const number *base,
                                 int flags, size_t size) {
    if (flags & IS_MIN && base) EACH(KEEP(<, term[i] == base[i] ? HIGHEST : term[i]));
    if (flags & IS_MAX && base) EACH(KEEP(>, term[i] == base[i] ? LOWEST : term[i]));
    if (flags & IS_MIN && !base) EACH(KEEP(<, term[i]));
    if (flags & IS_MAX && !base) EACH(KEEP(>, term[i]));
#ifdef bits
    number wrapped = 0;
    if (flags & IS_OR) EACH(total[i] |= term[i]);
    for (size_t i = 0; i < size && !(flags & (IS_MIN | IS_MAX | IS_OR)); i++) {
        bits change = (bits)term[i] - (base ? (bits)base[i] : 0), sum = (bits)total[i] + change;
        wrapped |= (number)(((bits)total[i] ^ sum) & (change ^ sum));
        wrapped |= base ? (term[i] ^ base[i]) & (term[i] ^ (number)change) : 0;
        total[i] = (number)sum;
    }
    return wrapped < 0 && flags & IS_VARIABLE;
#else
    return 0;
#endif
}

// Returns 0, or -1 if a variable would wrap.
static int NAME(fold_piece)(const Piece *piece) {
    enum { TILE = TILE_BYTES / sizeof(number) };
    _Alignas(64) number total[TILE], values[TILE];
    int flags = piece->flags, has_wrapped = 0;
    number identity = flags & IS_MIN ? HIGHEST : flags & IS_MAX ? LOWEST : 0;
    for (size_t at = 0; at < piece->size; at += TILE) {
        size_t size = piece->size - at < TILE ? piece->size - at : TILE;
        const number *base = (const number *)piece->base + at, *made = total;
        EACH(total[i] = identity);
        for (const word *item = piece->order; item < piece->order + piece->order_count; item++) {
            for (const Term *term = piece->terms;
                 *item == OWN_GROUP && term < piece->terms + piece->term_count; term++)
                has_wrapped |= NAME(fold)(total, (const number *)term->data + at,
                                          term->is_value ? base : NULL, flags, size);
            if (*item != OWN_GROUP && *item != ADD_TOP_TWO)
                has_wrapped |=
                    NAME(fold)(total, (const number *)ADDRESS(*item) + at, NULL, flags, size);
        }
        if (piece->is_final && flags & IS_VARIABLE) {
            made = memcpy(values, piece->result + at * sizeof(number), size * sizeof(number));
            has_wrapped |= NAME(fold)(values, total, NULL, flags, size);
        }
        if (has_wrapped) return -1;
        for (int out = 0; out < piece->out_count; out++)
            memcpy(piece->outs[out] + at * sizeof(number), made, size * sizeof(number));
    }
    return 0;
}

#undef EACH
#undef KEEP
#undef number
#undef bits
#undef NAME
#undef LOWEST
#undef HIGHEST
