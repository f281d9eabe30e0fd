"""The test matrix in one process. `distributed/test_layouts.py` has the part that takes several."""

import pytest
import torch

import etude
from etude.testing.comparing import (
    assert_same_bytes,
    assert_same_metrics,
    gradients,
    load_tensors,
    series,
    worst_relative_error,
)
from etude.testing.matrix import OneProcess
from etude.testing.tiny import DROPOUT, ONE_GRADIENT

from cases import AWKWARD_CASES, CASES, SLOW, case_named, on_cuda, refuses

FULL_ROWS = {"train.micro_batch_size": 3}  # only batches of full rows are compiled
ORDINARY = [name for name in CASES if name not in SLOW]
# Other quick tests do all that these cases do: `electra` has two networks, `xl` a carried state, and so on.
COVERED = ("causal", "TwoNetworks", "CarriedState", "SeveralPasses", "examples", "transformers")
RESUME_COVERED = (*COVERED, "masked", "choice", "tag", "classify_audio", "instruct")
# In 16 bits GRPO draws other answers. Its own tests compare the gradients of the same ones.
ALIKE_IN_16_BITS = [name for name in CASES if not name.startswith("grpo")]
# For each test, the cases that `make test` runs and those that `make test-full` runs.
SELECTIONS = {
    # The other objectives' own files test that they learn.
    "test_it_learns": (["causal", "masked", "glm", "electra", "xl", "experts", "tera", "lora"], CASES),
    "test_resumed_equals_uninterrupted": ([name for name in ORDINARY if name not in RESUME_COVERED], CASES),
    "test_accumulated_equals_whole_batch": ([name for name in ORDINARY if name not in COVERED], CASES),
    # What these test lies in the trainer and the transformer, more than in an objective.
    "test_activation_checkpointing_changes_nothing": (["electra", "xl", "experts", "transformers"], CASES),
    "test_16_bit_precision_follows_fp32": (["electra", "xl", "experts"], ALIKE_IN_16_BITS),
    "test_a_row_at_a_time_equals_whole_batch": ((), CASES),
    "test_layout_may_change_during_a_run": (
        (),
        [*AWKWARD_CASES, "CarriedState", "debias", "lora", "transformers"],
    ),
    "test_compiled_follows_eager_and_resumes": ((), AWKWARD_CASES),
}


class TestEveryObjective(OneProcess):
    def pytest_generate_tests(self, metafunc):
        quick, full = SELECTIONS.get(metafunc.function.__name__, (ORDINARY, CASES))
        names = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in full]
        metafunc.parametrize("case", names, indirect=True)

    @pytest.fixture
    def case(self, request, tiny):
        return case_named(request.param, tiny)

    def test_a_row_at_a_time_equals_whole_batch(self, run):
        self.test_accumulated_equals_whole_batch(run, micro_batch_size=1)

    def test_layout_may_change_during_a_run(self, run):
        odd, sharded = {"train.batch_size": 7}, {"parallel.processes": 2, "parallel.shard": True}
        run("changed", odd | {"train.stop_at": 2, "train.micro_batch_size": 2})
        run("changed", odd | sharded | {"train.stop_at": 6, "train.micro_batch_size": 3})
        changed, whole = run("changed", odd), run("whole", odd)
        assert_same_metrics(changed, whole, 1e-4)
        assert worst_relative_error(load_tensors(changed, "carried"), load_tensors(whole, "carried")) < 1e-4

    def test_compiled_follows_eager_and_resumes(self, run):
        def compiled(out, changes):
            torch._dynamo.reset()  # as in a new process
            torch._dynamo.utils.counters.clear()
            result = run(out, {"train.compile": True} | FULL_ROWS | changes)
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
            return result

        assert_same_metrics(compiled("compiled", {}), run("eager", FULL_ROWS), 1e-3)
        compiled("paused", DROPOUT | {"train.stop_at": 3})
        assert_same_bytes(compiled("paused", DROPOUT), compiled("whole", DROPOUT), exported=False)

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
        assert_same_bytes(run("paused", exact), run("whole", exact), exported=False)


@pytest.mark.parametrize("name", [name for name in CASES if refuses(name, ["train.compile"])])
def test_a_case_that_cannot_be_compiled_is_refused(name, tiny, tmp_path):
    case = case_named(name, tiny)
    with pytest.raises(etude.ConfigError, match=r"train\.compile"):
        etude.train(case.recipe, quiet=True, **case.settings(tmp_path / "run", {"train.compile": True}))
