// Sends and receives the data of reductions, as `_transport/mpi.py` does.
//
// It needs no MPI header: Python passes the library's functions and handles. A handle is an int
// in MPICH and its relatives, and a pointer in Open MPI and in the standard ABI.
#include "network.h"

#define CALL(self, function, ...)                                                      \
    ((self)->has_wide_handles                                                          \
         ? ((int (*)(void *, int, void *, int, int, void *, void *))(self)->function)( \
               data, (int)size, (void *)(intptr_t)(self)->byte, __VA_ARGS__,           \
               (void *)(intptr_t)(self)->comm, &request->handle)                       \
         : ((int (*)(void *, int, int, int, int, int, void *))(self)->function)(       \
               data, (int)size, (int)(self)->byte, __VA_ARGS__, (int)(self)->comm,     \
               &request->handle))

enum { FIRST_DATA_TAG = 2 };

static void start(Network *self, int is_send, word group, int rank, int tag, char *data,
                  size_t size) {
    if (self->count == self->capacity) {
        Request *more = realloc(self->requests, (2 * self->capacity + 16) * sizeof(Request));
        self->error |= !more;
        if (!more) return;
        self->requests = more;
        self->capacity = 2 * self->capacity + 16;
    }
    Request *request = self->requests + self->count;
    *request = (Request){.group = group, .is_send = is_send};
    tag += FIRST_DATA_TAG;
    int error = is_send ? CALL(self, isend, rank, tag) : CALL(self, irecv, rank, tag);
    self->count += !error;
    self->error |= error;
    *(is_send ? self->sent_to + rank : &self->posted) += 1;
}

static size_t step_of(const Network *self, int rank, size_t size, int fills) {
    return self->is_remote[rank] && (!fills || size <= self->largest_cut) ? self->eager_part
                                                                          : 1 << 30;
}

void send_data(Network *self, word group, int rank, int tag, char *data, size_t size, int fills) {
    size_t step = step_of(self, rank, size, fills), done = 0, part;
    do {  // Where the length is not known, the last part is not full, though it may be empty.
        part = size - done < step ? size - done : step;
        start(self, 1, group, rank, tag, data + done, part);
        done += part;
    } while (fills ? done < size : part == step);
    self->messages_sent += 1;
    self->bytes_sent += self->is_remote[rank] ? (word)size : 0;
}

void receive_data(Network *self, word group, int rank, int tag, char *room, size_t size,
                  word *length) {
    size_t step = step_of(self, rank, size, 1), done = 0;
    *length = 0;
    do {
        size_t part = size - done < step ? size - done : step;
        start(self, 0, group, rank, tag, room + done, part);
        if (self->error) return;
        Request *request = self->requests + self->count - 1;
        request->length = length;
        request->size = (word)part;
        request->is_remote = (int)self->is_remote[rank];
    } while ((done += step) < size);
}

// Of the request that has just ended.
static int received_bytes(Network *self) {
    int count = 0;
    self->error |= self->has_wide_handles ? ((int (*)(void *, void *, int *))self->get_count)(
                                                self->status, (void *)(intptr_t)self->byte, &count)
                                          : ((int (*)(void *, int, int *))self->get_count)(
                                                self->status, (int)self->byte, &count);
    return count;
}

// After a part that is not full, no other will come.
static void end_part(Network *self, Request *part) {
    int count = received_bytes(self);
    *part->length += count;
    self->bytes_received += part->is_remote ? count : 0;
    for (Request *later = part + 1; count < part->size && later < self->requests + self->count &&
                                    later->length == part->length;
         later++) {
        self->error |= self->cancel(&later->handle);
        later->is_cancelled = 1;
    }
}

int is_done(Network *self, word group) {
    for (size_t i = 0; i < self->count;) {
        if (self->requests[i].group != group) {
            i++;
            continue;
        }
        int has_ended = 0;
        self->error |= self->test(&self->requests[i].handle, &has_ended, self->status);
        if (!has_ended) return 0;
        if (self->requests[i].is_cancelled)
            self->posted -= 1;
        else if (self->requests[i].length)
            end_part(self, self->requests + i);
        memmove(self->requests + i, self->requests + i + 1, (--self->count - i) * sizeof(Request));
    }
    return 1;
}

static word group_of(int rank) { return FIRST_LINK - rank; }

static void post_next_part(Network *self, int rank, char *room, size_t size) {
    size_t step = step_of(self, rank, size, 0), left = size - self->links[rank].received;
    start(self, 0, group_of(rank), rank, TREE_TAG, room + self->links[rank].received,
          left < step ? left : step);
}

void link_listen(Network *self, int rank, char *room, size_t size) {
    if (self->links[rank].state != IDLE) return;
    self->links[rank] = (Link){.state = LISTENING};
    post_next_part(self, rank, room, size);
}

int link_is_done(Network *self, int rank, char *room, size_t size) {
    Link *link = self->links + rank;
    while (link->state == LISTENING && !self->error && is_done(self, group_of(rank))) {
        int count = received_bytes(self);
        link->received += (size_t)count;
        self->bytes_received += self->is_remote[rank] ? count : 0;
        if ((size_t)count == step_of(self, rank, size, 0))
            post_next_part(self, rank, room, size);
        else
            link->state = ARRIVED;
    }
    return link->state == ARRIVED;
}

static PyObject *counters(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Network *self = (Network *)object;
    return Py_BuildValue("LLL", (long long)self->messages_sent, (long long)self->bytes_sent,
                         (long long)self->bytes_received);
}

static int append(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static PyObject *hand_over(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Network *self = (Network *)object;
    PyObject *sent_to = PyList_New(0), *requests = PyList_New(0);
    int status = sent_to && requests ? 0 : -1;
    for (Py_ssize_t rank = 0; rank < self->size && !status; rank++)
        status = append(sent_to, PyLong_FromLongLong(self->sent_to[rank]));
    for (Request *each = self->requests; each < self->requests + self->count && !status; each++) {
        unsigned long long handle =
            self->has_wide_handles ? (uintptr_t)each->handle.wide : (unsigned)each->handle.narrow;
        status = append(requests, Py_BuildValue("Ki", handle, each->is_send));
    }
    self->count = 0;
    PyObject *result =
        status ? NULL : Py_BuildValue("OLO", sent_to, (long long)self->posted, requests);
    Py_XDECREF(sent_to);
    Py_XDECREF(requests);
    return result;
}

static void destroy(PyObject *object) {
    Network *self = (Network *)object;
    free(self->requests);
    PyMem_Free(self->is_remote);
    PyMem_Free(self->sent_to);
    PyMem_Free(self->links);
    free_object(object);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(options)) {
    unsigned long long isend, irecv, test, get_count, cancel, comm, byte;
    PyObject *is_remote;
    Py_ssize_t eager_part, largest_cut;
    int has_wide_handles;
    if (!PyArg_ParseTuple(args, "KKKKKKKpOnn", &isend, &irecv, &test, &get_count, &cancel, &comm,
                          &byte, &has_wide_handles, &is_remote, &eager_part, &largest_cut))
        return NULL;
    Network *self = (Network *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->isend = (Function)(uintptr_t)isend;
    self->irecv = (Function)(uintptr_t)irecv;
    self->get_count = (Function)(uintptr_t)get_count;
    self->test = (int (*)(void *, int *, void *))(uintptr_t)test;
    self->cancel = (int (*)(void *))(uintptr_t)cancel;
    self->comm = comm;
    self->byte = byte;
    self->has_wide_handles = has_wide_handles;
    self->eager_part = (size_t)eager_part;
    self->largest_cut = (size_t)largest_cut;
    if ((self->is_remote = copy_words(is_remote, &self->size))) {
        self->sent_to = PyMem_Calloc((size_t)self->size + 1, sizeof(word));
        self->links = PyMem_Calloc((size_t)self->size + 1, sizeof(Link));
        if (self->sent_to && self->links) return (PyObject *)self;
        PyErr_NoMemory();
    }
    Py_DECREF(self);
    return NULL;
}

static PyMethodDef methods[] = {
    {"counters", counters, METH_NOARGS, "-> messages sent, and bytes to and from other hosts"},
    {"hand_over", hand_over, METH_NOARGS,
     "At the job's end -> parts sent to each rank, receives posted, [(handle, is a send)] left"},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec network_spec = {
    "psvar._native.core.Network", sizeof(Network), 0, Py_TPFLAGS_DEFAULT, slots,
};
