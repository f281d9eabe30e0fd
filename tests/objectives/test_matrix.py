"""What every objective inherits. `test_layouts.py` has the part that takes several processes."""

import pytest
import torch

import etude
from etude.testing.comparing import (
    DROPOUT,
    ONE_GRADIENT,
    assert_same_bytes,
    assert_same_figures,
    gradients,
    saved,
    series,
    worst_relative_error,
)
from etude.testing.matrix import OneProcess

from cases import AWKWARD_CASES, CASES, SLOW, case_named, full_rows, on_cuda, refuses

# What these test lies in the engine and the transformer, more than in an objective.
SAME_FOR_MOST = (
    OneProcess.test_activation_checkpointing_changes_nothing,
    OneProcess.test_16_bit_precision_follows_fp32,
)


class TestEveryObjective(OneProcess):
    def pytest_generate_tests(self, metafunc):
        quick = AWKWARD_CASES if metafunc.function in SAME_FOR_MOST else CASES.keys() - SLOW
        names = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in CASES]
        metafunc.parametrize("case", names, indirect=True)

    @pytest.fixture
    def case(self, request, tiny):
        return case_named(request.param, tiny)

    @pytest.mark.slow
    def test_a_row_at_a_time_equals_whole_batch(self, run):
        self.test_accumulated_equals_whole_batch(run, micro_batch_size=1)

    @pytest.mark.slow
    def test_layout_may_change_during_a_run(self, run):
        odd, sharded = {"train.batch_size": 7}, {"parallel.processes": 2, "parallel.shard": True}
        run("changed", odd | {"train.stop_at": 2, "train.micro_batch_size": 2})
        run("changed", odd | sharded | {"train.stop_at": 6, "train.micro_batch_size": 3})
        changed, whole = run("changed", odd), run("whole", odd)
        assert_same_figures(changed, whole, 1e-4)
        assert worst_relative_error(saved(changed, "carried"), saved(whole, "carried")) < 1e-4

    @pytest.mark.slow
    def test_compiled_follows_eager_and_resumes(self, case, run):
        if refuses(case.name, ["train.compile"]):
            with pytest.raises(etude.ConfigError, match=r"train\.compile"):
                run("compiled", {"train.compile": True})
            return

        def compiled(out, changes):
            torch._dynamo.reset()  # as in a new process
            torch._dynamo.utils.counters.clear()
            result = run(out, {"train.compile": True} | full_rows(case.name) | changes)
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
            return result

        assert_same_figures(compiled("compiled", {}), run("eager", full_rows(case.name)), 1e-3)
        compiled("paused", DROPOUT | {"train.stop_at": 3})
        assert_same_bytes(compiled("paused", DROPOUT), compiled("whole", DROPOUT))

    @pytest.mark.gpu
    def test_cuda_gradients_equal_the_cpus(self, run, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which rounds a prompt encoder's LSTM
        cuda = run("cuda", ONE_GRADIENT | on_cuda("fp32"))
        assert worst_relative_error(gradients(cuda), gradients(run("cpu", ONE_GRADIENT))) < 1e-3

    @pytest.mark.gpu
    @pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
    def test_cuda_follows_the_cpu(self, run, precision):
        losses = series(run("cuda", on_cuda(precision)), "train/loss")
        assert losses == pytest.approx(series(run("cpu"), "train/loss"), rel=0.05)

    @pytest.mark.gpu
    @pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
    def test_cuda_resumes_exactly(self, run, precision):
        exact = on_cuda(precision) | DROPOUT | {"train.deterministic": True}
        run("paused", exact | {"train.stop_at": 3})
        assert_same_bytes(run("paused", exact), run("whole", exact))
