"""The fast step, rollout and serial loop of any env whose specs are flat.

An env of any batch size takes part through its ``_step``, and needs no registration. It gains most if that method:

- returns a plain ``TensorDict`` of tensors with every done flag and the reward in the shapes of their specs, which
  ``transitions.assembled`` and ``output_pool.OutputPool`` make cheaply;
- on an accelerator, sends them with ``upload_packed`` and passes the flags to ``flags.note_uploaded_flags``, so that
  the end of an episode is known without a wait.
"""
