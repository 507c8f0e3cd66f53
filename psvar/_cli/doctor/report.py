"""What `psvar doctor` found, as data and as text to paste into a bug report."""

from dataclasses import dataclass, field

from psvar._cli.probing.remote import Answers
from psvar._protocol.wording import columns
from psvar._version import __version__

_PACKAGES = ("python", "numpy", "psvar", "mpi4py", "mpi")


@dataclass
class HostReport:
    name: str
    reachable: bool
    system: str | None = None
    cores: int | None = None
    versions: dict[str, str | None] = field(default_factory=dict)
    interfaces: dict[str, str] = field(default_factory=dict)
    thread_level: str | None = None  # these four come from the test job
    shared_memory: bool | None = None
    compiled: bool | None = None
    gpus: dict[str, str] = field(default_factory=dict)  # where the sums of each card are made

    @classmethod
    def from_answers(cls, name: str, answers: Answers) -> "HostReport":
        if "error" in answers:
            return cls(name, reachable=False)
        machine, versions = answers["machine"], answers["versions"]
        return cls(name, True, machine["system"], machine["cores"], versions, machine["interfaces"])


@dataclass(frozen=True)
class Link:
    hosts: tuple[str, str]
    latency_seconds: float
    bytes_per_second: float


@dataclass
class Report:
    python: str
    interface: str | None
    psvar: str = __version__
    launcher: str | None = None
    hosts: list[HostReport] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suggested_interface: str | None = None


def as_text(report: Report) -> str:
    sections = [_setting(report), _hosts(report.hosts)]
    if addresses := [[h.name, *pair] for h in report.hosts for pair in h.interfaces.items()]:
        sections.append(columns([["host", "interface", "address"], *addresses]))
    if gpus := [[h.name, *pair] for h in report.hosts for pair in h.gpus.items()]:
        sections.append(columns([["host", "GPU", "sums on the"], *gpus]))
    if report.links:
        sections.append(columns([["link", "latency", "bandwidth"], *map(_link, report.links)]))
    for label, findings in (("Warning", report.warnings), ("Problem", report.problems)):
        sections += [f"{label}: {finding}".replace("\n", "\n  ") for finding in findings]
    if not report.problems:
        sections.append("No problem found for psvar run: a job on every host gave exact sums.")
    return "\n\n".join(sections)


def _setting(report: Report) -> str:
    systems = dict.fromkeys(host.system for host in report.hosts if host.system)
    return columns(
        [
            ["psvar", report.psvar],
            ["python", report.python],
            ["launcher", report.launcher or "-"],
            ["system", ", ".join(systems) or "-"],
            ["interface", report.interface or "MPI's own choice"],
        ]
    )


def _hosts(hosts: list[HostReport]) -> str:
    yes_or_no = {True: "yes", False: "no", None: None}
    rows = [["host", "reachable", *_PACKAGES, "cores", "threads", "shared memory", "compiled core"]]
    for host in hosts:
        cells = [host.name, yes_or_no[host.reachable], *map(host.versions.get, _PACKAGES)]
        cells += [str(host.cores or ""), host.thread_level, yes_or_no[host.shared_memory]]
        cells.append(yes_or_no[host.compiled])
        rows.append([cell or "-" for cell in cells])
    return columns(rows)


def _link(link: Link) -> list[str]:
    latency, bandwidth = link.latency_seconds * 1e6, link.bytes_per_second / 1e6
    return [" - ".join(link.hosts), f"{latency:,.1f} us", f"{bandwidth:,.0f} MB/s"]
