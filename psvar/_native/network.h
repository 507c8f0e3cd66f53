// One rank's data on its way. Requests are waited for in groups, which the caller numbers.
#pragma once

#include "core.h"

#include <stdlib.h>

enum { TREE_TAG = 0 };
enum group { SENDS = -1, LAST_PARTIAL = -2, FIRST_LINK = -3 };

typedef void (*Function)(void);

typedef struct {
    union {
        int narrow;
        void *wide;
    } handle;
    word group;
    int is_send, is_remote, is_cancelled;
    word *length, size;  // for a part of a chunk: what has come of that so far, and its own room
} Request;

// A receive along the tree, which stays posted when its vote is lost.
typedef struct {
    enum { IDLE, LISTENING, ARRIVED } state;
    size_t received;
} Link;

typedef struct {
    PyObject_HEAD
    Function isend, irecv, get_count;
    int (*test)(void *, int *, void *), (*cancel)(void *);
    uint64_t comm, byte;
    int has_wide_handles, error;
    word status[16];  // more than any MPI needs
    size_t eager_part, largest_cut;
    Py_ssize_t size;
    word *is_remote, *sent_to, posted, messages_sent, bytes_sent, bytes_received;
    Link *links;  // by sender
    Request *requests;
    size_t count, capacity;
} Network;

void send_data(Network *self, word group, int rank, int tag, char *data, size_t size, int fills);
// Once it is done, `length` has that of the data.
void receive_data(Network *self, word group, int rank, int tag, char *room, size_t size,
                  word *length);
int is_done(Network *self, word group);
void link_listen(Network *self, int rank, char *room, size_t size);
int link_is_done(Network *self, int rank, char *room, size_t size);
