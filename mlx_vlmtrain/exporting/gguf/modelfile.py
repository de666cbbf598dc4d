"""Ollama's Modelfile, with the chat template in Go's syntax."""

from ...adapters.adapter_file import Record
from ...data.conversation import Turn
from ...models.pretrained.pretrained import Pretrained
from ..processor import stop_tokens

MODEL_FILE, VISION_FILE = "model.gguf", "mmproj.gguf"


def modelfile(pretrained: Pretrained, record: Record) -> str:
    vocabulary = pretrained.renderer.vocabulary
    lines = [f"FROM ./{MODEL_FILE}", f"FROM ./{VISION_FILE}", f'TEMPLATE """{_template(pretrained)}"""']
    if record.system:
        lines.append(
            f'SYSTEM """{record.system}"""'
            if '"""' not in record.system
            else "# Send the system message with each request."
        )
    lines += [f'PARAMETER stop "{vocabulary.token(token)}"' for token in stop_tokens(pretrained)]
    # Ollama samples and punishes repeats by default, and reading a picture wants neither.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {record.max_seq_length}"]
    return "\n".join(lines) + "\n"


def _template(pretrained: Pretrained) -> str:
    """The model's own template shows what it writes around each kind of message."""
    system, question, answer, later = marks = "SSS", "QQQ", "AAA", "LLL"

    def written(*texts: str) -> str:
        roles = {system: "system", question: "user", answer: "assistant", later: "user"}
        return pretrained.renderer.prompt([Turn(roles[text], (text,)) for text in texts]).text  # type: ignore[arg-type]

    whole, bare = written(*marks), written(question)
    before_system, _, rest = whole.partition(system)
    after_system, _, rest = rest.partition(question)
    before_answer, _, rest = rest.partition(answer)
    after_answer, _, _ = rest.partition(later)
    opening, _, closing = bare.partition(question)
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $message := .Messages }}{{ $isLast := eq (len (slice $.Messages $i)) 1 }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{{{{ if $isLast }}}}{closing}{{{{ end }}}}'
        f'{{{{ else if eq .Role "assistant" }}}}{before_answer}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
    )
