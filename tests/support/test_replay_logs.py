"""A replay finds and cuts a recording's logs as Ray does."""

import email.utils

import pytest
import requests

from tests.support.replay import RECORDINGS, Replay, read_extra

FOLDER = RECORDINGS / "workloads" / "training"


@pytest.fixture(scope="module")
def replay():
    with Replay(FOLDER) as served:
        yield served


def get(url, **headers):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, headers=headers, timeout=30)


def test_a_jobs_tail_has_the_lines_asked_for(replay):
    node_id = replay.rows("nodes")[0]["node_id"]
    route = f"/api/v0/logs/file?node_id={node_id}&submission_id=bare-healthy&lines=7"
    assert get(replay.url + route).text.count("\n") == 7


def test_an_actors_log_is_its_own(replay):
    job_id = get(replay.url + "/api/jobs/bare-segfault").json()["job_id"]
    workers = read_extra(FOLDER, "truth")[job_id]
    route = replay.url + "/api/v0/logs/file?suffix=err&actor_id="
    crashed = [role for role in workers if "SIGSEGV" in get(route + workers[role]["actor_id"]).text]
    assert crashed == ["rank2"]


def test_an_agent_gives_a_logs_end_and_its_age_at_the_recording(replay):
    agent = get(replay.url + "/api/jobs/bare-buried").json()["driver_agent_http_address"]
    reply = get(agent + "/logs/job-driver-bare-buried.log", Range="bytes=-100")
    assert (reply.status_code, len(reply.content)) == (206, 100)
    now, written = map(
        email.utils.parsedate_to_datetime, (reply.headers["Date"], reply.headers["Last-Modified"])
    )
    assert 0 < (now - written).total_seconds() < 3600
