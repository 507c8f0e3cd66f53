// A sync on the shards of the worker's own group, outside sync mode: subtracts, adds and reads
// back in one pass. `_data/transfers.py` is the reference.
#include "pieces.h"

#include <pthread.h>

enum { WORDS_IN_A_PART = 8 };

// A chunk's words: a count and the addresses of its locks, then a count and its parts.
typedef struct {
    PyObject_HEAD
    word *words;
    word *left;  // the first word of each chunk. The first `done` are done, in this sync
    Py_ssize_t count, done;
    Arrays arrays;
    int has_failed;
} Transfer;

#if defined(_POSIX_SPIN_LOCKS) && _POSIX_SPIN_LOCKS > 0
static void unlock(const word *locks, word count) {
    while (count--) pthread_spin_unlock((pthread_spinlock_t *)(void *)ADDRESS(locks[count]));
}

static int try_lock(const word *locks, word count) {
    for (word i = 0; i < count; i++)
        if (pthread_spin_trylock((pthread_spinlock_t *)(void *)ADDRESS(locks[i]))) {
            unlock(locks, i);
            return 0;
        }
    return 1;
}
#else  // Then ranks share no memory, and there are no locks.
static void unlock(const word *Py_UNUSED(locks), word Py_UNUSED(count)) {}
static int try_lock(const word *Py_UNUSED(locks), word count) { return !count; }
#endif

// A part's words: its kind, size, array, offset in that, last pull, shard, divisor and flags.
static int sync_parts(Transfer *self, const word *words, size_t *bytes) {
    for (const word *part = words + 1; part < words + 1 + WORDS_IN_A_PART * words[0];
         part += WORDS_IN_A_PART) {
        char *value = self->arrays.destinations[part[2]] + part[3];
        char *pulled = ADDRESS(part[4]), *shard = ADDRESS(part[5]);
        Piece piece = {
            .kind = (enum kind)part[0],
            .size = (size_t)part[1],
            .flags = IS_VARIABLE | (int)part[7],
            .is_final = 1,
            .divisor = (double)part[6],
            .result = shard,
            .base = pulled,
            .terms = &(Term){value, 1, 1},
            .term_count = 1,
            .order = &(word){OWN_GROUP},
            .order_count = 1,
            .outs = {shard, pulled, value},
            .out_count = 3,
        };
        *bytes += 8 * piece.size;
        if (sum_piece(&piece) < 0) return -1;
    }
    return 0;
}

static enum ending sync_chunks(Transfer *self, double spin_seconds) {
    Wait wait = {.spin_seconds = spin_seconds};
    size_t bytes = 0;
    for (Py_ssize_t next = self->done; self->done < self->count && !self->has_failed;) {
        if (bytes >= BYTES_IN_A_SLICE) return BLOCKED;
        word start = self->left[next];
        const word *locks = self->words + start + 1, lock_count = locks[-1];
        if (try_lock(locks, lock_count)) {
            self->has_failed = sync_parts(self, locks + lock_count, &bytes) < 0;
            unlock(locks, lock_count);
            self->left[next] = self->left[self->done];
            self->left[self->done++] = start;
            next = self->done;
        } else if (++next == self->count) {
            next = self->done;
            if (!keep_waiting(&wait)) return BLOCKED;
        }
    }
    if (self->has_failed) return UNDEFINED;
    self->done = 0;
    return AT_END;
}

static PyObject *run(PyObject *object, PyObject *seconds) {
    Transfer *self = (Transfer *)object;
    double spin_seconds = PyFloat_AsDouble(seconds);
    if (spin_seconds == -1 && PyErr_Occurred()) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(self->arrays.numbers); i++)
        if (!self->arrays.destinations[i]) return PyErr_Format(PyExc_ValueError, "not bound");
    enum ending ending;
    Py_BEGIN_ALLOW_THREADS
    ending = sync_chunks(self, spin_seconds);
    Py_END_ALLOW_THREADS
    if (ending == AT_END) return PyLong_FromLong(AT_END);
    // It comes with the first word of the chunk at fault, or of one that is left.
    return PyLong_FromLongLong(self->left[self->done - (ending == UNDEFINED)] << 2 | ending);
}

static PyObject *bind(PyObject *object, PyObject *arrays) {
    if (arrays_bind(&((Transfer *)object)->arrays, arrays, arrays) < 0) return NULL;
    Py_RETURN_NONE;
}

static void destroy(PyObject *object) {
    Transfer *self = (Transfer *)object;
    PyMem_Free(self->words);
    PyMem_Free(self->left);
    arrays_clear(&self->arrays);
    free_object(object);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(options)) {
    PyObject *words, *starts, *numbers, *least_bytes;
    if (!PyArg_ParseTuple(args, "OOOO", &words, &starts, &numbers, &least_bytes)) return NULL;
    Transfer *self = (Transfer *)PyType_GenericAlloc(type, 0);
    if (self && !((self->words = copy_words(words, NULL)) &&
                  (self->left = copy_words(starts, &self->count)) &&
                  arrays_init(&self->arrays, numbers, least_bytes) == 0))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"run", run, METH_O, "run(spin_seconds) -> ending. After BLOCKED, the next call goes on."},
    {"bind", bind, METH_O, "bind(arrays)"},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec transfer_spec = {
    "psvar._native.core.Transfer", sizeof(Transfer), 0, Py_TPFLAGS_DEFAULT, slots,
};
