from pathlib import Path

from support.ours import tuned
from support.rows import picture, row


def test_the_audit_takes_each_answer_of_a_conversation_and_keeps_text_as_text(tiny):
    found = tuned(tiny("qwen2_vl")).audit([row([picture(56, 56), "<script>"], "=cmd()", "And?", "red")], max_tokens=2)
    assert {(line["question"], line["given"]) for line in found.rows} == {("<script>", "=cmd()"), ("And?", "red")}
    found.save("audit")
    assert '"\'=cmd()"' in Path("audit/suspects.csv").read_text()
    assert "<script>" not in Path("audit/suspects.html").read_text()
