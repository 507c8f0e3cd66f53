"""Gives some tables of a scenario a policy and deletes, some a twin that shares their calls,
and some other forms of their calls."""

import dataclasses
import random

from simulator.scenario import Op, Policy

_READS = "pull", "prefetch"
_MOST_WORKERS_FOR_A_POLICY = 3  # as all orders of their pushes are tried


def with_table_variants(scenario):
    rng = random.Random(str(scenario))
    for name in [name for name, variable in scenario.variables.items() if variable.table]:
        ops = {op.kind for ops in scenario.programs for op in ops if name in op.names}
        is_plain = not ops & {"assign", "set_rate"}
        if is_plain and len(scenario.programs) <= _MOST_WORKERS_FOR_A_POLICY and rng.random() < 0.4:
            scenario = _with_policy(rng, scenario, name)
        if rng.random() < 0.25:
            scenario = _with_twin(rng, scenario, name)
    for name in [name for name, variable in scenario.variables.items() if variable.table]:
        if rng.random() < 0.5:
            scenario = _with_forms(rng, scenario, name)
    return scenario


def _changed(scenario, name, variable, change):
    """`change` makes some ops of each one."""
    programs = tuple(tuple(new for op in ops for new in change(op)) for ops in scenario.programs)
    variables = scenario.variables | {name: variable}
    return dataclasses.replace(scenario, variables=variables, programs=programs)


def _with_policy(rng, scenario, name):
    def change(op):
        if op.names != (name,) or not op.rows:
            return [op]
        op = op._replace(rows=tuple(rng.choices(range(5), k=len(op.rows) + 1)))
        if op.kind != "push" or rng.random() < 0.75:
            return [op]
        delete = op._replace(kind="delete", amount=0, rows=op.rows[1:])
        return rng.choice([[delete], [delete, op], [op, delete]])

    policy = Policy(rng.choice([None, 1, 1, 2]), rng.choice(["lru", "lfu"]), rng.choice([1, 1, 2]))
    variable = scenario.variables[name]._replace(reduce="sum", rule="", table="open", rows=5)
    return _changed(scenario, name, variable._replace(policy=policy), change)


def _with_twin(rng, scenario, name):
    """Mostly it is alike, and so travels in one bundle with the first."""
    variable, twin = scenario.variables[name], f"{name}2"

    def change(op):
        if op.names == (name,) and op.kind == "declare":
            return [op, op._replace(names=(twin,))]
        if op.names == (name,) and op.kind in ("push", "pull", "prefetch") and rng.random() < 0.6:
            return [op._replace(names=rng.choice([(name, twin), (name, twin), (twin, name)]))]
        return [op]

    dtype = rng.choice([variable.dtype, variable.dtype, "float64"])
    return _changed(scenario, twin, variable._replace(dtype=dtype), change)


def _with_forms(rng, scenario, name):
    """A push or pull may name a slice, a patch or elements. A push may follow a put of what the
    rows hold already. An assign may be a put between barriers, or writes in `local`, or be followed
    by a `local` that reads.
    """
    variable, of_assigns = scenario.variables[name], {}
    is_fixed, all_rows = variable.table != "open", tuple(range(variable.rows))
    loses_remainder = variable.reduce == "mean" and "int" in variable.dtype

    def change(op):
        if op.names != (name,):
            return [op]
        if op.kind == "assign":  # all workers must choose alike
            forms = ["", "put", "local"][: 3 if is_fixed and op.rows == all_rows else 2]
            choice = rng.choice(forms[: 1 if scenario.min_workers else None]), rng.random() < 0.7
            form, is_read = of_assigns.setdefault((op.root, op.rows), choice)
            return [op._replace(form=form), *[Op("local", op.names)] * is_read]
        forms = [""] + ["slice"] * (is_fixed and op.rows == all_rows) + ["patch", "elements"]
        if op.kind == "push":
            may_put = is_fixed and scenario.mode == "sync" and not (loses_remainder or op.left_open)
            forms = ([""] if variable.rule else forms) + ["put"] * may_put
        return [op._replace(form=rng.choice(forms)) if op.kind in ("push", *_READS) else op]

    return _changed(scenario, name, variable, change)
