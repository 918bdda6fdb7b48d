"""An eviction: a pure function from the record and the newest items to a plan. `lay_out.py` has the whole of it."""
