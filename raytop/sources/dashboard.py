"""Which of the dashboard's routes are asked, and how often."""

from typing import Dict, Hashable, Iterable, List, NamedTuple, Optional, Tuple

from raytop.model import ALIVE, DEAD, Actor, Node
from raytop.poller import NOTHING, Feed, Poller, State, Wants
from raytop.sources.dashboard_actors import Actors, Life
from raytop.sources.dashboard_api import IDS_PER_REQUEST, Api
from raytop.sources.dashboard_nodes import Summary

VERSION, NODES, NODE_LIST, JOBS = "version", "nodes", "node list", "jobs"
ACTORS, OTHER_ACTORS, ACTOR_TIMES = "actors", "other actors", "actor times"
RARE_ACTORS = "restarting actors"
GROUPS, DEMANDS, TASKS = "placement groups", "demands", "tasks"
ACTOR_STATS, TRAIN, LOG = "actor stats", "train", "log"
SOURCES = (
    NODES, VERSION, NODE_LIST, JOBS, ACTORS, OTHER_ACTORS, ACTOR_TIMES, GROUPS, DEMANDS, TASKS,
    RARE_ACTORS, ACTOR_STATS, TRAIN,
)  # fmt: skip
OTHER_STATES = (DEAD, "PENDING_CREATION")
SLOW_S = 30.0


class Times(NamedTuple):
    lives: Dict[str, Life]
    asked: Dict[str, Hashable]  # each actor's state and restarts when it was asked about


def live_nodes(state: State) -> Tuple[Node, ...]:
    summary: Optional[Summary] = state.get(NODES, NOTHING).value
    nodes = (report.node for report in summary.reports) if summary else ()
    return tuple(node for node in nodes if node.state == ALIVE)


def actor_lists(state: State) -> List[Actors]:
    """The live ones first: where two lists disagree, that one is the newest."""
    lists = (state.get(name, NOTHING).value for name in (ACTORS, RARE_ACTORS, OTHER_ACTORS))
    return [actors for actors in lists if actors]


class DashboardFeed(Feed):
    """`tick` runs between a key and its paint, so it walks a list only when that list is new."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._summary: Optional[Summary] = None
        self._membership: Hashable = None
        self._task_workers: Tuple[Optional[str], ...] = ()
        self._lists: List[Actors] = []
        self._dated: Dict[str, Hashable] = {}
        self._lists_restarts = False
        self._log_subject: Optional[Tuple[str, str]] = None

    def close(self) -> None:
        self._api.client.close()

    def tick(self, poller: Poller, wants: Wants) -> None:
        api = self._api
        self._note_nodes(poller)
        poller.poll(NODES, lambda: api.summary(poller.state.get(NODES, NOTHING)))
        poller.poll(VERSION, api.version, SLOW_S)
        poller.poll(ACTORS, lambda: api.actors(ALIVE))
        live: Optional[Actors] = poller.value(ACTORS)
        population = (len(live.by_id), live.total) if live else None
        poller.poll(OTHER_ACTORS, lambda: api.actors(*OTHER_STATES), SLOW_S, population)
        poller.poll(JOBS, api.jobs)
        poller.poll(NODE_LIST, api.nodes, SLOW_S, self._membership)
        poller.poll(GROUPS, api.placement_groups, SLOW_S, population)
        poller.poll(DEMANDS, api.status, SLOW_S, population)
        if self._task_workers:
            poller.poll(TASKS, api.tasks, SLOW_S, self._task_workers)
        else:
            poller.forget(TASKS)
        if live and not any(map(poller.is_out, (VERSION, ACTORS, OTHER_ACTORS))):
            self._poll_rare_actors(poller, live, population)
            if not poller.is_out(RARE_ACTORS):
                self._poll_details(poller, wants, live)
        self._poll_log(poller, wants.log)

    def _note_nodes(self, poller: Poller) -> None:
        summary: Optional[Summary] = poller.value(NODES)
        if summary is None or summary is self._summary:
            return
        if self._summary and summary.session not in (None, self._summary.session):
            for name in SOURCES[1:]:  # a new cluster at the same address
                poller.forget(name)
        self._summary = summary
        self._membership = frozenset((each.node.id, each.node.state) for each in summary.reports)
        self._task_workers = tuple(
            worker.id for each in summary.reports for worker in each.workers if not worker.actor_id
        )

    def _poll_rare_actors(self, poller: Poller, live: Actors, population: Hashable) -> None:
        """Two more requests, only while the usual states do not add up to Ray's total."""
        others: Optional[Actors] = poller.value(OTHER_ACTORS)
        if others and others.total != len(live.by_id) + len(others.by_id):
            states = ("RESTARTING", "DEPENDENCIES_UNREADY")
            poller.poll(RARE_ACTORS, lambda: self._api.actors(*states), SLOW_S, population)
        else:
            poller.forget(RARE_ACTORS)

    def _poll_details(self, poller: Poller, wants: Wants, live: Actors) -> None:
        lists = actor_lists(poller.state)
        if list(map(id, lists)) != list(map(id, self._lists)):
            self._lists = lists
            self._dated = {}
            for each in reversed(lists):
                self._dated.update(each.dated)
            sample = next((actor for each in lists for actor in each.by_id.values()), None)
            self._lists_restarts = sample is None or sample.restarts is not None
        self._poll_times(poller)
        if wants.actor_ids:
            ids = wants.actor_ids
            poller.poll(
                ACTOR_STATS,
                lambda: self._api.details_with_stats(_pick(ids, lists)),
                version=ids,
                lane="demand",
            )
        else:
            poller.forget(ACTOR_STATS)
        # Without that actor, this route would make the dashboard call ray.init().
        if wants.train and live.tracks_train:
            poller.poll(TRAIN, self._api.train_runs, 10.0, lane="demand")
        else:
            poller.forget(TRAIN)

    def _poll_times(self, poller: Poller) -> None:
        dated = self._dated
        known: Times = poller.value(ACTOR_TIMES) or Times({}, {})
        if not self._lists_restarts:
            details = self._api.details  # old Ray has restarts nowhere else
            poller.poll(ACTOR_TIMES, lambda: Times(details(None).lives, dated), SLOW_S, len(dated))
        elif not dated:
            poller.forget(ACTOR_TIMES)
        elif dated != known.asked:
            poller.poll(ACTOR_TIMES, lambda: self._more_times(known, dated))

    def _more_times(self, known: Times, dated: Dict[str, Hashable]) -> Times:
        """A death has one date, so each is asked for once; the newest jobs' come first."""
        asked = {key: mark for key, mark in known.asked.items() if dated.get(key) == mark}
        lives = {key: life for key, life in known.lives.items() if key in asked}
        missing = sorted(dated.keys() - asked.keys(), key=_job_order)[-IDS_PER_REQUEST:]
        if missing:
            lives.update(self._api.details(missing).lives)
        return Times(lives, {**asked, **{key: dated[key] for key in missing}})

    def _poll_log(self, poller: Poller, subject: Optional[Tuple[str, str]]) -> None:
        if subject != self._log_subject and not poller.is_out(LOG):
            self._log_subject = subject
            poller.forget(LOG)
        known = all(
            poller.state.get(name, NOTHING) is not NOTHING for name in (VERSION, JOBS, ACTORS)
        )
        if subject and subject == self._log_subject and known:
            from raytop.sources import logs

            jobs, last = poller.value(JOBS) or (), poller.value(LOG)
            nodes = live_nodes(poller.state) if self._summary else None
            actor = next(iter(_pick((subject[1],), self._lists)), None)
            poller.poll(
                LOG, lambda: logs.tail(self._api, subject, last, jobs, actor, nodes), lane="demand"
            )


def _job_order(actor_id: str) -> List[str]:
    """An actor's id ends with its job's, which is a little-endian count."""
    return [actor_id[start : start + 2] for start in (30, 28, 26, 24)]


def _pick(ids: Iterable[str], lists: List[Actors]) -> List[Actor]:
    found: Dict[str, Actor] = {}
    for actors in reversed(lists):
        found.update((key, actors.by_id[key]) for key in ids if key in actors.by_id)
    return list(found.values())
