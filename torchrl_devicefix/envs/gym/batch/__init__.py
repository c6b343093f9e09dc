"""``GymEnv(name, num_envs=N)`` on threads. Only ``vector_env`` imports Gymnasium, and only when it is needed."""
