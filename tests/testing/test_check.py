"""`modalbridge.testing` and `modalbridge check`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.cli import main
from modalbridge.config.registry import KINDS
from modalbridge.testing import ContractError, check, examine
from modalbridge.testing.checking import CONTRACTS
from modalbridge.testing.stubs import StubEncoder, StubModality
from tests.support import broken_memories, broken_plugins, broken_readers
from tests.support.broken_plugins import NarrowConfig
from tests.support.toys import ROOT, make_vector_spec

FAULTY_PLUGINS = [*broken_plugins.FAULTY_PLUGINS, *broken_readers.FAULTY_READERS]
RULES = {(kind, rule.name) for kind, module in CONTRACTS.items() for rule in module.CONTRACT.rules}
# Emulators are slow, so run short episodes without worker processes.
FAST_SETTINGS = {
    "atari": {"max_frames": 10, "workers": 0},
    "distill": {"rounds": 2, "frames": 200, "validation_episodes": 2},
    "doom": {"skip": 35, "sound": False, "workers": 0},
}
VALID_PLUGINS = [
    StubEncoder,
    broken_readers.Reader,
    *(getattr(broken_plugins, x) for x in ("World", "Modality", "Agent", "Protocol")),
    *(getattr(broken_memories, x) for x in ("Memory", "JointAgent", "CurveProtocol")),
]


@pytest.fixture
def run_check(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["modalbridge", "check", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize("plugin", list(mb.Registry.installed()), ids=lambda plugin: plugin.name)
def test_installed_plugin_passes_contract(plugin):
    assert check(plugin.name, FAST_SETTINGS.get(plugin.name), kind=plugin.kind).broken == []


@pytest.mark.parametrize("cls", VALID_PLUGINS)
def test_base_plugins_pass_without_injected_faults(cls):
    assert check(cls).broken == []


@pytest.mark.parametrize(
    ("cls", "rule", "pattern"), FAULTY_PLUGINS, ids=[f[0].__name__ for f in FAULTY_PLUGINS]
)
def test_fault_is_first_reported_by_expected_rule(cls, rule, pattern):
    with pytest.raises(ContractError, match=f"BROKEN  {rule}\n") as error_info:
        check(cls)
    first = next(
        verdict for verdict in error_info.value.report.verdicts if verdict.status == "broken"
    )
    assert first.rule == rule
    assert re.search(pattern, first.detail)


def test_every_rule_has_a_faulty_plugin():
    kinds = {kind.interface: name for name, kind in KINDS.items()}
    covered = {
        (kinds[base], r) for cls, r, _ in FAULTY_PLUGINS for base in cls.__mro__ if base in kinds
    }
    assert {(kind, rule) for kind, rule in RULES - covered if rule != "builds"} == set()


def test_manual_lists_all_rules():
    page = (ROOT / "docs/extending/plugin-checks.md").read_text()
    sections = re.findall(r"^### Rules for an? (\w+)\n(.*?)(?=^#|\Z)", page, re.M | re.S)
    listed = {(k, r) for k, text in sections for r in re.findall(r"^\| `([\w-]+)`", text, re.M)}
    assert listed == {(kind, rule) for kind, rule in RULES if rule != "builds"}


def test_failed_blocking_rule_skips_later_rules():
    report = examine(broken_plugins.ReturnsFloat64)
    assert report.broken == ["readings-match-the-spec"]
    assert report.verdicts[-1].detail == "requires readings-match-the-spec"


def test_check_preserves_rng_state_and_working_directory():
    state = torch.get_rng_state()
    check(StubEncoder)
    check(broken_plugins.Protocol)
    assert torch.equal(torch.get_rng_state(), state)
    assert list(Path().iterdir()) == []


def test_check_accepts_config_object_or_settings():
    assert check(StubModality, NarrowConfig(stack=3)).cases == ["a sensor of float32 [6]"]
    report = examine(broken_plugins.LeavesLossesUnreduced, {"latent_dim": 3})
    assert "[8, 2, 3]" in str(report)


def test_encoder_check_skips_rejected_modality_counts():
    class PairConfig(mb.EncoderConfig):
        def check(self, modalities):
            if len(modalities) != 2:
                raise mb.SettingError("type", "expected two modalities.")

    assert check(broken_plugins.DecodesOneModality, PairConfig()).cases == ["2 modalities"]


def test_memory_check_skips_rejected_input_types():
    assert len(check("gru").cases) == 4
    assert check("pixel_control").cases == [
        f"raw modalities and {kind} actions" for kind in ("discrete", "continuous")
    ]


def test_modality_check_accepts_custom_observations():
    positive = np.random.default_rng(0).uniform(1, 2, (10, 6))
    report = check(broken_plugins.AppliesLog, sensor=make_vector_spec(6), readings=positive)
    assert report.broken == []


def test_import_error_fails_builds_rule():
    registry = mb.Registry()
    registry.add("encoder", "missing", mb.EncoderConfig, "missing_module:Encoder")
    assert examine("missing", registry=registry).broken == ["builds"]


def test_ambiguous_name_requires_kind():
    registry = mb.Registry.installed()
    registry.add("encoder", "vector", mb.EncoderConfig, StubEncoder)
    with pytest.raises(mb.InputError, match=r"encoder and modality\. Pass --kind"):
        check("vector", registry=registry)
    assert check("vector", kind="encoder", registry=registry).kind == "encoder"


@pytest.mark.parametrize(
    ("plugin", "options", "message"),
    [
        (dict, {}, "is not a plugin"),
        (StubEncoder, {"config": NarrowConfig()}, "must extend mb.EncoderConfig"),
        ("vector", {"readings": [[1]]}, "requires `sensor`"),
        (
            "vector",
            {"sensor": make_vector_spec(2), "readings": [[1, 2]]},
            "at least 8 observations",
        ),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(plugin, options, message):
    with pytest.raises(mb.ModalbridgeError, match=message):
        check(plugin, **options)


def test_command_passes_valid_plugin_with_settings_and_sensor(run_check):
    sensor = "--sensor=shape=[9,9,3]", "--sensor=dtype=uint8"
    status, stdout, _ = run_check("IMAGE", "--set=layout=HWC", *sensor)
    assert status == 0
    assert "uint8 [9, 9, 3]" in stdout
    assert "The modality image passes all" in stdout


def test_command_reports_rule_location_and_hint(run_check):
    status, stdout, _ = run_check(f"{broken_plugins.__file__}:UsesRandomState")
    assert status == 1
    assert re.search(
        r"BROKEN  takes-large-seeds\n.*broken_plugins\.py:\d+.*default_rng", stdout, re.S
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("avea", "Did you mean 'avae'"),
        ("avae --kind encodr", "Did you mean 'encoder'"),
        ("avae --kind world", "No world called 'avae'"),
        ("avae --set latnet_dim=3", "Did you mean 'latent_dim'"),
        ("avae --set weights.image=1", "named a, b and c"),
        ("pixel_control --set images=['view']", "named image and vector"),
        ("avae --sensor shape=[3]", "avae is not a modality"),
        ("sound --sensor shape=[3]", "If it is a waveform"),
        ("vector --sensor 64", "--sensor 64: write key=value"),
        ("vector --sensor shape=[0]", "has no elements"),
        ("vector --sensor dtype=uint8", "--sensor shape: missing"),
        ("zero_shot --set train=['image']", "not one of the recipe's modalities"),
        ("absent.py:Mine", "is not a file"),
        ("absent.py", "absent.py:MyClass"),
        (
            f"{broken_plugins.__file__}:NeverTerminate",
            "Did you mean 'broken_plugins.py:NeverTerminates'",
        ),
    ],
)
def test_command_exits_with_2_on_invalid_input(run_check, arguments, message):
    status, stdout, stderr = run_check(*arguments.split())
    assert (status, stdout) == (2, "")
    assert message in stderr
