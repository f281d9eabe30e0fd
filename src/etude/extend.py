"""The public names for writing an objective or a callback of your own."""

from etude.config.schema import Config
from etude.data.sampler import Continuous, Derived, Feed, Interrupted, Shuffled, Splits
from etude.data.text.masking import Masker
from etude.data.text.packing import Passage
from etude.evaluation.result import EvalResult
from etude.model.backbone import ModelInput
from etude.model.layout import Layout
from etude.model.networks import CausalLM, MaskedLM, Network
from etude.objectives.base import Batch, HeldOutScores, Objective, Output, Tensors
from etude.objectives.finetune.classify import ClassBatch, Classify
from etude.objectives.illustration import Illustration, Piece, decoded, labelled_pieces, token_pieces
from etude.objectives.pretrain.causal import Causal, CausalBatch
from etude.objectives.pretrain.masked import Masked, MaskedBatch
from etude.objectives.setup import Setup
from etude.training.callbacks import Callback, Run
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

__all__ = [
    "Batch",
    "Callback",
    "Causal",
    "CausalBatch",
    "CausalLM",
    "ClassBatch",
    "Classify",
    "Config",
    "Continuous",
    "Derived",
    "EvalResult",
    "Feed",
    "HeldOutScores",
    "Illustration",
    "Interrupted",
    "Layout",
    "Masked",
    "MaskedBatch",
    "MaskedLM",
    "Masker",
    "Metric",
    "ModelInput",
    "Network",
    "Objective",
    "Output",
    "Passage",
    "Piece",
    "Run",
    "Setup",
    "Shuffled",
    "Splits",
    "Stream",
    "Tensors",
    "decoded",
    "labelled_pieces",
    "token_pieces",
]
