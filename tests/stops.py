"""Stop strings and stop tokens against the obvious rule, for any engine."""

from dataclasses import replace

from tests.tiny import tiny_tokenizer
from workers.requests import SamplingParams
from workers.rollout.stop_strings import StopStrings


def assert_stops(generate, folder):
    """`generate` takes a `SamplingParams`, and samples from the tiny model in `folder`."""
    tokenizer, endless = tiny_tokenizer(), SamplingParams(4, 24, ignore_eos=True)
    whole = [response for group in generate(endless) for response in group.responses]
    # Texts of two tokens that the model does write, at varied places.
    pairs = [tokenizer.decode(r.token_ids[i : i + 2]) for n, r in enumerate(whole[::2]) for i in range(n, 22)]
    strings = tuple([pair for pair in pairs if "\ufffd" not in pair][::5])
    token = whole[1].token_ids[3]
    sampling = replace(endless, stop=StopStrings(strings, str(folder)), stop_token_ids=(token,))

    def stops(token_ids):
        return token_ids[-1] == token or any(string in tokenizer.decode(token_ids) for string in strings)

    ends = []
    for long, short in zip(whole, [r for group in generate(sampling) for r in group.responses], strict=True):
        ends.append(end := next((n for n in range(1, 25) if stops(long.token_ids[:n])), None))
        assert (short.token_ids, short.ended) == (long.token_ids[:end], end is not None)
        assert len(short.logprobs) == len(short.token_ids)
    assert any(end and r.token_ids[end - 1] != token for end, r in zip(ends, whole, strict=True))
