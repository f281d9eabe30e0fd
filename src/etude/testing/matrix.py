"""What every objective and callback inherits."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from etude import api
from etude.config.settings import Settings, flatten
from etude.hf.convert import export_tensors
from etude.model.attention import Attention
from etude.objectives.base import MODEL_FILE
from etude.testing.comparing import (
    COMMON,
    DROPOUT,
    ONE_GRADIENT,
    assert_same_bytes,
    assert_same_figures,
    checkpoint_of,
    gradients,
    saved,
    series,
    stories,
    tiny_settings,
    worst_relative_error,
)
from etude.testing.layouts import Case, Trial
from etude.workflows.result import RunResult

Train = Callable[..., RunResult]


class OneProcess:
    """The part that needs no other process."""

    recipe: ClassVar[str] = "gpt"
    settings: ClassVar[Mapping[str, Any]] = {}  # over those of a tiny model, which reads made-up text

    def prepared(self, settings: Settings) -> Settings:
        """The last word on each run's settings: to drop a key that does not apply, say."""
        return settings

    @pytest.fixture
    def case(self, tmp_path: Path) -> Case:
        text = tmp_path / "stories.jsonl"
        text.write_text("".join(json.dumps({"text": story}) + "\n" for story in stories(120)), "utf-8")
        common = tiny_settings(text) | COMMON | {"data.cache": tmp_path / "cache"}
        return Case("own", self.recipe, common, flatten(self.settings), self.prepared)

    @pytest.fixture
    def run(self, case: Case, tmp_path: Path) -> Train:
        def run(name: str, changes: Mapping[str, Any] | None = None) -> RunResult:
            return api.train(case.recipe, quiet=True, **case.settings(tmp_path / name, changes or {}))

        return run

    def test_it_learns(self, run: Train) -> None:
        result = run("run", {"train.steps": 40, "model.init": None})
        assert result.metrics["valid/loss"] < 0.75 * series(result, "initial/loss")[1]

    def test_resumed_equals_uninterrupted(self, run: Train) -> None:
        """Paused inside the first epoch, at the step that ends it, and inside the third."""
        settings = DROPOUT | {"train.steps": None, "train.epochs": 3, "train.batch_size": 48, "eval.every": 4}
        settings |= {"train.micro_batch_size": 20}
        whole = run("whole", settings)
        epochs = series(whole, "train/epoch")
        for stop in (2, *(min(step for step in epochs if epochs[step] >= at) for at in (1, 2.1))):
            assert run("paused", settings | {"train.stop_at": stop}).status == "paused"
        assert_same_bytes(run("paused", settings), whole)

    def test_accumulated_equals_whole_batch(self, run: Train, micro_batch_size: int = 3) -> None:
        split = {"train.micro_batch_size": micro_batch_size}
        whole, parts = run("whole", ONE_GRADIENT), run("parts", ONE_GRADIENT | split)
        assert worst_relative_error(gradients(parts), gradients(whole)) < 1e-5
        assert_same_figures(run("parts-longer", split), run("whole-longer"), 1e-4)

    def test_activation_checkpointing_changes_nothing(
        self, run: Train, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        recomputations, forward = list[bool](), Attention.forward

        def counted(*arguments: Any, **named: Any) -> Any:
            recomputations.append(torch._C._current_graph_task_id() != -1)  # inside a backward pass
            return forward(*arguments, **named)

        monkeypatch.setattr(Attention, "forward", counted)
        kept = run("kept", DROPOUT)
        assert not any(recomputations)
        assert_same_bytes(run("recomputed", DROPOUT | {"train.activation_checkpointing": True}), kept)
        assert sum(recomputations) >= kept.steps

    def test_16_bit_precision_follows_fp32(self, run: Train) -> None:
        short: Settings = {"train.steps": 3}
        full = run("full", short)
        for precision, scale in (("bf16", {}), ("fp16", {"train.loss_scale": 128})):
            half = run(precision, short | scale | {"train.precision": precision})
            assert series(half, "train/loss") != series(full, "train/loss")
            assert series(half, "train/loss") == pytest.approx(series(full, "train/loss"), rel=0.02)
            norm = series(half, "train/grad_norm")[1]
            assert norm == pytest.approx(series(full, "train/grad_norm")[1], rel=0.05)

    def test_its_model_reloads(self, run: Train) -> None:
        result = run("run")
        checkpoint, weights = checkpoint_of(result), saved(result, "weights")
        names = json.loads((checkpoint / MODEL_FILE).read_bytes())["tensors"]
        exported, live = (api.load(each, device="cpu", quiet=True).network for each in (result, checkpoint))
        prompts = live.cloze.prompts if live.cloze else None
        for loaded in (
            network.state_dict() for network in [live] + [exported] * (not (live.lora or prompts))
        ):
            assert loaded.keys() == names.keys()
            assert all(torch.equal(loaded[name], weights[names[name]]) for name in names)
        ours, theirs = ({n: t.read() for n, t in export_tensors(each).items()} for each in (exported, live))
        assert worst_relative_error(ours, theirs) == 0
        if prompts:
            assert exported.cloze and exported.cloze.prompts
            torch.testing.assert_close(exported.cloze.prompts(), prompts())


class Matrix(OneProcess):
    """Subclass it as `TestSomething` with your `settings`, and pytest runs these tests on them."""

    layouts: ClassVar[Sequence[str]] = ("replicas", "shards", "tensor", "expert")  # any of `LAYOUTS`

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "layout" in metafunc.fixturenames:
            metafunc.parametrize("layout", self.layouts)

    def test_a_layout_follows_one_process_and_resumes(self, case: Case, layout: str, tmp_path: Path) -> None:
        trial = Trial(layout, tmp_path)
        trial.expect_same_gradients(case)
        trial.expect_same_losses(case)
        trial.expect_exact_resume(case)
        trial.run()
