"""A user's function as an agent. It reaches the policy through the endpoint, with any client."""

from collections.abc import Callable

from reward.functions.returned import read_score
from reward.records import DataRow
from trainer.algorithms.functions import Function
from trainer.base.errors import UserError
from trainer.episodes.agent import Agent, EpisodeError, EpisodeResult, Session
from trainer.episodes.external.chat_api import CONTEXT_FULL_TEXT, MODEL
from trainer.episodes.external.endpoint import Endpoint
from trainer.episodes.tools.threads import call_user, wait_for_cancelled

KEYWORDS = (
    *("base_url", "api_key", "model", "messages", "tools"),
    *("ground_truth", "extra_info", "data_source", "seed"),
)
_RELEASE_SECONDS = 5


class FunctionAgent(Agent):
    gives_reward = True

    def __init__(
        self, function: Function, endpoint: Endpoint, full_context_reward: Callable[[DataRow], float | None]
    ) -> None:
        """`full_context_reward` stands in for the result of a function that a full context has ended."""
        self._function, self._endpoint, self._full_context_reward = function, endpoint, full_context_reward

    def prepare(self, row: DataRow) -> DataRow:
        if isinstance(row.prompt, str):
            raise UserError(
                f"{row.where}: an agent's prompt must be a list of messages, not plain text. Set "
                "data.text_as_user_message=true."
            )
        return row

    async def start(self) -> None:
        await self._endpoint.start()

    async def close(self) -> None:
        await wait_for_cancelled(_RELEASE_SECONDS)
        await self._endpoint.close()

    async def run(self, session: Session, row: DataRow) -> EpisodeResult:
        with self._endpoint.access(session) as access:
            call = self._function.bound(
                base_url=self._endpoint.base_url,
                api_key=access.key,
                model=MODEL,
                messages=row.prompt,
                tools=row.tools or [],
                ground_truth=row.ground_truth,
                extra_info=row.extra_info,
                data_source=row.data_source,
                seed=session.seed,
            )
            try:
                returned = await call_user(call)
            except Exception as error:
                access.check()
                if not (access.is_full and _is_full_context(error)):
                    raise EpisodeError(f"{self._function.describe(error)}") from error
                returned = self._full_context_reward(row)
        access.check()
        try:
            score = None if returned is None else read_score(returned)
        except ValueError as error:
            raise EpisodeError(
                f'{self._function} returned {error}. It must return a number, a dict with "score", or None '
                "to leave the score to the run's reward."
            ) from None
        parts = {} if score is None or score.acc_is_implied else score.parts
        return EpisodeResult(
            score.value if score else None,
            {name: value for name, value in parts.items() if name != "score"},
            ending="length" if access.is_full else None,
            tool_calls=access.tool_calls,
        )


def _is_full_context(error: BaseException) -> bool:
    """Frameworks wrap the client's exception. One that only followed it is a fault of its own."""
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else filter(None, [error.__cause__])
    return CONTEXT_FULL_TEXT in str(error) or any(map(_is_full_context, inner))
