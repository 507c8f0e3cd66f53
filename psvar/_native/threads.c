// Shares a large loop over rows among a host's spare cores. No result depends on their number.
#include "operands.h"

#include <pthread.h>

// Starting a thread takes about a fifth of the time that it then needs for this many bytes.
enum { LEAST_BYTES_FOR_A_THREAD = 2 << 20, MOST_THREADS = 16 };

static _Atomic size_t thread_count = 1;

typedef struct {
    Loop loop;
    const void *operands;
    size_t start, stop;
    pthread_t thread;
    int has_thread;
} Share;

static void *run_share(void *given) {
    const Share *share = given;
    share->loop(share->operands, share->start, share->stop);
    return NULL;
}

void in_parallel(Loop loop, const void *operands, size_t count, size_t bytes) {
    size_t parts = bytes / LEAST_BYTES_FOR_A_THREAD, most = thread_count;
    parts = parts < most ? parts : most;
    if (parts < 2 || count < parts) return loop(operands, 0, count);
    Share shares[MOST_THREADS];
    for (size_t i = 0; i < parts; i++) {
        Share *share = shares + i;
        *share = (Share){loop, operands, count * i / parts, .stop = count * (i + 1) / parts};
        share->has_thread = i && !pthread_create(&share->thread, NULL, run_share, share);
    }
    for (size_t i = 0; i < parts; i++)
        if (shares[i].has_thread)
            pthread_join(shares[i].thread, NULL);
        else
            run_share(shares + i);
}

static PyObject *use_threads(PyObject *Py_UNUSED(module), PyObject *given) {
    size_t count = PyLong_AsSize_t(given);
    if (PyErr_Occurred()) return NULL;
    thread_count = count < MOST_THREADS ? count : MOST_THREADS;
    Py_RETURN_NONE;
}

PyMethodDef thread_functions[] = {
    {"use_threads", use_threads, METH_O, "How many threads a large loop over rows may have."},
    {NULL, NULL, 0, NULL},
};
