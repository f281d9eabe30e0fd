"""Being removed: use model.cache and data.collate."""

from etude.data.collate import Segment as Segment
from etude.model.cache import MemoryUpdate as MemoryUpdate
from etude.model.cache import XLMemory as XLMemory
