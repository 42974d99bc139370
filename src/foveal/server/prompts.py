"""From a `Job` to the engine's `Request`, refusing what cannot be done."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from foveal.engine.drafts import ProposerFactory
from foveal.engine.request import Request
from foveal.engine.sampling import GenerationSettings, SamplingParams
from foveal.errors import FovealError
from foveal.loading.opened import OpenedModel
from foveal.server.errors import ApiError, invalid
from foveal.server.feed import MAX_ENTRIES
from foveal.server.job import Job, RawPrompt
from foveal.text.chat import encode_raw
from foveal.text.messages import Chat

_CHECKPOINT_SETTINGS = ("top_k", "top_p", "min_p", "repetition_penalty")
_FALLBACK_TOP_K = 50  # What transformers gives a checkpoint that names none.


class Prompts:
    """Safe to use from several threads at once. `capacity` is the most tokens in one cache."""

    def __init__(
        self,
        model: OpenedModel,
        settings: GenerationSettings,
        capacity: int,
        proposers: ProposerFactory | None,
    ) -> None:
        self._model, self._capacity, self._proposers = model, capacity, proposers
        self._defaults = {name: getattr(settings, name) for name in _CHECKPOINT_SETTINGS}
        if settings.top_k == _FALLBACK_TOP_K:
            del self._defaults["top_k"]

    def request(self, job: Job, client: str) -> Request:
        sampling = self._sampling(job.sampling)
        if isinstance(job.prompt, Chat):
            prompt = self._model.chat_prompt(job.prompt)
            prompts, reply_format = [prompt.ids], prompt.reply_format
        else:
            prompts, reply_format = [self._encoded(raw) for raw in job.prompt], None
        request = Request(
            prompts,
            sampling,
            max_new_tokens=self._fitted(job.max_tokens, max(map(len, prompts), default=0)),
            choices=job.choices,
            stop_strings=job.stop,
            logprobs=job.logprobs,
            continues=not isinstance(job.prompt, Chat) or job.prompt.ending == "open",
            client=client,
            proposer=self._proposers,
            reply_format=reply_format,
        )
        return request if job.is_streamed and not job.is_repeated else self._bounded(request)

    def count_tokens(self, job: Job) -> int:
        assert isinstance(job.prompt, Chat)
        return len(self._model.encode_chat(job.prompt))

    def _encoded(self, prompt: RawPrompt) -> list[int]:
        if isinstance(prompt, str):
            self._model.check_size([prompt])
            prompt = encode_raw(self._model.tokenizer, prompt)
        if not prompt:
            raise FovealError("the prompt is empty")
        self._check_tokens(prompt, "prompt")
        self._model.check_prompt(prompt)
        return prompt

    def _fitted(self, max_tokens: int | None, prompt_tokens: int) -> int | None:
        """Cuts a limit to what memory holds, which agents ask beyond as a matter of course."""
        if prompt_tokens > self._capacity:
            raise ApiError(
                413,
                f"the prompt has {prompt_tokens} tokens but the server's cache memory holds "
                f"{self._capacity}; shorten it, or raise --cache-memory or --memory",
                "messages",
                "cache_memory_exceeded",
            )
        if max_tokens is None or self._capacity == self._model.context_length:
            return max_tokens
        return min(max_tokens, self._capacity - prompt_tokens + 1)  # The last needs no room.

    def _bounded(self, request: Request) -> Request:
        """Limits a reply that is held in memory until all of its choices have ended."""
        choices = max(len(request.prompts), 1) * request.choices
        cap = MAX_ENTRIES // (choices * (1 + (request.logprobs or 0)))
        if min(request.max_new_tokens or 1, self._capacity) > cap:
            raise ApiError(
                400,
                f"a reply that is sent whole has room for {cap} tokens in each of its {choices} "
                f"choices; stream it, or ask for fewer tokens, choices or log probabilities",
                "max_tokens",
                "reply_too_large",
            )
        return replace(request, token_cap=cap)

    def _sampling(self, given: Mapping[str, Any]) -> SamplingParams:
        """A request that says nothing of how to sample gets the checkpoint's settings."""
        self._check_tokens(list(given.get("logit_bias", ())), "logit_bias")
        is_silent = given.keys().isdisjoint(["temperature", *_CHECKPOINT_SETTINGS])
        return SamplingParams(**given, **(self._defaults if is_silent else {}))

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if max(tokens, default=0) >= (size := self._model.vocab_size):
            raise invalid(param, f"the model's tokens end at {size - 1}")
