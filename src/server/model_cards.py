"""`/v1/models`."""

import os
import time

from fastapi import Response

from .http.errors import ApiError, json_response
from .schema import JsonObject
from .settings import ServerSettings


class ModelCards:
    def __init__(self, settings: ServerSettings, max_model_len: int) -> None:
        self._settings, self._max_model_len = settings, max_model_len
        self._started = int(time.time())

    async def models(self) -> Response:
        cards = [self._card(name) for name in self._settings.served]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        if name not in self._settings.served:
            raise ApiError(404, "There is no such model. /v1/models lists them.", "model")
        return json_response(self._card(name))

    def _card(self, name: str) -> JsonObject:
        settings = self._settings
        lora = next((each for each in settings.lora_modules if each.lora_name == name), None)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "hexinfer",
            "root": os.fspath(lora.lora_path) if lora else settings.model,
            "parent": lora and (lora.base_model_name or settings.names[0]),
            "max_model_len": self._max_model_len,
        }
