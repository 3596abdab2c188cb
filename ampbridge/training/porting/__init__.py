"""Moving weights and runs between equivalent models, of one framework or of two."""
