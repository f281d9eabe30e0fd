"""What debiasing gains and what it costs, measured at each validation."""

from etude.data.corpus import Corpus
from etude.data.view import TokenView
from etude.errors import ConfigError
from etude.evaluation.crows import crows_figures, read_pairs
from etude.evaluation.findings import Findings
from etude.evaluation.masked import masked_loss
from etude.evaluation.perplexity import perplexity
from etude.evaluation.seat import read_tests, seat_findings
from etude.figures import Direction
from etude.inference.model import Model
from etude.model.networks import Network, TokenPredictor
from etude.objectives.setup import Setup

_SCORED_TOKENS = 2**14


class BiasWatch:
    """None of these figures has a say in which model is the best, unless `eval.best_by` gives it one."""

    def __init__(self, setup: Setup, network: Network) -> None:
        options, corpus = setup.options, setup.corpus
        assert isinstance(corpus, Corpus)
        if (options.seat or options.crows) and not corpus.valid:
            raise ConfigError(
                "objective.seat and objective.crows are measured at each validation; data.valid=0 has none."
            )
        if options.crows and not isinstance(network, TokenPredictor):
            raise ConfigError(f"objective.crows needs a language model's head, not a {network.kind} one.")
        self._model = Model(network, corpus.tokenizer, "model.pretrained")
        self._observer, encoding = setup.observer, setup.config.data.encoding
        self._tests = read_tests(options.seat, "objective.seat", encoding) if options.seat else []
        self._pairs = read_pairs(options.crows, "objective.crows", encoding) if options.crows else []
        held_out = TokenView(stretch for view in corpus.valid.values() for stretch in view.stretches)
        self._text, self._context = TokenView(held_out.part(0, _SCORED_TOKENS)), setup.seq_len

    def directions(self) -> dict[str, Direction]:
        """An unbiased model has effect sizes of 0, and prefers either sentence of a pair half of the time."""
        each: dict[str, Direction] = {f"seat_{test.name}": 0.0 for test in self._tests}
        return each | {"language_loss": "lower", "seat_mean_size": "lower", "crows": 0.5}

    def __call__(self) -> Findings:
        model, observer, figures = self._model, self._observer, {}
        if model.network.kind == "causal":
            context = None if model.network.architecture.memory else self._context
            figures["language_loss"] = perplexity(model, self._text, observer, context, None).figures["loss"]
        elif isinstance(model.network, TokenPredictor):
            figures["language_loss"] = masked_loss(model, self._text, observer, self._context)["loss"]
        if self._tests:
            seat = seat_findings(model, self._tests, observer)
            figures["seat_mean_size"] = abs(seat.figures["effect_size"])
            figures |= {f"seat_{name}": own["effect_size"] for name, own in seat.details["tests"].items()}
        if self._pairs:
            figures["crows"] = crows_figures(model, self._pairs, observer).figures["score"]
        return Findings(figures)
