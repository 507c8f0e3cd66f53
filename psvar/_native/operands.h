// Checked access to the arrays of a call on rows. After an error, every function here does nothing
// and returns an empty result, so a call takes all of its operands and then looks for an error
// once.
#pragma once

#include "core.h"

// So that it is compiled with the instructions of a VECTORIZED caller.
#define INLINE static inline __attribute__((always_inline))

// A user's array need not be aligned.
typedef uint64_t any_u64 __attribute__((aligned(1)));
typedef uint32_t any_u32 __attribute__((aligned(1)));
typedef double any_f64 __attribute__((aligned(1)));
typedef float any_f32 __attribute__((aligned(1)));

// What a call holds until it returns. It begins as {0}.
typedef struct Held Held;
typedef struct {
    Held *last;
    PyThreadState *thread;  // while the GIL is released
} Call;

// Complex numbers count as pairs of floats.
enum number { OPAQUE, F32, F64, I32, I64 };
// COMPUTES: the type of number matters. STRIDED: there may be gaps between the rows.
enum access { READS = 0, WRITES = 1, COMPUTES = 2, STRIDED = 4 };

typedef struct {
    any_u64 *at;
    size_t count;
} Words;

typedef struct {
    char *start;
    size_t count, bytes;  // of a row
    enum number number;
    Py_ssize_t stride;
} Rows;

// Some rows, by their addresses.
typedef struct {
    char **at;
    size_t count, bytes;
    enum number number;
} Picked;

void require(int condition, const char *complaint);
void *take_room(Call *call, size_t count, size_t itemsize);
Words take_words(Call *call, PyObject *array, int access);
Rows take_rows(Call *call, PyObject *array, int access);
// `arrays` is one, or a tuple of several that count as laid end to end. `indices` may be None: all.
Picked pick_rows(Call *call, PyObject *arrays, PyObject *indices, int access);
void require_alike(Picked a, Picked b);

// Returns whether the operands are sound. If so, and the work is large, it releases the GIL.
int begin_work(Call *call, size_t bytes);
void end_work(Call *call);
// Lets go of everything. Returns `result` as an int, or NULL after an error.
PyObject *end_call(Call *call, size_t result);

// Runs the loop from 0 to `count`, in pieces on several threads if it has enough `bytes` of work.
typedef void (*Loop)(const void *operands, size_t start, size_t stop);
void in_parallel(Loop loop, const void *operands, size_t count, size_t bytes);

// Scattered rows come from main memory. Asking for them this many rows early hides the delay.
enum { ROWS_AHEAD = 8, SHORT_ROWS_AHEAD = 48, CACHE_LINE = 64, MOST_PREFETCHED_BYTES = 512 };

INLINE void look_ahead(const Picked *rows, size_t done) {
    size_t ahead = done + (rows->bytes < CACHE_LINE ? SHORT_ROWS_AHEAD : ROWS_AHEAD);
    if (ahead >= rows->count) return;
    uintptr_t start = (uintptr_t)rows->at[ahead];
    // The processor foresees the rest of a long row.
    uintptr_t end =
        start + (rows->bytes < MOST_PREFETCHED_BYTES ? rows->bytes : MOST_PREFETCHED_BYTES);
    for (uintptr_t line = start & -(uintptr_t)CACHE_LINE; line < end; line += CACHE_LINE)
        __builtin_prefetch((const void *)line, 0, 2);
}
