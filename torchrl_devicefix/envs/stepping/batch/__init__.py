"""What the batches of DMControl and Gymnasium share: MuJoCo's thread pool, and physics for each env."""
