"""What transforms have learned, and copying it from one env to another."""
