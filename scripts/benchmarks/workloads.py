"""What is trained."""

from dataclasses import dataclass
from typing import Literal

BATCH_SIZE = 4
LORA_RANK = 8
LORA_ALPHA = 16


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: Literal["smolvlm", "qwen"]
    epochs: int
    images: int = 8
    questions: int = 1
    algorithm: Literal["sft", "dpo"] = "sft"
    least_memory: bool = False
    sides: tuple[str, ...] = ("ours", "mlx-vlm")

    @property
    def rows_trained(self) -> int:
        return self.images * self.questions * self.epochs

    @property
    def updates(self) -> int:
        return self.rows_trained // BATCH_SIZE


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("smolvlm", "SmolVLM-256M, 3 epochs", "smolvlm", 3, sides=("ours", "mlx-vlm", "peft")),
        Workload("qwen-1-epoch", "Qwen2-VL-2B, 1 epoch", "qwen", 1),
        Workload("qwen-3-epochs", "Qwen2-VL-2B, 3 epochs", "qwen", 3),
        Workload("qwen-4-questions", "Qwen2-VL-2B, 4 questions, 3 epochs", "qwen", 3, questions=4),
        Workload("qwen-memory", "Qwen2-VL-2B, 1 epoch, least memory", "qwen", 1, least_memory=True),
        Workload("smolvlm-dpo", "SmolVLM-256M DPO, 3 epochs", "smolvlm", 3, algorithm="dpo"),
    )
}
