"""`etude doctor` passes sound kernels, fails broken ones, and gives nothing away."""

import getpass
import json
import os
import socket
import warnings
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import etude
from etude.ops import attention, cross_entropy, layers, matmul, rotary, storage
from etude.optim import newton_schulz
from etude.reporting.machine import anonymise
from etude.workflows import doctor, kernel_checks


@pytest.fixture
def only(monkeypatch):
    """Keep to some of the checks, on the CPU."""

    def keep(*names):
        monkeypatch.setattr(doctor, "_find_devices", lambda: [torch.device("cpu")])
        for table in ("CHECKS", "FP32_CHECKS"):
            checks = getattr(kernel_checks, table)
            monkeypatch.setattr(doctor, table, {name: checks[name] for name in names if name in checks})

    return keep


def failures(checkup):
    return {check.name for check in checkup.checks if check.status == "failed"}


def test_this_machine_passes_and_no_socket_is_used(command, monkeypatch):
    reached = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: reached.append(address))
    state = torch.get_rng_state()
    ended = command("doctor", "--json")
    report = json.loads(ended.stdout)
    assert ended.returncode == 0 and report["passed"], report["checks"]
    on_cpu = {check["name"] for check in report["checks"] if check["device"] == "cpu"}
    assert on_cpu == {*kernel_checks.CHECKS, *kernel_checks.FP32_CHECKS}
    assert ("cpu in bf16" in report["kernels"]) == matmul.cpu_has_bf16()
    assert report["machine"]["versions"]["torch"] == torch.__version__
    assert "dev" not in report["machine"]["extras"] and "quantize" in report["machine"]["extras"]
    assert not reached and torch.equal(torch.get_rng_state(), state)


def off_by_a_percent(owner, name):
    """Spoil a function whose result is a tensor, or a tuple that begins with one."""
    sound = getattr(owner, name)

    def broken(*arguments, **options):
        result = sound(*arguments, **options)
        return (result[0] * 1.01, *result[1:]) if isinstance(result, tuple) else result * 1.01

    return owner, name, staticmethod(broken) if isinstance(owner, type) else broken


BREAKAGES = {
    "RMSNorm": off_by_a_percent(layers._RMSNorm, "backward"),
    "SwiGLU and GELU": off_by_a_percent(layers._GeluTanh, "backward"),
    "rotary positions": off_by_a_percent(rotary._Rotate, "backward"),
    "causal attention": off_by_a_percent(attention._TiledAttention, "backward"),
    "cross-entropy": off_by_a_percent(cross_entropy._LinearCrossEntropy, "backward"),
    "whole step": off_by_a_percent(layers._SwiGLU, "backward"),
    "attention in a window": (kernel_checks.Layout, "run_ids", lambda self: torch.zeros_like(self.positions)),
    "Muon": (newton_schulz, "_CLASSIC", newton_schulz._CLASSIC[:-1]),
    "AdamW": (torch, "_fused_adamw_", lambda weights, *_, **__: weights[0].mul_(torch.nan)),
    "NF4 weights": (storage, "_LEVEL_BYTES", 0),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_kernel_is_caught(name, only, monkeypatch):
    if name == kernel_checks.NF4:
        pytest.importorskip("bitsandbytes")
    only(name, "LayerNorm")
    monkeypatch.setattr(*BREAKAGES[name])
    checkup = etude.doctor(quiet=True)
    assert failures(checkup) == {name} and not checkup.passed
    assert f"FAILED: {name} on cpu in fp32" in str(checkup) and "bug report" in str(checkup)
    json.dumps(checkup.as_dict(), allow_nan=False)


def test_a_wrong_product_from_onednn_is_caught(only, monkeypatch):
    if not matmul._has_onednn():
        pytest.skip("needs oneDNN")
    only("matmul", "linear", "linear in generation", "RMSNorm")
    monkeypatch.setattr(matmul, "_onednn_beats_mkl", lambda: True)
    monkeypatch.setattr(*off_by_a_percent(matmul, "onednn_linear"))
    checkup = etude.doctor(quiet=True)
    assert failures(checkup) == {"matmul", "linear", "linear in generation"}
    assert checkup.kernels["cpu in fp32"]["products"] == "oneDNN"


def test_it_works_without_gradients_or_the_extra(only, monkeypatch):
    only("RMSNorm", kernel_checks.NF4)
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    with torch.inference_mode():
        checkup = etude.doctor(quiet=True)
    assert checkup.passed and [check.status for check in checkup.checks[:2]] == ["passed", "skipped"]


def test_a_device_that_does_not_answer_is_reported(only, monkeypatch):
    only("RMSNorm")
    missing = torch.device("cuda", torch.cuda.device_count())
    monkeypatch.setattr(doctor, "_find_devices", lambda: [missing, torch.device("cpu")])
    checkup = etude.doctor(quiet=True)
    assert {(check.device, check.status) for check in checkup.checks} == {
        (str(missing), "failed"),
        ("cpu", "passed"),
    }


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_check_that_raises_is_reported_without_secrets(options, only, command, monkeypatch, tmp_path):
    home = tmp_path / "Ada Lovelace"
    planted = {
        "HOME": home,
        "USERPROFILE": home,
        "HF_TOKEN": "hf_PlantedToken",
        "AWS_SECRET_ACCESS_KEY": "PlantedKey",
        "SOMETHING_ELSE": "PlantedValue",
        "HTTPS_PROXY": "http://ada:PlantedPassword@127.0.0.1:1",
        "HF_ENDPOINT": "http://127.0.0.1:1/PlantedMirror",
        "ETUDE_CACHE": tmp_path / "PlantedProject/cache",
        "PYTORCH_ALLOC_CONF": "/data/PlantedFolder/x",
        "CUDA_LAUNCH_BLOCKING": "1",
    }
    for name, value in planted.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(getpass, "getuser", lambda: "planteduser")
    monkeypatch.setattr(socket, "gethostname", lambda: "plantedhost.example.org")

    def broken(*_):
        said = f"{home}/venv/libfast.so failed for planteduser on plantedhost, with hf_PlantedToken, "
        said += f"PlantedKey, {os.environ['HTTPS_PROXY']} and '{os.environ['ETUDE_CACHE']}'"
        warnings.warn(said, stacklevel=1)
        raise OSError(said)

    only("RMSNorm", "rotary positions")
    monkeypatch.setattr(layers._RMSNorm, "forward", staticmethod(broken))
    ended = command("doctor", *options)
    assert ended.returncode == 1 and "OSError: .../libfast.so failed" in ended.stdout
    assert "rotary positions" in ended.stdout and "CUDA_LAUNCH_BLOCKING" in ended.stdout
    places = (tmp_path.name, str(Path(etude.__file__).parent), constants.HF_HUB_CACHE)
    for secret in ("planted", "Lovelace", "127.0.0.1", *places):
        assert secret.lower() not in (ended.stdout + ended.stderr).lower()


def test_an_error_stays_useful():
    said = r"CUDA error: no kernel image (sm_75), N/A at C:\Users\bob\torch\a.cu:12 and /opt/x/b.py, 3/4"
    assert anonymise(said) == "CUDA error: no kernel image (sm_75), N/A at .../a.cu:12 and .../b.py, 3/4"


@pytest.mark.gpu
def test_every_card_passes_with_its_tuned_kernels():
    checkup = etude.doctor(quiet=True)
    assert checkup.passed, str(checkup)
    for index in range(torch.cuda.device_count()):
        _, in_16_bits = (
            each for place, each in checkup.kernels.items() if place.startswith(f"cuda:{index} ")
        )
        assert in_16_bits["loss"] == "Triton"
        is_ampere = torch.cuda.get_device_capability(index) >= (8, 0)
        assert ("variable-length" in in_16_bits["attention"]) == is_ampere
