"""Finds the ranks that held up a collective, in the dumps that torch writes after a time-out.

A rank that waits has unfinished collectives. The guilty one has none, because it never arrived,
or is stuck in one that its peers have finished.
"""

import functools
import io
import pickle
import re
from collections import defaultdict
from typing import (
    Any,
    Dict,
    Iterable,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
)

from raytop.model import StuckCollective
from raytop.text import clean

# No rank finishes one of these before all have joined it. A broadcast's root may.
_NEEDS_ALL = re.compile("all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|barrier")
_ONE_SIZE = re.compile("all_reduce|broadcast|_all_gather_base|_reduce_scatter_base")
_PEER = re.compile(r"(?:->|<-)(\d{1,9})$")  # `send 0->3`, by their places in the group
_MOST_NAMED = 8


class Collective(NamedTuple):
    group: str
    number: int  # counts within the group
    name: str
    size: str
    peer: Optional[int]  # of a send or a receive: the other rank's place in the group


class Dump(NamedTuple):
    groups: Dict[str, Tuple[str, str]]  # name -> description, and its ranks as torch lists them
    unfinished: List[Collective]  # the oldest first
    last_finished: Dict[str, Collective]  # by group
    finished_up_to: Dict[str, int]


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("it asks to run code")


def read(data: bytes) -> Dump:
    """Damaged data may raise any exception, or use any amount of memory."""
    # Without a buffer to look ahead in, pickle makes a call for each value.
    dump = _PlainValues(io.BufferedReader(io.BytesIO(data))).load()
    config, status = dump.get("pg_config", {}), dump.get("pg_status", {})
    groups = {str(name): (str(each["desc"]), str(each["ranks"])) for name, each in config.items()}
    counts = {int(key): int(each["last_completed_collective"]) for key, each in status.items()}
    # Counts go by a number of the rank's own. Both numbers and names rise as groups are made.
    names = sorted(filter(str.isdigit, groups), key=int)
    group_of = dict(zip(sorted(counts), names)) if len(names) == len(counts) else {}
    unfinished, latest = [], {}
    for entry in dump["entries"]:
        if entry["state"] != "completed" and not entry.get("retired"):
            unfinished.append(entry)
        elif not entry.get("is_p2p"):
            latest[entry["process_group"][0]] = entry
    for entry in (*latest.values(), *unfinished):
        group, description = map(str, entry["process_group"])
        group_of[entry.get("pg_id")] = group
        groups.setdefault(group, (description, ""))
    last_finished = {each.group: each for each in map(_collective, latest.values())}
    up_to = {group_of[key]: count for key, count in counts.items() if key in group_of}
    up_to.update((group, each.number) for group, each in last_finished.items())
    return Dump(groups, list(map(_collective, unfinished)), last_finished, up_to)


def _collective(entry: Dict[str, Any]) -> Collective:
    name = entry["profiling_name"].rpartition(":")[2][:60]
    peer = _PEER.search(name) if entry.get("is_p2p") else None
    number = entry["p2p_seq_id" if peer else "collective_seq_id"]
    size = ""
    if _ONE_SIZE.fullmatch(name):
        size = f"{entry['input_sizes']} {entry.get('input_dtypes', '')}"
    place = int(peer.group(1)) if peer else None
    return Collective(str(entry["process_group"][0]), int(number), name, size[:80], place)


def stuck_collective(dumps: Mapping[int, Dump], damaged: Iterable[int]) -> StuckCollective:
    """`dumps` is by rank. Nothing is known of the `damaged`, so they are never blamed."""
    job = _Job(dumps)
    found = list(job.mismatches())[:1] or [*job.left_behind(), *job.absent(dumps)]
    missing = job.ranks.difference(dumps, damaged)
    if not found and len(missing) < len(dumps):  # or the others' files are on their own nodes
        found = list(job.absent(missing))
    found = found or list(job.waits())
    evidence = [clean(said) for _, said in found[:3]]
    guilty = sorted({rank for ranks, _ in found for rank in ranks})
    note = f"there is no dump of {_ranks(sorted(missing))}" if missing else None
    return StuckCollective(tuple(guilty), tuple(evidence), note)


_Found = Iterator[Tuple[Sequence[int], str]]  # the guilty ranks, and the sentence that says why


class _Job:
    def __init__(self, dumps: Mapping[int, Dump]) -> None:
        self._dumps = dumps
        self._groups = {
            name: group for dump in dumps.values() for name, group in dump.groups.items()
        }
        self._members = functools.lru_cache(None)(self._listed)
        self.ranks = set(range(max(dumps, default=-1) + 1)).union(*map(self._members, self._groups))
        # (group, number) -> rank -> its own record of that unfinished collective
        self._waiting: Dict[Tuple[str, int], Dict[int, Collective]] = defaultdict(dict)
        for rank, dump in sorted(dumps.items()):
            for each in dump.unfinished:
                if each.peer is None:
                    self._waiting[each.group, each.number][rank] = each
        self._waiting = dict(sorted(self._waiting.items()))
        self._last_begun = dict(self._waiting.keys())

    def _listed(self, group: str) -> List[int]:
        """Gloo lists no ranks; nor does NCCL always, for the group of all."""
        description, ranks = self._groups[group]
        listed = list(map(int, re.findall(r"\d{1,7}", ranks)))
        if listed or description == "default_pg":
            return listed or list(range(max(self._dumps) + 1))
        return sorted(rank for rank, dump in self._dumps.items() if group in dump.groups)

    def mismatches(self) -> _Found:
        for (group, number), waiting in self._waiting.items():
            calls: Dict[Tuple[str, str], List[int]] = defaultdict(list)
            for rank in self._members(group):
                last = self._dumps[rank].last_finished.get(group) if rank in self._dumps else None
                call = waiting.get(rank) or last
                if call and call.number == number:
                    calls[call.name, call.size].append(rank)
            if len(calls) > 1:
                (odd, few), *_, (usual, many) = sorted(calls.items(), key=lambda c: len(c[1]))
                part = 0 if odd[0] != usual[0] else 1
                what = "kinds of collective" if part == 0 else f"sizes of {usual[0].strip('_')}"
                yield (
                    few if len(few) < len(many) else (),
                    (
                        f"the {what} differ at number {number} of {self._group(group)}: "
                        f"{odd[part]} on {_ranks(few)}, {usual[part]} on {_ranks(many)}"
                    ),
                )

    def left_behind(self) -> _Found:
        seen: Set[int] = set()
        for waiting in self._waiting.values():
            call, stuck = next(iter(waiting.values())), sorted(set(waiting) - seen)
            peers = (rank for rank in self._members(call.group) if rank not in waiting)
            must_wait = stuck and _NEEDS_ALL.search(call.name)
            if must_wait and any(self._has_finished(rank, call) for rank in peers):
                seen.update(stuck)
                yield stuck, f"{_ranks(stuck)} did not finish {self._name(call)}, though others did"

    def absent(self, candidates: Iterable[int]) -> _Found:
        """Of the candidates, those that are waited for and themselves wait for nobody."""
        idle = {r for r in candidates if r not in self._dumps or not self._dumps[r].unfinished}
        for waiting in sorted(self._waiting.values(), key=len, reverse=True):
            call = next(iter(waiting.values()))
            members = idle.intersection(self._members(call.group))
            late = sorted(rank for rank in members if not self._has_finished(rank, call))
            if late:
                idle -= set(late)
                did = "never joined" if late[0] in self._dumps else "may not have joined"
                others = _ranks(sorted(waiting))
                yield late, f"{_ranks(late)} {did} {self._name(call)}, and {others} waited"
        for rank, dump in self._dumps.items():
            for call in dump.unfinished:
                for peer in () if call.peer is None else self._members(call.group)[call.peer :][:1]:
                    if peer in idle:
                        idle.remove(peer)
                        yield [peer], f"rank {peer} never answered rank {rank}'s {self._name(call)}"

    def waits(self) -> _Found:
        """With nobody to blame, says where the ranks are."""
        places: Dict[str, List[int]] = defaultdict(list)
        for rank, dump in sorted(self._dumps.items()):
            places[self._name(dump.unfinished[0]) if dump.unfinished else ""].append(rank)
        places.pop("", None)
        for call, ranks in sorted(places.items(), key=lambda place: len(place[1])):
            yield (), f"{_ranks(ranks)} waited in {call}"

    def _has_finished(self, rank: int, call: Collective) -> bool:
        """A count past all that were begun is that of the group's sends and receives."""
        counts = self._dumps[rank].finished_up_to if rank in self._dumps else {}
        return call.number <= counts.get(call.group, -1) <= self._last_begun[call.group]

    def _name(self, call: Collective) -> str:
        name = re.sub(r"^_|_base$| .*", "", call.name)
        return f"{name} {call.number} of {self._group(call.group)}"

    def _group(self, name: str) -> str:
        description = self._groups[name][0][:60]
        if description == "default_pg":
            return "the default group"
        is_described = description not in ("", "undefined")
        return f"group {name[:20]}" + (f" ({description})" if is_described else "")


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > _MOST_NAMED:
        return f"{len(ranks):,} ranks"
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))
