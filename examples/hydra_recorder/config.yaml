# SAC on cartpole-swingup, with a recorder that shows the evaluation return in the progress bar.
defaults:
  - env@env: transformed_env
  - env@env.base_env: dm_control
  - model@actor: tanh_normal
  - model@critic: value
  - network@actor.network: mlp
  - network@critic.network: mlp
  - trainer@trainer: sac
  - collector@trainer.collector: sync
  - replay_buffer@trainer.replay_buffer: base
  - storage@trainer.replay_buffer.storage: lazy_tensor
  - loss@trainer.loss_module: sac
  - optimizer@trainer.optimizer: adam
  - target_net_updater@trainer.target_net_updater: soft
  - _self_

device: cpu
frames: 6000

env:
  base_env: {env_name: cartpole, task_name: swingup, frame_skip: 8}
  transform:
    _target_: torchrl.envs.Compose
    _args_:
      - {_target_: torchrl.envs.DoubleToFloat}
      - {_target_: torchrl.envs.CatTensors, in_keys: [position, velocity], out_key: observation}
      - {_target_: torchrl.envs.CatFrames, N: 2, dim: -1, in_keys: [observation]}

actor:
  in_keys: [observation]
  param_keys: [loc, scale]
  out_keys: [action]
  network: {in_features: 10, out_features: 2, num_cells: [128, 128], device: "${device}"}
critic:
  in_keys: [observation, action]
  out_keys: [state_action_value]
  network: {in_features: 11, out_features: 1, num_cells: [128, 128], device: "${device}"}

trainer:
  collector:
    _partial_: true
    create_env_fn: ${env}
    policy: ${actor}
    total_frames: ${frames}
    frames_per_batch: 250
    init_random_frames: 500
    auto_register_policy_transforms: false
  replay_buffer: {batch_size: 128, storage: {max_size: 100000, device: cpu}}
  loss_module: {actor_network: "${actor}", qvalue_network: "${critic}", target_entropy: -1.0, alpha_init: 0.3}
  optimizer: {lr: 0.002}
  target_net_updater: {tau: 0.01}
  total_frames: ${frames}
  optim_steps_per_batch: 200
  seed: 0
  clip_norm: null
  logger: null
  enable_logging: false
  save_trainer_file: null
  hooks:
    # Hydra builds a new, untrained network for ${actor}. With the plugin, the recorder takes the trained one.
    - _target_: torchrl.trainers.LogValidationReward
      record_interval: 2
      record_episodes: 1
      environment: ${env}
      policy_exploration: ${actor}
      log_pbar: true
