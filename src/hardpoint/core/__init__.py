"""Who has which hardware. This package has no I/O, no asyncio and no clock.

Sources send `events`. `state.apply` gives the next state for one of them, and `derive.derive` turns a state
into the frozen `Snapshot` that everything else follows. A source that cannot get an answer sends no event, so
"unknown" never becomes "free". A time in here is in seconds after boot, and is handed in by the caller.
"""
