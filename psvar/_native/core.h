// What the files of the compiled core have in common.
#pragma once

#include <Python.h>
#include <stdint.h>
#include <string.h>

// The loader picks the widest version that the processor has.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#endif
#endif
#ifndef VECTORIZED
#define VECTORIZED
#endif

// Asks early for the lines of a later tile, of those that lie before `end`. Most were last in
// another core's cache, and one that will be written is best taken from there at once.
static inline void prefetch_tile(const void *data, size_t start, size_t bytes, size_t end,
                                 int will_write) {
    for (size_t at = start; at < start + bytes && at < end; at += 64) {
        const char *line = (const char *)data + at;
        if (!will_write) {
            __builtin_prefetch(line, 0);
            continue;
        }
#if defined(__x86_64__)  // whose compilers emit it only with -mprfchw. Older processors ignore it.
        __asm__("prefetchw %0" : : "m"(*line));
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

// Python describes work as 64-bit words: counts, offsets and addresses.
typedef int64_t word;
#define PLAN_FORMAT 15  // rises when their meaning changes. `__init__.py` has the same.
#define ADDRESS(w) ((char *)(intptr_t)(w))

enum kind { BYTES, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT32, INT64 };

// How a run of compiled work has ended. `_data/compiled.py` has the same.
enum ending { AT_END, BLOCKED, LOST, UNDEFINED };

// The caller's arrays. Python keeps them alive for as long as they are bound.
typedef struct {
    PyObject *numbers;  // a tuple of the keys that the caller's dicts have them under
    word *least_bytes;
    char **sources, **destinations;  // NULL where the caller has none
} Arrays;

word *copy_words(PyObject *sequence, Py_ssize_t *count);
int arrays_init(Arrays *arrays, PyObject *numbers, PyObject *least_bytes);
int arrays_bind(Arrays *arrays, PyObject *sources, PyObject *destinations);
void arrays_clear(Arrays *arrays);
void free_object(PyObject *object);

// Bounds a wait, and leaves the core to others during it.
typedef struct {
    double spin_seconds, deadline;  // the deadline is set at the first look at the clock
    double last, yield_at;
    int spins;
} Wait;

int keep_waiting(Wait *wait);

// Work returns to Python after this many bytes, so that Ctrl-C and reports get their turn.
enum { BYTES_IN_A_SLICE = 16 << 20 };

extern PyType_Spec network_spec, reduction_spec, transfer_spec;
extern PyMethodDef bag_functions[], half_functions[], key_functions[], optimizer_functions[],
    patch_functions[], row_functions[], thread_functions[];
