"""LAMBADA (Paperno et al., 2016): predict the last word of a passage."""

from etude.data.columns import text_columns
from etude.data.tables import read_table_or_lines
from etude.evaluation.findings import Findings, with_error
from etude.evaluation.likelihood import count_cut_rows, log_likelihoods, requests_for
from etude.evaluation.options import Options
from etude.evaluation.perplexity import perplexity_of
from etude.evaluation.sheet import Sheet
from etude.inference.model import Model
from etude.observer import Observer


def lambada(model: Model, data: str, options: Options, observer: Observer) -> Findings:
    """A word is right only if each of its tokens is the likeliest. Perplexity is per word."""
    sheet = Sheet.read(data, options, observer, read_table_or_lines)
    column, groups, words = text_columns(sheet.rows, options.text)[0], [], []
    texts = [row.text(column, options.text.key).rstrip() or None for row in sheet.rows]
    for index in (scored := sheet.labelled(texts)):
        text = texts[index] or ""
        context, space, word = text.rpartition(" ")
        if not space:
            raise sheet.rows[index].error("a passage needs a context before its last word")
        groups.append(requests_for(model.tokenizer, context, [space + word]))
        words.append(word)
    by_row = log_likelihoods(model, groups, observer)
    scores = [score for (score,) in by_row]
    loss = with_error("loss", [-score.log_likelihood for score in scores])
    perplexity = {"perplexity": perplexity_of(loss["loss"])}
    if "loss_stderr" in loss:
        perplexity["perplexity_stderr"] = perplexity["perplexity"] * loss["loss_stderr"]
    figures = with_error("accuracy", [all(score.hits) for score in scores]) | perplexity
    figures |= with_error("last_token_accuracy", [score.hits[-1] for score in scores]) | {"rows": len(scores)}
    figures |= count_cut_rows(model, by_row, observer)
    answers = (
        {"word": word, "correct": all(score.hits), "log_likelihood": score.log_likelihood}
        for word, score in zip(words, scores, strict=True)
    )
    return Findings(figures, predictions=sheet.beside(scored, answers))
