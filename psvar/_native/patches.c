#include "patches.h"

#include "operands.h"

enum { SAMPLES = 64, ENTRY_BYTES = 6, LONGEST_GAP = 1 << 16, WORDS_AT_ONCE = 64 };

static uint64_t sample(const char *data, size_t size, uint32_t number) {
    return ((const any_u64 *)data)[(uint64_t)(number * 2654435761u) * (size / 8) >> 32];
}

// Whether most samples are as in the base, or else alike (Boyer and Moore's majority vote).
static int looks_sparse(const char *data, const char *base, size_t size, uint64_t *background) {
    int lead = 0, same = 0;
    for (uint32_t i = 0; i < SAMPLES && !base; i++) {
        uint64_t bits = sample(data, size, i);
        if (!lead) *background = bits;
        lead += bits == *background ? 1 : -1;
    }
    if (*background & ~0x8000800080008000 && ~*background >> 58 & 31) return 0;
    for (uint32_t i = 0; i < SAMPLES; i++)
        same += sample(data, size, i) == (base ? sample(base, size, i) : *background);
    return same > SAMPLES / 2;
}

// Has a bit for each of these words that differs.
INLINE uint64_t differences(const any_u32 *words, const any_u32 *before, size_t count) {
    uint32_t halves[2] = {0, 0};
    if (count == WORDS_AT_ONCE)  // in a form that the compiler vectorizes
        for (uint32_t i = 0; i < 32; i++) {
            halves[0] |= (uint32_t)(words[i] != before[i]) << i;
            halves[1] |= (uint32_t)(words[32 + i] != before[32 + i]) << i;
        }
    else
        for (size_t i = 0; i < count; i++)
            halves[i / 32] |= (uint32_t)(words[i] != before[i]) << i % 32;
    return (uint64_t)halves[1] << 32 | halves[0];
}

// Returns the end of the entries, or NULL if they would go beyond `end`.
VECTORIZED static char *list_words(char *out, const char *end, const any_u32 *words,
                                   const any_u32 *base, uint64_t background, size_t total) {
    uint32_t filler[WORDS_AT_ONCE];
    for (size_t i = 0; i < WORDS_AT_ONCE; i += 2) memcpy(filler + i, &background, 8);
    for (size_t at = 0, next = 0; at < total; at += WORDS_AT_ONCE) {
        size_t count = total - at < WORDS_AT_ONCE ? total - at : WORDS_AT_ONCE;
        uint64_t left = differences(words + at, base ? base + at : filler, count);
        left |= (uint64_t)((at + count) % LONGEST_GAP == 0) << 63;
        for (; left; left &= left - 1, out += ENTRY_BYTES) {
            if (end - out < ENTRY_BYTES) return NULL;
            size_t place = at + (size_t)__builtin_ctzll(left);
            uint16_t gap = (uint16_t)(place - next);
            memcpy(out, &gap, 2);
            memcpy(out + 2, words + place, 4);
            next = place + 1;
        }
    }
    return out;
}

size_t write_patch(char *room, size_t room_size, const char *data, const char *base, size_t size) {
    size_t most = room_size < size / 2 ? room_size : size / 2, rest = size % 4;
    uint64_t background = 0;
    if (most < 8 + rest || !looks_sparse(data, base, size, &background)) return 0;
    char *end = list_words(room + 8, room + most - rest, (const any_u32 *)data,
                           (const any_u32 *)base, background, size / 4);
    if (!end) return 0;
    memcpy(room, &background, 8);
    memcpy(end, data + size - rest, rest);
    return (size_t)(end - room) + rest;
}

VECTORIZED static void fill(char *data, size_t size, uint64_t background) {
    for (size_t i = 0; i < size / 8; i++) ((any_u64 *)data)[i] = background;
    memcpy(data + size / 8 * 8, &background, size % 8);
}

int read_patch(char *data, size_t size, const char *patch, size_t length, int has_base) {
    size_t rest = size % 4, place = 0;
    if (length < 8 + rest || (length - 8 - rest) % ENTRY_BYTES) return -1;
    if (!has_base) fill(data, size, *(const any_u64 *)patch);
    for (const char *entry = patch + 8; entry < patch + length - rest; entry += ENTRY_BYTES) {
        uint16_t gap;
        memcpy(&gap, entry, 2);
        if ((place += gap) >= size / 4) return -1;
        memcpy(data + 4 * place++, entry + 2, 4);
    }
    memcpy(data + size - rest, patch + length - rest, rest);
    return 0;
}

static PyObject *write_one(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer room, data, base;
    if (!PyArg_ParseTuple(args, "w*y*z*", &room, &data, &base)) return NULL;
    Call call = {0};
    size_t length = 0, size = (size_t)data.len;
    require(!base.buf || base.len == data.len, "the base has another length");
    if (begin_work(&call, size))
        length = write_patch(room.buf, (size_t)room.len, data.buf, base.buf, size);
    PyObject *result = end_call(&call, length);
    PyBuffer_Release(&room), PyBuffer_Release(&data), PyBuffer_Release(&base);
    return result;
}

static PyObject *read_one(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, patch;
    int has_base;
    if (!PyArg_ParseTuple(args, "w*y*p", &data, &patch, &has_base)) return NULL;
    int status = read_patch(data.buf, (size_t)data.len, patch.buf, (size_t)patch.len, has_base);
    PyBuffer_Release(&data), PyBuffer_Release(&patch);
    require(status == 0, "the patch does not fit its array");
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef patch_functions[] = {
    {"write_patch", write_one, METH_VARARGS, "write_patch(room, data, base) -> length, or 0"},
    {"read_patch", read_one, METH_VARARGS, "read_patch(data, patch, has_base)"},
    {NULL, NULL, 0, NULL},
};
