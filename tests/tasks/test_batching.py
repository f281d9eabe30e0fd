"""Running a pipeline over a table."""

from pathlib import Path

from etude.data.io.rows import Row
from etude.tasks.base import Pipeline, run_pipeline
from etude.utils.logging import progress_to, report_progress


def test_lazy_results_are_taken_one_at_a_time_and_report_progress_over_the_whole_table():
    """A chunk of recordings has too many frames for all of their vectors to be held at once."""
    made, shown = [], []

    def run(rows):
        for done, row in enumerate(rows, start=1):
            made.append(row.number)
            report_progress("Running", done, len(rows))
            yield row.number

    rows = [Row(Path("rows.csv"), number, {"text": "a"}) for number in range(1, 7)]
    with progress_to(lambda task, done, total: shown.append((done, total))):
        for row, result in run_pipeline(Pipeline(["text"], run, None, "no text", chunk_rows=3), rows):
            assert row.number == result == made[-1]
    assert shown == [(done, 6) for done in range(1, 7)]
