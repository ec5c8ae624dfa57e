"""Whether the installed torch can use a card, and what to install if not.

Run as a module, this prints the pip requirements that suit this machine's cards, or nothing. `make run` uses that to
avoid downloading gigabytes that the card cannot use.
"""

import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from tripod_backends.cuda.cards import Card, visible_cards
from tripod_backends.errors import Unavailable

_OLDEST_DRIVER = {12: 525, 13: 580}
_ORT_FOR_CUDA_12 = "onnxruntime-gpu<1.27"
_ORT_FOR_CUDA_13 = "onnxruntime-gpu>=1.28"


@dataclass(frozen=True, slots=True, kw_only=True)
class TorchBuild:
    version: str
    cuda: tuple[int, int] | None


def installed_torch() -> TorchBuild | None:
    """Describes the installed torch from its files, because importing it takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    text = Path(spec.origin).with_name("version.py").read_text()
    version = re.search(r"__version__ = '([^']+)'", text)
    cuda = re.search(r"^cuda\b.*= '(\d+)\.(\d+)", text, re.MULTILINE)
    return TorchBuild(version=version[1] if version else "?", cuda=(int(cuda[1]), int(cuda[2])) if cuda else None)


def _driver_major(card: Card) -> int:
    return int(card.driver.partition(".")[0])


def pins_for(card: Card) -> list[str] | None:
    """Returns the pins to install beside the `cuda` extra, or None if no supported torch can use the card."""
    if card.capability < (5, 0) or _driver_major(card) < _OLDEST_DRIVER[12]:
        return None
    if card.capability < (7, 5):
        return ["torch==2.7.*", _ORT_FOR_CUDA_12]  # The last default wheels built with CUDA 12.6.
    if _driver_major(card) < _OLDEST_DRIVER[13]:
        return ["torch<2.11", _ORT_FOR_CUDA_12]
    return []


def problem_with(card: Card, torch: TorchBuild | None) -> str | None:
    """Returns why a card cannot be used, with the command that would fix it, or None if it can be used."""
    if card.problem:
        return card.problem
    capability = "{}.{}".format(*card.capability)
    pins = pins_for(card)
    if pins is None:
        if card.capability < (5, 0):
            return f"{card.name} (compute capability {capability}) is too old for torch; use --device opencl"
        return f"driver {card.driver} is too old for CUDA 12; install driver 525 or newer, or use --device opencl"
    install = shlex.join(["pip", "install", "tripod-server[cuda]", *pins])
    if torch is None:
        return f"{card.name} needs the cuda extra; run: {install}"
    if torch.cuda is None:
        cause = f"torch {torch.version} was built without CUDA"
    elif _driver_major(card) < _OLDEST_DRIVER.get(torch.cuda[0], 0):
        cause = (
            f"driver {card.driver} is too old for torch {torch.version}, which needs {_OLDEST_DRIVER[torch.cuda[0]]}"
        )
    elif card.capability < ((7, 5) if torch.cuda >= (13, 0) else (7, 0) if torch.cuda >= (12, 8) else (5, 0)):
        cause = f"{card.name} (compute capability {capability}) is too old for torch {torch.version}"
    elif card.capability >= (10, 0) and torch.cuda < (12, 8):
        cause = f"{card.name} (compute capability {capability}) is too new for torch {torch.version}"
    else:
        return None
    return f"{cause}; run: pip uninstall -y torch torchvision && {install}"


def runtime_mismatch(torch: TorchBuild | None, runtime_cuda: str) -> str | None:
    """Returns the problem and its remedy if ONNX Runtime and torch are built for different major versions of CUDA.

    ONNX Runtime finds its CUDA libraries through torch.
    """
    if not (torch and torch.cuda and runtime_cuda) or runtime_cuda.partition(".")[0] == str(torch.cuda[0]):
        return None
    pin = _ORT_FOR_CUDA_12 if torch.cuda[0] == 12 else _ORT_FOR_CUDA_13
    return (
        f"it is built for CUDA {runtime_cuda}, and torch {torch.version} for CUDA {torch.cuda[0]}; "
        f"run: {shlex.join(['pip', 'install', pin])}"
    )


def main() -> None:
    try:
        cards = visible_cards()
    except Unavailable:
        return  # The server reports a card that has no working driver.
    usable = [card for card in cards if pins_for(card) is not None]
    for card in cards:
        if card not in usable:
            print(f"Not installing the cuda extra for this card: {problem_with(card, None)}", file=sys.stderr)
    if usable:
        print("-e .[cuda]", *(pins_for(max(usable, key=lambda card: card.capability)) or []), sep="\n")


if __name__ == "__main__":
    main()
