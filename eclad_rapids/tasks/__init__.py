"""What each kind of model answers, with a file for each task. Nothing here imports PyTorch.

A task's file has its `Task`, the `Head` that reads the model's output, and the `Answers` that read
a run's store. Code outside this folder asks those, and names a task only to infer it.
"""
