"""Whether the GPU and its libraries work, and if not, why.

`jsk-dl doctor` gathers facts (`gather`, which runs `stages` in a child process), judges them (`diagnosis`, by
`machine_rules` and `library_rules`) and words the remedy (`remedies`). The worker runs `self_test` at every start and
on every frame. Only that decides which back end is used: the facts explain a failure.
"""
