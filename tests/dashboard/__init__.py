"""A package, so that pytest stops its stack when its tests are over."""
