"""torchrl's Evaluator, with what the recorder has."""
