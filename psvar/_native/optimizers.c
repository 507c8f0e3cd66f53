// Applies a built-in optimizer to rows in one pass. A piece of a variable is one long row.
#include "operands.h"

#include <math.h>

// `_data/compiled_rules.py` has the same.
enum { SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM, ADAMW, ROW_ADAGRAD, FTRL, RULE_COUNT };
static const size_t STATE_ARRAYS[RULE_COUNT] = {0, 1, 1, 1, 2, 2, 1, 2};

typedef struct {
    int kind;
    double lr, divisor, weight_decay;
    // SGD: momentum. Adagrad: eps, the sum's start. Adam: eps, the betas. FTRL: its four.
    double settings[4];
} Rule;

typedef struct {
    Rule rule;
    Picked arrays[3];  // the values, and then the state
    size_t array_count;
    Picked totals, counts, corrections;
} Operands;

#define real any_f32
#define NAME(name) name##_32
#define SQRT sqrtf
#include "rules.h"
#define real any_f64
#define NAME(name) name##_64
#define SQRT sqrt
#include "rules.h"

static PyObject *update_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Rule rule;
    PyObject *arrays, *counts, *slots, *totals, *sources, *corrections;
    if (!PyArg_ParseTuple(args, "(iddddd)ddO!OOOOO", &rule.kind, &rule.weight_decay, rule.settings,
                          rule.settings + 1, rule.settings + 2, rule.settings + 3, &rule.lr,
                          &rule.divisor, &PyTuple_Type, &arrays, &counts, &slots, &totals, &sources,
                          &corrections))
        return NULL;
    Call call = {0};
    Operands of = {.rule = rule, .array_count = (size_t)PyTuple_Size(arrays)};
    require(
        0 <= rule.kind && rule.kind < RULE_COUNT && of.array_count == 1 + STATE_ARRAYS[rule.kind],
        "the rule does not fit its state");
    of.totals = pick_rows(&call, totals, sources, COMPUTES);
    size_t count = of.totals.count, itemsize = of.totals.number == F32 ? 4 : 8;
    require(of.totals.number == F32 || of.totals.number == F64, "this dtype stays with numpy");
    for (size_t i = 0; i < of.array_count && !PyErr_Occurred(); i++) {
        PyObject *array = PyTuple_GetItem(arrays, (Py_ssize_t)i);
        Picked like = of.totals;
        like.bytes = i && rule.kind == ROW_ADAGRAD ? itemsize : like.bytes;
        require_alike(of.arrays[i] = pick_rows(&call, array, slots, COMPUTES | WRITES), like);
    }
    if (counts != Py_None) {
        of.counts = pick_rows(&call, counts, slots, COMPUTES | WRITES);
        require_alike(of.counts, (Picked){NULL, count, 8, I64});
    }
    if (corrections != Py_None) {
        of.corrections = pick_rows(&call, corrections, Py_None, COMPUTES);
        require_alike(of.corrections, (Picked){NULL, count, 2 * itemsize, of.totals.number});
    }
    size_t bytes = count * of.totals.bytes * of.array_count;
    if (begin_work(&call, bytes))
        in_parallel(itemsize == 4 ? update_each_32 : update_each_64, &of, count, bytes);
    return end_call(&call, count);
}

PyMethodDef optimizer_functions[] = {
    {"update_rows", update_rows, METH_VARARGS,
     "update_rows(rule, lr, divisor, arrays, counts, slots, totals, sources, corrections): updates "
     "the values and state in `arrays` at `slots` with totals[sources], and adds 1 to any `counts` "
     "there. Adam may take two `corrections` for each row."},
    {NULL, NULL, 0, NULL},
};
