"""keepline's own tools, as the writers take them."""

from keepline.pipeline.formats.neutral import Tool
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.vocabulary import EXPAND_TOOL, LOAD_TOOL, SEARCH_TOOL

EXPAND, SEARCH, LOAD = (Tool(**DEFINITIONS[name]) for name in (EXPAND_TOOL, SEARCH_TOOL, LOAD_TOOL))
