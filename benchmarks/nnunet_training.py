"""nnU-Net's own trainer, with its polynomial schedule spread over a budget in minutes.

`benchmarks/nnunet.py` runs this in nnU-Net's environment.
"""

import sys
import time
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args


def main(configuration, minutes, threads, steps_file):
    torch.set_num_threads(int(threads))
    trainer = get_trainer_from_args("501", configuration, 0, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.monotonic(), 0
    while (spent := (time.monotonic() - start) / (60 * float(minutes))) < 1:
        trainer.lr_scheduler.step(spent * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    Path(steps_file).write_text(str(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
