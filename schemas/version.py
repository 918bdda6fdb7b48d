"""This keepline's version."""


def installed_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("keepline")
    except PackageNotFoundError:
        return "unknown"
