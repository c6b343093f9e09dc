"""Many simulations of one suite task in one env, on MuJoCo's thread pool."""
