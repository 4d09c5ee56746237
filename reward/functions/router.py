"""Hand a user's function the address and the tokenizer of a generative reward model, under verl's names."""

import dis
import functools
import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reward.errors import RewardError
from reward.functions.keywords import parameters_of

ADDRESS, TOKENIZER = "reward_router_address", "reward_model_tokenizer"


@dataclass(frozen=True)
class Router:
    address: str  # host:port
    tokenizer: bytes  # pickled, since reading it imports transformers, which not every function needs

    def keywords_for(
        self, function: Callable[..., Any], user_kwargs: dict[str, Any], name: str, section: str
    ) -> dict[str, Any]:
        """Return those that the function can read. Raises RewardError if the model would stay unused."""
        names, reads_any = parameters_of(function).keys(), _reads_further_keywords(function)
        key = f"{section}.reward_model.enable"
        if clashes := [keyword for keyword in (ADDRESS, TOKENIZER) if keyword in user_kwargs]:
            raise RewardError(
                f"{section}.custom_reward_function.reward_kwargs sets {clashes[0]}, which {key}=true "
                "supplies. Remove one."
            )
        if not (ADDRESS in names or reads_any):
            raise RewardError(
                f"{key}=true starts a model for the reward function {name}, which never reads the keyword "
                f"{ADDRESS} and so cannot call it. Add that parameter, or turn the model off. To add up a "
                "function's and a model's scores, give each a name under reward.sources."
            )
        keywords: dict[str, Any] = {ADDRESS: self.address}
        if TOKENIZER in names or reads_any:
            keywords[TOKENIZER] = pickle.loads(self.tokenizer)
        return keywords


def _reads_further_keywords(function: Callable[..., Any]) -> bool:
    """Whether it has `**kwargs` and uses them. Most functions have them only to accept whatever comes."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    parameters = inspect.signature(function).parameters.values()
    name = next((item.name for item in parameters if item.kind is item.VAR_KEYWORD), None)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not (name and code):
        return bool(name)
    # An instruction may load two variables.
    used = (step.argval for step in dis.get_instructions(code) if step.opcode in dis.haslocal + dis.hasfree)
    is_used = any(name in (names if isinstance(names, tuple) else [names]) for names in used)
    return is_used or "locals" in code.co_names
