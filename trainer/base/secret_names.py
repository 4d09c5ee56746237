"""Tell from a setting's name, and where that is ambiguous from its value, whether it is a credential."""

import re
from functools import lru_cache
from typing import Any

# These words mean a credential wherever they stand in a name. PGPASSWORD and apikey are single words.
_CREDENTIAL = re.compile(
    r"\w*(secrets?|passw(or)?ds?|passphrase|passcode|credentials?|api(keys?|tokens?)|(access|auth)(key|token))"
    r"|pwd|creds|authorization|bearer|cookies?"
)
# These also have everyday meanings, as in target_key, eos_token and first_pass.
_AMBIGUOUS = re.compile(r"keys?|tokens?|pass|pw|pat|auth|sas|sig|signature")
# Before an ambiguous word, these settle it one way or the other.
_SERVICE = re.compile(
    r"api|access|auth|private|session|refresh|signing|encryption|licen[cs]e|subscription|account|admin|master"
    r"|client|service|server|proxy|db|smtp|ssh|judge|grader|hf|wandb|openai|anthropic|azure|aws|github"
)
_DATA = re.compile(
    r"prompt|image|answer|question|label|field|column|score|sort|extra|required|fn|target|input|output|text"
    r"|response|solution|reference|truth|reward|metric|group|cache|index|id|row|json|data|source|result"
    r"|bos|eos|pad|sep|unk|cls|mask|stop|start|end|think|special|yes|no|per|max|min|num"
    r"|first|second|last|single|forward|backward|must|on|to|all|tests?|function|method"
)
# After a credential's word, these name a copy of it: api_key_backup, token_2.
_COPY = re.compile(r"v?\d+|backup|old|new|alt|spare|fallback|primary|secondary|prod|staging|dev|test|value")
# As the last word, these name a fact about a credential: password_file, auth_mode.
_FACT = re.compile(
    r"env|var|file|path|dir|sock|name|url|type|mode|method|len|length|count|limit|timeout|ttl|required|enabled"
    r"|prefix|field|column|word|number|answer|prompt|weight|penalty|bonus"
)
# Such as final_answer, meta.label or choice2.
_FIELD_NAME = re.compile(r"(?>([A-Za-z][a-z]{0,15}\d{0,2}([_./ ]+|(?=[A-Z][a-z])|$)){1,8})")
# No field or token of a model is called like this.
_GENERATED = re.compile(r"(sk-|[\w.+/=-]*?([A-Za-z0-9]{16}|-[0-9a-f]{12}))[\w.+/=-]*")
_MARKUP = re.compile(r"<.*>|\[.*\]|\W*")


def is_credential(name: object, value: Any, *, in_environment: bool = False) -> bool:
    """Whether a setting or an environment variable holds a credential.

    `api_key_backup` and `judge_pass` do, and `target_key` and `max_tokens` do not. A name such as
    `foo_key` does unless its value reads like the name of a field.
    """
    if value is None or isinstance(value, bool):
        return False
    if names_credential_variable(name):
        # The credential itself is easily given in place of its variable's name.
        text = str(value)
        return not text.isidentifier() or (looks_random(text) and not text.isupper())
    words = _words(str(name))
    if not words or _FACT.fullmatch(words[-1]):
        return False
    if any(map(_CREDENTIAL.fullmatch, words)):
        return True
    values = value if isinstance(value, list | tuple) else [value]
    return any(
        _is_meant_as_credential(words, place, item, in_environment)
        for place, word in enumerate(words)
        if _AMBIGUOUS.fullmatch(word)
        for item in values
    )


def names_credential_variable(name: object) -> bool:
    """Whether a key, such as `token_env`, names the environment variable that holds a credential."""
    match = re.fullmatch(r"(?:.*_)?(\w+?)_env(?:_var|_name)?", "_".join(_words(str(name))))
    return bool(match and (_CREDENTIAL.fullmatch(match[1]) or _AMBIGUOUS.fullmatch(match[1])))


def looks_random(text: str) -> bool:
    """Whether a text is too long and too mixed to occur by chance, unlike a word or a number."""
    return len(text) >= 12 and bool(re.search("[A-Za-z]", text)) and not _is_field_name(text)


def _is_field_name(text: str) -> bool:
    return bool(_FIELD_NAME.fullmatch(text)) and len(re.findall(r"\d+", text)) < 3


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return tuple(re.findall(r"[a-z]+|\d+", re.sub(r"_v(?=\d)", "_", spaced.lower())))


def _is_meant_as_credential(words: tuple[str, ...], place: int, value: Any, in_environment: bool) -> bool:
    word, before = words[place], words[place - 1] if place else ""
    is_last = all(map(_COPY.fullmatch, words[place + 1 :]))
    if isinstance(value, float) or _DATA.fullmatch(before):
        return isinstance(value, str) and looks_random(value) and bool(_GENERATED.fullmatch(value))
    if _SERVICE.fullmatch(before):
        # judge_tokens=512 and judge_pass_score=1 are quantities.
        return isinstance(value, str) or (is_last and word != "tokens")
    if not is_last or word in ("tokens", "signature"):
        return isinstance(value, str) and looks_random(value) and not re.search(r"[\s<(]", value)
    if isinstance(value, int):
        return value >= 1000
    if not isinstance(value, str):
        return word == "auth"
    if word.startswith("key") and not in_environment:
        return not _is_field_name(value)
    return not _MARKUP.fullmatch(value)
