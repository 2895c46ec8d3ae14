"""The processes of an `accelerate launch`, or the one process of any other start."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from accelerate import PartialState
from accelerate.utils import gather_object


class Processes(NamedTuple):
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, device: torch.device) -> Self:
        state = PartialState(cpu=device.type == "cpu")
        return cls(state.process_index, state.num_processes, state.device if state.num_processes > 1 else device)

    def gather(self, path: Path) -> list[Path]:
        """Each process's `path`, by rank."""
        return gather_object([path])

    def wait(self) -> None:
        PartialState().wait_for_everyone()

    def leave(self) -> None:
        PartialState().destroy_process_group()
