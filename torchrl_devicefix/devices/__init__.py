"""Where a thing is, what a backend can do, and transfers between devices."""
