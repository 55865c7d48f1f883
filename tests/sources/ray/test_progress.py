"""Progress and ranks from a simulated cluster: what is read, and how often."""

from raytop.model import Actor
from raytop.sources.ray.ranks import logged_ranks, named_ranks
from tests.support.staging import one
from tests.support.watching import watching


def test_ranks_from_names():
    names = {
        "Xk3fQzWorkerDict_0:3": 3,
        "Xk3fQzWorkerDict_1:0": 4,
        "otherWorkerDict_0:1": 1,
        "trainer-rank-12": 12,
        "local_rank_1": None,
        "reranker2": None,
        "vllm_server_0_0": None,
        "SERVE_REPLICA::chat#Qwen#a1": None,
    }
    found = named_ranks(Actor(name, name=name) for name in names)
    assert {name: found.get(name) for name in names} == names


def test_ranks_from_the_logs_of_both_train_versions():
    text = (
        "- (ip=10.0.0.2, pid=1147) world_rank=2, local_rank=0, node_rank=1\n"
        "(TorchTrainer pid=9, ip=10.0.0.9) - (node_id=ab, ip=10.0.0.3, pid=7) world_rank=10, local"
    )
    assert logged_ranks(text) == {("10.0.0.2", 1147): 2, ("10.0.0.3", 7): 10}


def test_a_stall_and_its_rank_are_in_the_first_snapshot():
    with watching(nodes=3, scenario="job_stalled") as watch:
        cluster = watch.after(0)
        finding = one(cluster.findings, kind="job_stalled")
        job = one(cluster.jobs, label=finding.jobs[0])
        assert 830 < job.progress.age_s < 850
        assert one(cluster.actors, id=finding.actor_id).rank == 2
        assert [each.rank for each in job.diagnosis.suspects] == [2]
        watch.show_everything()
