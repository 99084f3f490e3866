"""`python -m medisent.bundle.render` rewrites `bundles/` from `configs/` and the settings."""

from medisent.catalogue.bundles import TRAINED, bundle_names, find_bundle
from medisent.catalogue.configs import all_configs, config_files, train_config
from medisent.catalogue.settings import check_settings
from medisent.io.atomic import write_text
from medisent.resources import BUNDLES
from medisent.runs.tuning import PretrainedRun


def rendered(name: str) -> dict[str, str]:
    """Return the text of a bundle's configs. A trained bundle's `train.json` fine-tunes it."""
    if name not in TRAINED:
        return config_files(all_configs(check_settings(find_bundle(name)), is_planned=False))
    pretrained, about = PretrainedRun.read(str(BUNDLES / name)), TRAINED[name]
    bundle, configs = pretrained.settings.bundle, all_configs(pretrained.settings)
    tuning = check_settings(bundle, *pretrained.layers({}), {"training": {"start_from": name}})
    # `monai.bundle.load` puts the weights into this network, and skips any that do not fit.
    network = {"network_def": configs["train"]["network_def"]}
    configs["train"] = train_config(tuning, is_planned=False) | network
    references = [*about["references"], *bundle.references]
    configs["metadata"] |= about | {"name": name, "references": references}
    return config_files(configs)


if __name__ == "__main__":
    for shipped in (*bundle_names(), *TRAINED):
        for file, text in rendered(shipped).items():
            write_text(BUNDLES / shipped / file, text)
