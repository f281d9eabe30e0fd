"""MOVING: import these from model.config."""

from etude.model.config import CHOICE as CHOICE
from etude.model.config import CLASSIFICATION as CLASSIFICATION
from etude.model.config import MIX as MIX
from etude.model.config import TAGGING as TAGGING
from etude.model.config import TaskConfig as TaskConfig
