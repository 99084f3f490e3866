"""Federated training with NVIDIA FLARE and MONAI's `MonaiAlgo`. Scans stay at their sites."""
