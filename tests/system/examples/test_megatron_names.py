"""Every Megatron name in pretrain.py, looked up in the wheels' source: importing needs a GPU."""

import ast
import re
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.support import ROOT

WHEELS = Path(sys.prefix, "wheels")
EXAMPLE = (ROOT / "examples/megatron/pretrain.py").read_text()
MODEL_CLASS = ("megatron.bridge.models.mla_provider", "MLAModelProvider")


class Source:
    def __init__(self, *patterns):
        self.files, self.packages = {}, set()
        for pattern in patterns:
            (path,) = WHEELS.glob(pattern)
            with zipfile.ZipFile(path) as wheel:
                for name in wheel.namelist():
                    if name.endswith(".py"):
                        module = name[:-3].replace("/", ".").removesuffix(".__init__")
                        self.files[module] = wheel.read(name).decode()
                        self.packages.add(name.rpartition("/")[0].replace("/", "."))

    def find(self, module, name):
        """The module that defines `name` as `module` sees it, and the definition."""
        for node in ast.walk(ast.parse(self.files.get(module, ""))):
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name == name:
                return module, node
        for node in ast.walk(ast.parse(self.files.get(module, ""))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    package = module if module in self.packages else module.rpartition(".")[0]
                    origin = resolve_name("." * node.level + (node.module or ""), package)
                    return self.find(origin, alias.name)
        return None, None

    def members(self, module, name):
        """Fields and methods, inherited ones too, each with its module and definition."""
        module, node = self.find(module, name)
        found = {}
        for base in reversed(node.bases if node else ()):
            found.update(self.members(module, ast.unparse(base).partition("[")[0]))
        for member in node.body if node else ():
            if isinstance(member, ast.AnnAssign):
                found[member.target.id] = (module, member)
            elif isinstance(member, ast.FunctionDef):
                found[member.name] = (module, member)
        return found

    def unknown_settings(self, code):
        sections = self.members("megatron.bridge.training.config", "ConfigContainer")
        unknown = []
        for section, field in sorted(set(re.findall(r"\bconfig\.(\w+)\.(\w+)", code))):
            module, member = sections[section]
            kinds = re.findall(r"\w+Config\b", ast.unparse(member.annotation))
            kind = "GPTDatasetConfig" if section == "dataset" else kinds[0] if kinds else None
            if field not in self.members(*(MODEL_CLASS if section == "model" else (module, kind))):
                unknown.append(f"{section}.{field}")
        return unknown


@pytest.fixture(scope="module", params=["0.6.2", "0.8.0"])
def source(request):
    return Source(f"megatron_bridge-{request.param}-*", "megatron_core-*")


def test_imports_and_keywords(source):
    tree = ast.parse(EXAMPLE)
    known = {
        name: each[1] for name, each in source.members("megatron.bridge", "AutoBridge").items()
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("megatron"):
            for alias in node.names:
                known[alias.name] = source.find(node.module, alias.name)[1]
                assert known[alias.name], f"{node.module} has no {alias.name}"
    called = set()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        if owner in ("AutoBridge", "bridge") or (not owner and name in known):
            parameters = {each.arg for each in known[name].args.args + known[name].args.kwonlyargs}
            assert {keyword.arg for keyword in call.keywords} <= parameters
            called.add(name)
    assert called == {"_pretrain_common", "from_hf_pretrained", "to_megatron_provider", "pretrain"}


def test_settings(source):
    misspelt = "config.model.expert_parallel_size config.train.iterations"
    unknown = source.unknown_settings(EXAMPLE + misspelt)
    assert unknown == ["model.expert_parallel_size", "train.iterations"]


def test_the_release_in_the_readme_knows_the_model():
    readme = (ROOT / "examples/megatron/README.rst").read_text()
    (release,) = set(re.findall(r"megatron-bridge==([\d.]+\d)", readme))
    files = Source(f"megatron_bridge-{release}-*").files
    bridge = files["megatron.bridge.models.deepseek.deepseek_v2_bridge"]
    assert 'source="DeepseekV2ForCausalLM"' in bridge and "provider=MLAModelProvider" in bridge
