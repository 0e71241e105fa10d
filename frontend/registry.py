"""The models of one server, by name."""

from collections.abc import Iterator

from frontend.failures import BadRequest, ModelNotFound
from frontend.model import ServedModel
from protocol.errors import LoadError, shorten


class Registry:
    def __init__(self) -> None:
        self._models: dict[str, ServedModel] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def add(self, model: ServedModel) -> None:
        if self._models.setdefault(model.config.name, model) is not model:
            raise LoadError(f"Two models are named {model.config.name}")

    def find(self, name: str | None) -> ServedModel:
        """With no name, the only model. A model also answers to its `served_model_name` and its `model_id`."""
        if not name:
            if len(self._models) != 1:
                raise BadRequest(f"Name a model; this server has {', '.join(self._models) or 'none'}")
            return next(iter(self))
        if name in self._models:
            return self._models[name]
        for model in self:
            if name in (model.config.options.served_model_name, model.config.options.model_id):
                return model
        raise ModelNotFound(f"Model not found: {shorten(name)}")
