"""What a worker holds between two iterations that the servers lack: its changes and open pushes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from psvar._api.context import Context
from psvar._data.tables import merging
from psvar._data.tables.table import StoredTable


def capture(context: Context) -> dict[str, Any]:
    """By name. The arrays are not copied."""
    session, declared = context.session, context.declared
    state, is_sync = session.rank.worker, session.options.mode == "sync"
    if is_sync and declared.waiting:
        context.run(session.rank.open_step.hold(), "save")
    declared.before_push(declared.select())
    found: dict[str, dict[str, Any]] = {}
    for name, copy in declared.copies.items():
        own = found[name] = {}
        if context.overlap and context.overlap.mask >> copy.number & 1:
            own |= {"value": copy.value, "sent": copy.sent}  # the result is what a load gives
        elif copy.has_changed:
            own |= {"value": copy.value, "last": copy.last}
        elif is_sync and not state.aliased >> copy.number & 1:  # it may have missed a step
            own["last"] = copy.last
        if session.worker.has_pushed(copy.number):
            own["pushes"] = [copy.outgoing] * is_sync
    held = session.rank.executor.rows.held
    for name, table in declared.tables.items():
        if session.worker.has_pushed(table.number):
            puts, pushes = ([_plain(table, w) for w in each] for each in held.writes_to(table))
            found[name] = {"pushes": pushes} | ({"puts": puts} if puts else {})
            if table.number in held.rates:
                found[name]["rate"] = held.rates[table.number]
            if table.number in held.deleted:
                found[name]["deleted"] = held.deleted[table.number]
    for name, waiting in declared.waiting.items():
        if gradients := waiting.capture():
            found.setdefault(name, {})["waiting"] = gradients
    return {name: own for name, own in found.items() if own}


def _plain(table: StoredTable, write: merging.Write) -> list[Any]:
    """Its keys and rows, and its columns unless it has all."""
    keys, columns, rows = write
    if rows.dtype == np.longdouble:  # they are integers, and no file holds that type
        rows = rows.astype(np.int64 if (rows < 0).any() else np.uint64)
    if isinstance(columns, np.ndarray):
        keys, columns = merging.elements(table, write)
        return [keys, rows, columns]
    return [keys, rows] + ([[columns.start, columns.stop, columns.step]] if columns else [])


def _columns(saved: list[Any]) -> Any:
    return None if len(saved) == 2 else range(*saved[2]) if isinstance(saved[2], list) else saved[2]


def watch(context: Context) -> Callable[[], set[str]]:
    """Tells later which names a worker has synced after its loop. It outlasts the context."""
    declared, applied = context.declared, context.session.loops.applied_since_stop
    numbers = {name: item.number for name, item in (declared.copies | declared.tables).items()}
    return lambda: {name for name, number in numbers.items() if applied() >> number & 1}


def restore(context: Context, saved: dict[str, Any], growth: float | None) -> None:
    """After a load, and before the hooks hear of it.

    Where the workers have grown or shrunk by a factor, it adds one earlier worker's changes.
    """
    session, declared = context.session, context.declared
    worker, overlapped = session.worker, []
    for name, own in saved.items():
        if not (item := declared.copies.get(name) or declared.tables.get(name)):
            continue
        # A mean stays what it was.
        scale = growth if item.spec.reduce == "mean" and "int" not in item.spec.dtype else None
        if growth and "value" in own and (copy := declared.copies[name]).buffer.extreme:
            copy.buffer.join(copy.value, own["value"], copy.spec.label)
        elif growth and "value" in own:
            value, last = own["value"], own.get("sent", own.get("last"))
            change = np.subtract(value, last, out=np.zeros_like(value), where=value != last)
            declared.copies[name].value[...] += change * scale if scale else change
        elif "sent" in own:
            overlapped.append(name)
            declared.copies[name].value[...], declared.copies[name].sent = own["value"], own["sent"]
        elif "last" in own and not growth:
            worker.set_last_pull(copy := declared.copies[name], own["last"])
            copy.value[...] = own.get("value", own["last"])
        for put in own.get("puts", ()):
            operation = session.tables.put(declared.tables[name], put[0], put[1], _columns(put))
            context.run(operation, "push", name)
        for push in own.get("pushes", ()):
            rows = push[1] if name in declared.tables else push
            # Their step ends at once, and a worker with no push counts in no mean.
            rows = (rows * scale).astype(rows.dtype) if scale and scale < 1 else rows
            if name in declared.tables:
                operation = session.tables.push(
                    declared.tables[name], push[0], rows, _columns(push), own.get("rate")
                )
                context.run(operation, "push", name)
            else:
                context.run(worker.push(declared.copies[name], rows), "push", name)
        for keys in own.get("deleted", ()):
            context.run(session.tables.delete(declared.tables[name], keys), "push", name)
        if "waiting" in own and name in declared.waiting and not growth:
            declared.waiting[name].restore(own["waiting"])
        if "pushes" in own and session.options.mode != "sync":  # its next pull ends the step
            worker.note_push(item.number, 0)
    if overlapped:
        context.overlap = declared.select(tuple(overlapped))
        worker.resume_overlap()
