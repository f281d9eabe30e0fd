"""What `train` returns."""

import html
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from etude.assembly.load_model import load_model
from etude.distributed.context import DistributedContext
from etude.inference.model import Model
from etude.objectives.base import Objective
from etude.runs.run_folder import RunFolder
from etude.utils.files import display_path, read_json_lines
from etude.utils.formatting import format_number, to_one_line
from etude.utils.logging import silenced
from etude.utils.summary import Finding, Summary, Verdict

_METRICS_IN_REPR = 4


@dataclass(frozen=True, repr=False)
class RunResult:
    """How a call to `train` ended. It can be passed wherever a MODEL is expected."""

    folder: Path
    status: str  # finished or paused
    step: int
    steps: int
    # For a pause: stop_at, max_minutes, signal or interrupt. For an early finish: patience or callback.
    reason: str | None
    best_step: int | None
    metrics: dict[str, float]  # the `valid/` and `test/` metrics of the run's model
    details: dict[str, Any]  # and what is no single number, such as `valid/confusion`
    device: str  # cpu, cuda or mps
    trained: bool  # False if the run was finished already
    kind: str | None  # of the model that was trained: causal, masked and so on
    objective: str | None
    split: bool  # whether its weights were sharded between ranks
    confidential: bool = False  # whether nothing of its data may be shown
    stderrs: dict[str, float] = field(default_factory=dict)  # of the metrics, where there was enough data
    verdict: Verdict | None = None  # of a finished run: its scores beside the start's and a baseline's

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        parts = [f"{key} {format_number(value)}" for key, value in self.metrics.items()]
        if len(parts) > _METRICS_IN_REPR:
            parts[_METRICS_IN_REPR:] = ["..."]
        parts += [each.title for each in self._findings if each.level != "note"]
        parts.insert(0, f"{display_path(self.folder)}: {self._outcome}")
        return to_one_line(f"<RunResult {', '.join(parts)}>")

    def _repr_html_(self) -> str:
        """Return the outcome, the scores and the findings, for a notebook."""
        folder = html.escape(to_one_line(display_path(self.folder)))
        heading = f"<code>{folder}</code>: {html.escape(self._outcome)}"
        if self.report.is_file():
            link = quote(Path(display_path(self.report)).as_posix())
            heading += f' (<a href="{link}" target="_blank">report</a>)'
        verdict, rows = self.verdict or Verdict("loss"), ""
        for key, value in self.metrics.items():
            texts = [format_number(of[key]) if key in of else "" for of in (verdict.baseline, verdict.start)]
            texts.append(format_number(value, self.stderrs.get(key)))
            cells = "".join(f"<td>{text}</td>" for text in texts)
            rows += f"<tr><th>{html.escape(to_one_line(key))}</th>{cells}</tr>"
        header = "<tr><td></td><th>baseline</th><th>start</th><th>model</th></tr>"
        findings = "".join(
            f"<p><strong>{html.escape(to_one_line(each.title))}.</strong> "
            f"{html.escape(to_one_line(f'{each.evidence} {each.remedy}'))}</p>"
            for each in self._findings
        )
        return f"<p>{heading}</p>" + (f"<table>{header}{rows}</table>" if rows else "") + findings

    @cached_property
    def model(self) -> Model:
        """The run's best model, or a paused run's latest. It is loaded at its first use."""
        with silenced():
            return load_model(str(self.folder), self.device)

    @property
    def report(self) -> Path:
        """The path of the run's HTML report."""
        return RunFolder(self.folder).report_file

    def curve(self, key: str) -> dict[int, float | None]:
        """Return a logged metric, such as `train/loss`, by step. None is a value that was not finite."""
        rows = read_json_lines(RunFolder(self.folder).metrics_file)
        return {row["step"]: row[key] for row in rows if key in row}

    @property
    def _findings(self) -> list[Finding]:
        return self.verdict.findings if self.verdict else []

    @property
    def _outcome(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        best = f", best at {self.best_step:,}" if self.best_step not in (None, self.step) else ""
        return f"{self.status}{reason} at step {self.step:,} of {self.steps:,}{best}"


def build_result(
    folder: RunFolder,
    summary: Summary,
    context: DistributedContext,
    objective: Objective[Any, Any] | None = None,
) -> RunResult:
    """Return the result that a summary stands for. There is no objective if the run was finished already."""
    return RunResult(
        folder.path,
        summary.status,
        summary.step,
        summary.steps,
        summary.reason,
        summary.best_step,
        summary.metrics,
        summary.details,
        context.device.type,
        trained=objective is not None,
        kind=objective.networks()["model"].kind if objective else None,
        objective=objective.setup.config.objective.name if objective else None,
        split=context.shards_weights,
        confidential=objective is not None and objective.setup.config.data.confidential,
        stderrs={key: spread.stderr for key, spread in summary.spreads.items()},
        verdict=summary.verdict,
    )
