"""The fast step, rollout and serial loop of any env whose reward and done flags are flat.

An env of any batch size takes part through its ``_step``, and needs no registration. It gains most if that method:

- returns a plain ``TensorDict`` of tensors with every done flag and the reward in the shapes of their specs, which
  ``transitions.assembled`` and ``output_pool.OutputPool`` make cheaply;
- on an accelerator, sends them with ``upload_packed`` and passes the flags to ``flags.note_uploaded_flags``, so that
  the end of an episode is known without a wait.

A library whose ``_step`` is torchrl's own slow one gets an adapter: a subclass of ``stepper.DirectStepper``, and an
``adapter.Adapter`` whose ``overrides()`` go on the env's class. ``envs/gym/fast_step.py`` is the example.
"""
