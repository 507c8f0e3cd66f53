// The module, and the helpers that its parts share.
#include "core.h"
#include "halves.h"

#include <sched.h>
#include <time.h>

// About a microsecond, which is what giving the core away and getting it back costs.
enum { SPINS_UNTIMED = 32 };
// A wait spins for so long, as a yield would hand the core to any other process for its whole turn.
// If that is in vain, the awaited rank may lack a core, and so many further waits yield at once.
static const double SECONDS_BEFORE_YIELD = 100e-6;
enum { WAITS_WITHOUT_SPIN = 128 };

// Only the thread that is in a psvar call waits here.
static double waited;
static int waits_without_spin;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int keep_waiting(Wait *wait) {
    if (wait->spin_seconds <= 0) return 0;
    if (wait->spins++ >= SPINS_UNTIMED) {
        double time = now();
        if (wait->spins == SPINS_UNTIMED + 1) {
            wait->last = time;
            wait->yield_at = waits_without_spin ? 0 : time + SECONDS_BEFORE_YIELD;
            waits_without_spin -= waits_without_spin > 0;
        }
        waited += time - wait->last;
        wait->last = time;
        if (wait->deadline == 0) wait->deadline = time + wait->spin_seconds;
        if (time >= wait->deadline) return 0;
        if (time >= wait->yield_at) {
            if (wait->yield_at) waits_without_spin = WAITS_WITHOUT_SPIN;
            sched_yield();
            waited += (wait->last = now()) - time;
            return 1;
        }
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return 1;
}

static PyObject *seconds_waited(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyFloat_FromDouble(waited);
}

word *copy_words(PyObject *sequence, Py_ssize_t *count) {
    Py_ssize_t size = PySequence_Size(sequence);
    if (size < 0) return NULL;
    word *words = PyMem_Calloc((size_t)size + 1, sizeof(word));
    if (!words) return (word *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < size && !PyErr_Occurred(); i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        words[i] = item ? PyLong_AsLongLong(item) : 0;
        Py_XDECREF(item);
    }
    if (PyErr_Occurred()) {
        PyMem_Free(words);
        return NULL;
    }
    if (count) *count = size;
    return words;
}

int arrays_init(Arrays *arrays, PyObject *numbers, PyObject *least_bytes) {
    if (!(arrays->numbers = PySequence_Tuple(numbers))) return -1;
    if (!(arrays->least_bytes = copy_words(least_bytes, NULL))) return -1;
    size_t count = (size_t)PyTuple_Size(arrays->numbers);
    if (!(arrays->sources = PyMem_Calloc(2 * count + 1, sizeof(char *)))) {
        PyErr_NoMemory();
        return -1;
    }
    arrays->destinations = arrays->sources + count;
    return 0;
}

static int bind_one_side(Arrays *arrays, char **addresses, PyObject *given, int flags) {
    if (!PyDict_Check(given)) {
        PyErr_SetString(PyExc_TypeError, "arrays come in a dict");
        return -1;
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays->numbers); i++) {
        PyObject *array = PyDict_GetItem(given, PyTuple_GetItem(arrays->numbers, i));
        addresses[i] = NULL;
        if (!array) continue;
        Py_buffer view;
        if (PyObject_GetBuffer(array, &view, flags) < 0) return -1;
        int fits = view.len >= arrays->least_bytes[i];
        addresses[i] = view.buf;
        PyBuffer_Release(&view);
        if (!fits) {
            addresses[i] = NULL;
            PyErr_SetString(PyExc_ValueError, "an array is shorter than its plan");
            return -1;
        }
    }
    return 0;
}

int arrays_bind(Arrays *arrays, PyObject *sources, PyObject *destinations) {
    if (bind_one_side(arrays, arrays->sources, sources, PyBUF_SIMPLE) < 0) return -1;
    return bind_one_side(arrays, arrays->destinations, destinations, PyBUF_WRITABLE);
}

void arrays_clear(Arrays *arrays) {
    Py_CLEAR(arrays->numbers);
    PyMem_Free(arrays->least_bytes);
    PyMem_Free(arrays->sources);
}

void free_object(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *address(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_SIMPLE) < 0) return NULL;
    void *start = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(start);
}

static PyMethodDef functions[] = {
    {"address", address, METH_O, "Where a contiguous array begins."},
    {"seconds_waited", seconds_waited, METH_NOARGS, "The time of all waits in this process."},
    {NULL, NULL, 0, NULL},
};

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "psvar._native.core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit_core(void) {
    PyObject *module = PyModule_Create(&definition);
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
    // One thread at a time drives a rank. Python 3.13 gets its GIL back, as a stall report reads
    // the frames of a running thread, which could crash there.
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && (PyModule_AddIntMacro(module, PLAN_FORMAT) < 0 ||
                   PyModule_AddIntConstant(module, "CONVERTS_FLOAT16", converts_float16()) < 0))
        Py_CLEAR(module);
    PyType_Spec *specs[] = {&network_spec, &reduction_spec, &transfer_spec};
    for (size_t i = 0; module && i < sizeof specs / sizeof *specs; i++)
        if (add_type(module, specs[i]) < 0) Py_CLEAR(module);
    PyMethodDef *lists[] = {bag_functions,   half_functions, key_functions,   optimizer_functions,
                            patch_functions, row_functions,  thread_functions};
    for (size_t i = 0; module && i < sizeof lists / sizeof *lists; i++)
        if (PyModule_AddFunctions(module, lists[i]) < 0) Py_CLEAR(module);
    return module;
}
