"""Training a language model on windows of a token file, and resuming from a checkpoint.

    python examples/tokens.py FOLDER [STEPS]

FOLDER/train.bin holds uint16 tokens in the layout of nanoGPT; a small one is made up if it is not
there. A run that resumes from the checkpoint gets the same batches as one that never stopped.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import warpstore as ws
from warpstore.interop import Loader

CONTEXT, BATCH, VOCABULARY, RATE = 32, 16, 64, 50.0


def main(folder: Path, last_step: int) -> None:
    text, checkpoint = folder / "train.bin", folder / "checkpoint.pt"
    if not text.exists():
        gaps = np.random.default_rng(0).integers(1, 3, 100_000)
        (gaps.cumsum() % VOCABULARY).astype("uint16").tofile(text)

    with ws.Cache("64KiB") as cache:
        tokens = cache.open(text, dtype="uint16")
        # Each window has one token more, which is the last one's target.
        loader = Loader(tokens, BATCH, window=CONTEXT + 1, stride=CONTEXT, drop_last=True)
        logits, step = torch.zeros(VOCABULARY, VOCABULARY, device=ws.device().name), 0
        if checkpoint.exists():
            logits, step, state = torch.load(checkpoint)
            loader.load_state_dict(state)
        logits.requires_grad_()

        while step < last_step:
            for windows in loader:
                windows = windows.long()
                inputs, targets = windows[:, :-1].flatten(), windows[:, 1:].flatten()
                loss = torch.nn.functional.cross_entropy(logits[inputs], targets)
                with torch.no_grad():
                    logits -= RATE * torch.autograd.grad(loss, logits)[0]
                if (step := step + 1) == last_step:
                    print(f"step {step}: loss {loss.item():.4f}")
                    break
        torch.save((logits.detach(), step, loader.state_dict()), checkpoint)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 500)
