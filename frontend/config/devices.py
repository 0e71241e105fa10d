"""Which GPUs each copy of a model gets."""

from collections.abc import Sequence
from typing import NamedTuple

from protocol.compatibility import Finding
from protocol.config.properties import Entries, Entry
from protocol.errors import LoadError

DEGREE = "option.tensor_parallel_degree"
STAGES = "option.pipeline_parallel_degree"


class Devices(NamedTuple):
    groups: list[Sequence[str]]  # of GPUs, one for each copy. On the CPU there is none.
    hides_gpus: bool
    implied: Entries
    findings: list[Finding]


def choose_devices(entries: Entries, present: Sequence[str], is_language_model: bool) -> Devices:
    usable = _named_gpus(entries["load_on_devices"], present) if present and "load_on_devices" in entries else present
    value, source = entries.get(DEGREE, Entry("", ""))
    stages = entries.get(STAGES, Entry("", "")).value.strip()
    num_stages = max(1, int(stages)) if stages.isdecimal() else 1
    degree, implied, findings = max(1, len(usable) // num_stages), {}, []
    if value.strip().isdecimal():
        degree = max(1, int(value))
    elif value.strip() == "max":
        implied[DEGREE] = Entry(str(degree), f"max, in {source}")
    elif usable and is_language_model and value.strip() in ("", "-1"):
        implied[DEGREE] = Entry(str(degree), "the number of GPUs")
    size = degree * num_stages
    if 0 < len(usable) < size:
        asked = f"{DEGREE} is {degree} (from {source})" if num_stages == 1 else f"{STAGES} asks for {size} ranks in all"
        findings.append(Finding("warning", f"{asked}, but the GPUs number {len(usable)}"))
        size = len(usable)
    groups = [usable[first : first + size] for first in range(0, len(usable) - size + 1, size)]
    return Devices(groups, bool(present) and not usable, implied, findings)


def _named_gpus(entry: Entry, present: Sequence[str]) -> Sequence[str]:
    names = [name.strip().removeprefix("gpu") for name in entry.value.split(";") if name.strip()]
    if names in ([], ["*"]):
        return present
    if names in (["-1"], ["cpu"]):
        return []
    if not all(name.isdecimal() and int(name) < len(present) for name in names):
        choices = f"*, -1 or numbers below {len(present)} with ; between"
        raise LoadError(f"load_on_devices: must be {choices}, got {entry.value!r} (from {entry.source})")
    return [present[number] for number in dict.fromkeys(map(int, names))]
