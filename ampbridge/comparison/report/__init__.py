"""A comparison's result for people and programs: as sentences, as JSON and as an HTML page."""
