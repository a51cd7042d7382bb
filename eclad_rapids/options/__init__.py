"""The one declaration of each option: its type, default, bounds and help.

Each command has a dataclass of its options here. The Python function's signature and docstring,
the command's flags, the keys of a study file and a run's stored settings are all made from it.
Nothing heavy is imported, so that `eclad --help` is quick.
"""
