"""Private torch APIs are confined to two private modules, and training works without them."""

import ast
import re
import subprocess
import sys

import torch
from torch import nn

from tests.support.toys import ROOT

SOURCES = sorted(
    path for name in ("modalbridge", "plugins") for path in (ROOT / name).rglob("*.py")
)
PRIVATE_TORCH_NAME = re.compile(r"torch\.(\w+\.)*(_(?!_)|jit\b)")
PRIVATE_ATTRIBUTES = {
    name for x in (nn.Module(), torch.Tensor) for name in dir(x) if re.match(r"_(?!_)", name)
}


def list_dotted_names(path):
    """Return the imports and attribute chains in `path`, with imported names expanded."""
    nodes, imports, names = list(ast.walk(ast.parse(path.read_text()))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            names.append(f"{imports.get(root, root)}.{rest}")
    return [*imports.values(), *names]


def test_only_two_private_modules_use_private_torch_apis():
    users = {
        path.name
        for path in SOURCES
        for name in list_dotted_names(path)
        if PRIVATE_TORCH_NAME.match(name) or name.rpartition(".")[2] in PRIVATE_ATTRIBUTES
    }
    assert users == {"_tape_guard.py", "_tape_recorder.py"}


def test_no_source_file_uses_unittest_mock():
    paths = [*SOURCES, *(ROOT / "benchmarks").rglob("*.py")]
    assert not [x for x in paths if any("unittest" in name for name in list_dotted_names(x))]


TRAIN_WITH_BROKEN_API = """
import logging, os, sys, torch
import modalbridge as mb
from modalbridge.nn import tape
from tests.support.toys import *

def train():
    torch.manual_seed(0)
    pairs = make_pairs(a=torch.randn(64, 3), b=torch.randn(64, 3))
    perception = mb.train_encoder(make_vector_avae(steps=6, batch_size=8), pairs)
    agent = make_small_dqn(2, mb.DiscreteActions(count=3), steps=200, update_every=10)
    mb.train_agent(agent, CounterWorld(count=4), mb.Perception(IdentityEncoder()), ["count"])
    print(hash_weights(perception), hash_weights(agent.actor))

assert not [name for name in sys.modules if name.startswith("modalbridge.nn._tape")]
logging.basicConfig()
tape.BREAK_EVEN_CALLS = 0
# The first is missing at import time, and the second at call time.
for owner, name in (
    (torch.jit._fuser, "optimized_execution"), (torch._C, "_create_function_from_graph")
):
    original = getattr(owner, name)
    delattr(owner, name)
    train()
    setattr(owner, name, original)
    tape._load_safety_check.cache_clear()
train()
assert mb.can_tape(torch.nn.ReLU()) and "torch._dynamo" not in sys.modules
"""


def test_training_without_private_apis_logs_once_and_gives_the_same_weights():
    command = [sys.executable, "-c", TRAIN_WITH_BROKEN_API]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    first, second, taped = process.stdout.splitlines()
    assert first == second == taped
    errors = re.findall(r"Tracing is unavailable with torch \S+ \((\w+)", process.stderr)
    assert errors == ["ImportError", "AttributeError"]
