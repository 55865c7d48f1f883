"""What ppo.sh and grpo.sh submit, put to the installed verl."""

import json
import subprocess
import sys

import hydra
import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config
from verl.utils.reward_score import default_compute_score

from tests.support import ROOT
from tests.support.standins import StandIns

FOLDER = ROOT / "examples/verl"


def submit(tmp_path, script, *overrides, **variables):
    programs = StandIns(tmp_path)
    programs.add("ray")
    env = {"PATH": programs.path, "HOME": str(tmp_path / "a home, [odd]"), **variables}
    done = subprocess.run([FOLDER / script, *overrides], env=env, capture_output=True, text=True)
    return done, [call[call.index("--") + 1 :] for call in programs.calls("ray")]


def cluster(nodes, gpus):
    return {
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:9",
        "CLUSTER_NODES": str(nodes),
        "CLUSTER_GPUS_PER_NODE": str(gpus),
    }


def compose(overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", overrides)


@pytest.fixture
def model(tmp_path):
    """verl reads the critic's model configuration and tokenizer while it validates."""
    import tokenizers
    import transformers

    folder = tmp_path / "model"
    transformers.Qwen2Config(architectures=["Qwen2ForCausalLM"]).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"end": 0}, []))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    wrapped.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("nodes, gpus", [(1, 1), (2, 8), (3, 4)])
@pytest.mark.parametrize("script, critic", [("ppo.sh", True), ("grpo.sh", False)])
def test_verl_accepts_every_override(tmp_path, model, script, critic, nodes, gpus):
    variables = {"MODEL": model, **cluster(nodes, gpus)}
    done, (prepare, train) = submit(tmp_path, script, "trainer.total_epochs=9", **variables)
    assert done.returncode == 0, done.stderr
    assert train[:3] == ["python3", "-m", "verl.trainer.main_ppo"]
    assert not [word for word in train if word.startswith("+")]  # which Hydra would not check
    config = compose(train[3:])
    assert config.data.train_files == f"{prepare[2]}/train.parquet"
    assert (config.trainer.nnodes, config.trainer.n_gpus_per_node) == (nodes, gpus)
    assert config.trainer.total_epochs == 9
    assert (need_critic(config), need_reference_policy(config)) == (critic, not critic)
    assert not OmegaConf.is_missing(config.actor_rollout_ref.rollout, "name")
    validate_config(config, need_reference_policy(config), need_critic(config))


def test_a_misspelt_override_would_be_caught():
    with pytest.raises(hydra.errors.ConfigCompositionException):
        compose(["actor_rollout_ref.actor.ppo_minibatch_size=8"])


@pytest.mark.parametrize("variables, said", [({}, "which cluster"), (cluster(2, 0), "no GPU")])
def test_without_a_usable_cluster_nothing_is_submitted(tmp_path, variables, said):
    done, calls = submit(tmp_path, "ppo.sh", **variables)
    assert done.returncode and said in done.stderr and not calls


def test_verls_scorer_understands_the_prepared_data(tmp_path):
    import pyarrow.parquet

    source = tmp_path / "source"
    source.mkdir()
    problem = {"question": "What is 30 times 40?", "answer": "30 * 40 = 1200\n#### 1,200"}
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    for file in files:
        (source / file["path"]).write_text(json.dumps(problem) + "\n")
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (source / "README.md").write_text(f"---\n{card}\n---\n")
    subprocess.run(
        [sys.executable, FOLDER / "gsm8k.py", tmp_path / "data", "--source", source],
        env={"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    config = compose([]).data
    for split in ("train", "test"):
        (record,) = pyarrow.parquet.read_table(tmp_path / f"data/{split}.parquet").to_pylist()
        assert record[config.prompt_key][0]["content"].startswith(problem["question"])
        name, truth = record[config.reward_fn_key], record["reward_model"]["ground_truth"]
        scores = [default_compute_score(name, f"So:\n#### {n}", truth) for n in (1200, 120)]
        assert scores == [1, 0]
