// Gathers, scatters and sums the rows of tables. `_data/tables/row_kernels.py` is the reference.
#include "operands.h"

INLINE void copy_row(char *to, const char *from, size_t bytes) {
    // For one number, a call would cost more than the copy.
    if (bytes == 4)
        memmove(to, from, 4);
    else if (bytes == 8)
        memmove(to, from, 8);
    else
        memmove(to, from, bytes);
}

#define ADD_AS(type) \
    for (size_t i = 0; i < bytes / sizeof(type); i++) ((type *)to)[i] += ((const type *)from)[i]
// Integers add as unsigned ones, and the signs tell whether one has wrapped.
#define ADD_CHECKED(type, signs)                                            \
    for (size_t i = 0; i < bytes / sizeof(type); i++) {                     \
        type old = ((type *)to)[i], change = ((const type *)from)[i];       \
        ((type *)to)[i] = old + change;                                     \
        signs |= (old ^ (old + change)) & (change ^ (old + change));        \
    }

// Returns whether an integer has wrapped.
INLINE uint32_t add_row(char *restrict to, const char *restrict from, size_t bytes,
                        enum number number) {
    uint32_t narrow = 0;
    uint64_t wide = 0;
    if (number == F32)
        ADD_AS(any_f32);
    else if (number == F64)
        ADD_AS(any_f64);
    else if (number == I32)
        ADD_CHECKED(any_u32, narrow)
    else
        ADD_CHECKED(any_u64, wide)
    return narrow >> 31 | (uint32_t)(wide >> 63);
}

static void refuse_wrap(Call *call, uint32_t has_wrapped) {
    end_work(call);
    if (has_wrapped) PyErr_SetNone(PyExc_FloatingPointError);
}

static void copy_each(const void *both, size_t start, size_t stop) {
    const Picked to = ((const Picked *)both)[0], from = ((const Picked *)both)[1];
    for (size_t i = start; i < stop; i++) {
        look_ahead(&to, i);
        look_ahead(&from, i);
        copy_row(to.at[i], from.at[i], to.bytes);
    }
}

VECTORIZED static uint32_t add_each(Picked to, Picked from) {
    uint32_t has_wrapped = 0;
    for (size_t i = 0; i < to.count; i++) {
        look_ahead(&to, i);
        look_ahead(&from, i);
        has_wrapped |= add_row(to.at[i], from.at[i], to.bytes, to.number);
    }
    return has_wrapped;
}

static PyObject *combine_rows(PyObject *args, int access) {
    PyObject *target, *target_indices, *source, *source_indices;
    if (!PyArg_ParseTuple(args, "OOOO", &target, &target_indices, &source, &source_indices))
        return NULL;
    Call call = {0};
    Picked to = pick_rows(&call, target, target_indices, access | WRITES);
    Picked from = pick_rows(&call, source, source_indices, access);
    require_alike(to, from);
    size_t bytes = to.count * to.bytes;
    if (!begin_work(&call, bytes)) return end_call(&call, 0);
    if (access & COMPUTES)
        refuse_wrap(&call, add_each(to, from));
    else  // indices could name a row twice
        in_parallel(copy_each, (Picked[]){to, from}, to.count,
                    target_indices == Py_None ? bytes : 0);
    return end_call(&call, to.count);
}

static PyObject *copy_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    return combine_rows(args, READS);
}

static PyObject *add_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    return combine_rows(args, COMPUTES);
}

enum { MARKS_AHEAD = 32 };

static PyObject *mark_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *marks, *slots;
    if (!PyArg_ParseTuple(args, "OO", &marks, &slots)) return NULL;
    Call call = {0};
    if (PyTuple_Check(marks)) {
        Picked rows = pick_rows(&call, marks, slots, WRITES);
        for (size_t i = 0; i < rows.count && rows.bytes; i++) *rows.at[i] = 1;
        return end_call(&call, rows.count);
    }
    // Every push comes here, and a list of addresses would cost more than the marks.
    Rows rows = take_rows(&call, marks, WRITES);
    Words chosen = take_words(&call, slots, READS);
    size_t done = 0, bytes = rows.count * rows.bytes;
    for (; done < chosen.count && chosen.at[done] < bytes; done++) {
        if (done + MARKS_AHEAD < chosen.count)
            __builtin_prefetch((void *)((uintptr_t)rows.start + chosen.at[done + MARKS_AHEAD]), 1);
        rows.start[chosen.at[done]] = 1;
    }
    require(done == chosen.count, "a slot is outside the marks");
    return end_call(&call, done);
}

// `first` and `places` are those of `arrange`, for `count` rows.
static void require_route(Words first, Words places, size_t count) {
    int is_sound = places.count == count;
    for (size_t i = 0; i < first.count; i++) is_sound &= first.at[i] < count;
    for (size_t i = 0; i < places.count; i++) is_sound &= places.at[i] < first.count;
    require(is_sound, "the route does not fit the rows");
}

static PyObject *repeat_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[3];
    if (!PyArg_ParseTuple(args, "OOO", given, given + 1, given + 2)) return NULL;
    Call call = {0};
    Rows rows = take_rows(&call, given[0], WRITES);
    Words first = take_words(&call, given[1], READS), places = take_words(&call, given[2], READS);
    require_route(first, places, rows.count);
    if (begin_work(&call, (places.count - first.count) * rows.bytes))
        for (size_t i = 0; i < places.count; i++) {
            size_t source = first.at[places.at[i]];
            if (source != i)
                copy_row(rows.start + i * rows.bytes, rows.start + source * rows.bytes, rows.bytes);
        }
    return end_call(&call, rows.count);
}

// Returns how many sums it has made, or SIZE_MAX if there is no room for all.
VECTORIZED static size_t sum_each(Picked rows, Words first, Words places, Rows sums, Words sources,
                                  uint32_t *has_wrapped) {
    size_t made = 0;
    for (size_t i = 0; i < first.count; i++) sources.at[i] = first.at[i];
    for (size_t i = 0; i < rows.count; i++) {
        size_t place = places.at[i];
        if (first.at[place] == i) continue;
        if (sources.at[place] < rows.count) {
            if (made == sums.count) return SIZE_MAX;
            copy_row(sums.start + made * sums.bytes, rows.at[sources.at[place]], sums.bytes);
            sources.at[place] = rows.count + made++;
        }
        char *sum = sums.start + (sources.at[place] - rows.count) * sums.bytes;
        *has_wrapped |= add_row(sum, rows.at[i], sums.bytes, sums.number);
    }
    return made;
}

static PyObject *sum_repeats(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[5];
    if (!PyArg_ParseTuple(args, "OOOOO", given, given + 1, given + 2, given + 3, given + 4))
        return NULL;
    Call call = {0};
    Picked rows = pick_rows(&call, given[0], Py_None, COMPUTES);
    Words first = take_words(&call, given[1], READS), places = take_words(&call, given[2], READS);
    Rows sums = take_rows(&call, given[3], COMPUTES | WRITES);
    Words sources = take_words(&call, given[4], WRITES);
    require_route(first, places, rows.count);
    require(sums.bytes == rows.bytes && sums.number == rows.number,
            "the rows differ in width or dtype");
    require(sources.count == first.count, "each key needs a source");
    size_t made = 0;
    uint32_t has_wrapped = 0;
    if (begin_work(&call, (places.count - first.count) * rows.bytes))
        made = sum_each(rows, first, places, sums, sources, &has_wrapped);
    refuse_wrap(&call, has_wrapped);
    require(made != SIZE_MAX, "there is no room for the sums");
    return end_call(&call, made);
}

PyMethodDef row_functions[] = {
    {"copy_rows", copy_rows, METH_VARARGS, "copy_rows(a, i, b, j): a[i] = b[j]"},
    {"add_rows", add_rows, METH_VARARGS, "add_rows(a, i, b, j): a[i] += b[j], where a is not b"},
    {"mark_rows", mark_rows, METH_VARARGS, "mark_rows(marks, i): marks[i] = True"},
    {"repeat_rows", repeat_rows, METH_VARARGS,
     "repeat_rows(rows, first, places): rows[:] = rows[first[places]]"},
    {"sum_repeats", sum_repeats, METH_VARARGS,
     "sum_repeats(rows, first, places, sums, sources) -> how many sums it has made, one for each "
     "key that repeats. `sources` gets where each key's total is, in `rows` followed by `sums`."},
    {NULL, NULL, 0, NULL},
};
