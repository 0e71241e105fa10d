"""Why a runner cannot begin, or cannot go on."""


class Unsupported(Exception):
    """Why a runner cannot serve a model."""


class DeviceLost(RuntimeError):
    """The GPU will compute nothing more for this process."""
