"""Why a step goes wrong in half precision."""
