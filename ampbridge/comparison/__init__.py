"""Recording runs, and finding where two of them part. `files.compare_files` is the way in.

recordings: recorder -> recording (the file) -> sides -> stages (with bounds, elements, settings) -> horizon
logs:       tables -> logs -> curves
both:       result -> page, charts
"""
