"""The error that the trainer raises for what a user can put right."""


class UserError(Exception):
    """One or more problems, each naming its cause and the remedy. It is shown without a traceback."""

    def __init__(self, *problems: str) -> None:
        lines = [f"{len(problems)} problems:", *(f"- {problem}" for problem in problems)]
        super().__init__(problems[0] if len(problems) == 1 else "\n".join(lines))
