#include "chunks.h"

#include "halves.h"
#include "patches.h"

#define FOR_EACH_PEER(peer) \
    for (Peer *peer = chunk->peers; peer < chunk->peers + chunk->peer_count; peer++)

void expand_patch(char *room, size_t size, size_t length) {
    char patch[LONGEST_PATCH];
    read_patch(room, size, memcpy(patch, room, length), length, 0);
}

void copy_pieces(const word *words, int is_packing) {
    for (const word *piece = words + 1; piece < words + 1 + 3 * words[0]; piece += 3)
        memcpy(ADDRESS(piece[is_packing]), ADDRESS(piece[!is_packing]), (size_t)piece[2]);
}

void send_chunk(Network *network, Chunk *chunk, int tag) {
    char *data = ADDRESS(chunk->is_owner ? chunk->result : chunk->partial);
    char *base = chunk->is_owner && chunk->has_base ? ADDRESS(chunk->spare) : NULL;
    size_t size = (size_t)(chunk->is_owner ? chunk->result_size : chunk->partial_size), length = 0;
    if (chunk->is_patched || !chunk->is_owner)
        length = write_patch(ADDRESS(chunk->patch), LONGEST_PATCH, data, base, size);
    chunk->is_patched = length > 0;
    if (!length && size && !chunk->is_owner && chunk->half_kind &&
        narrow_exactly((enum kind)chunk->half_kind, ADDRESS(chunk->patch), (void *)data, size / 4))
        length = size / 2 + 1;
    FOR_EACH_PEER(peer) {
        int is_patch = length && (!chunk->is_owner || peer->length < peer->size);
        send_data(network, SENDS, (int)peer->rank, tag, is_patch ? ADDRESS(chunk->patch) : data,
                  is_patch ? length : size, 1);
    }
}

void receive_chunk(Network *network, Chunk *chunk, int tag) {
    if (!chunk->is_owner) {
        chunk->peers->room = chunk->is_patched ? chunk->spare : chunk->result;
        chunk->peers->size = chunk->result_size;
    }
    FOR_EACH_PEER(peer)
    receive_data(network, (word)(intptr_t)chunk, (int)peer->rank, tag, ADDRESS(peer->room),
                 (size_t)peer->size, &peer->length);
}

void take_chunk(Chunk *chunk, const word *pieces) {
    char *result = ADDRESS(chunk->result), *spare = ADDRESS(chunk->spare);
    size_t size = (size_t)chunk->result_size, length = (size_t)chunk->peers->length;
    if (chunk->is_owner) {
        chunk->is_patched = 0;
        FOR_EACH_PEER(peer) {
            if (peer->length == peer->size / 2 + 1) {
                widen((enum kind)chunk->half_kind, (void *)ADDRESS(peer->room),
                      memcpy(spare, ADDRESS(peer->room), (size_t)peer->length),
                      (size_t)peer->size / 4);
                peer->length = peer->size;
            }
            if (peer->length == peer->size) continue;
            expand_patch(ADDRESS(peer->room), (size_t)peer->size, (size_t)peer->length);
            chunk->is_patched = 1;
        }
    }
    if (!chunk->is_patched) return;
    if (chunk->has_base) copy_pieces(pieces, 1);
    if (chunk->is_owner && chunk->has_base) memcpy(spare, result, size);
    if (!chunk->is_owner && length == size) memcpy(result, spare, size);
    if (!chunk->is_owner && length < size)
        read_patch(result, size, spare, length, (int)chunk->has_base);
}
