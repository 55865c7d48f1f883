"""The dashboard's routes, one method each. They block, so only workers call them."""

import re
import time
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Set, Tuple, TypeVar

from raytop.errors import Problem
from raytop.model import ALIVE, Actor, Job, Node, TrainRun
from raytop.poller import Clock, Reading
from raytop.sources import dashboard_actors, dashboard_jobs, dashboard_nodes, jsonstream
from raytop.sources.dashboard_actors import Actors, Life, Request, Stats
from raytop.sources.dashboard_nodes import NodeReport, Summary
from raytop.sources.fields import identifier, integer, record, records, string
from raytop.sources.http import Client, server_time

LIST_LIMIT = 10_000  # the most that the state API allows
IDS_PER_REQUEST = 200  # the most that fits the dashboard's request line
_FEW_ACTORS = 2000
_MOST_NODE_DETAILS = 32
_CACHE_TOO_OLD_S = 10.0
_CACHE_REFILL_S = 0.3
_HONOURS_IDS, _HONOURS_NOCACHE = (2, 41), (2, 45)

T = TypeVar("T")


class Version(NamedTuple):
    ray_version: str
    session: Optional[str]
    release: Tuple[int, int]


class Listing(NamedTuple):
    rows: Tuple[Any, ...]
    total: Optional[int]
    cut: bool


class Details(NamedTuple):
    asked: Set[str]
    lives: Dict[str, Life]
    stats: Dict[str, Stats]


def _collect(into: List[T], parse: Callable[[Any], Optional[T]]) -> Callable[[Any], None]:
    def take(item: Any) -> None:
        parsed = parse(item)
        if parsed is not None:
            into.append(parsed)

    return take


def _only(key: str, value: str) -> str:
    return f"&filter_keys={key}&filter_predicates=%3D&filter_values={value}"


class Api:
    def __init__(self, client: Client, clock: Clock) -> None:
        self.client, self._clock = client, clock
        self.release = (99, 0)
        self._asked_at: Dict[str, float] = {}

    def _whole(self, path: str) -> Any:
        with self.client.get(path) as reply:
            return jsonstream.decode(reply.pieces)

    def _each(self, path: str, opening: str, take: Callable[[Any], None]) -> Any:
        with self.client.get(path) as reply:
            return jsonstream.decode_around(reply.pieces, opening, take)

    def _list(self, name: str, parse: Callable[[Any], Any], query: str = "&detail=1") -> Listing:
        rows: List[Any] = []
        path = f"/api/v0/{name}?limit={LIST_LIMIT}{query}"
        reply = self._each(path, r'"result":\s*\[', _collect(rows, parse))
        page = record(reply, "data", "result")
        total, looked_at = integer(page.get("total")), integer(page.get("num_after_truncation"))
        cut = (integer(page.get("num_filtered")) or 0) > LIST_LIMIT
        cut = cut or (looked_at is not None and looked_at < (total or 0))
        return Listing(tuple(rows), total, cut)

    def version(self) -> Version:
        reply = record(self._whole("/api/version"))
        version = string(reply.get("ray_version"))
        if not version:
            where = self.client.access.address.label
            raise Problem(f"{where} is not a Ray dashboard: /api/version names no Ray version.")
        numbers = re.match(r"(\d{1,4})\.(\d{1,4})", version)
        self.release = (int(numbers.group(1)), int(numbers.group(2))) if numbers else (99, 0)
        return Version(version, string(reply.get("session_name")), self.release)

    def summary(self, last: Reading) -> Summary:
        """Old Ray answers from a cache of any age and refills it afterwards, so ask again."""
        summary = self._summary(last)
        polled_lately = (
            last.time is not None and self._clock.steady() - last.time < _CACHE_TOO_OLD_S
        )
        for wait_s in () if polled_lately else (_CACHE_REFILL_S, 1.0):
            fresh = min(summary.ages_s.values(), default=0.0) < _CACHE_TOO_OLD_S
            if fresh or _HONOURS_NOCACHE <= self.release < (99, 0):
                break
            time.sleep(wait_s)
            summary = self._summary(last)
        return summary

    def _summary(self, last: Reading) -> Summary:
        parsed: List[Optional[NodeReport]] = []
        with self.client.get("/nodes?view=summary&nocache=1") as reply:
            head_time = server_time(reply) or self._clock.wall()
            skew_s = head_time - self._clock.wall()
            rest = jsonstream.decode_around(
                reply.pieces,
                r'"summary":\s*\[',
                lambda entry: parsed.append(dashboard_nodes.node_report(entry)),
            )
        reports = list({report.node.id: report for report in parsed if report}.values())
        before: Optional[Summary] = last.value
        since_last_s = 0.0 if last.time is None else self._clock.steady() - last.time
        # Date counts whole seconds, so a small skew is noise and would make every time jitter.
        known_skew_s = before.skew_s if before else 0.0
        sessions = (each.session for each in reports if each.node.state == ALIVE and each.session)
        lines = record(rest, "data", "nodeLogicalResources")
        return Summary(
            tuple(reports),
            {node_id: dashboard_nodes.usage_lines(lines[node_id]) for node_id in lines},
            dashboard_nodes.reading_ages(reports, head_time, before, since_last_s),
            known_skew_s if abs(skew_s - known_skew_s) < 5 else round(skew_s),
            next(sessions, None),
            parsed.count(None),
        )

    def nodes(self) -> Dict[str, Node]:
        return {node.id: node for node in self._list("nodes", dashboard_nodes.listed_node).rows}

    def jobs(self) -> Tuple[Job, ...]:
        jobs: List[Job] = []
        self._each("/api/jobs/", r"^\s*\[", _collect(jobs, dashboard_jobs.listed_job))
        return tuple(jobs)

    def actors(self, *states: str) -> Actors:
        """State by state, since only `=` is applied before Ray's limit."""
        requests: Dict[str, Request] = {}

        def parse(row: Any) -> Optional[Actor]:
            actor = dashboard_actors.listed_actor(row)
            if actor and actor.state != ALIVE:
                request = dashboard_actors.waiting_request(actor, row)
                if request:
                    requests[actor.id] = request
            return actor

        lists = [self._list("actors", parse, "&detail=1" + _only("state", each)) for each in states]
        rows = [actor for each in lists for actor in each.rows]
        cut = any(each.cut for each in lists)
        return dashboard_actors.indexed(rows, requests, lists[-1].total, cut)

    def placement_groups(self) -> Listing:
        return self._list("placement_groups", dashboard_jobs.listed_group)

    def tasks(self) -> Dict[str, dashboard_jobs.Task]:
        query = _only("state", "RUNNING") + _only("type", "NORMAL_TASK")
        rows = self._list("tasks", dashboard_jobs.listed_task, query).rows
        return {task.worker_id: task for task in rows}

    def status(self) -> dashboard_jobs.Status:
        return dashboard_jobs.cluster_status(self._whole("/api/cluster_status?format=1"))

    def metrics_targets(self) -> Tuple[str, ...]:
        groups = records(self._whole("/api/prometheus/sd"))
        lists = [group["targets"] for group in groups if type(group.get("targets")) is list]
        return tuple(target for targets in lists for target in targets if type(target) is str)

    def train_runs(self) -> Tuple[TrainRun, ...]:
        runs: List[TrainRun] = []
        take = _collect(runs, dashboard_jobs.tracked_run)
        self._each("/api/train/v2/runs/v1", r'"train_runs":\s*\[', take)
        return tuple(runs)

    def details(self, ids: Optional[Iterable[str]]) -> Details:
        """The heavy route, for these actors or for all. Old Ray sends all anyway."""
        wanted = sorted(ids or ())
        details = Details(set(wanted), {}, {})

        def take(entry: Any) -> None:
            actor_id = identifier(record(entry).get("actorId"))
            if actor_id:
                details.lives[actor_id] = dashboard_actors.actor_life(entry)
                stats = dashboard_actors.process_stats(entry.get("processStats"))
                if stats:
                    details.stats[actor_id] = stats

        queries = [
            "&ids=" + ",".join(wanted[start : start + IDS_PER_REQUEST])
            for start in range(0, len(wanted), IDS_PER_REQUEST)
        ]
        if ids is None or len(wanted) > _FEW_ACTORS or self.release < _HONOURS_IDS:
            queries = [""]
        for path in self._refilled([f"/logical/actors?nocache=1{query}" for query in queries]):
            self._each(path, r'"actors":\s*\{', take)
        return details

    def details_with_stats(self, actors: List[Actor]) -> Details:
        """Old Ray has process statistics only in each node's own detail."""
        details = self.details(actor.id for actor in actors)
        lacking = [
            a for a in actors if a.state == ALIVE and a.node_id and a.id not in details.stats
        ]
        node_ids = sorted({str(actor.node_id) for actor in lacking})[:_MOST_NODE_DETAILS]
        paths = self._refilled([f"/nodes/{node_id}?nocache=1" for node_id in node_ids])
        workers: Dict[Tuple[Optional[str], Optional[int]], Optional[Stats]] = {}
        for node_id, path in zip(node_ids, paths):
            try:
                detail = record(self._whole(path), "data", "detail")
            except Problem:
                break
            for worker in records(detail.get("workers")):
                workers[node_id, integer(worker.get("pid"))] = dashboard_actors.process_stats(
                    worker
                )
        for actor in lacking:
            stats = workers.get((actor.node_id, actor.pid))
            if stats:
                details.stats[actor.id] = stats
        return details

    def _refilled(self, paths: List[str]) -> List[str]:
        """These replies carry no time, so in old Ray one that we have not kept warm is suspect."""
        if self.release >= _HONOURS_NOCACHE:
            return paths
        now = self._clock.steady()
        warm = {path: at for path, at in self._asked_at.items() if now - at < _CACHE_TOO_OLD_S}
        self._asked_at = {**warm, **dict.fromkeys(paths, now)}
        cold = [path for path in paths if path not in warm]
        for path in cold:
            with self.client.get(path):
                pass
        time.sleep(_CACHE_REFILL_S if cold else 0)
        return paths
