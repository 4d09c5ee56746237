import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep.errors import DataError
from tests.runs import write_rows
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer
from tests.trainer.prompts.chats import prompts_of, usual_data
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.check.findings import Findings
from trainer.data.prompts import describe_truths
from trainer.data.rendering import Renderer


@pytest.fixture
def load(tmp_path):
    """Load rows as a run does. A check must find the same tokens and warnings, or the same fault."""

    def load(rows, tokenizer=CHAT_TEMPLATE, parquet=False, variables=None, row_limit=100, **keys):
        tokenizer = tiny_tokenizer(tokenizer) if isinstance(tokenizer, str | dict) else tokenizer
        data = usual_data().model_copy(update=keys | {"apply_chat_template_kwargs": variables or {}})
        files = [str(write_rows(tmp_path / "rows.jsonl", rows))]
        if parquet:
            pq.write_table(pa.Table.from_pylist(rows), files[0])

        def renderer():
            return Renderer(tokenizer, data.apply_chat_template_kwargs, None, data.skip_prompt_checks)

        findings = Findings(Console())
        with findings.catching():
            checked = prompts_of(files, data, renderer(), findings, row_limit)
        try:
            result = prompts_of(files, data, renderer())
        except (UserError, DataError) as error:
            assert findings.problems[0].startswith(str(error))
            raise
        assert not findings.problems and checked.warnings == result.warnings
        assert describe_truths(checked) == describe_truths(result)
        ids = [list(prompt.token_ids) for prompt in result.prompts]
        assert checked.is_sample or [list(prompt.token_ids) for prompt in checked.prompts] == ids
        return result, ids, tokenizer.batch_decode(ids)

    return load


@pytest.fixture
def read(load):
    def read(prompt, tokenizer=CHAT_TEMPLATE, tools=None, **keys):
        return load([{"prompt": prompt, "tools": tools}], tokenizer, **keys)[2][0]

    return read
