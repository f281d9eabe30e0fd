"""The `transcripts` task: the rates of a speech model's word and character errors."""

from etude.data.audio.transcripts import find_transcript_column, read_transcript
from etude.data.io.columns import ColumnChoice
from etude.errors import ModelError
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, ratio_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.model.config import CTC, SPEECH_SEQ2SEQ
from etude.tasks.audio import find_clips
from etude.tasks.transcription import tally_errors, transcribe
from etude.utils.logging import logger


def evaluate_transcripts(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Transcribe each recording, and divide the errors of all by the length of all their references."""
    network, task = model.network, model.network.architecture.task
    if task is None or task.kind not in (CTC, SPEECH_SEQ2SEQ):
        raise ModelError(
            f"{model.source} is a {network.kind} model, and writes no transcripts. `etude train transcribe` "
            "makes one that does."
        )
    table = EvalRows.read(data, options, audio=True)
    label = (
        options.label if options.text.names else options.label.with_default(task.label_columns, table.rows[0])
    )
    column = find_transcript_column(table.rows, options.text, label)
    rows = [table.rows[at] for at in table.scored]
    clips = find_clips(network, rows, ColumnChoice(options.audio_column, "--audio-column"))
    references = [read_transcript(row, column) if at in clips else None for at, row in enumerate(rows)]
    scored, answered = table.keep_answered(references)
    transcripts = transcribe(network, model.tokenizer, [clips[at] for at in scored], options.language)
    logger.info("Comparing in lower case, without punctuation, and with numbers as they are written")
    tallies, metrics = tally_errors(transcripts, answered), dict[str, float]()
    for name, tally in tallies.items():
        metrics |= ratio_with_stderr(name, *tally.T)
    metrics |= {"rows": len(scored), "words": int(tallies["wer"][:, 1].sum())}
    answers = (
        {"prediction": text, "word_errors": int(errors)}
        for text, (errors, _) in zip(transcripts, tallies["wer"], strict=True)
    )
    return EvalResult(metrics, predictions=table.merge_answers(scored, answers))
