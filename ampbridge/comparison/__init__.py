"""Recording a run, and finding the first place where two runs part. Reading needs no framework."""
