# What every config of every bundle holds. `make bundles` renders these files into bundles/.
imports: [$from medisent import bundle]
bundle_root: "."
manifest: null
dataset_dir: null
output_dir: null
overwrite: false
device: "$'cuda' if torch.cuda.is_available() else 'cpu'"  # other programs hand it to torch
