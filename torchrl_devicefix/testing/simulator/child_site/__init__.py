"""The folder that leads the import path of a posed process's children, for the sake of its ``sitecustomize``."""
