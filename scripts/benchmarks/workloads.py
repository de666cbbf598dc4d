"""What is trained."""

from dataclasses import dataclass
from typing import Literal

BATCH_SIZE = 4
LORA_RANK = 8
LORA_ALPHA = 16
BOTH_METHODS = ("ours", "baseline", "mlx-vlm", "fast")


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
        Workload("smolvlm", "SmolVLM-256M, 3 epochs", "smolvlm", 3, sides=("ours", "fast", "mlx-vlm", "peft")),
        Workload("qwen-1-epoch", "Qwen2-VL-2B, 1 epoch", "qwen", 1, sides=BOTH_METHODS),
        Workload("qwen-3-epochs", "Qwen2-VL-2B, 3 epochs", "qwen", 3, sides=(*BOTH_METHODS, "fast-again")),
        Workload(
            "qwen-4-questions",
            "Qwen2-VL-2B, 4 questions, 3 epochs",
            "qwen",
            3,
            images=4,
            questions=4,
            sides=BOTH_METHODS,
        ),
        Workload("qwen-memory", "Qwen2-VL-2B, 1 epoch, least memory", "qwen", 1, least_memory=True),
        Workload("smolvlm-dpo", "SmolVLM-256M DPO, 3 epochs", "smolvlm", 3, algorithm="dpo"),
    )
}
