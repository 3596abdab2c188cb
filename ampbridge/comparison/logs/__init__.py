"""Loss logs from any trainer.

`csv_logs` and `json_logs` parse a file into `tables`, `names` chooses the columns, `columns` makes them a curve,
and `compare` compares two curves.
"""
