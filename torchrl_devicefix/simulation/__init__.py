"""The set-up and the progress of Python objects, MuJoCo and ALE. It needs no torchrl, and torch only for tensors."""
