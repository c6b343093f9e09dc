"""What every save and load shares: the envelope, the transaction, random streams and snapshots."""
