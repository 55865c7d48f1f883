"""The simulated cluster's replies have the shape of real Ray's."""

import json
import re

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from raytop.demo import Demo, world
from tests.support import SHARED, needs_shared
from tests.support.replay import DASHBOARD, RECORDINGS, read_body, read_extra, read_index

RECORDED = RECORDINGS / "ray-2.61.0"
WAVES = sorted((RECORDINGS / "workloads").iterdir())
SERVICES = RECORDINGS / "workloads" / "services"
# Objects whose keys are data, not field names.
MAPS = {
    "actors", "disk", "labels", "labelSelector", "label_selector", "nodeLogicalResources",
    "requiredResources", "required_resources", "resourcesTotal", "resources_total",
    "unit_resources", "usedResources", "applications", "deployments",
}  # fmt: skip
# Real fields that the demo leaves out, since raytop has no use for them.
LEFT_OUT = {
    "cumulativeCreatedBytes", "cumulativeCreatedObjects", "dashboardAgentListenPort", "gcs",
    "metricsAgentPort", "numInFlightArgPinningRequests", "numOfFailedArgPinningRequests",
    "numObjectStorePrimaryCopies", "objectManagerPort", "objectStoreBytesPrimaryCopy",
    "objectStoreSocketName", "numLocalObjects",
    "runtimeEnvAgentPort", "sessionDir", "stateSnapshot", "tempDir",
    "labelSelector", "label_selector",
}  # fmt: skip
ROUTES = [
    "/api/version",
    "/api/authentication_mode",
    "/timezone",
    "/api/cluster_status?format=1",
    "/api/prometheus/sd",
    "/api/jobs/",
    "/nodes?view=summary",
    "/logical/actors",
    "/api/v0/nodes?limit=10000&detail=1",
    "/api/v0/actors?limit=10000",
    "/api/v0/actors?limit=10000&detail=1",
    "/api/v0/actors?limit=10001",
    "/api/v0/placement_groups?limit=10000&detail=1",
    "/api/v0/tasks?limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=RUNNING",
]
# The lab has no plain driver and no plain task, which have nulls where its jobs and tasks do not.
NOT_IN_THE_LAB = {
    (("[]", "submission_id"), "NoneType"),
    (("[]", "message"), "NoneType"),
    (("data", "result", "result", "[]", "actor_id"), "NoneType"),
}


@pytest.fixture(scope="module")
def demo():
    with Demo(nodes=6, padded=True, now=lambda: 1.8e9) as running:
        yield running


def get(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, timeout=30)


def recorded(pattern, folder=RECORDED):
    index = read_index(folder)
    bodies = [read_body(folder, index[url]) for url in index if re.fullmatch(pattern, url)]
    assert bodies
    return bodies


def shape(value, path=()):
    found = {(path, type(value).__name__)}
    if isinstance(value, dict):
        for key, child in value.items():
            found |= shape(child, (*path, "*" if path and path[-1] in MAPS else key))
    elif isinstance(value, list):
        for child in value:
            found |= shape(child, (*path, "[]"))
    return found


def assert_same_shape(simulated, real):
    ours, theirs = (set().union(*map(shape, replies)) for replies in (simulated, real))
    assert ours - theirs - NOT_IN_THE_LAB == set(), "the demo has what Ray does not"
    missing = {path for path, _ in theirs} - {path for path, _ in ours}
    assert {path for path in missing if not LEFT_OUT & set(path)} == set(), "the demo lacks these"


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_has_rays_keys_types_and_status(demo, route):
    reply, entry = get(demo.url + route), read_index(RECORDED)[DASHBOARD + route]
    assert reply.status_code == entry["status"]
    assert reply.headers["Content-Type"] == entry["content_type"]
    assert_same_shape([reply.json()], [json.loads(read_body(RECORDED, entry))])


def test_a_nodes_detail_has_rays_keys_and_types(demo):
    simulated = [get(f"{demo.url}/nodes/{node.id}").json() for node in demo.world.nodes]
    assert_same_shape(simulated, map(json.loads, recorded(".*/nodes/[0-9a-f]+")))


@pytest.mark.parametrize(
    ("scenario", "route"),
    [
        ("default", "/api/serve/applications/"),
        ("serve_unhealthy", "/api/serve/applications/"),
        ("default", "/api/v0/tasks?limit=10000&detail=1"),
    ],
)
def test_a_route_of_the_workloads_has_only_rays_keys_and_types(scenario, route):
    with Demo(6, scenario) as demo:
        ours = shape(get(demo.url + route).json())
    assert ours - shape(json.loads(recorded(".*" + re.escape(route), SERVICES)[0])) == set()


def wording(text):
    """The text with its numbers and ids made alike."""
    return re.sub(r"[\da-f]{8,}|\d[\d.]*", "0", text)


@pytest.mark.parametrize("death", [world.KILLED, world.OWNER_DIED, world.EXITED])
def test_an_actors_death_has_rays_wording(death):
    lists = (recorded(r".*/api/v0/actors\?limit=10000&detail=1", wave)[0] for wave in WAVES)
    rows = (row for text in lists for row in json.loads(text)["data"]["result"]["result"])
    causes = (cause for row in rows for cause in (row["death_cause"] or {}).values())
    real = {wording(cause.get("error_message", "")) for cause in causes}
    assert any(text.startswith(wording(death.text)) for text in real)


def test_rays_own_lines_in_a_jobs_log_have_its_wording(demo):
    head = demo.world.nodes[0].id
    log = get(f"{demo.url}/api/v0/logs/file?node_id={head}&submission_id=sft&lines=-1").text
    logs = read_extra(RECORDINGS / "workloads" / "training", "logs")
    (real,) = (files[name] for files in logs.values() for name in files if "train-hang" in name)
    first, _, *of_train = wording(log[: log.index("\x1b[36m(RayTrainWorker")]).splitlines()
    assert len(of_train) == 5
    assert {first, *of_train} <= set(wording(real["text"]).splitlines())


def series(texts):
    families = (family for text in texts for family in text_string_to_metric_families(text))
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, frozenset(sample.labels)) for sample in samples}


def test_scrapes_have_rays_metric_and_label_names(demo):
    targets = get(demo.url + "/api/prometheus/sd").json()[0]["targets"]
    ours = series(get(f"http://{target}/metrics").text for target in targets)
    theirs = series(recorded(".*/metrics"))
    # In this release the controller's series soon expire, so only an older recording has them.
    scope = {"otel_scope_name", "otel_scope_schema_url", "otel_scope_version"}
    for name, labels in series(recorded(".*/metrics", RECORDINGS / "ray-2.49.2")):
        if name.startswith(("ray_train_controller", "ray_train_worker_group")):
            theirs.add((name, labels | scope))
            theirs.add((name.replace("_start_", "_shutdown_"), labels | scope))
    assert ours - theirs - series(recorded(".*/metrics", SERVICES)) == set()
    missing = {name for name, _ in theirs - ours if name.startswith(("ray_node_", "ray_train_"))}
    assert missing == {
        "ray_node_failure_total",
        "ray_node_mem_used_host",
        "ray_node_mem_total_host",
    }


@needs_shared
def test_padded_replies_have_the_real_sizes(demo):
    untrimmed = SHARED / "recordings" / RECORDED.name
    real = json.loads(recorded(r".*/nodes\?view=summary", untrimmed)[0])["data"]["summary"]
    simulated = get(demo.url + "/nodes?view=summary").json()["data"]["summary"]
    mean_bytes = [len(json.dumps(nodes)) / len(nodes) for nodes in (simulated, real)]
    assert 0.8 < mean_bytes[0] / mean_bytes[1] < 1.25
    node = demo.world.nodes[1]
    scrape = get(f"http://{node.ip}:{node.metrics_port}/metrics")
    assert scrape.headers["Content-Encoding"] == "gzip"
    assert 0.8 < len(scrape.text) / len(recorded(".*:8081/metrics", untrimmed)[0]) < 1.25


@pytest.mark.parametrize(
    "pattern",
    [
        r"\n 1 node_[0-9a-f]{56}\nPending:\n",
        r"Usage:\n [\d.]+/[\d.]+ CPU \([\d.]+ used of [\d.]+ reserved in placement groups\)",
        r"\n 0B/[\d.]+GiB memory\n",
        r"\nPending Demands:\n \{'GPU': 32.0\}: 1\+ pending tasks/actors\n",
        r"\n \{'GPU': 8.0\} \* 2 \(STRICT_SPREAD\): 1\+ pending placement groups$",
    ],
)
def test_the_autoscalers_report_has_rays_wording(demo, pattern):
    real = json.loads(recorded(r".*/api/cluster_status\?format=1")[0])
    for reply in (real, get(demo.url + "/api/cluster_status?format=1").json()):
        assert re.search(pattern, reply["data"]["clusterStatus"])
