"""`convert`, `inspect` and `verify`, and the reports that they return."""
