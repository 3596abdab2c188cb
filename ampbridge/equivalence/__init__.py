"""The suite behind `ampbridge verify`: the same training on every backend and mode, compared step by step.

`plan` turns the options into jobs, `worker` runs each job in a process of its own, `runs` trains one of the
`workloads`, and `verdicts` compares the runs. `verify` ties these together.
"""
