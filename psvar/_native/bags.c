// Pools bags of float32 rows, and sums their gradients by key. `torch/_bags.py` is the reference.
#include "operands.h"

enum { IDS_AHEAD = 16, TILE = 64 };

// Bag b has the ids from bounds[b] to bounds[b + 1]. An id's place is that of its distinct key.
typedef struct {
    Picked keys, bags;  // a row for each
    Words first, places, bounds;
    int is_mean;
} Bags;

// Runs `step` on tiles whose sizes the compiler knows, so that it keeps them in registers.
#define IN_TILES(width, step)                                    \
    do {                                                         \
        size_t at = 0;                                           \
        for (; at + TILE <= (width); at += TILE) step(at, TILE); \
        for (; at + 16 <= (width); at += 16) step(at, 16);       \
        for (; at + 4 <= (width); at += 4) step(at, 4);          \
        for (; at < (width); at++) step(at, 1);                  \
    } while (0)

INLINE void pool_tile(const Bags *of, size_t bag, size_t at, size_t size) {
    size_t start = of->bounds.at[bag], stop = of->bounds.at[bag + 1];
    float sum[TILE];
    for (size_t d = 0; d < size; d++) sum[d] = -0.0f;  // as 0 would become a slow memset
    for (size_t i = start; i < stop; i++) {
        size_t later = of->places.at[i + IDS_AHEAD < of->places.count ? i + IDS_AHEAD : i];
        for (size_t d = 0; d < size; d += 16) __builtin_prefetch(of->keys.at[later] + 4 * (at + d));
        const any_f32 *row = (const any_f32 *)of->keys.at[of->places.at[i]] + at;
        for (size_t d = 0; d < size; d++) sum[d] += row[d];
    }
    if (of->is_mean && stop - start > 1)
        for (size_t d = 0; d < size; d++) sum[d] /= (float)(stop - start);
    for (size_t d = 0; d < size; d++) ((any_f32 *)of->bags.at[bag])[at + d] = sum[d] + 0.0f;
}

VECTORIZED static void pool_each(const void *given, size_t start, size_t stop) {
    const Bags of = *(const Bags *)given;
#define POOL(at, size) pool_tile(&of, bag, at, size)
    for (size_t bag = start; bag < stop; bag++) IN_TILES(of.bags.bytes / 4, POOL);
}

// For the keys from `low` to `high`.
INLINE void spread_tile(const Bags *of, size_t bag, size_t low, size_t high, size_t at,
                        size_t size) {
    static const float ZEROS[TILE];
    size_t start = of->bounds.at[bag], stop = of->bounds.at[bag + 1];
    float gradient[TILE];
    for (size_t d = 0; d < size; d++) gradient[d] = ((const any_f32 *)of->bags.at[bag])[at + d];
    if (of->is_mean && stop - start > 1)
        for (size_t d = 0; d < size; d++) gradient[d] /= (float)(stop - start);
    for (size_t i = start; i < stop; i++) {
        size_t place = of->places.at[i];
        if (place < low || place >= high) continue;
        any_f32 *sum = (any_f32 *)of->keys.at[place] + at;
        // Repeats come at random, so no branch depends on them.
        const any_f32 *before[2] = {sum, ZEROS}, *from = before[of->first.at[place] == i];
#pragma GCC ivdep
        for (size_t d = 0; d < size; d++) sum[d] = from[d] - gradient[d];
    }
}

INLINE int has_any(const Bags *of, size_t bag, size_t low, size_t high) {
    int has = 0;
    for (size_t i = of->bounds.at[bag]; i < of->bounds.at[bag + 1]; i++)
        has |= of->places.at[i] - low < high - low;
    return has;
}

VECTORIZED static void spread_each(const void *given, size_t low, size_t high) {
    const Bags of = *(const Bags *)given;
#define SPREAD(at, size) spread_tile(&of, bag, low, high, at, size)
    for (size_t bag = 0; bag < of.bags.count; bag++)
        if (high - low == of.keys.count || has_any(&of, bag, low, high)) {
            look_ahead(&of.bags, bag);
            IN_TILES(of.bags.bytes / 4, SPREAD);
        }
}

VECTORIZED static PyObject *run(PyObject *args, int spreads) {
    PyObject *keys, *sources, *bags, *words[3];
    Bags of;
    if (!PyArg_ParseTuple(args, "OOOOOOp", &keys, &sources, &bags, words, words + 1, words + 2,
                          &of.is_mean))
        return NULL;
    Call call = {0};
    of.keys = pick_rows(&call, keys, sources, COMPUTES | (spreads ? WRITES : READS));
    of.bags = pick_rows(&call, bags, Py_None, COMPUTES | (spreads ? STRIDED : WRITES));
    of.first = take_words(&call, words[0], READS);
    of.places = take_words(&call, words[1], READS);
    of.bounds = take_words(&call, words[2], READS);
    require(of.keys.number == F32, "this dtype stays with torch");
    require_alike(of.keys, (Picked){NULL, of.first.count, of.bags.bytes, of.bags.number});
    int is_sound = of.bounds.count == of.bags.count + 1;
    for (size_t i = 0; i < of.places.count; i++) is_sound &= of.places.at[i] < of.keys.count;
    for (size_t i = 0; i < of.bounds.count; i++) is_sound &= of.bounds.at[i] <= of.places.count;
    for (size_t i = 1; i < of.bounds.count; i++) is_sound &= of.bounds.at[i - 1] <= of.bounds.at[i];
    require(is_sound, "the bags do not fit the rows");
    size_t bytes = of.places.count * of.bags.bytes, count = spreads ? of.keys.count : of.bags.count;
    if (begin_work(&call, bytes)) in_parallel(spreads ? spread_each : pool_each, &of, count, bytes);
    return end_call(&call, count);
}

static PyObject *pool_bags(PyObject *Py_UNUSED(module), PyObject *args) { return run(args, 0); }

static PyObject *spread_bags(PyObject *Py_UNUSED(module), PyObject *args) { return run(args, 1); }

PyMethodDef bag_functions[] = {
    {"pool_bags", pool_bags, METH_VARARGS,
     "pool_bags(rows, sources, out, first, places, bounds, is_mean): out[b] is the sum or mean of "
     "rows[sources[places[bounds[b] : bounds[b + 1]]]]"},
    {"spread_bags", spread_bags, METH_VARARGS,
     "spread_bags(changes, None, gradients, first, places, bounds, is_mean): from the gradients "
     "of that `out`, writes minus those of the distinct rows"},
    {NULL, NULL, 0, NULL},
};
