"""`eval`: a model's figures on a task."""

from pathlib import Path

from etude.config.keys import build_config
from etude.data.corpus import RawCorpus
from etude.data.view import TokenView
from etude.errors import InputError, suggest
from etude.evaluation.masked import masked_loss
from etude.evaluation.perplexity import perplexity
from etude.inference.model import Model
from etude.observer import Observer
from etude.workflows.tensor_parallel import model_over

TASKS = ("perplexity", "masked")


def evaluate(
    name: str,
    task: str,
    data: Path,
    observer: Observer,
    *,
    limit: int | None,
    context: int | None,
    stride: int | None,
    text_column: str,
    tensor: int,
) -> dict[str, float]:
    if task not in TASKS:
        raise InputError(f"There is no task {task}. {suggest(task, TASKS)}")
    if limit is not None and limit < 1:
        raise InputError(f"limit is {limit}, but should be at least 1.")
    if stride is not None and task != "perplexity":
        raise InputError("Only the perplexity task has a stride.")
    raw = _corpus(str(data), text_column, observer)
    with model_over(name, tensor, observer) as shared:
        options = {"task": task, "limit": limit, "context": context, "stride": stride}
        raw.tokenize(shared.model.tokenizer)  # for the others to find in the cache
        agreed = shared.agree("eval", data=str(data), text_column=text_column, **options)
        return score(shared.model, observer=observer, raw=raw, **agreed)


def score(
    model: Model,
    task: str,
    data: str,
    text_column: str,
    limit: int | None,
    context: int | None,
    stride: int | None,
    observer: Observer | None = None,
    raw: RawCorpus | None = None,
) -> dict[str, float]:
    observer = observer or Observer()
    views = (raw or _corpus(data, text_column, observer)).tokenize(model.tokenizer).train.values()
    text = TokenView(stretch for view in views for stretch in view.stretches)
    if limit is not None:
        text = TokenView(text.part(0, int(text.document_lengths()[:limit].sum())))
    if task == "masked":
        return masked_loss(model, text, observer, context)
    return perplexity(model, text, observer, context=context, stride=stride)


def _corpus(data: str, text_column: str, observer: Observer) -> RawCorpus:
    config = build_config({"data.train": data, "data.valid": 0, "data.text_column": text_column})
    return RawCorpus(config.data, observer, called="DATA")
