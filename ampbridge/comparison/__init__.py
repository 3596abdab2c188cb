"""Finding the first place where two training runs differ. `compare.compare_files` is the entry point.

Each of these imports only from those above it, so the exact comparison can be read without the heuristics:

    result.py     what a comparison finds, as plain data
    recordings/   the file that `ampbridge.record` writes, and a cursor that reads it step by step
    exact/        the comparison of two runs, stage by stage, that allows no difference
    drift/        the empirical tolerances and rules that `native` arithmetic needs
    logs/         reading and comparing the loss logs of other trainers
    report/       the result as sentences, as JSON and as an HTML page
    compare.py    opens two files and chooses how to compare them
"""
