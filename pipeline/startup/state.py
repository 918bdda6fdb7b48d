"""The start-up cost's share of the fold's state."""

import msgspec


class StartupState(msgspec.Struct, array_like=True):
    # All that the request costs besides its blocks and its index, in counted tokens.
    cost: int = 0
    # Changes whenever `plan.opening` would give something else.
    version: int = 0
    # The position of the `tools` event in force.
    tools: int = 0
