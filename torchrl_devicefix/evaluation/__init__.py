"""What the recorder and the Evaluator share: running a policy in an env, and leaving training as it was."""
