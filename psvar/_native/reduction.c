// Runs the tasks of a reduction. `_data/tasks.py` and `_data/tree_tasks.py` are the reference, and
// `_data/compiled.py` writes the words that are read here.
#include "chunks.h"
#include "patches.h"
#include "pieces.h"

#include <stdatomic.h>

enum task {
    IN_PYTHON,
    STAGE,
    COUNT_VOTES,
    AWAIT_VERDICT,
    SUM,
    UNPACK,
    POST_REDUCED,
    COPY_OUT,
    SEND,
    RECEIVE,
    AWAIT_RECEIVES,
    AWAIT_SENDS,
    LISTEN,
    AWAIT_ROOM,
    RECEIVE_FROM_TREE,
    SEND_ON_TREE,
};
// A rank's cells of the barrier, as in `_data/barrier.py`.
enum cell { STAGED, REDUCED, VETOED, TOTAL_WEIGHT, PROPOSAL, CELLS = 16, ROUND_BITS = 24 };
enum part { ABSENT, STREAMS, IS_BUFFERED };
enum { REQUESTS_KEPT = 128 };  // before a task looks for sends that have ended

typedef struct {
    PyObject_HEAD
    word *words, *starts;  // `starts` has each task's first word
    Py_ssize_t task_count, worker_count;
    Arrays arrays;
    Network *network;
    _Atomic word *cells;
    word *worker_cells, member_count, own_cells;
    int is_whole_job, has_failed, has_told_partial;
    // Of the run under way:
    word number, signature;
    double weight, given_total;  // the latter is negative in a vote
    double *weights;
    char *parts;
    Term *terms;
    size_t bytes_done;
} Reduction;

static word load(const Reduction *self, word cell) {
    return atomic_load_explicit(self->cells + cell, memory_order_acquire);
}

static void store(Reduction *self, word cell, word value) {
    atomic_store_explicit(self->cells + self->own_cells + cell, value, memory_order_release);
}

static void store_float(Reduction *self, word cell, double value) {
    word bits;
    memcpy(&bits, &value, sizeof bits);
    store(self, cell, bits);
}

static double load_float(const Reduction *self, word cell) {
    word bits = load(self, cell);
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static word count_of(const Reduction *self, word rounds) {
    return (self->number << ROUND_BITS) + rounds;
}

static int have_reached(const Reduction *self, const word *cells, word count, word rounds) {
    for (word i = 0; i < count; i++)
        if (load(self, cells[i]) < count_of(self, rounds)) return 0;
    return 1;
}

static int have_staged(const Reduction *self, word rounds) {
    return have_reached(self, self->worker_cells, self->worker_count, rounds);
}

static int is_vetoed(const Reduction *self) {
    for (word member = 0; member < self->member_count; member++)
        if (load(self, member * CELLS + VETOED) == self->number) return 1;
    return 0;
}

static word proposal_cell(const Reduction *self) { return PROPOSAL + 2 * (self->number & 1); }

// Words: a count, and for each copy a shared address, an array, an offset in that, and a length.
static void copy_all(Reduction *self, const word *words, int is_out) {
    char **arrays = is_out ? self->arrays.destinations : self->arrays.sources;
    for (const word *copy = words + 1; copy < words + 1 + 4 * words[0]; copy += 4) {
        if (!arrays[copy[1]]) continue;
        char *shared = ADDRESS(copy[0]), *own = arrays[copy[1]] + copy[2];
        memcpy(is_out ? own : shared, is_out ? shared : own, (size_t)copy[3]);
        self->bytes_done += (size_t)copy[3];
    }
}

static void stage(Reduction *self, const word *words) {
    word rounds = words[0], proposes = words[1], streams = words[2];
    copy_all(self, words + 3, 0);
    if (proposes) {
        store(self, proposal_cell(self), self->signature << 1 | streams);
        store_float(self, proposal_cell(self) + 1, self->weight);
    }
    store(self, STAGED, count_of(self, rounds));
}

static enum ending count_votes(Reduction *self) {
    if (!have_staged(self, 1)) return is_vetoed(self) ? LOST : BLOCKED;
    for (Py_ssize_t i = 0; i < self->worker_count; i++) {
        word place = self->worker_cells[i] + proposal_cell(self), proposal = load(self, place);
        if (proposal >> 1 != self->signature) return LOST;
        self->parts[i] = proposal & 1 ? STREAMS : IS_BUFFERED;
        self->weights[i] = load_float(self, place + 1);
    }
    return AT_END;
}

static double group_weight(const Reduction *self) {
    double total = 0;
    for (Py_ssize_t i = 0; i < self->worker_count; i++) total += self->weights[i];
    return total;
}

static double total_weight(const Reduction *self) {
    if (self->given_total >= 0) return self->given_total;
    return self->is_whole_job ? group_weight(self) : load_float(self, TOTAL_WEIGHT);
}

// Reads one piece's words, and returns those that follow.
static const word *read_piece(Reduction *self, const word *words, Piece *piece) {
    word own_worker = words[5], own_array = words[6], own_offset = words[7];
    const word *slots = words + 9, *buffered = slots + self->worker_count;
    piece->kind = (enum kind)words[0];
    piece->size = (size_t)words[1];
    piece->flags = (int)words[2];
    piece->result = piece->base = ADDRESS(words[3]);
    piece->carry = (double *)(void *)ADDRESS(words[8]);
    piece->divisor = piece->is_final && piece->flags & IS_MEAN ? total_weight(self) : 1;
    piece->has_readers = piece->is_final && self->is_whole_job && self->worker_count > 1;
    piece->terms = self->terms;
    piece->term_count = piece->out_count = 0;
    for (Py_ssize_t i = 0; i < self->worker_count; i++) {
        if (self->parts[i] == ABSENT || !slots[i])
            continue;  // only the root of a broadcast has a slot
        int streams = self->parts[i] == STREAMS, is_variable = piece->flags & IS_VARIABLE;
        Term *term = self->terms + piece->term_count++;
        term->data = ADDRESS(streams ? slots[i] : buffered[i]);
        if (streams && i == own_worker) term->data = self->arrays.sources[own_array] + own_offset;
        term->is_value = streams && is_variable;
        term->weight = piece->flags & IS_MEAN || !is_variable ? self->weights[i] : 1;
    }
    if (piece->is_final) piece->outs[piece->out_count++] = ADDRESS(words[3]);
    if (words[4]) piece->outs[piece->out_count++] = ADDRESS(words[4]);
    if (piece->is_final && own_worker >= 0 && self->arrays.destinations[own_array])
        piece->outs[piece->out_count++] = self->arrays.destinations[own_array] + own_offset;
    piece->order_count = buffered[self->worker_count];
    piece->order = buffered + self->worker_count + 1;
    return piece->order + piece->order_count;
}

static enum ending sum(Reduction *self, const word *words) {
    if (self->has_failed) return UNDEFINED;
    if (!have_staged(self, words[0] + 1)) return BLOCKED;
    Piece piece = {.is_final = (int)words[1]};
    const word *next = words + 3;
    for (word i = 0; i < words[2]; i++) {
        next = read_piece(self, next, &piece);
        self->bytes_done += 8 * piece.size;
        if (sum_piece(&piece) < 0) {
            self->has_failed = 1;  // as it is half done, it must not run again
            return UNDEFINED;
        }
    }
    return AT_END;
}

// Words: a `Chunk`, and the part of the tag that names it.
static void exchange_chunk(Reduction *self, const word *words, int is_send) {
    Chunk *chunk = (Chunk *)(void *)ADDRESS(words[0]);
    int tag = (int)(words[1] + 64 * (self->number % 128));
    if (is_send && self->network->count > REQUESTS_KEPT) is_done(self->network, SENDS);
    if (is_send)
        send_chunk(self->network, chunk, tag);
    else
        receive_chunk(self->network, chunk, tag);
}

typedef struct {
    word number, signature;
    double weight;
    word size, patch_length;
} Header;

enum { HEADER_BYTES = 64 };

// Words: a count, and for each link its sender, room and size.
#define FOR_EACH_LINK(link, words) \
    for (const word *link = (words) + 1; link < (words) + 1 + 3 * (words)[0]; link += 3)

// Returns whether this exchange's data has arrived. That of a lost vote is dropped.
static int has_arrived(Reduction *self, const word *link) {
    while (link_is_done(self->network, (int)link[0], ADDRESS(link[1]), (size_t)link[2])) {
        word number = ((const Header *)(void *)ADDRESS(link[1]))->number;
        if (number >= self->number) return number == self->number;
        self->network->links[link[0]].state = IDLE;
        link_listen(self->network, (int)link[0], ADDRESS(link[1]), (size_t)link[2]);
    }
    return 0;
}

static void listen_to_all(Reduction *self, const word *links) {
    FOR_EACH_LINK (link, links) {
        has_arrived(self, link);
        link_listen(self->network, (int)link[0], ADDRESS(link[1]), (size_t)link[2]);
    }
    store_float(self, TOTAL_WEIGHT, group_weight(self));
}

static enum ending await_room(Reduction *self, const word *links) {
    if (is_done(self->network, LAST_PARTIAL)) return AT_END;
    FOR_EACH_LINK (link, links) has_arrived(self, link);
    return is_vetoed(self) ? LOST : BLOCKED;
}

// The first `count` links are the senders.
static enum ending receive_from_tree(Reduction *self, word own_place, word count,
                                     const word *links) {
    word missing = 0, place = 0;
    FOR_EACH_LINK (link, links)
        if (place++ < count || missing) missing += !has_arrived(self, link);
    if (missing) return is_vetoed(self) ? LOST : BLOCKED;
    double total = 0;
    int is_agreed = 1;
    for (place = 0; place <= count; place++) {
        if (place == own_place) total += load_float(self, TOTAL_WEIGHT);
        if (place == count) break;
        const word *link = links + 1 + 3 * place;
        const Header *header = (const Header *)(void *)ADDRESS(link[1]);
        self->network->links[link[0]].state = IDLE;
        is_agreed &= header->signature == self->signature;
        total += header->weight;
        if (header->patch_length)
            expand_patch(ADDRESS(link[1]) + HEADER_BYTES, (size_t)header->size,
                         (size_t)header->patch_length);
    }
    store_float(self, TOTAL_WEIGHT, total);
    return is_agreed ? AT_END : LOST;
}

// Words: is it a partial sum, its room and size, the room for a patch, a count, and ranks.
static void send_on_tree(Reduction *self, const word *words) {
    size_t size = (size_t)words[2],
           length = write_patch(ADDRESS(words[3]) + HEADER_BYTES, LONGEST_PATCH,
                                ADDRESS(words[1]) + HEADER_BYTES, NULL, size);
    Header header = {self->number, self->signature, load_float(self, TOTAL_WEIGHT), words[2],
                     (word)length};
    char *sent = memcpy(ADDRESS(words[length ? 3 : 1]), &header, sizeof header);
    for (const word *rank = words + 5; rank < words + 5 + words[4]; rank++)
        send_data(self->network, words[0] ? LAST_PARTIAL : SENDS, (int)*rank, TREE_TAG, sent,
                  HEADER_BYTES + (length ? length : size), 0);
    self->has_told_partial |= (int)words[0];
}

static enum ending await_sends(Reduction *self) {
    if (!is_done(self->network, SENDS)) return BLOCKED;
    if (self->has_told_partial && !is_done(self->network, LAST_PARTIAL)) return BLOCKED;
    self->has_told_partial = 0;
    return AT_END;
}

static enum ending try_task(Reduction *self, const word *words) {
    switch (*words++) {
        case SEND:
        case RECEIVE:
            exchange_chunk(self, words, words[-1] == SEND);
            break;
        case AWAIT_RECEIVES:
            if (!is_done(self->network, words[0]) || !have_staged(self, words[1] + 1))
                return BLOCKED;
            take_chunk((Chunk *)(void *)ADDRESS(words[0]), words + 2);
            break;
        case AWAIT_SENDS:
            return await_sends(self);
        case LISTEN:
            listen_to_all(self, words);
            break;
        case AWAIT_ROOM:
            return await_room(self, words);
        case RECEIVE_FROM_TREE:
            return receive_from_tree(self, words[0], words[1], words + 2);
        case SEND_ON_TREE:
            send_on_tree(self, words);
            break;
        case STAGE:
            stage(self, words);
            break;
        case COUNT_VOTES:
            return count_votes(self);
        case AWAIT_VERDICT:
            return have_reached(self, words, 1, 1) ? AT_END : is_vetoed(self) ? LOST : BLOCKED;
        case SUM:
            return sum(self, words);
        case UNPACK:
            copy_pieces(words, 0);
            break;
        case POST_REDUCED:
            store(self, REDUCED, count_of(self, words[0]));
            break;
        case COPY_OUT:
            if (!have_reached(self, words + 2, words[1], words[0])) return BLOCKED;
            copy_all(self, words + 2 + words[1], 1);
    }
    return AT_END;
}

static enum ending run_tasks(Reduction *self, Py_ssize_t *position, double spin_seconds) {
    Wait wait = {.spin_seconds = spin_seconds};
    self->bytes_done = 0;
    while (*position < self->task_count && self->words[self->starts[*position]] != IN_PYTHON) {
        if (self->bytes_done >= BYTES_IN_A_SLICE || (self->network && self->network->error))
            return BLOCKED;
        enum ending ending = try_task(self, self->words + self->starts[*position]);
        if (ending == AT_END) {
            ++*position;
            wait.spins = 0;
        } else if (ending != BLOCKED || !keep_waiting(&wait)) {
            return ending;
        }
    }
    return AT_END;
}

static PyObject *run(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Reduction *self = (Reduction *)object;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "run takes 5 arguments");
    Py_ssize_t position = PyLong_AsSsize_t(args[0]);
    self->number = PyLong_AsLongLong(args[1]);
    self->signature = PyLong_AsLongLong(args[2]);
    self->weight = PyFloat_AsDouble(args[3]);
    double spin_seconds = PyFloat_AsDouble(args[4]);
    if (PyErr_Occurred()) return NULL;
    if (position < 0) return PyErr_Format(PyExc_IndexError, "no such task");
    enum ending ending;
    Py_BEGIN_ALLOW_THREADS
    ending = run_tasks(self, &position, spin_seconds);
    Py_END_ALLOW_THREADS
    if (self->network && self->network->error)
        return PyErr_Format(PyExc_RuntimeError, "MPI has failed with error %d",
                            self->network->error);
    return PyLong_FromSsize_t(position << 2 | ending);
}

static PyObject *bind(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "bind takes 2 arguments");
    if (arrays_bind(&((Reduction *)object)->arrays, args[0], args[1]) < 0) return NULL;
    Py_RETURN_NONE;
}

static PyObject *decide(PyObject *object, PyObject *args) {
    Reduction *self = (Reduction *)object;
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!d", &PyList_Type, &parts, &self->given_total)) return NULL;
    for (Py_ssize_t i = 0; i < self->worker_count; i++) {
        PyObject *part = PyList_GetItem(parts, i);
        if (!part || !PyArg_ParseTuple(part, "bd", self->parts + i, self->weights + i)) return NULL;
    }
    Py_RETURN_NONE;
}

static void destroy(PyObject *object) {
    Reduction *self = (Reduction *)object;
    void *owned[] = {self->words,   self->starts, self->worker_cells,
                     self->weights, self->parts,  self->terms};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) PyMem_Free(owned[i]);
    arrays_clear(&self->arrays);
    Py_XDECREF((PyObject *)self->network);
    free_object(object);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(options)) {
    PyObject *words, *starts, *numbers, *least_bytes, *worker_cells, *network;
    long long cells, members, own_cells;
    int is_whole_job;
    if (!PyArg_ParseTuple(args, "OOOOLLLOpO", &words, &starts, &numbers, &least_bytes, &cells,
                          &members, &own_cells, &worker_cells, &is_whole_job, &network))
        return NULL;
    Reduction *self = (Reduction *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->cells = (_Atomic word *)(void *)ADDRESS(cells);
    self->member_count = members;
    self->own_cells = own_cells;
    self->is_whole_job = is_whole_job;
    self->given_total = -1;
    self->network = network == Py_None ? NULL : (Network *)Py_NewRef(network);
    if ((self->words = copy_words(words, NULL)) &&
        (self->starts = copy_words(starts, &self->task_count)) &&
        (self->worker_cells = copy_words(worker_cells, &self->worker_count)) &&
        arrays_init(&self->arrays, numbers, least_bytes) == 0) {
        size_t count = (size_t)self->worker_count + 1;
        self->weights = PyMem_Calloc(count, sizeof(double));
        self->parts = PyMem_Calloc(count, 1);
        self->terms = PyMem_Calloc(count, sizeof(Term));
        if (self->weights && self->parts && self->terms) return (PyObject *)self;
        PyErr_NoMemory();
    }
    Py_DECREF(self);
    return NULL;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL,
     "run(position, number, signature, weight, spin_seconds) -> next position << 2 | ending"},
    {"bind", (PyCFunction)(void (*)(void))bind, METH_FASTCALL, "bind(sources, destinations)"},
    {"decide", decide, METH_VARARGS, "decide([(part, weight) for each worker], total weight)"},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec reduction_spec = {
    "psvar._native.core.Reduction", sizeof(Reduction), 0, Py_TPFLAGS_DEFAULT, slots,
};
