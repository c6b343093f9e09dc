"""A stock torchrl entry point that never mentions the plugin: torchrl-devicefix run train.py [device=cuda]"""

import hydra
import torch
import torchrl.trainers.algorithms.configs  # noqa: F401  (registers torchrl's config groups)
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    torch.manual_seed(config.trainer.seed)  # the trainer seeds only after the networks are built
    hydra.utils.instantiate(config.trainer).train()


if __name__ == "__main__":
    main()
