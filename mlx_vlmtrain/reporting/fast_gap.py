"""The guard of --fast: adapters train beside a frozen prefix, but are served on every token."""

from collections.abc import Mapping
from typing import Any

# The two losses have parted if serving adds this much, absolutely and as a share.
PARTED_LOSS, PARTED_SHARE = 0.05, 0.2


def parting_of(validation: Mapping[str, Any]) -> str | None:
    served, frozen = validation.get("val_loss"), validation.get("val_frozen_prefix_loss")
    if served is None or frozen is None or served - frozen <= max(PARTED_LOSS, PARTED_SHARE * frozen):
        return None
    return (
        f"At update {validation['step']} the adapter has a validation loss of {served:.4f} as it is served, but "
        f"{frozen:.4f} on the frozen prefix that --fast trains it on. Lower --learning-rate, or go on from this "
        "adapter without --fast."
    )
