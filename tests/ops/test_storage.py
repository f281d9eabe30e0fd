"""Frozen weights in 16 bits and in NF4: the formats against bitsandbytes, and the kernels against PyTorch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from etude.errors import InputError
from etude.ops import linear as linear_ops
from etude.ops import storage
from etude.ops.cross_entropy import AddedRows, linear_cross_entropy
from etude.ops.linear import linear
from etude.ops.storage import full_shape, pack_nf4, round_to_nf4, widen
from etude.utils.extras import require_extra

FORMATS = {"bf16": torch.Tensor.bfloat16, "fp16": torch.Tensor.half, "nf4": lambda x: pack_nf4(x, "cpu")}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Every weight here is divided as a vocabulary's would be."""
    torch.manual_seed(0)
    monkeypatch.setattr(storage, "_WIDENED_ON_A_CPU", 64 * 128)
    monkeypatch.setattr(storage, "_PACKED_AT_ONCE", 50)
    monkeypatch.setattr(linear_ops, "_WIDENED_PER_THREAD", 64 * 128)


def by_bitsandbytes(values):
    storage.import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(values.float(), quant_type="nf4"))


@pytest.mark.parametrize("shape", [(150, 128), (1, 64), (3, 10, 192)])
def test_nf4_is_that_of_bitsandbytes(shape):
    values = torch.randn(shape).bfloat16()
    packed = pack_nf4(values, "cpu")
    assert full_shape(packed) == shape and packed.nbytes == values.numel() * 4.5 / 8
    assert torch.equal(widen(packed), by_bitsandbytes(values))
    assert torch.equal(pack_nf4(widen(packed), "cpu"), packed)
    assert torch.equal(widen(packed[..., -1:, :]), widen(packed)[..., -64:])


def test_rows_that_are_no_whole_blocks_are_rounded_as_bitsandbytes_does():
    values = torch.randn(7, 40)
    assert torch.equal(round_to_nf4(values), by_bitsandbytes(values))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("outputs", [40, 150])
@pytest.mark.parametrize("rows", [(0,), (1,), (6,), (20,), (60,), (3, 5)])
def test_a_linear_layer_takes_any_format_and_saves_no_wide_copy(format, outputs, rows):
    weight, saved = FORMATS[format](torch.randn(outputs, 128) / 11), []
    x, bias = torch.randn(*rows, 128, requires_grad=True), torch.randn(outputs, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours = linear(x, weight, bias).mul_(1)  # an activation may overwrite it
    assert len(saved) == 1 and saved[0] is weight
    plain, upstream = F.linear(x, widen(weight), bias), torch.randn(*rows, outputs)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, [x, bias], upstream) for each in (ours, plain)))
    with torch.inference_mode():
        torch.testing.assert_close(linear(x, weight, bias), plain)


@pytest.mark.parametrize("format", FORMATS)
def test_under_autocast_any_format_gives_what_fp32_would(format):
    weight, x = FORMATS[format](torch.randn(40, 128)), torch.randn(9, 128, requires_grad=True)
    bias = torch.randn(40)
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain = linear(x, weight, bias), F.linear(x, widen(weight), bias)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, plain)))


@pytest.mark.parametrize("vocabulary", [50, 200])
@pytest.mark.parametrize("ids", [[], [3, 49], [0, 49]])
def test_the_fused_loss_takes_16_bits_and_trains_some_rows(vocabulary, ids):
    weight, targets = (torch.randn(vocabulary, 128) / 11).bfloat16(), torch.randint(vocabulary, (23,))
    ids = [id_ * vocabulary // 50 for id_ in ids]
    hidden, update = (
        torch.randn(23, 128, requires_grad=True),
        (torch.randn(len(ids), 128) / 99).requires_grad_(),
    )
    inputs, rows = ([hidden, update], AddedRows(ids, update)) if ids else ([hidden], None)
    ours = linear_cross_entropy(hidden, weight, None, targets, 10, rows=rows).total
    whole = weight.float().index_add(0, torch.tensor(ids, dtype=torch.long), update)
    plain = F.cross_entropy(hidden @ whole.T, targets, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs) for each in (ours, plain)))
    with torch.no_grad():
        torch.testing.assert_close(
            linear_cross_entropy(hidden, weight, None, targets, rows=rows).total, plain
        )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"pip install 'etude\[quantize\]'"):
        require_extra("quantize")


@pytest.mark.slow
def test_importing_bitsandbytes_asks_for_no_kernel_from_the_hub(tmp_path):
    """It asks only on a CPU with bf16 instructions. Here a package that tells of being imported answers."""
    (tmp_path / "kernels.py").write_text("print('imported')")
    program = "from etude.ops.storage import *; import_bitsandbytes(); print('loaded'); import kernels"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("loaded\nimported\n", "")
