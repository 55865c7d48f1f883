import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop import text

SECRET = "s3cr3tVa1ue"


@pytest.mark.parametrize(
    "written",
    [
        "HF_TOKEN={} python train.py",
        "export WANDB_API_KEY='{}'; python a.py",
        "AWS_SECRET_ACCESS_KEY={} AWS_REGION=eu-west-1 python a.py",
        "MY_SERVICE_KEY={} python a.py",
        'bash -c "HF_TOKEN={} python a.py"',
        "python a.py --api-key {} --max-tokens 4096",
        "python a.py --api_key={}",
        'python a.py --password "{}" --lr 1e-4',
        "python a.py --hf-token  {}",
        "python -m verl.trainer.main_ppo +trainer.wandb.api_key={} data.prompt_key=prompt",
        "python a.py --env=HF_TOKEN={}",
        "pip install git+https://me:{}@example.org/a.git",
        "redis://:{}@cache:6379/0",
        "https://example.org/a.bin?token={}&part=2",
        "env_vars: {{'HF_TOKEN': '{}', 'NCCL_DEBUG': 'INFO'}}",
        '{{"env_vars":{{"OPENAI_API_KEY":"{}"}}}}',
        "curl -H 'Authorization: Bearer {}' https://example.org",
        "(Worker pid=7) HF_TOKEN: {}",
        "Command '['vllm', 'serve', '--api-key', '{}', '--port', '80']' failed",
        '["a.py", "--hf-token", "{}"]',
        "Authorization: Token {}",
        "Client(api_key=b'{}')",
        "Settings(key=SecretStr('{}'))",
        "git clone https://{}@example.org/a.git",
        "wandb login --relogin {}",
        "curl -s -u me:{} https://example.org",
        "  wandb_api_key ................ {}",
        "Namespace(hub_token='{}', seed=1)",
    ],
)
def test_a_credential_is_hidden_and_nothing_else(written):
    assert text.mask(written.format(SECRET)) == written.format("***")


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("--password 'two words' --seed 1", "--password '***' --seed 1"),
        ("using github_pat_" + "a1_" * 20, "using ***"),
        ("HF_TOKEN='cut off", "HF_TOKEN='*** off"),
        ("postgres://me:p@ss@db/x", "postgres://me:***@db/x"),
        ("login with hf_" + "a" * 34 + " failed", "login with *** failed"),
        ("using github_pat_" + "a1_" * 20, "using ***"),
        ("HF_TO\x1b[0mKEN=" + SECRET, "HF_TOKEN=***"),
    ],
)
def test_odd_spellings(written, shown):
    assert text.mask(written) == shown


@pytest.mark.parametrize(
    "line",
    [
        "python a.py --max-tokens 4096 --max_new_tokens=512 --tokenizer meta/llama",
        "python a.py --eos-token </s> pad_token=<pad> ppo_max_token_len_per_gpu=16384",
        "python a.py --token-file /home/me/token --use-auth-token --steps 5",
        "data.prompt_key=prompt --input-key question --use_auth_token True",
        "HF_TOKEN=$HF_TOKEN TOKENIZERS_PARALLELISM=false python a.py",
        "KeyError: 'grade'",
        "columns: ['token', 'label'], ['--use-auth-token', '--steps']",
        "  tokenizer_type ....... GPT2, and run wandb login first",
        "SyntaxError: unexpected token: foo",
        "ValueError: a token is required, and the password was refused",
        "step:3 - timing_per_token_ms/gen:0.12 - loss_per_token=0.3 - bypass=fast",
        "ssh me@gpu-01 ray://head:10001 http://head:8265/a@b",
    ],
)
def test_what_only_sounds_like_one_stays(line):
    assert text.mask(line) == line


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"=: '\"\\@/-", "--", "TOKEN", "://", "x", "Bearer ", "\x1b"])))
def test_any_text_stays_printable(parts):
    assert text.mask("".join(parts)).isprintable()
