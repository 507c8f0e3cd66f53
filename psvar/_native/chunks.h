// A chunk's way between groups, whole or as a patch. `_data/chunk_sums.py` is the reference.
#pragma once

#include "network.h"

typedef struct {
    word rank, room, size;  // for its partial sum
    word length;            // of what has come from it
} Peer;

// Words that `_data/compiled.py` has written. Its peers are the other groups' reducers, or its
// owner.
typedef struct {
    word is_owner, has_base, result, result_size, partial, partial_size, spare, patch;
    word half_kind;   // of its values, if they are half floats
    word is_patched;  // whether a partial sum was
    word peer_count;
    Peer peers[];
} Chunk;

enum { LONGEST_PATCH = 60 << 10 };  // as in `_data/patches.py`

// Replaces the patch at the start of `room` by what it stands for.
void expand_patch(char *room, size_t size, size_t length);
// Words: a count, and for each piece its own place, its place in the chunk, and its length.
void copy_pieces(const word *words, int is_packing);

void send_chunk(Network *network, Chunk *chunk, int tag);
void receive_chunk(Network *network, Chunk *chunk, int tag);
void take_chunk(Chunk *chunk, const word *pieces);
