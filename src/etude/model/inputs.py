"""Being removed: use model.backbone and data.collate."""

from etude.data.collate import ScoredInputs as ScoredInputs
from etude.model.backbone import ModelInput as ModelInput
