import json
import shutil

import pytest

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant', 'tool') %}{{ raise_exception('No such role') }}"
    "{% endif %}{{ message.role }} : {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)


@pytest.fixture(scope="session")
def chat_model(tiny, tmp_path_factory):
    """A word is a token, a message adds three, and a plain text gains one at each end."""
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny / "model", tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<unk> $A", special_tokens=[("<unk>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def save(here):
    def save(rows, name="rows.jsonl"):
        path = here / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return save
