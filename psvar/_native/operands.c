#include "operands.h"

#include <sys/mman.h>

// Less work than this is over before another thread could use the GIL, and a service thread that
// lets go of it may wait long to get it back.
enum { LEAST_BYTES_WITHOUT_GIL = 2 << 20, LEAST_BYTES_IN_HUGE_PAGES = 2 << 20 };

struct Held {
    Held *earlier;
    Py_buffer view;  // its `obj` is NULL for plain room
    word room[];
};

void require(int condition, const char *complaint) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, complaint);
}

void *take_room(Call *call, size_t count, size_t itemsize) {
    if (PyErr_Occurred()) return NULL;
    int fits = count < (size_t)PY_SSIZE_T_MAX / 2 / itemsize;
    Held *held = fits ? PyMem_Malloc(sizeof(Held) + count * itemsize) : NULL;
    if (!held) return PyErr_NoMemory();
#ifdef MADV_HUGEPAGE  // as numpy does. Page faults took a third of a large call.
    if (count * itemsize >= LEAST_BYTES_IN_HUGE_PAGES)
        madvise((void *)((uintptr_t)held & -(uintptr_t)4096), count * itemsize, MADV_HUGEPAGE);
#endif
    held->earlier = call->last;
    held->view.obj = NULL;
    call->last = held;
    return held->room;
}

static Py_buffer *take_view(Call *call, PyObject *array, int access, int dimensions) {
    int flags = (access & STRIDED ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS) |
                (access & WRITES ? PyBUF_WRITABLE : 0) | (access & COMPUTES ? PyBUF_FORMAT : 0);
    if (!take_room(call, 0, 1)) return NULL;
    Py_buffer *view = &call->last->view;
    if (PyObject_GetBuffer(array, view, flags) < 0) return NULL;
    require(view->ndim == dimensions, "rows must have two axes, and keys and indices one");
    return PyErr_Occurred() ? NULL : view;
}

static enum number number_in(const Py_buffer *view) {
    const char *format = view->format + strspn(view->format, "@=^");
    format += *format == 'Z';
    if (strlen(format) != 1) return OPAQUE;
    if (strchr("ilqILQ", *format)) return view->itemsize == 4 ? I32 : I64;
    return *format == 'f' ? F32 : *format == 'd' ? F64 : OPAQUE;
}

Words take_words(Call *call, PyObject *array, int access) {
    Py_buffer *view = take_view(call, array, access | COMPUTES, 1);
    require(view && number_in(view) == I64, "keys and indices must be 64-bit integers");
    return PyErr_Occurred() ? (Words){0} : (Words){view->buf, (size_t)view->shape[0]};
}

Rows take_rows(Call *call, PyObject *array, int access) {
    Py_buffer *view = take_view(call, array, access, 2);
    if (!view) return (Rows){0};
    Rows rows = {view->buf, (size_t)view->shape[0], (size_t)(view->shape[1] * view->itemsize),
                 access & COMPUTES ? number_in(view) : OPAQUE, view->strides[0]};
    require(view->shape[1] < 2 || view->strides[1] == view->itemsize, "a row must be contiguous");
    require(!(access & COMPUTES) || rows.number != OPAQUE, "this dtype stays with numpy");
    return rows;
}

// The last of the parts that begins at or before `index`.
static inline size_t part_with(size_t index, const size_t *starts, size_t count) {
    size_t part = 0;
    for (size_t half; (half = count / 2); count -= half)
        part += starts[part + half] <= index ? half : 0;
    return part;
}

Picked pick_rows(Call *call, PyObject *arrays, PyObject *indices, int access) {
    int is_tuple = PyTuple_Check(arrays);
    size_t part_count = is_tuple ? (size_t)PyTuple_Size(arrays) : 1, total = 0;
    require(part_count > 0, "there are no arrays");
    Rows *parts = take_room(call, part_count, sizeof(Rows));
    size_t *starts = take_room(call, part_count, sizeof(size_t));
    for (size_t i = 0; i < part_count && !PyErr_Occurred(); i++) {
        parts[i] =
            take_rows(call, is_tuple ? PyTuple_GetItem(arrays, (Py_ssize_t)i) : arrays, access);
        require(parts[i].bytes == parts[0].bytes && parts[i].number == parts[0].number,
                "the rows differ in width or dtype");
        starts[i] = total;
        total += parts[i].count;
    }
    Words chosen = indices == Py_None ? (Words){NULL, total} : take_words(call, indices, READS);
    char **at = take_room(call, chosen.count, sizeof(char *));
    if (!at) return (Picked){0};
    Rows part = parts[0];
    for (size_t i = 0, start = 0; i < chosen.count; i++) {
        uint64_t index = chosen.at ? chosen.at[i] : i;
        if (index - start >= part.count) {  // most rows lie in the same part as the one before
            if (index >= total) {
                PyErr_Format(PyExc_IndexError, "index %lld is outside %zu rows", (long long)index,
                             total);
                return (Picked){0};
            }
            size_t place = part_with(index, starts, part_count);
            part = parts[place], start = starts[place];
        }
        at[i] = part.start + (Py_ssize_t)(index - start) * part.stride;
    }
    return (Picked){at, chosen.count, part.bytes, part.number};
}

void require_alike(Picked a, Picked b) {
    require(a.count == b.count, "the numbers of rows differ");
    require(a.bytes == b.bytes && a.number == b.number, "the rows differ in width or dtype");
}

int begin_work(Call *call, size_t bytes) {
    if (PyErr_Occurred()) return 0;
    if (bytes >= LEAST_BYTES_WITHOUT_GIL) call->thread = PyEval_SaveThread();
    return 1;
}

void end_work(Call *call) {
    if (call->thread) PyEval_RestoreThread(call->thread);
    call->thread = NULL;
}

PyObject *end_call(Call *call, size_t result) {
    end_work(call);
    for (Held *held; (held = call->last); PyMem_Free(held)) {
        call->last = held->earlier;
        if (held->view.obj) PyBuffer_Release(&held->view);
    }
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(result);
}
