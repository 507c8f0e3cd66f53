"""Ranks the nodes of a graph by PageRank, and finds its connected components.

    python examples/pagerank/pagerank.py edges.csv --save nodes.csv
    psvar run -n 4 examples/pagerank/pagerank.py edges.txt.gz --undirected --plot ranks.png

Each worker has the edges into one range of nodes. It reads the ranks as one slice, and puts those
of its range. Components are merged in a table that keeps the least of all pushes. In `sync` mode
the result is that of one process, bit for bit.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import numpy as np
import pandas as pd
from common import Array
from edges_file import Edges, read_edges
from scipy.sparse import csr_array

import psvar

SHOWN_NODES = 10


def own_part(edges: Edges, is_undirected: bool) -> tuple[slice, csr_array, Array]:
    """This worker's nodes, their rows of the matrix of links, and every node's out-degree."""
    sources, targets, nodes = edges.sources, edges.targets, len(edges.ids)
    if is_undirected:
        back = sources != targets
        sources, targets = np.append(sources, targets[back]), np.append(targets, sources[back])
    work = np.cumsum(np.bincount(targets, minlength=nodes) + 1)
    cuts = np.searchsorted(work, np.linspace(0, work[-1], psvar.num_workers() + 1), "right")
    first, end = cuts[psvar.worker_id() :][:2]
    mine = (first <= targets) & (targets < end)
    places = targets[mine] - first, sources[mine]
    links = csr_array((np.ones(mine.sum()), places), shape=(end - first, nodes))
    return slice(first, end), links, np.bincount(sources, minlength=nodes)


def pagerank(
    mine: slice, links: csr_array, degrees: Array, args: argparse.Namespace
) -> tuple[Array, list[float]]:
    """The ranks, and how much they changed in each iteration."""
    nodes, changes = len(degrees), []
    ranks = psvar.table("ranks", (nodes,), "float64", init=1 / nodes)
    dead_ends = np.flatnonzero(degrees == 0)  # They link to all nodes alike.
    shares = 1 / np.maximum(degrees, 1)
    while not changes or changes[-1] > args.tolerance:
        old = ranks.pull()
        new = args.damping * (links @ (old * shares) + old[dead_ends].sum() / nodes)
        new += (1 - args.damping) / nodes
        ranks.put(mine, new)
        changes.append(psvar.allreduce(np.abs(new - old[mine]).sum()))  # It ends the step too.
    return ranks.pull(), changes


def components(mine: slice, links: csr_array) -> Array:
    """For each node, the least one that is joined to it, by edges in any direction."""
    nodes = links.shape[1]
    parents = psvar.table("parents", (nodes,), "int64", init=nodes, reduce="min")
    for keys, values in parents.local(write=True):
        values[:] = keys
    rows, sources = links.nonzero()
    while True:
        roots = parents.pull()
        while ((above := roots[roots]) != roots).any():
            roots = above
        left, right = roots[sources], roots[mine][rows]
        apart = left != right
        parents.push(np.maximum(left, right)[apart], np.minimum(left, right)[apart])
        if not psvar.allreduce(apart.sum()):
            return roots


def plot(path: Path, changes: list[float], ranks: Array) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(changes) + 1), changes)
    left.set(xlabel="iteration", ylabel="summed change of the ranks", yscale="log")
    right.loglog(range(1, len(ranks) + 1), np.sort(ranks)[::-1])
    right.set(xlabel="place of a node", ylabel="PageRank")
    figure.savefig(path)


def main(args: argparse.Namespace) -> None:
    def read() -> Edges:
        return read_edges(args.edges, args.columns, args.encoding, args.separator)

    edges = common.prepare(read, [args.edges], args.save, args.plot)
    mine, links, degrees = own_part(edges, args.undirected)
    ranks, changes = pagerank(mine, links, degrees, args)
    roots = components(mine, links)
    if len(psvar.live_workers()) < psvar.num_workers():
        sys.exit("error: a worker was lost, and its edges with it. Start the job again.")

    if psvar.worker_id() == 0:
        sizes = np.unique(roots, return_counts=True)[1]
        table = pd.DataFrame({"node": edges.ids, "rank": ranks, "component": edges.ids[roots]})
        table = table.sort_values("rank", ascending=False, kind="stable")
        print(f"{len(ranks):,} nodes, {len(edges.sources):,} edges, {len(changes)} iterations")
        print(f"{len(sizes):,} components, of which the largest has {sizes.max():,} nodes")
        for node, rank, _ in table.head(SHOWN_NODES).to_numpy():
            print(f"{rank:.6f}  {node}")
        if args.save:
            table.to_csv(args.save, index=False)
        if args.plot:
            plot(args.plot, changes, ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    tolerance = common.number(float, "a number of 1e-12 or more", lambda value: value >= 1e-12)
    add("edges", type=Path, help="a CSV file or the like, with an edge on each line")
    add("--columns", nargs=2, metavar=("SOURCE", "TARGET"), help="names, or numbers from 1")
    add("--separator", help="between columns, if it is not plain from the first row, such as ::")
    add("--encoding", type=common.known_encoding, help="of a file that is not UTF-8")
    add("--undirected", action="store_true", help="an edge leads both ways")
    add("--damping", type=common.fraction, default=0.85, help="chance of following a link")
    add("--tolerance", type=tolerance, default=1e-9, help="stop when the ranks change by less")
    add("--save", type=Path, metavar="FILE.csv", help="write each node's rank and component")
    add("--plot", type=common.picture, metavar="FILE.png", help="draw the convergence and ranks")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
