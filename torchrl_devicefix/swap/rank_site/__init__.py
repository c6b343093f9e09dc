"""The folder that leads the import path of a rank of torchrun, for the sake of its ``sitecustomize``."""
