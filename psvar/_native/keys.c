// The keys of tables: groups those of a call by server, and looks them up in an open table's
// index. `_data/tables/row_kernels.py` is the reference.
#include "operands.h"

// A key takes about as long as this many bytes of a row.
enum { BYTES_FOR_A_KEY = 64, KEYS_AHEAD = 32, CACHED_BITS = 16 };
static const uint64_t EMPTY = UINT64_MAX, LOW_BITS = UINT32_MAX;

static inline uint64_t mix(uint64_t key) {
    key += 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return key ^ key >> 31;
}

// As in `_protocol/range_map.py`.
static inline uint32_t turn(uint64_t round) {
    uint32_t mixed = (uint32_t)round * 0x9E3779B1u;
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
    return mixed ^ mixed >> 16;
}

static inline uint64_t server_of(uint64_t key, uint64_t count, int is_open, int shift) {
    if (is_open) return (mix(key) >> 32) * count >> 32;
    key >>= shift;
    if (count & (count - 1)) return (key + turn(key / count)) % count;
    return (key + turn(key >> __builtin_ctzll(count))) & (count - 1);
}

// Distinct keys have numbers from 1, in the order in which they first come.
typedef struct {
    size_t count;
    uint32_t *cells;                      // a hash table of numbers, with 0 for none
    uint64_t *keys, *positions, *places;  // by number
} Seen;

static int bits_for(size_t keys) {
    int bits = 2;
    while ((size_t)1 << bits < 4 * keys) bits++;
    return bits;
}

// Goes on with one table's keys, from `start` to `stop`.
static size_t number_keys(Words keys, size_t start, size_t stop, Seen seen, Words numbers) {
    int bits = bits_for(stop - start);
    size_t count = seen.count, mask = ((size_t)1 << bits) - 1;
    memset(seen.cells, 0, (mask + 1) * sizeof *seen.cells);
    for (size_t i = start; i < stop; i++) {
        if (bits > CACHED_BITS && i + KEYS_AHEAD < stop)
            __builtin_prefetch(seen.cells + (mix(keys.at[i + KEYS_AHEAD]) >> (64 - bits)));
        // Repeats come at random, so no branch depends on them: an empty cell matches any key.
        uint64_t key = seen.keys[0] = keys.at[i];
        size_t cell = mix(key) >> (64 - bits);
        while (seen.keys[seen.cells[cell]] != key) cell = (cell + 1) & mask;
        size_t number = seen.cells[cell], is_new = !number;
        seen.keys[count + 1] = key;
        seen.positions[count + 1] = i;
        count += is_new;
        numbers.at[i] = seen.cells[cell] = (uint32_t)(number + count * is_new);
    }
    return count;
}

// At first `places` has each key's group: that of its server and table.
static void group_keys(Seen seen, Words distinct, Words first, Words ends) {
    if (ends.count == 1) {
        ends.at[0] = seen.count;
        memcpy(distinct.at, seen.keys + 1, seen.count * sizeof(uint64_t));
        memcpy(first.at, seen.positions + 1, seen.count * sizeof(uint64_t));
        for (size_t number = 1; number <= seen.count; number++) seen.places[number] = number - 1;
        return;
    }
    for (size_t group = 0; group < ends.count; group++) ends.at[group] = 0;
    for (size_t number = 1; number <= seen.count; number++) ends.at[seen.places[number]]++;
    for (size_t group = 0, start = 0; group < ends.count; group++) {
        size_t size = ends.at[group];
        ends.at[group] = start;
        start += size;
    }
    for (size_t number = 1; number <= seen.count; number++) {
        size_t place = seen.places[number] = ends.at[seen.places[number]]++;
        distinct.at[place] = seen.keys[number];
        first.at[place] = seen.positions[number];
    }
}

static int add_up_to(Words sizes, size_t total) {
    for (size_t i = 0; i < sizes.count; i++) {
        if (sizes.at[i] > total) return 0;
        total -= sizes.at[i];
    }
    return sizes.count && !total;
}

static PyObject *arrange(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[6];
    int is_open, shift = 0;
    if (!PyArg_ParseTuple(args, "OOpOOOO|i", given, given + 1, &is_open, given + 2, given + 3,
                          given + 4, given + 5, &shift))
        return NULL;
    Call call = {0};
    Words keys = take_words(&call, given[0], READS), sizes = take_words(&call, given[1], READS);
    Words distinct = take_words(&call, given[2], WRITES);
    Words first = take_words(&call, given[3], WRITES), places = take_words(&call, given[4], WRITES);
    Words ends = take_words(&call, given[5], WRITES);
    require(distinct.count == keys.count && first.count == keys.count && places.count == keys.count,
            "the results need as much room as the keys");
    require(keys.count < UINT32_MAX, "there are too many keys");
    require(0 <= shift && shift < 64, "the shift is not valid");
    require(add_up_to(sizes, keys.count), "the tables' sizes do not add up to the keys");
    size_t servers = sizes.count ? ends.count / sizes.count : 0;
    require(0 < servers && servers < UINT32_MAX && servers * sizes.count == ends.count,
            "the number of servers is not valid");
    Seen seen = {0};
    seen.cells = take_room(&call, (size_t)1 << bits_for(keys.count), sizeof(uint32_t));
    seen.keys = take_room(&call, keys.count + 1, sizeof(uint64_t));
    seen.positions = take_room(&call, keys.count + 1, sizeof(uint64_t));
    seen.places = take_room(&call, keys.count + 1, sizeof(uint64_t));
    if (begin_work(&call, keys.count * BYTES_FOR_A_KEY)) {
        for (size_t table = 0, start = 0; table < sizes.count; start += sizes.at[table++]) {
            size_t number = seen.count + 1;
            seen.count = number_keys(keys, start, start + sizes.at[table], seen, places);
            for (; ends.count > 1 && number <= seen.count; number++)
                seen.places[number] =
                    server_of(seen.keys[number], servers, is_open, shift) * sizes.count + table;
        }
        group_keys(seen, distinct, first, ends);
        for (size_t i = 0; i < keys.count; i++) places.at[i] = seen.places[places.at[i]];
    }
    return end_call(&call, seen.count);
}

// A cell has 32 bits of its key's hash, and then its slot plus 1. A free one is 0.
typedef struct {
    any_u64 *cells;
    size_t count, base;  // `base` is the highest power of two within the count
} Index;

static Index take_index(Call *call, PyObject *array, int access) {
    Words cells = take_words(call, array, access);
    require(cells.count, "an index needs cells");
    size_t base = cells.count ? (size_t)1 << (63 - __builtin_clzll(cells.count)) : 0;
    return (Index){cells.at, cells.count, base};
}

static inline size_t home_of(Index index, uint64_t cell) {
    size_t home = cell >> 32 & (2 * index.base - 1);
    return home < index.count ? home : home - index.base;
}

static inline size_t after(Index index, size_t at) { return at + 1 < index.count ? at + 1 : 0; }

// Key `i`'s hash, where a cell has it.
static inline uint64_t hash_ahead(Index index, Words keys, size_t i) {
    if (i + KEYS_AHEAD < keys.count) {
        size_t home = home_of(index, mix(keys.at[i + KEYS_AHEAD]) << 32);
        __builtin_prefetch(index.cells + home, 0, 2);
        __builtin_prefetch(index.cells + after(index, after(index, home)), 0, 2);
    }
    return mix(keys.at[i]) << 32;
}

// With no `key`, the first slot with this hash will do.
static inline uint64_t slot_of(Index index, Words stored, uint64_t hash, const any_u64 *key) {
    size_t at = home_of(index, hash);
    for (size_t left = index.count; left-- && index.cells[at]; at = after(index, at)) {
        uint64_t slot = (index.cells[at] ^ hash) - 1;  // which is huge for another hash
        if (slot < stored.count && (!key || stored.at[slot] == *key)) return slot;
    }
    return EMPTY;
}

// Each key is compared a while after its slot is known, so that it has come from memory.
static size_t find_each(Index index, Words stored, Words keys, any_u64 *slots) {
    size_t missing = 0;
    for (size_t i = 0; i < keys.count && i < KEYS_AHEAD; i++)
        __builtin_prefetch(index.cells + home_of(index, mix(keys.at[i]) << 32), 0, 2);
    for (size_t i = 0; i < keys.count + KEYS_AHEAD; i++) {
        if (i < keys.count) {
            slots[i] = slot_of(index, stored, hash_ahead(index, keys, i), NULL);
            __builtin_prefetch(stored.at + (slots[i] == EMPTY ? 0 : slots[i]), 0, 2);
        }
        if (i < KEYS_AHEAD) continue;
        any_u64 *slot = slots + i - KEYS_AHEAD, *key = keys.at + i - KEYS_AHEAD;
        if (*slot != EMPTY && stored.at[*slot] != *key)
            *slot = slot_of(index, stored, mix(*key) << 32, key);
        missing += *slot == EMPTY;
    }
    return missing;
}

typedef struct {
    Index index;
    Words stored;
    size_t size;  // how many of the keys it is asked for
} Table;

static PyObject *find_keys(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list, *given[2];
    if (!PyArg_ParseTuple(args, "O!OO", &PyList_Type, &list, given, given + 1)) return NULL;
    Call call = {0};
    Words keys = take_words(&call, given[0], READS), slots = take_words(&call, given[1], WRITES);
    size_t count = (size_t)PyList_Size(list), left = keys.count, missing = 0;
    Table *tables = take_room(&call, count, sizeof(Table));
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i), *cells, *stored;
        Py_ssize_t size;
        if (!item || !PyArg_ParseTuple(item, "OOn", &cells, &stored, &size)) break;
        tables[i] = (Table){take_index(&call, cells, READS), take_words(&call, stored, READS),
                            (size_t)size};
        require(tables[i].size <= left, "the tables' sizes do not add up to the keys");
        left -= tables[i].size;
    }
    require(!left, "the tables' sizes do not add up to the keys");
    require(slots.count == keys.count, "each key needs a slot");
    if (begin_work(&call, keys.count * BYTES_FOR_A_KEY))
        for (size_t i = 0, start = 0; i < count; start += tables[i++].size) {
            Words own = {keys.at + start, tables[i].size};
            missing += find_each(tables[i].index, tables[i].stored, own, slots.at + start);
        }
    return end_call(&call, missing);
}

// Later cells of the run move up, unless that would take them before their homes.
static inline void close_gap(Index index, size_t gap) {
    index.cells[gap] = 0;
    for (size_t at = after(index, gap); index.cells[at]; at = after(index, at)) {
        size_t home = home_of(index, index.cells[at]);
        if (gap < at ? gap < home && home <= at : gap < home || home <= at) continue;
        index.cells[gap] = index.cells[at];
        index.cells[gap = at] = 0;
    }
}

static PyObject *change_index(PyObject *args, int inserts) {
    PyObject *given[3];
    if (!PyArg_ParseTuple(args, "OOO", given, given + 1, given + 2)) return NULL;
    Call call = {0};
    Index index = take_index(&call, given[0], WRITES);
    Words keys = take_words(&call, given[1], READS), slots = take_words(&call, given[2], READS);
    require(slots.count == keys.count, "each key needs a slot");
    size_t done = 0;
    if (begin_work(&call, keys.count * BYTES_FOR_A_KEY))
        for (; done < keys.count; done++) {
            uint64_t cell = hash_ahead(index, keys, done) | ((slots.at[done] + 1) & LOW_BITS);
            uint64_t sought = inserts ? 0 : cell;
            size_t at = home_of(index, cell), left = index.count;
            while (index.cells[at] != sought && --left) at = after(index, at);
            if (!left) break;
            if (inserts)
                index.cells[at] = cell;
            else
                close_gap(index, at);
        }
    end_work(&call);
    require(done == keys.count, inserts ? "the index is full" : "a key is not in the index");
    return end_call(&call, done);
}

static PyObject *insert_keys(PyObject *Py_UNUSED(module), PyObject *args) {
    return change_index(args, 1);
}

static PyObject *remove_keys(PyObject *Py_UNUSED(module), PyObject *args) {
    return change_index(args, 0);
}

PyMethodDef key_functions[] = {
    {"arrange", arrange, METH_VARARGS,
     "arrange(keys, sizes, is_open, distinct, first, places, ends, shift=0) -> how many keys are "
     "distinct"},
    {"find_keys", find_keys, METH_VARARGS,
     "find_keys([(cells, stored, size), ...], keys, slots) -> how many are missing"},
    {"insert_keys", insert_keys, METH_VARARGS, "insert_keys(cells, keys, slots), for new keys"},
    {"remove_keys", remove_keys, METH_VARARGS, "remove_keys(cells, keys, slots)"},
    {NULL, NULL, 0, NULL},
};
