"""A stand-in on loopback for a judge's OpenAI-compatible server."""

import re

from tests.reward_server import RewardServer, reply


def label_in(text):
    """The label that a request asks the verdict to have, such as SCORE-1234."""
    return re.findall(r"(?:SCORE|RANKING)-\d+", text)[-1]


def responses_in(text):
    """The quoted responses by their letters, as a judge that follows its instructions finds them."""
    code = label_in(text).partition("-")[2]
    quoted = re.findall(rf"^BEGIN RESPONSE ?(\w*) {code}(.*?)\nEND RESPONSE ?\1 {code}$", text, re.S | re.M)
    return {name: lines.replace("\n| ", "\n")[1:] for name, lines in quoted}


def by_length(text):
    """A judge that likes long responses."""
    responses = responses_in(text)
    if "" in responses:
        return f"It is long enough.\n{label_in(text)}: {min(10, len(responses['']))}"
    lengths = sorted({len(response) for response in responses.values()}, reverse=True)
    tiers = [" = ".join(name for name in responses if len(responses[name]) == size) for size in lengths]
    return f"I measured them.\n{label_in(text)}: {' > '.join(tiers)}"


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return reply(body={"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


class JudgeServer(RewardServer):
    """`judge` gets the text of a chat's first message, and returns a reply's text or a `completion`."""

    def __init__(self, judge=by_length):
        super().__init__("")
        self.judge = judge

    @property
    def texts(self):
        return [request.body["messages"][0]["content"] for request in self.requests]

    def answer(self, route, body):
        if route != "/v1/chat/completions":
            return reply(404, {"detail": "Not Found"})
        text = body["messages"][0]["content"]
        result = self.judge(text) if "BEGIN" in text else "Yes."
        return completion(result) if isinstance(result, str) else result
