"""nnU-Net's own trainer and predictor, with its schedule spread over a budget in minutes.

`benchmarks/nnunet.py` runs this in nnU-Net's environment.
"""

import sys
import time
from pathlib import Path

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args


def compute_in(precision, network):
    """Give the network mixed precision on a CPU. nnU-Net itself uses it only on a GPU."""
    forward = network.forward

    def mixed(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            logits = forward(images)
        return [level.float() for level in logits] if isinstance(logits, list) else logits.float()

    network.forward = mixed


def main(configuration, minutes, device, threads, precision, images, place):
    torch.set_num_threads(int(threads))
    torch.backends.cudnn.benchmark = True  # as `nnUNetv2_train` sets it
    trainer = get_trainer_from_args("501", configuration, 0, device=torch.device(device))
    trainer.on_train_start()
    compute_in(precision, trainer.network.train())
    start, steps = time.monotonic(), 0
    while (spent := (time.monotonic() - start) / (60 * float(minutes))) < 1:
        trainer.lr_scheduler.step(spent * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    Path(place, "steps.txt").write_text(str(steps))

    predictor = nnUNetPredictor(device=torch.device(device), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    compute_in(precision, predictor.network)
    (masks := Path(place, "masks")).mkdir()
    predictor.predict_from_files_sequential(images, str(masks))


if __name__ == "__main__":
    main(*sys.argv[1:])
