"""The device that a command runs on."""

import torch

from mmt_models.common.errors import UserError

Device = str | torch.device | None


def find_device(name: Device) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"The device {name} cannot be used: {cause}. Try --device cpu.") from None
    return torch.device(name)
