"""A worker of the tokenizer pool as a Ray actor."""

import os
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from frontend.cluster.environment import carried
from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer, Result, TokenizerSet, Work
from frontend.tokenizer_pool.workers import TokenizerLost
from protocol.config.settings import Options
from protocol.errors import LoadError


class TokenizerActor:
    def __init__(self, tokenizers: TokenizerSet) -> None:
        self._tokenizers = tokenizers

    def call(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result | Exception:
        return self._tokenizers.outcome_of(work, adapter)


class RayTokenizer:
    def __init__(self, tokenizers: TokenizerSet, options: Options) -> None:
        self._tokenizers, self._timeout = tokenizers, options.predict_timeout
        self._actor: Any = None
        self._is_closed = False
        nearby = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        # An actor that reserves nothing at all goes to a random node, whatever it prefers.
        asked = {"num_cpus": 0, "memory": 2**20, "scheduling_strategy": nearby} | (
            options.tokenizer_pool_extra_config or {}
        )
        try:
            runtime = asked.get("runtime_env") or {}
            asked["runtime_env"] = runtime | {"env_vars": carried(os.environ) | runtime.get("env_vars", {})}
            self._kind = ray.remote(TokenizerActor).options(**asked)
        except (ValueError, TypeError, AttributeError) as error:
            raise LoadError(f"option.tokenizer_pool_extra_config: {error}") from None

    def call(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result:
        if self._is_closed:
            raise TokenizerLost("the pool is closed")
        try:
            actor = self._actor = self._actor or self._kind.remote(self._tokenizers)
            outcome: Result | Exception = ray.get(actor.call.remote(work, adapter), timeout=self._timeout)
        except RayError as error:
            self._end_actor()
            if isinstance(error, GetTimeoutError):
                raise TokenizerLost(
                    f"its actor gave no answer in {self._timeout:g} s (option.predict_timeout)"
                ) from error
            raise TokenizerLost(f"its actor was lost with {type(error).__name__}") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._is_closed = True
        self._end_actor()

    def _end_actor(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            ray.kill(actor)
