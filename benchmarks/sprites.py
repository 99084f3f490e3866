"""Every objective of the study `sprites`, scored as published figures on dSprites are.

    python -m benchmarks.sprites TABLE.csv [--methods a,b] [--seeds 1,2,3] [--factor 2] ...

Each is its bundle's own method, trained on sprites that are held in memory. MIG and Z-min are of
10,000 others, with every level of a factor as a class. `--factor` scales the weights that an
objective adds to the plain VAE's or GAN's, and `--tuning` scores further sprites in their place.
Runs that are in the table already are not repeated.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA

from medisent.apps.representation.phantoms import SPRITES, draw_sprite, sprite_levels
from medisent.components import build
from medisent.data.manifests.attributes import Attribute
from medisent.data.view_sampler import ViewBatch
from medisent.engine.devices import choose_device
from medisent.engine.learner import Learner
from medisent.engine.memory import keep_freed_memory
from medisent.engine.ranks import ALONE
from medisent.metrics import mig, z_min
from medisent.optimizers import WarmupDecay
from medisent.studies.design import read_design

TRAINING, SCORED = 20_000, 10_000
#: The terms that make each objective what it is.
TERMS = {
    "beta": ["beta_kl"], "annealed": ["capacity"], "dip_i": ["dip_i"], "dip_ii": ["dip_ii"],
    "factor": ["critic_tc"], "tc": ["total_correlation"], "ml": ["beta_kl"], "rf": ["critic_tc"],
    "joint": ["capacity", "category_capacity"], "pro_vlae": ["beta_kl"], "lie": ["hessian"],
    "causal": ["concept_prior"], "dear": ["concept_prior"], "groupified": ["abel", "order"],
    "ip_irm": ["invariance"], "infogan": ["information"], "infogan_cr": ["contrastive"],
    "infogan_orojar": ["orojar"], "infogan_style": ["information"], "ib_gan": ["bottleneck"],
    "ps_sc": ["simplicity"], "finegan": ["shape"],
}  # fmt: skip


def sprites(tuning):
    levels = sprite_levels(TRAINING + 2 * SCORED, seed=1)
    parts = levels[:TRAINING], levels[TRAINING + SCORED * tuning :][:SCORED]
    drawn = (torch.from_numpy(np.array(list(map(draw_sprite, part)))) for part in parts)
    images = (torch.nn.functional.avg_pool2d(each[:, None].float(), 2) for each in drawn)
    return zip(images, parts, strict=True)


def trained(settings, images, levels, seed, device):
    torch.manual_seed(seed)
    model, training, random = settings.model, settings.training, np.random.default_rng(seed)
    values = levels[:, [list(SPRITES).index(name) for name in model.names()]]
    values = torch.tensor((values - values.mean(0)) / values.std(0), device=device).float()
    known = [Attribute(name=name, kind="number") for name in model.names()]
    model = model.model_copy(update={"attributes": known, "population": len(images)})
    seeded = settings._replace(model=model, training=training.model_copy(update={"seed": seed}))
    method = seeded.build().to(device)
    optimizer = build(settings.parts["optimizer"] | {"params": method.parameters()}, "optimizer")
    learner = Learner(method, optimizer, WarmupDecay(optimizer), training, device, ALONE)
    sampling, images = model.sampling(), images.to(device)
    keys = levels[:, list(SPRITES).index(sampling.group)] if sampling.group else 0 * levels[:, 0]
    pools = [np.flatnonzero(keys == key) for key in np.unique(keys)]
    size = sampling.group_size if sampling.group else training.batch_size
    for step in range(training.steps):
        groups = random.integers(len(pools), size=training.batch_size // size)
        chosen = torch.from_numpy(np.concatenate([random.choice(pools[n], size) for n in groups]))
        batch = ViewBatch(images[chosen], chosen, values[chosen])
        learner.step(batch, step / training.steps, lambda: None)
    return learner.method.network.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--methods")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--factor", type=float, nargs="*", default=[1.0])
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--set", nargs="*", default=[], help="such as training.steps=20000")
    given, device = parser.parse_args(), choose_device("auto")
    keep_freed_memory()
    methods = read_design("sprites", dict(pair.split("=") for pair in given.set)).methods
    training, (images, levels) = sprites(given.tuning)

    def record(key, codes, seconds=0):
        scores = {"mig": mig(codes, levels), "z_min": z_min(codes, levels), "seconds": seconds}
        row = pd.DataFrame([key | scores | {"used": (codes.std(0) > 0.3).sum()}]).round(3)
        row.to_csv(given.table, mode="a", header=not given.table.exists(), index=False)

    about = {"factor": 1.0, "seed": 0, "set": " ".join(given.set) or "-"}
    if not given.table.exists():
        pca = PCA(10, whiten=True, random_state=0).fit(training[0].flatten(1))
        record({"method": "PCA"} | about | {"set": "-"}, pca.transform(images.flatten(1)))
    for seed in map(int, given.seeds.split(",")):
        for name in given.methods.split(",") if given.methods else methods:
            for factor in given.factor:
                key = {"method": name} | about | {"factor": factor, "seed": seed}
                if (pd.read_csv(given.table)[list(key)] == pd.Series(key)).all(axis=1).any():
                    continue
                settings, began = methods[name].settings, time.monotonic()
                weights = dict(settings.training.weights)
                weights |= {term: factor * weights[term] for term in TERMS.get(name, ())}
                scaled = settings.training.model_copy(update={"weights": weights})
                network = trained(settings._replace(training=scaled), *training, seed, device)
                with torch.no_grad():
                    codes = torch.cat([network(part.to(device)) for part in images.split(500)])
                record(key, codes.cpu().numpy(), round(time.monotonic() - began))
    table = pd.read_csv(given.table).drop(columns="seed").groupby(["set", "method", "factor"])
    print(table.mean().join(table["mig"].agg(list).rename("each")).round(3).to_string())


if __name__ == "__main__":
    main()
